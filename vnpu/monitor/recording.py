"""Having a card record a slice's work for a while, and reading what was written.

A worker parses tenants' models, so what it wrote is bounded in size and taken only in the expected shape.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vnpu.card.tracer import CALLS, TURNS
from vnpu.linux import signals
from vnpu.wire import control
from vnpu.wire.documents import Document

_MOST_BYTES = 64 << 20
_TIMEOUT = 10.0  # For a worker that is in a long call, or is waiting for its turn.


class Request(NamedTuple):
    op: str
    session: int
    times: tuple[int, ...]  # In nanoseconds: rung for, taken up, received, answered, sent.
    bytes_in: int
    bytes_out: int
    failed: bool


class Operator(NamedTuple):
    name: str
    type: str
    start: int
    duration: int
    input_bytes: int
    weight_bytes: int
    output_bytes: int


class Recording(NamedTuple):
    requests: list[Request]
    turns: list[tuple[str, int, int]]  # A state, its start and its end.
    operators: list[Operator]
    is_whole: bool


def record(card_folder: Path, name: str, seconds: float, operators: bool) -> tuple[int, int, dict[str, Recording]]:
    """When it began and ended, and a recording of the slice and of each that is cut from it. Ctrl-C ends it early."""

    def step(which: str, **more: Any) -> dict[str, Path]:
        folders = control.call(card_folder, "profile", name=name, step=which, **more)["folders"]
        return {member: Path(folder) for member, folder in folders.items()}

    began = time.monotonic_ns()
    step("start", seconds=seconds, operators=operators)
    try:
        with signals.until_interrupted():
            time.sleep(seconds)
        ended, folders = time.monotonic_ns(), step("end")
        deadline = time.monotonic() + _TIMEOUT
        while time.monotonic() < deadline and not all(map(_is_closed, folders.values())):
            time.sleep(0.02)
        return began, ended, {member: _read(folder, ended) for member, folder in folders.items()}
    finally:
        with signals.deferred():
            step("clear")


def _bytes_of(file: Path) -> bytes:
    try:
        with open(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as opened:
            return opened.read(_MOST_BYTES) or b""
    except OSError:
        return b""


def _is_closed(folder: Path) -> bool:
    return all(not (folder / name).exists() or b'"done"' in _bytes_of(folder / name)[-100:] for name in (CALLS, TURNS))


def _parsed(data: bytes, kind: type) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(data), kind):
            return value
    return kind()


def _read(folder: Path, ended: int) -> Recording:
    calls, turns = ([_parsed(line, dict) for line in _bytes_of(folder / name).splitlines()] for name in (CALLS, TURNS))
    requests, operators = [], list[Operator]()
    for line in calls:
        with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
            if "operators" in line:
                operators += _operators(_bytes_of(folder / Path(line["operators"]).name), int(line["started"]))
            else:
                times, (received, sent) = tuple(int(line["times"][n]) for n in range(5)), map(int, line["bytes"])
                requests.append(
                    Request(str(line["op"]), int(line["session"]), times, received, sent, bool(line["failed"]))
                )
    changes = [
        (str(line["state"]), line["time"]) for line in turns if isinstance(line.get("time"), int) and "state" in line
    ]
    ends = [*(moment for _, moment in changes[1:]), ended]
    spans = [(state, start, end) for (state, start), end in zip(changes, ends, strict=False) if state != "idle"]
    is_whole = _is_closed(folder) and not any(line.get("cut_short") for line in (*calls, *turns))
    return Recording(requests, spans, operators, is_whole)


def _operators(profile: bytes, started: int) -> Iterator[Operator]:
    """From the file of ONNX Runtime's profiler, whose times are microseconds."""
    event: Document
    for event in _parsed(profile.decode(errors="replace").encode(), list):
        if isinstance(event, dict) and event.get("cat") == "Node" and str(event["name"]).endswith("_kernel_time"):
            about = dict(event["args"])
            sizes = (int(about.get(key, 0)) for key in ("activation_size", "parameter_size", "output_size"))
            name, start = event["name"].removesuffix("_kernel_time")[:200], started + int(event["ts"]) * 1000
            yield Operator(name, str(about["op_name"])[:80], start, int(event["dur"]) * 1000, *sizes)
