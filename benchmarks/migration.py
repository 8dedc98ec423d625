"""Measures how long a guest's program waits during a live migration, between two hosts made of namespaces."""

import re
import time
from pathlib import Path
from typing import Any

import yaml

from tests.support import workloads
from tests.support.hosts import two_hosts
from vnpu.linux.machine import find_layout
from vnpu.tools.bench.figures import median_of
from vnpu.tools.images import ensure
from vnpu.types import vm_files

ROUNDS = 3
_TICK = b"~"
# A guest's clock stands still while it is paused, so the host times the ticks on its serial port.
_PROGRAM = f"""
import sys, time, numpy as np
from vnpu.runtime import InferenceSession
started = time.monotonic()
session, feed = InferenceSession("/job/classifier.onnx"), {{"image": np.load("/job/image.npy")}}
print(time.monotonic() - started, flush=True)
while sys.argv[1:]:
    session.run(None, feed)
    with open("/dev/ttyS0", "wb") as port:
        port.write({_TICK!r})
    time.sleep(0.02)
"""


def main() -> None:
    with two_hosts() as hosts:
        job = workloads.write_job(hosts[0].folder / "job")
        (job / "ticks.py").write_text(_PROGRAM)
        _apply(hosts[0], job)
        load = float(hosts[0].run("guest-exec", "vm", "--", "python3", "/job/ticks.py").stdout)
        start = "python3 /job/ticks.py on > /dev/null 2>&1 & echo $!"
        program = hosts[0].run("guest-exec", "vm", "--", "sh", "-c", start).stdout.strip()
        trips = [(hosts, hosts[::-1])[number % 2] for number in range(2 * ROUNDS)]
        gaps = [_longest_gap(*trip) for trip in trips[:ROUNDS]]
        home = trips[ROUNDS][0]
        home.run("guest-exec", "vm", "--", "sh", "-c", f"kill {program}")
        home.run("detach-slice", "vm", "a")
        pauses = [_pause_without_slice(*trip) for trip in trips[ROUNDS:]]
    gap, pause = median_of("gap", "s", gaps), median_of("pause", "s", pauses)
    print(f"longest gap between calls: {gap.value / (pause.value + load):.1f} times the baseline")
    print(f"gap {gap.value:.2f} s; libvirt's pause with no slice {pause.value:.2f} s; one load {load:.2f} s")


def _apply(host: Any, job: Path) -> None:
    images = ensure(find_layout().cache, print)
    vm = workloads.vm(images, "vm", slices=[{"name": "a", "share": 40}], files=[f"{job}:/job"])
    (host.folder / "spec.yaml").write_text(yaml.safe_dump({"name": "bench", "vms": [vm]}))
    host.run("apply", host.folder / "spec.yaml")


def _ticks(host: Any) -> int:
    logs = host.folder.glob(f"own/var/lib/libvirt/images/*/{vm_files.CONSOLE_LOG}")
    try:
        return sum(log.read_bytes().count(_TICK) for log in logs)
    except FileNotFoundError:  # The VM has left.
        return 0


def _longest_gap(source: Any, destination: Any) -> float:
    def await_tick(host: Any) -> float:
        count, deadline = _ticks(host), time.monotonic() + 300
        while _ticks(host) <= count:
            if time.monotonic() > deadline:
                raise SystemExit(f"The guest's program makes no calls on {host.name}.")
            time.sleep(0.01)
        return time.monotonic()

    last, count = await_tick(source), _ticks(source)
    with source.start("vnpu", "migrate", "vm", destination.uri, "--live", "--copy-storage") as command:
        while command.poll() is None and not _ticks(destination):
            if (now := _ticks(source)) > count:
                last, count = time.monotonic(), now
            time.sleep(0.01)
        if command.poll():
            raise SystemExit(command.stderr.read())
        return (time.monotonic() if _ticks(destination) else await_tick(destination)) - last


def _pause_without_slice(source: Any, destination: Any) -> float:
    """By libvirt's own account, which leaves out what vnpu adds."""
    source.run("migrate", "vm", destination.uri, "--live", "--copy-storage")
    report = destination.call("virsh", "domjobinfo", "vm", "--completed").stdout
    (milliseconds,) = re.findall(r"Total downtime: *(\d+)", report)
    return int(milliseconds) / 1000


if __name__ == "__main__":
    main()
