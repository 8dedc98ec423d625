"""A measurement's result."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Figure(NamedTuple):
    """Its fields are public JSON fields."""

    name: str
    unit: str
    value: float  # A median, unless its name says otherwise.
    quartiles: tuple[float, float] | None
    samples: int


def median_of(name: str, unit: str, samples: Sequence[float]) -> Figure:
    if len(samples) == 1:
        return Figure(name, unit, samples[0], None, 1)
    low, middle, high = statistics.quantiles(samples, method="inclusive")
    return Figure(name, unit, middle, (low, high), len(samples))


def p99(samples: Sequence[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


def interleaved(contender: Callable[[], float], baseline: Callable[[], float], rounds: int) -> list[float]:
    """Each round over the mean of the baseline's rounds just before and after it, since a machine's speed drifts."""
    ratios, before = [], baseline()
    for _ in range(rounds):
        own, after = contender(), baseline()
        ratios.append(2 * own / (before + after))
        before = after
    return ratios
