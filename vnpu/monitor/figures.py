"""From two samples to what each card and slice did in between. Pure. The fields are public.

A figure that is not known is left out. Shares are percentages of the card; in a guest, of its own vNPU.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from vnpu.monitor import measures
from vnpu.monitor.sampler import Sample, Totals
from vnpu.types.codec import Sparse
from vnpu.types.frozen import frozen
from vnpu.types.records import LEASE_SEPARATOR
from vnpu.types.reports import CardReport

_ALWAYS_WORKING = 90  # A demand from which a slice would have used more, had it been given more.


@dataclass(kw_only=True)
class Figures(Sparse):
    kind: str
    name: str
    card: str
    state: str
    problem: str | None
    promised_share: float
    measured_share: float | None = None
    utilization: float | None = None
    demand: float | None = None
    offset: float | None = None
    shortfall: float | None = None
    fluctuation: float | None = None
    memory: int | None = None
    memory_used: int | None = None
    memory_utilization: float | None = None
    calls_per_second: float | None = None
    bytes_in_per_second: float | None = None
    bytes_out_per_second: float | None = None
    latency_mean_seconds: float | None = None
    latency_p50_seconds: float | None = None
    latency_p95_seconds: float | None = None
    latency_p99_seconds: float | None = None
    new_failed_calls: int | None = None
    new_memory_refusals: int | None = None
    new_worker_failures: int | None = None
    # These are totals.
    busy_seconds: float | None = None
    run_seconds: float | None = None
    calls: int | None = None
    bytes_in: int | None = None
    bytes_out: int | None = None
    failed_calls: int | None = None
    memory_refusals: int | None = None
    worker_failures: int | None = None


@dataclass(kw_only=True)
class SliceFigures(Figures):
    parent: str | None
    owner: str | None
    sessions: int | None = None
    last_failure: str | None = None


@dataclass(kw_only=True)
class CardFigures(Figures):
    driver: str
    free_share: float
    slices: dict[str, int]  # How many are in each state.
    temperature_celsius: float | None = None
    power_watts: float | None = None


@frozen
class HostFigures(Sparse):
    memory: int
    memory_used: int
    cpu_utilization: float | None = None


@frozen
class Period:
    time: float
    seconds: float
    host: HostFigures
    cards: list[CardFigures]
    slices: list[SliceFigures]


def between(before: Sample, after: Sample) -> Period:
    by_card = {name: _slices_of(name, before, after) for name in dict.fromkeys(report.card for report in after.slices)}
    cards = [_card(card, by_card.get(card.name, []), before, after) for card in after.cards]
    ticks, idle = after.host.ticks - before.host.ticks, after.host.idle_ticks - before.host.idle_ticks
    host = HostFigures(after.host.memory, after.host.memory_used, _percent(ticks - idle, ticks))
    return Period(after.time, after.monotonic - before.monotonic, host, cards, [*itertools.chain(*by_card.values())])


def _slices_of(card: str, before: Sample, after: Sample) -> list[SliceFigures]:
    granted = [report for report in after.slices if report.card == card]
    new, old = after.totals.get(card), before.totals.get(card)
    facts = {
        report.name: SliceFigures(
            kind="slice",
            card=card,
            promised_share=report.specification.share_of_card,
            **{key: getattr(report, key) for key in ("name", "state", "problem", "memory", "parent", "owner")},
        )
        for report in granted
    }
    rows = dict(facts)
    for name, totals in new.slices.items() if new else ():
        # Only the card knows the slices that a guest has cut. One that only it knows at all is coming or going.
        if new and (holder := facts.get(name.partition(LEASE_SEPARATOR)[0])):
            row = rows[name] = replace(holder, name=name, parent=totals.parent, memory=totals.memory)
            row.promised_share = _percent(totals.part, new.card.part) or 0.0
            row.sessions, row.memory_used, row.last_failure = totals.sessions, totals.memory_used, totals.last_failure
            _add_work(
                row, old.slices.get(name) if old else None, totals, after.monotonic - before.monotonic, new.card.part
            )
    for row in reversed(rows.values()):  # Children first.
        if parent := rows.get(row.parent or ""):
            parent.sessions = _sum(parent.sessions, row.sessions)
            parent.memory_used = _sum(parent.memory_used, row.memory_used)
        if row.sessions is not None and not row.problem:
            row.state = "in-use" if row.sessions else "available"
        row.memory_utilization = _percent(row.memory_used, row.memory)
        row.utilization = _percent(row.measured_share, row.promised_share)
        if row.measured_share is not None and row.promised_share and (row.demand or 0) >= _ALWAYS_WORKING:
            row.offset = round(measures.deviation(100, row.promised_share / 100, row.measured_share), 3)
            row.shortfall = _percent(max(row.promised_share - row.measured_share, 0), row.promised_share)
    return list(rows.values())


def _add_work(row: Figures, old: Totals | None, new: Totals, between_samples: float, whole: float) -> None:
    """Totals, and if the earlier ones are known, rates."""
    row.bytes_in, row.bytes_out, row.calls = new.bytes_in, new.bytes_out, sum(count for _, count in new.latencies)
    row.failed_calls, row.memory_refusals = new.failed_calls, new.memory_refusals
    row.worker_failures = new.worker_failures
    row.busy_seconds, row.run_seconds = new.busy_microseconds / 1e6, new.active_seconds
    if old is None or old.id != new.id:
        if new.age > between_samples + 1:
            return
        old = Totals(new.id, active_seconds=0)
    if (seconds := new.age - old.age) <= 0:
        return

    def grown(key: str) -> Any:
        return None if getattr(new, key) is None else max(getattr(new, key) - (getattr(old, key) or 0), 0)

    earlier = dict(old.latencies)
    latencies = [(end, count - earlier.get(end, 0)) for end, count in new.latencies if count > earlier.get(end, 0)]
    calls = sum(count for _, count in latencies)
    row.bytes_in_per_second, row.bytes_out_per_second = grown("bytes_in") / seconds, grown("bytes_out") / seconds
    row.new_failed_calls, row.new_memory_refusals = grown("failed_calls"), grown("memory_refusals")
    row.new_worker_failures, row.calls_per_second = grown("worker_failures"), calls / seconds
    ranks = (percentile(latencies, part) for part in (0.5, 0.95, 0.99))
    row.latency_p50_seconds, row.latency_p95_seconds, row.latency_p99_seconds = ranks
    row.latency_mean_seconds = grown("call_microseconds") / 1e6 / calls if calls else None
    row.measured_share = _percent(grown("busy_microseconds") / 1e6, seconds * whole)
    if new.active_seconds is not None and old.active_seconds is not None:
        row.demand = _percent(min(grown("active_seconds"), seconds), seconds)


def _card(card: CardReport, slices: list[SliceFigures], before: Sample, after: Sample) -> CardFigures:
    own, states = [row for row in slices if row.parent is None], [row.state for row in slices]
    row = CardFigures(
        kind="card",
        card=card.name,
        promised_share=round(sum(row.promised_share for row in own), 3),
        slices={state: states.count(state) for state in ("available", "in-use", "unavailable")},
        **{key: getattr(card, key) for key in ("name", "driver", "state", "problem", "memory", "free_share")},
    )
    if new := after.totals.get(card.name):
        old = before.totals.get(card.name)
        _add_work(row, old.card if old else None, new.card, after.monotonic - before.monotonic, new.card.part)
        used = [*(row.memory_used for row in own), new.card.memory_used]
        row.utilization, row.memory_used = row.measured_share, None if None in used else sum(filter(None, used))
    if gauges := after.gauges.get(card.address or ""):
        row = replace(row, **{key: value for key, value in gauges._asdict().items() if value is not None})
    row.memory_utilization = _percent(row.memory_used, row.memory)
    _add_fluctuation(slices)
    row.offset = max((row.offset for row in slices if row.offset is not None), default=None)
    row.fluctuation = max(filter(None, (row.fluctuation for row in slices)), default=None)
    return row


def _add_fluctuation(slices: list[SliceFigures]) -> None:
    """Among equal slices that had work throughout."""
    equals = defaultdict(list)
    for row in slices:
        if row.offset is not None and row.latency_mean_seconds is not None:
            equals[row.parent, row.promised_share].append(row)
    for group in (group for group in equals.values() if len(group) > 1):
        for row in group:
            row.fluctuation = measures.fluctuation([equal.latency_mean_seconds or 0 for equal in group])


def _sum(own: int | None, more: int | None) -> int | None:
    return None if own is None else own + (more or 0)


def percentile(latencies: list[tuple[int, int]], part: float) -> float | None:
    """The upper end, in seconds, of the bucket that holds it."""
    total = sum(count for _, count in latencies)
    so_far = itertools.accumulate(count for _, count in latencies)
    return next((end / 1e6 for (end, _), seen in zip(latencies, so_far, strict=True) if seen >= part * total), None)


def _percent(part: float | None, whole: float | None) -> float | None:
    return round(100 * part / whole, 3) if part is not None and whole else None
