"""What the readers of vendors' software share. A layout that they do not know is an error, never an empty list."""

from typing import NamedTuple

from vnpu.types.errors import NotReady

_QUOTED = 400


class Gauges(NamedTuple):
    utilization: float | None = None  # In percent.
    memory_used: int | None = None
    memory: int | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None


def unknown_layout(command: str, output: str) -> NotReady:
    quoted = " / ".join(" ".join(line.split()) for line in output.splitlines() if line.strip(" +-=|"))[:_QUOTED]
    return NotReady(f"vnpu cannot read what `{command}` printed: {quoted!r}. If that is no error, please report it.")
