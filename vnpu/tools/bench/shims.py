"""Unmodified programs on a real device, each beside itself with no shim."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vnpu.linux import tools
from vnpu.tools.bench.figures import Figure, interleaved, median_of, p99
from vnpu.tools.bench.rig import CARD, Load, Rig, Setting, rig_with, slice_of
from vnpu.types.errors import BadInput, NotReady, VnpuError
from vnpu.types.units import MIB

_LIBRARIES = {"opencl": "pyopencl", "cuda": "torch"}
_SHORT, _USUAL, _LONG = 0.0002, 0.001, 0.010  # Seconds that a kernel takes.
_REQUEST = 0.010  # And that a request of several takes.
# hashcat's own benchmark lasts milliseconds on a CPU, so it searches in vain for some seconds instead.
# With kernels much shorter than these 3 ms, its speed varies threefold from run to run, even with no shim.
_SEARCH = ("-m0", "-a3", "0" * 32, "?a" * 8, "-O", "-n512", "-u1024", "--runtime=6", "--force")
_STATUS_ALONE = ("--status", "--machine-readable", "--potfile-disable", "--restore-disable", "--logfile-disable")
# What each is run with, and where it prints its speed.
_PROGRAMS = {
    "clpeak": (("--compute-sp",), r"float16\s*: ([0-9.]+)"),
    "hashcat": ((*_SEARCH, *_STATUS_ALONE), r"SPEED\t([0-9]+)\t1000"),
}


class _Bench:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self._platform, _, self._index = rig.setting.platform.partition(":")
        self._python = _python_with(_LIBRARIES[self._platform])
        self._sizes: dict[float, int] = {}

    @cached_property
    def direct(self) -> Load:
        return self.load()

    def load(self, on_slice: str | None = None, batch: int = 1) -> Load:
        """Returns once it has run such a batch."""
        command = (self._python, str(Path(__file__).with_name("device_load.py")), self._platform, self._index)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.rig.spawn(os.sched_getaffinity(0), *self.prefix(on_slice), *command, **pipes)
        assert process.stdin is not None and process.stdout is not None
        load = Load(process.stdin, process.stdout)
        self.run(load, 0.05, {"size": 1, "batch": batch})
        return load

    def prefix(self, on_slice: str | None) -> list[str]:
        return [*self.rig.command, "exec", on_slice, "--"] if on_slice else []

    def kernels(self, length: float) -> dict[str, int]:
        """An order for kernels that take about that long on this device."""
        if length not in self._sizes:
            size = 100
            for _ in range(5):
                size = max(round(size * length * self.rate(self.direct, 0.3, {"size": size, "batch": 10})), 1)
            self._sizes[length] = size
        return {"size": self._sizes[length], "batch": max(round(_REQUEST / length), 1)}

    def run(self, load: Load, seconds: float, order: dict[str, Any]) -> Any:
        load.start(seconds, **order)
        return load.result()

    def rate(self, load: Load, seconds: float, order: dict[str, int]) -> float:
        return float(self.run(load, seconds, order)["rate"])

    def capacity(self, order: dict[str, int]) -> float:
        """The rate with no shim, in long batches. After each, the device idles, which no slice is charged for."""
        return self.rate(self.direct, 1, order | {"batch": 25 * order["batch"]})

    def divide(self, first: float, second: float, policy: str = "fixed", priority: str = "normal") -> None:
        self.rig.vnpu("card-set", CARD, "--policy", policy)
        self.rig.vnpu("slice-resize", "a", "--share", "0.1")
        self.rig.vnpu("slice-resize", "b", "--share", str(second))
        self.rig.vnpu("slice-resize", "a", "--share", str(first), "--priority", priority)


def _python_with(library: str) -> str:
    for python in (sys.executable, "/usr/bin/python3"):
        if tools.run(python, "-c", f"import {library}", check=False).returncode == 0:
            return python
    raise NotReady(f"This measure runs a program that needs {library}. Install that for {sys.executable}.")


@contextlib.contextmanager
def _rig(setting: Setting, *slices: dict[str, object]) -> Iterator[Rig]:
    if setting.platform.partition(":")[0] not in _LIBRARIES:
        raise BadInput(f"There are programs to measure only {' and '.join(_LIBRARIES)} with. Choose such a --platform.")
    with rig_with(setting, cards=[{"name": CARD, "platform": setting.platform}], slices=list(slices)) as rig:
        yield rig


def _two_slices(setting: Setting) -> contextlib.AbstractContextManager[Rig]:
    return _rig(setting, slice_of("a", 50, 1024), slice_of("b", 50, 1024))


def speed(setting: Setting) -> Iterator[Figure]:
    with _rig(setting, slice_of("a", 100, 2048)) as rig:
        bench = _Bench(rig)
        loads = bench.load("a"), bench.direct
        for length in (_USUAL, _SHORT):
            own, direct = (partial(bench.rate, load, 1, bench.kernels(length)) for load in loads)
            yield median_of(
                f"kernels of {length * 1000:g} ms, over no shim", "x", interleaved(own, direct, setting.rounds(15))
            )
        for name in _PROGRAMS if setting.platform.startswith("opencl") else ():
            own, direct = (partial(_speed_of, name, bench.prefix(on_slice)) for on_slice in ("a", None))
            yield median_of(f"{name}, over no shim", "x", interleaved(own, direct, setting.rounds(5)))


def _speed_of(name: str, prefix: list[str]) -> float:
    options, pattern = _PROGRAMS[name]
    done = tools.run(*prefix, tools.require(name), *options, check=False)  # hashcat fails to find it.
    if (found := re.search(pattern, done.stdout)) is None:
        raise VnpuError(f"{name} printed no speed: {tools.last_lines(done.stdout + done.stderr)}")
    return float(found[1])


def shares(setting: Setting) -> Iterator[Figure]:
    with _two_slices(setting) as rig:
        bench = _Bench(rig)
        loads = bench.load("a"), bench.load("b")
        for small, lengths in (
            (25, (_USUAL, _USUAL)),
            (10, (_USUAL, _USUAL)),
            (25, (_LONG, _SHORT)),
            (25, (_SHORT, _LONG)),
        ):
            bench.divide(small, 100 - small)
            orders, rounds = [bench.kernels(length) for length in lengths], []
            for _ in range(setting.rounds(7)):
                before = list(map(bench.capacity, orders))
                for load, order in zip(loads, orders, strict=True):
                    load.start(4, **order)
                rates = [load.result()["rate"] for load in loads]
                alone = [(rate + bench.capacity(order)) / 2 for rate, order in zip(before, orders, strict=True)]
                rounds.append([100 * rate / whole for rate, whole in zip(rates, alone, strict=True)])
            title = f"{small}/{100 - small}, with kernels of {lengths[0] * 1000:g} and {lengths[1] * 1000:g} ms"
            for share, got in zip((small, 100 - small), zip(*rounds, strict=True), strict=True):
                yield median_of(f"{title}: error of the {share}", "points", [own - share for own in got])
            yield median_of(
                f"{title}: error of the split", "points", [100 * got[0] / sum(got) - small for got in rounds]
            )
        bench.divide(30, 70)
        capped, direct = (
            partial(bench.rate, loads[0], 4, bench.kernels(_USUAL)),
            partial(bench.capacity, bench.kernels(_USUAL)),
        )
        yield median_of("a 30% slice alone, over no shim", "x", interleaved(capped, direct, setting.rounds(7)))


def priority(setting: Setting) -> Iterator[Figure]:
    """The high priority asks for a fifth of the device, as in XSched's paper."""
    with _two_slices(setting) as rig:
        bench = _Bench(rig)
        high, busy = bench.load("a"), bench.load("b")
        bench.divide(50, 50, "weighted", "high")
        flat_out, requests = bench.kernels(_USUAL), bench.kernels(_USUAL) | {"period": 5 * _REQUEST}
        alone: list[float] = []
        beside: list[float] = []
        for _ in range(setting.rounds(10)):
            alone += bench.run(bench.direct, 5, requests)["latencies"]
            busy.start(5.5, **flat_out)
            beside += bench.run(high, 5, requests)["latencies"]
            busy.result()
        for name, of in (("P99", p99), ("median", statistics.median)):
            yield Figure(
                f"high priority's {name} beside a busy slice, over alone",
                "x",
                of(beside) / of(alone),
                None,
                len(beside),
            )


def memory(setting: Setting) -> Iterator[Figure]:
    with _two_slices(setting) as rig:
        bench = _Bench(rig)
        loads = [bench.load("a", batch=0) for _ in range(4)]
        for load in loads:
            load.start(0, fill=MIB)
        held = sum(load.result()["held"] for load in loads)
        yield Figure("memory past the cap, with four processes racing", "bytes", max(held - 1024 * MIB, 0), None, 1)
        yield Figure("memory that they got, over the cap", "x", held / (1024 * MIB), None, 1)
