"""How well shares hold among busy slices, beside the kernel's CPU quota on the same load."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vnpu.card.gate import cpu_seconds
from vnpu.tools.bench import quota
from vnpu.tools.bench.figures import Figure, interleaved, median_of
from vnpu.tools.bench.rig import Load, Rig, Setting, rig_with, slice_of

_SETTLE = 0.3


class _Team(NamedTuple):
    name: str
    loads: list[Load]
    computing: list[int]  # The process that does each load's arithmetic.
    daemons: list[int]


class _Round(NamedTuple):
    time_parts: list[float]
    rates: list[float]
    daemons_part: float


def _teams(rig: Rig, percents: Sequence[float]) -> list[_Team]:
    names, model = [f"s{index}" for index in range(len(percents))], rig.setting.model
    rig.vnpu("card-set", "npu0", "--policy", "native")  # Models load sooner.
    loads, status = [rig.on_slice(name, model) for name in names], rig.status()
    rig.vnpu("card-set", "npu0", "--policy", "fixed")
    workers = [status["slices"][name]["worker_pid"] for name in names]
    teams = [_Team("vnpu", loads, workers, [status["supervisor_pid"], status["scheduler_pid"]])]
    if quota.is_available():
        direct = [rig.direct(model) for _ in names]
        for load, percent in zip(direct, percents, strict=True):
            rig.cleanup.enter_context(quota.limited(load.pid, percent / 100))
        teams.append(_Team("CPU quota", direct, [load.pid for load in direct], []))
    return teams


def _busy_card(setting: Setting, percents: Sequence[float]) -> contextlib.AbstractContextManager[Rig]:
    slices = [slice_of(f"s{index}", percent) for index, percent in enumerate(percents)]
    return rig_with(setting, mebibytes=400 * len(slices), slices=slices)


def _together(team: _Team, longest_call: float, window: float) -> _Round:
    """All are busy from before the window until after it. A call at its edge counts for the part within."""
    lead_in = _SETTLE + 1.5 * longest_call
    for load in team.loads:
        load.start(lead_in + window + 0.5 * longest_call)
    time.sleep(lead_in)
    pids = team.computing + team.daemons
    opened, before = time.monotonic(), np.array(list(map(cpu_seconds, pids)))
    time.sleep(window)
    closed, after = time.monotonic(), np.array(list(map(cpu_seconds, pids)))
    rates = []
    for load in team.loads:
        result = load.result()
        marks = [result["starts"][0], *result["ends"]]
        first, last = np.interp([opened, closed], marks, range(len(marks)))
        rates.append(float(last - first) / (closed - opened))
    parts = ((after - before) / (closed - opened)).tolist()
    return _Round(parts[: len(rates)], rates, sum(parts[len(rates) :]))


def _worst(parts: Sequence[float], percents: Sequence[float]) -> float:
    return max(abs(100 * part - percent) for part, percent in zip(parts, percents, strict=True))


def shares(setting: Setting) -> Iterator[Figure]:
    for title, percents in {"25/25/50": [25.0, 25, 50], "10/90": [10.0, 90], "8 x 12.5": [12.5] * 8}.items():
        with _busy_card(setting, percents) as rig:
            longest_call = 100 / min(percents) / rig.direct(setting.model).rate(0.3)
            teams = _teams(rig, percents)
            rounds = [[_together(team, longest_call, 10) for team in teams] for _ in range(setting.rounds(5))]
        for team, own in zip(teams, zip(*rounds, strict=True), strict=True):
            time_errors = [_worst(run.time_parts, percents) for run in own]
            rate_errors = [_worst([rate / sum(run.rates) for rate in run.rates], percents) for run in own]
            yield median_of(f"{team.name} at {title}: worst error in device time", "points", time_errors)
            yield median_of(f"{team.name} at {title}: worst error in part of throughput", "points", rate_errors)


def crowd(setting: Setting) -> Iterator[Figure]:
    for count, percent in ((4, 25.0), (16, 6.2)):
        with _busy_card(setting, [percent] * count) as rig:
            alone = rig.direct(setting.model)
            longest_call, teams = count / alone.rate(0.3), _teams(rig, [percent] * count)
            ratios: dict[str, list[float]] = {team.name: [] for team in teams}
            overheads, before = [], alone.rate(1)
            for team in teams * setting.rounds(15):
                together, after = _together(team, longest_call, 2.5), alone.rate(1)
                ratios[team.name].append(2 * sum(together.rates) / (before + after))
                overheads += [100 * together.daemons_part] if team.daemons else []
                before = after
        for name, own in ratios.items():
            yield median_of(f"{name}: total throughput of {count} busy slices", "of one direct", own)
        yield median_of(f"supervisor and scheduler, with {count} busy slices", "% of a core", overheads)


def neighbours(setting: Setting) -> Iterator[Figure]:
    with rig_with(setting, mebibytes=3000, slices=[slice_of("victim", 25), slice_of("neighbour", 75, 2600)]) as rig:
        victim, neighbour = rig.on_slice("victim", setting.model), rig.on_slice("neighbour", setting.model)

        def beside(**manner: str) -> Callable[[], float]:
            def rate() -> float:
                neighbour.start(4, **manner)
                victim.start(3)
                for _ in range(5 if manner.get("manner") == "crashes" else 0):
                    time.sleep(0.7)
                    if worker := rig.status()["slices"]["neighbour"]["worker_pid"]:
                        os.kill(worker, signal.SIGKILL)
                own = float(victim.result()["rate"])
                neighbour.result()
                neighbour.rate(0.01)
                return own

            return rate

        for manner, title in {"floods": "floods", "loads": "loads VGG-19 over and over", "crashes": "crashes"}.items():
            ratios = interleaved(beside(manner=manner), beside(), setting.rounds(9))
            yield median_of(f"a 25% slice beside a neighbour that {title}", "of beside a busy one", ratios)
