"""What a workload says, and starting several together. docs/certifying.md describes it for their authors."""

import contextlib
import json
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from vnpu.linux import tools
from vnpu.tools.conformance.processes import Output, Process
from vnpu.types.errors import VnpuError

_PAUSE = 0.05
_LONGEST_REASON = 600


class Unsupported(Exception):
    """The workload cannot run this model or phase, and says why."""


class Count(NamedTuple):
    samples: float
    seconds: float
    waited: bool  # For the others to be ready.


def run_together(processes: Sequence[Process], seconds: float, timeout: float) -> list[Count]:
    """Those that say they are ready start at one moment, so that none is measured while another loads its model."""
    deadline = time.monotonic() + seconds + timeout
    first = [_await(process, ("ready", "samples"), deadline) for process in processes]
    for process in processes:
        process.release()
    if all("ready" in said for said in first):
        time.sleep(seconds)  # Asking a guest takes time from its workloads.
    last = [_await(process, ("samples",), deadline) for process in processes]
    return [count_of(said, waited="ready" in before) for before, said in zip(first, last, strict=True)]


def said_in(printed: str) -> dict[str, Any]:
    """The JSON objects that start a line, merged. A workload may print anything else among them."""
    said: dict[str, Any] = {}
    for start in re.finditer(r"^\{", printed, re.MULTILINE):
        with contextlib.suppress(ValueError, RecursionError):
            said |= json.JSONDecoder().raw_decode(printed, start.start())[0]
    return said


def count_of(said: dict[str, Any], waited: bool = False) -> Count:
    figures: list[Any] = [said.get("samples"), said.get("seconds")]
    if not all(
        type(figure) in (int, float) and 1e-9 < figure < 1e18 for figure in figures
    ):  # So that no ratio overflows.
        given = plain("samples {!r} and seconds {!r}".format(*figures))
        raise VnpuError(f"The workload gave {given}. Both must be numbers above 0.")
    return Count(said["samples"], said["seconds"], waited)


def plain(text: object) -> str:
    """A workload's words on one short line, without the control codes that could drive a terminal."""
    return "".join(filter(str.isprintable, " ".join(str(text).split())))[:_LONGEST_REASON]


def _await(process: Process, keys: Sequence[str], deadline: float) -> dict[str, Any]:
    while True:
        output = process.output()
        said = said_in(output.printed)
        if "unsupported" in said:
            raise Unsupported(plain(said["unsupported"]))
        if any(key in said for key in keys):
            return said
        if output.status:
            raise VnpuError(f"The workload ended with status {plain(output.status)} and no figures: {_why(output)}")
        if time.monotonic() > deadline:
            raise VnpuError("The workload gave no figures in time. Check that it flushes them, or raise --timeout.")
        time.sleep(_PAUSE)


def _why(output: Output) -> str:
    return plain(tools.last_lines(output.errors or output.printed, 1))
