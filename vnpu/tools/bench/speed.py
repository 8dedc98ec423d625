"""What a whole card costs its one tenant, beside ONNX Runtime on the same core."""

import functools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from vnpu.tools.bench.figures import Figure, interleaved, median_of
from vnpu.tools.bench.rig import Load, Rig, Setting, guest_images, rig_with, slice_of

_ROUND = 0.5
WHOLE_CARD = slice_of("a", 100, 1024)
_ECHO = "import os, sys\nping, pong = map(int, sys.argv[1:])\nwhile os.eventfd_read(ping): os.eventfd_write(pong, 1)"


def over_direct(rig: Rig, model: str, where: str, contender: Callable[[], float], seconds: float = _ROUND) -> Figure:
    baseline = functools.partial(rig.direct(model).rate, seconds)
    ratios = interleaved(contender, baseline, rig.setting.rounds(41))
    return median_of(f"{model} on a 100% slice, from {where}", "of direct", ratios)


def from_host(setting: Setting) -> Iterator[Figure]:
    for model in ("resnet50", "shufflenet"):
        with rig_with(setting, slices=[WHOLE_CARD]) as rig:
            yield over_direct(rig, model, "a host process", functools.partial(rig.on_slice("a", model).rate, _ROUND))


def from_container(setting: Setting) -> Iterator[Figure]:
    script = "cd /job; until [ -p answers ]; do sleep 0.1; done; python3 load.py resnet50.onnx < orders > answers"
    image = guest_images()["container_root"]
    container = {"name": "bench", "image": image, "volumes": ["./job:/job"], "slice": WHOLE_CARD}
    with rig_with(setting, containers=[container | {"command": ["sh", "-c", script]}]) as rig:
        for name in ("orders", "answers"):
            os.mkfifo(rig.job / name)
        with (rig.job / "orders").open("w") as orders, (rig.job / "answers").open() as answers:
            yield over_direct(rig, "resnet50", "a container", functools.partial(Load(orders, answers).rate, _ROUND))


def empty_call(setting: Setting) -> Iterator[Figure]:
    with rig_with(setting, slices=[WHOLE_CARD]) as rig:
        on_slice, direct = rig.on_slice("a", "empty"), rig.direct("empty")
        ping, pong = os.eventfd(0), os.eventfd(0)
        for descriptor in (ping, pong):
            rig.cleanup.callback(os.close, descriptor)
        rig.spawn({setting.cpu}, sys.executable, "-c", _ECHO, str(ping), str(pong), pass_fds=(ping, pong))
        rig.cleanup.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, setting.other_cpus)
        calls, floors = [], []

        def call() -> float:
            calls.append(1e6 / on_slice.rate(0.1))
            return calls[-1]

        def floor() -> float:
            floors.append(1e6 * _round_trip(ping, pong) + 1e6 / direct.rate(0.05))
            return floors[-1]

        ratios = interleaved(call, floor, setting.rounds(41))
    yield median_of("an empty call, over an eventfd round trip and a direct call", "times", ratios)
    yield median_of("an empty call", "µs", calls)
    yield median_of("an eventfd round trip and a direct call", "µs", floors)


def _round_trip(ping: int, pong: int, count: int = 1000) -> float:
    started = time.monotonic()
    for _ in range(count):
        os.eventfd_write(ping, 1)
        os.eventfd_read(pong)
    return (time.monotonic() - started) / count


def memory(setting: Setting) -> Iterator[Figure]:
    for model in ("empty", "resnet50"):
        with rig_with(setting, slices=[WHOLE_CARD]) as rig:
            loads = rig.on_slice("a", model), rig.direct(model)
            for load in loads:
                load.rate(_ROUND)
            worker = rig.status()["slices"]["a"]["worker_pid"]
            sandbox = _status_field(worker, "PPid")
            extra = (
                _status_field(worker, "VmRSS") + _status_field(sandbox, "VmRSS") - _status_field(loads[1].pid, "VmRSS")
            )
        yield median_of(f"a slice's resident memory beyond a direct process's, with {model}", "MiB", [extra / 1024])


def _status_field(pid: int, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
