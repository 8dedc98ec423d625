"""Asking vendors' software. Every question passes through here, so that `vnpu report` can record the answers."""

import functools
import json
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from vnpu.types.codec import from_plain
from vnpu.types.errors import NotReady, VnpuError

T = TypeVar("T")
P = ParamSpec("P")
_QUOTED = 400


class Gauges(NamedTuple):
    utilization: float | None = None  # In percent.
    memory_used: int | None = None
    memory: int | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None


@dataclass
class Tape:
    """By question, each {"value": ...} or {"error": ...}."""

    answers: dict[str, dict[str, Any]] = field(default_factory=dict)
    is_playing: bool = False


tape: Tape | None = None


def question(ask: Callable[P, T]) -> Callable[P, T]:
    """For a function that only reads, and whose result is plain data."""

    @functools.wraps(ask)
    def asked(*arguments: P.args, **options: P.kwargs) -> T:
        if tape is None:
            return ask(*arguments, **options)
        key = " ".join([f"{ask.__module__.rpartition('.')[2]}.{ask.__name__}", *map(str, arguments)])
        if not tape.is_playing:
            try:
                tape.answers[key] = {"value": json.loads(json.dumps(ask(*arguments, **options)))}
            except VnpuError as error:
                tape.answers[key] = {"error": str(error)}
        answer = tape.answers.get(key, {"error": f"The report has no answer to `{key}`. Make it anew with this vnpu."})
        if "error" in answer:
            raise NotReady(answer["error"])
        return cast(T, from_plain(typing.get_type_hints(ask)["return"], answer["value"]))

    return asked


def unreadable(command: str, output: str) -> NotReady:
    """A layout that is not known is an error, never an empty list. Tools refuse in prose, with any exit status."""
    lines = [" ".join(line.split()) for line in output.splitlines() if line.strip(" \t+-=|")]
    if "|" not in output and 0 < len(lines) <= 3:
        return NotReady(f"`{command}` says: {' '.join(lines)[:_QUOTED].rstrip('.')}.")
    quoted = " / ".join(lines)[:_QUOTED]
    return NotReady(f"vnpu cannot read what `{command}` printed: {quoted!r}. Please send us the file of `vnpu report`.")
