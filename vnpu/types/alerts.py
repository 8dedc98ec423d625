"""The rules that raise alerts, and who is told."""

from collections.abc import Callable, Mapping
from dataclasses import field
from fnmatch import fnmatchcase
from typing import Any

from vnpu.types.frozen import frozen

# The numbers in a row of `vnpu top --json` that a rule can watch.
FIGURES = (
    *("utilization", "promised_share", "measured_share", "demand", "shortfall", "offset", "fluctuation"),
    *("memory_used", "memory_utilization", "calls_per_second", "bytes_in_per_second", "bytes_out_per_second"),
    *("latency_p50_seconds", "latency_p95_seconds", "latency_p99_seconds", "sessions", "run_seconds"),
    *("new_failed_calls", "new_memory_refusals", "new_worker_failures", "temperature_celsius", "power_watts"),
)
# Public: it is given such a row, and returns what is wrong, or None.
Check = Callable[[dict[str, Any]], str | None]


def matches(patterns: Mapping[str, str], facts: Mapping[str, Any]) -> bool:
    return all(facts.get(key) is not None and fnmatchcase(facts[key], pattern) for key, pattern in patterns.items())


@frozen
class AlertRule:
    name: str
    figure: str | None = None
    above: float | None = None
    below: float | None = None
    check: Check | None = None
    lasting: float = 0  # Seconds.
    match: Mapping[str, str] = field(default_factory=dict)  # Patterns for kind, card, slice and owner.
    enabled: bool = True


@frozen
class Receiver:
    command: tuple[str, ...] = ()
    webhook: str | None = None
    match: Mapping[str, str] = field(default_factory=dict)  # The same, and for alert.


_SLICES = {"kind": "slice"}
BUILT_IN = {
    rule.name: rule
    for rule in (
        AlertRule("unavailable", check=lambda row: row["problem"], lasting=1),  # A look may fall within a delete.
        AlertRule("worker-failed", "new_worker_failures", above=0, match=_SLICES),
        AlertRule("out-of-memory", "new_memory_refusals", above=0, match=_SLICES),
        AlertRule("under-served", "shortfall", above=20, lasting=60, match=_SLICES),
        AlertRule("too-hot", "temperature_celsius", above=90),
    )
}
