"""Measures the emulated card with the ordinary commands. docs/benchmarks.md has the method and figures."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx

from benchmarks import placement
from vnpu.device.gate import cpu_seconds
from vnpu.host import daemons
from vnpu.host.machine import find_layout

ROUNDS, SECONDS = 21, 1.5
CPU = max(os.sched_getaffinity(0))
LOAD = Path(__file__).with_name("load.py")
MODEL = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"
Measure = Callable[[], float]


class Card:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.command = [sys.executable, "-m", "vnpu", "--state-dir", str(folder / "state")]

    def vnpu(self, *arguments: str) -> str:
        return subprocess.run([*self.command, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout

    def report(self, *arguments: str) -> Any:
        return json.loads(self.vnpu(*arguments, "--json"))


@contextlib.contextmanager
def card_with(**spec: object) -> Iterator[Card]:
    with tempfile.TemporaryDirectory() as folder:
        card, path = Card(Path(folder)), Path(folder, "spec.json")
        (card.folder / "job").mkdir()
        for file in (LOAD, MODEL):
            shutil.copy(file, card.folder / "job")
        path.write_text(json.dumps({"cards": [{"name": "npu0", "emulated": {"cpus": CPU, "memory": "4G"}}], **spec}))
        card.vnpu("apply", str(path))
        try:
            yield card
        finally:
            card.vnpu("delete", str(path))


@contextlib.contextmanager
def resident(prefix: list[str], where: str, seconds: float = SECONDS) -> Iterator[Callable[[], Measure]]:
    """A load that stays in memory. Calling it starts a round, and gives the function that awaits the result."""
    command = [*prefix, sys.executable, str(LOAD), where, str(MODEL), str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def start() -> Measure:
            assert process.stdin is not None and process.stdout is not None
            print(file=process.stdin, flush=True)
            results = process.stdout
            return lambda: float(results.readline())

        yield start


def compare(title: str, contender: Measure) -> None:
    """Each round is set against the mean of the baseline's rounds just before and just after it."""
    with resident(["taskset", "--cpu-list", str(CPU)], "direct") as baseline:
        contender()
        native, ratios = [baseline()()], []
        for _ in range(ROUNDS):
            rate = contender()
            native.append(baseline()())
            ratios.append(rate / statistics.mean(native[-2:]))
    low, middle, high = statistics.quantiles(ratios)
    print(f"{title}: {middle:.3f} of native (quartiles {low:.3f}-{high:.3f}; native {statistics.median(native):.1f}/s)")


def idle(title: str, pids: list[int]) -> None:
    before, started = sum(map(cpu_seconds, pids)), time.monotonic()
    time.sleep(10)
    print(f"{title}: {(sum(map(cpu_seconds, pids)) - before) / (time.monotonic() - started):.2%} of a core")


def from_host(share: int) -> None:
    with (
        card_with(slices=[{"name": "a", "share": share}]) as card,
        resident([*card.command, "exec", "a", "--"], "slice") as load,
    ):
        compare(f"ResNet-50, {share}% slice, host process", lambda: load()())


def from_guest(iommu: bool) -> None:
    built = json.loads(subprocess.check_output([sys.executable, "-m", "vnpu", "guest-image", "--json"]))
    vm = {key: built[key] for key in ("image", "kernel", "initrd", "cmdline")}
    vm |= {"name": "vnpu-bench", "iommu": iommu, "files": ["./job:/job"], "slices": [{"name": "a", "share": 100}]}
    with card_with(vms=[vm]) as card:

        def shell(script: str) -> str:
            return card.vnpu("guest-exec", "vnpu-bench", "--", "sh", "-c", script)

        load = f"python3 /job/load.py slice /job/{MODEL.name} {SECONDS}"
        shell(f"cd /tmp; mkfifo go rate; {load} 0<> go 1<> rate 2> errors &")
        wakeup = "interrupt" if iommu else "polling"
        compare(
            f"ResNet-50, 100% slice, guest, {wakeup}",
            lambda: float(shell("echo > /tmp/go; read -r rate < /tmp/rate; echo $rate")),
        )
        daemon, worker = card.report("card-info", "npu0"), card.report("slice-info", "a")["usage"]["worker_pid"]
        port = daemons.pid_of(find_layout(card.folder / "state").port_folder("a"))
        assert port is not None
        idle(
            f"Idle card, with a guest's session open ({wakeup})",
            [daemon["supervisor_pid"], daemon["scheduler_pid"], worker, port],
        )


def busy_together(shares: list[int]) -> None:
    names = [f"s{index}" for index in range(len(shares))]
    slices = [{"name": name, "share": share} for name, share in zip(names, shares, strict=True)]
    with card_with(slices=slices) as card, contextlib.ExitStack() as loads:
        starts = [loads.enter_context(resident([*card.command, "exec", name, "--"], "slice", 20)) for name in names]
        results = [start() for start in starts]
        time.sleep(8)  # The models load.
        workers = [row["usage"]["worker_pid"] for row in card.report("slice-list")]
        before, started = list(map(cpu_seconds, workers)), time.monotonic()
        time.sleep(10)
        got = [
            (cpu_seconds(pid) - was) / (time.monotonic() - started) for pid, was in zip(workers, before, strict=True)
        ]
        for result in results:
            result()
    print(f"Card time at {'/'.join(map(str, shares))}: {', '.join(f'{part:.1%}' for part in got)}")


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parts = sys.argv[1:] or ["host", "shares", "guest", "placement"]
    if "host" in parts:
        from_host(100)
    if "shares" in parts:
        from_host(25)
        busy_together([25, 25, 50])
    if "guest" in parts:
        from_guest(iommu=True)
        from_guest(iommu=False)
    if "placement" in parts:
        placement.main()
