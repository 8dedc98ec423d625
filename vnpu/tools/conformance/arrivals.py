"""The scheduling test's tasks: when each arrives, and how long it takes at the throughput that was measured."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from vnpu.tools.conformance.cases import models_of
from vnpu.tools.conformance.results import Row
from vnpu.tools.conformance.settings import Settings
from vnpu.types.units import parse_share

OFFERED = 0.8  # Of the card's time in the period.
_AMOUNTS = (1, 2, 4)  # Of data, relative to each other.
_FEWEST, _MOST, _SECONDS_FOR_EACH = 4, 200, 5


class Kind(NamedTuple):
    """A model and phase on a slice of one size, as it was measured."""

    model: str
    phase: str
    share: int  # That is asked for.
    granted: float  # As a part of the card.
    throughput: float
    baseline: float


class Order(NamedTuple):
    arrives: float
    kind: Kind
    seconds: float


def kinds_in(cases: Sequence[Row]) -> list[Kind]:
    kinds: dict[object, Kind] = {}
    for case in (case for case in cases if case["test"] == "scheduling"):
        for task in case["tasks"]:
            what = task["model"], case["phase"], parse_share(task["asked_share"])
            kinds.setdefault(what, Kind(*what, task["share"] / 100, task["throughput"], task["baseline"]))
    return list(kinds.values())


def orders_of(load: str, arrival: str, kinds: Sequence[Kind], settings: Settings) -> list[Order]:
    """None if a part of the load was not measured. Each pattern of arrival has the same tasks, in the same order."""
    parts = ("vision", "language") if load == "mixed" else (load,)
    groups = [[kind for kind in kinds if kind.model in models_of(part, settings)] for part in parts]
    if not all(groups):
        return []
    period, dice = settings.period, random.Random(0)
    count = min(max(round(period / _SECONDS_FOR_EACH), _FEWEST), _MOST)
    drawn = [(dice.choice(groups[index % len(groups)]), dice.choice(_AMOUNTS)) for index in range(count)]
    samples_in_a_unit = OFFERED * period / sum(kind.granted * amount / kind.throughput for kind, amount in drawn)
    moments = {
        "offline": [0.0] * count,
        "uniform": [index * period / count for index in range(count)],
        # Given their number, a Poisson process's arrivals are independent and uniform.
        "poisson": sorted(dice.uniform(0, period) for _ in range(count)),
    }[arrival]
    return [
        Order(moment, kind, amount * samples_in_a_unit / kind.throughput)
        for moment, (kind, amount) in zip(moments, drawn, strict=True)
    ]
