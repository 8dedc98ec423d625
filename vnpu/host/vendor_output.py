"""What the parsers of vendors' tools share. A layout that they do not know is an error, never an empty list."""

import re
from typing import NamedTuple

from vnpu.model.errors import NotReady

_QUOTED = 400


class Gauges(NamedTuple):
    utilization: float | None = None  # In percent.
    memory_used: int | None = None
    memory: int | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None


NO_GAUGES = Gauges()


def number_in(cell: str) -> float | None:
    """None for NA, [N/A], [Not Supported] and the like."""
    return float(cell) if re.fullmatch(r"\s*-?[0-9]+(\.[0-9]+)?\s*", cell) else None


def unknown_layout(command: str, output: str) -> NotReady:
    quoted = " / ".join(" ".join(line.split()) for line in output.splitlines() if line.strip(" +-=|"))[:_QUOTED]
    return NotReady(f"vnpu cannot read what `{command}` printed: {quoted!r}. If that is no error, please report it.")


def table_rows(output: str) -> list[list[str]]:
    """The words of each line of a boxed table, without its rules and bars. `1 / 2` becomes one word."""
    lines = (re.sub(r" */ *", "/", line.replace("|", " ")) for line in output.splitlines() if line.strip(" \t+-=|"))
    return [line.split() for line in lines]


def linked_pairs(command: str, output: str, prefix: str, fast: str) -> set[tuple[int, int]]:
    """From a topology matrix, the pairs of cards that have a link of their own, such as NVLink or HCCS."""
    rows = [line.split() for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines() if line.strip()]
    ids = [int(match[1]) for word in (rows or [[]])[0] if (match := re.fullmatch(f"{prefix}([0-9]+)", word))]
    matrix = {row[0]: row[1 : len(ids) + 1] for row in rows[1:]}
    if not ids or any(matrix.get(f"{prefix}{one}", [])[place : place + 1] != ["X"] for place, one in enumerate(ids)):
        raise unknown_layout(command, output)
    cells = ((one, other, link) for one in ids for other, link in zip(ids, matrix[f"{prefix}{one}"], strict=False))
    return {(one, other) for one, other, link in cells if re.fullmatch(fast, link)}
