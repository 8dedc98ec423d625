"""How long a slice waits for the card."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from vnpu.tools.bench.figures import Figure, median_of, p99
from vnpu.tools.bench.rig import CARD, Load, Setting, rig_with, slice_of

_LOAD = 0.2


def _latencies(front: Load, seconds: float, gap: float, background: Load | None) -> list[float]:
    if background is not None:
        background.start(seconds + 2 * gap + 0.3)
    front.start(seconds, gap=gap)
    result = front.result()
    if background is not None:
        background.result()
    return [end - start for start, end in zip(result["starts"], result["ends"], strict=True)]


def priority(setting: Setting) -> Iterator[Figure]:
    with rig_with(setting, slices=[slice_of("front", 50, priority="high"), slice_of("back", 50)]) as rig:
        front, back = rig.on_slice("front", setting.model), rig.on_slice("back", setting.model)
        rig.vnpu("card-set", CARD, "--policy", "native")
        call = 1 / front.rate(0.5)
        gap, seconds = call * (1 / _LOAD - 1), max(8 * call / _LOAD, 1)
        contenders = {"alone": ("weighted", None), "high priority": ("weighted", back), "native": ("native", back)}
        rounds: dict[str, list[list[float]]] = {name: [] for name in contenders}
        for _ in range(setting.rounds(25)):
            for name, (policy, background) in contenders.items():
                rig.vnpu("card-set", CARD, "--policy", policy)
                rounds[name].append(_latencies(front, seconds, gap, background))
    alone = rounds.pop("alone")
    for name, own in rounds.items():
        title = f"{setting.model} at 20% load beside a busy slice, {name}"
        calls = [time for times in own for time in times]
        yield Figure(
            f"{title}: P99", "of alone", p99(calls) / p99([time for times in alone for time in times]), None, len(calls)
        )
        medians = [statistics.median(times) / statistics.median(base) for times, base in zip(own, alone, strict=True)]
        yield median_of(f"{title}: median", "of alone", medians)


def wake(setting: Setting) -> Iterator[Figure]:
    with rig_with(setting, "weighted", slices=[slice_of("waker", 50), slice_of("back", 50)]) as rig:
        waker, back = rig.on_slice("waker", "empty"), rig.on_slice("back", setting.model)
        waits: dict[str, list[float]] = defaultdict(list)
        for _ in range(setting.rounds(10)):
            for name, priority, background in (
                ("on an idle card", "normal", None),
                ("beside a busy slice", "normal", back),
                ("beside a busy slice, with a high priority", "high", back),
            ):
                rig.vnpu("slice-resize", "waker", "--priority", priority)
                waits[name] += [1000 * seconds for seconds in _latencies(waker, 1, 0.04, background)]
    for name, own in waits.items():
        yield median_of(f"a waking slice's first call {name}", "ms", own)
        yield Figure(f"a waking slice's first call {name}: P99", "ms", p99(own), None, len(own))
