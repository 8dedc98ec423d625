"""Figures as the table of `vnpu top`."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from vnpu.cli.printing import cell, table_lines
from vnpu.monitor.figures import Figures, Period
from vnpu.types.codec import to_plain


def size(count: float) -> str:
    power = min(max((int(count).bit_length() - 1) // 10, 0), 4)
    return f"{count / 1024**power:.{1 if power else 0}f}{'BKMGT'[power]}"


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.1f}h"
    return f"{seconds:.1f}s" if seconds >= 1 else f"{seconds * 1e3:.{1 if seconds >= 0.001 else 2}f}ms"


_PERCENT = "{:.1f}%".format
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "State": ("state", str),
    "Promised": ("promised_share", _PERCENT),
    "Measured": ("measured_share", _PERCENT),
    "Util": ("utilization", "{:.0f}%".format),
    "Used": ("memory_used", size),
    "Memory": ("memory", size),
    "Calls/s": ("calls_per_second", "{:.1f}".format),
    "P50": ("latency_p50_seconds", duration),
    "P99": ("latency_p99_seconds", duration),
    "In/s": ("bytes_in_per_second", size),
    "Out/s": ("bytes_out_per_second", size),
    "Run": ("run_seconds", duration),
    "Offset": ("offset", "{:.1f}".format),
    "Fluct": ("fluctuation", "{:.2f}".format),
    "Owner": ("owner", lambda owner: cell("owner", owner)),
}


def lines(period: Period) -> list[str]:
    host, children = period.host, defaultdict(list)
    for own in period.slices:
        children[own.card, own.parent].append(own)

    def branch(row: Figures, twig: str, indent: str) -> Iterator[list[str]]:
        known = to_plain(row)
        heat = f" {known['temperature_celsius']:g}°C" if "temperature_celsius" in known else ""
        cells = ("-" if known.get(key) is None else shown(known[key]) for key, shown in _COLUMNS.values())
        yield [twig + cell("name", row.name) + heat, *cells]
        below = children[row.card, row.name if row.kind == "slice" else None]
        for child in below:
            is_last = child is below[-1]
            yield from branch(child, indent + ("└─ " if is_last else "├─ "), indent + ("   " if is_last else "│  "))

    names = {card.name for card in period.cards}
    roots = [*period.cards, *(row for row in period.slices if row.card not in names)]
    cpu = "-" if host.cpu_utilization is None else _PERCENT(host.cpu_utilization)
    clock = time.strftime("%H:%M:%S", time.localtime(period.time))
    head = f"{clock}   host CPU {cpu}   memory {size(host.memory_used)} of {size(host.memory)}"
    lines = [line for row in roots for line in branch(row, "", "")]
    return [head, "", *table_lines([["Name", *_COLUMNS], *lines], "  ")]
