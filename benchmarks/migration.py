"""Measures how long a guest's program waits during a live migration, between two hosts made of namespaces."""

import contextlib
import itertools
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from tests.support import workloads
from tests.support.hosts import two_hosts
from vnpu.linux.machine import find_layout
from vnpu.tools.bench.figures import median_of
from vnpu.tools.images import ensure
from vnpu.types import vm_files

ROUNDS = 5
_REST = 0.02
_IMAGES = "own/var/lib/libvirt/images"
# A guest's clock stands still while it is paused, so the host times the ticks on its serial port.
_PROGRAM = f"""
import itertools, sys, time, numpy as np
from vnpu.runtime import InferenceSession
if "bare" not in sys.argv:
    feed, started = {{"image": np.load("/job/image.npy")}}, time.monotonic()
    session = InferenceSession("/job/classifier.onnx")
    print(time.monotonic() - started, flush=True)
port = open("/dev/ttyS0", "wb", buffering=0)
while sys.argv[1:]:
    "bare" in sys.argv or session.run(None, feed)
    port.write(b"~")
    time.sleep({_REST})
"""


def main() -> None:
    with two_hosts() as hosts:
        job = workloads.write_job(hosts[0].folder / "job")
        (job / "ticks.py").write_text(_PROGRAM)
        _apply(hosts[0], job)
        loads, reloads = zip(*(_loads(hosts[0]) for _ in range(ROUNDS)), strict=True)
        trips = itertools.cycle((hosts, hosts[::-1]))
        with _ticking(hosts, "calls"):
            moves = [
                _longest_gap(source, there, "vnpu", "migrate", "vm", there.uri, "--live", "--copy-storage")
                for source, there in itertools.islice(trips, ROUNDS)
            ]
        home, other = hosts[ROUNDS % 2], hosts[1 - ROUNDS % 2]
        home.run("detach-slice", "vm", "a")
        subprocess.run(["cp", "--archive", *(home.folder / _IMAGES).glob("vnpu-*"), other.folder / _IMAGES], check=True)
        with _ticking(hosts, "bare"):
            plain = [_plain_pause(*trip) for trip in itertools.islice(trips, ROUNDS)]
    gaps, lengths = zip(*moves, strict=True)
    pauses, reported = zip(*plain, strict=True)
    gap, load, pause, own, length = (median_of("", "s", row).value for row in (gaps, loads, pauses, reported, lengths))
    print(f"longest gap between calls: {gap / (pause + load):.1f} times the baseline")
    print(f"gap {gap:.2f} s ({min(gaps):.2f} to {max(gaps):.2f}), in a migration of {length:.1f} s")
    print(f"plain virsh pauses the VM for {pause:.2f} s, of which libvirt reports {own:.2f}")
    print(f"one load takes {load:.2f} s, and {median_of('', 's', reloads).value:.2f} s once a worker runs")


def _apply(host: Any, job: Path) -> None:
    images = ensure(find_layout().cache, print)
    vm = workloads.vm(images, "vm", slices=[{"name": "a", "share": 40}], files=[f"{job}:/job"])
    (host.folder / "spec.yaml").write_text(yaml.safe_dump({"name": "bench", "vms": [vm]}))
    host.run("apply", host.folder / "spec.yaml")


def _in_guest(host: Any, script: str) -> str:
    return str(host.run("guest-exec", "vm", "--", "sh", "-c", script).stdout)


def _loads(host: Any) -> tuple[float, float]:
    """On a slice that has no worker yet, as at a destination, and on one that has."""
    _in_guest(host, "vnpu slice-create new --card a --share 100")
    first, second = (float(_in_guest(host, "vnpu exec new -- python3 /job/ticks.py")) for _ in range(2))
    _in_guest(host, "vnpu slice-delete new")
    return first, second


@contextlib.contextmanager
def _ticking(hosts: Any, what: str) -> Iterator[None]:
    def home() -> Any:
        return next(host for host in hosts if host.call("virsh", "list", "--name").stdout.strip())

    program = _in_guest(home(), f"python3 /job/ticks.py {what} > /dev/null 2>&1 & echo $!; sleep 8")
    yield
    _in_guest(home(), f"kill {program}")


def _longest_gap(source: Any, destination: Any, *command: str) -> tuple[float, float]:
    """And how long the command took."""
    (folder,) = source.vm_files()
    logs = [host.folder / _IMAGES / folder / vm_files.CONSOLE_LOG for host in (source, destination)]
    sizes, started = list(map(_size, logs)), time.monotonic()
    ticks = [started]

    def look() -> None:
        before, sizes[:] = list(sizes), map(_size, logs)
        if any(now > then for then, now in zip(before, sizes, strict=True)):
            ticks.append(time.monotonic())
        time.sleep(0.005)

    with source.start(*command) as process:
        while process.poll() is None:
            look()
        if process.returncode:
            raise SystemExit(process.stderr.read())
    ended = time.monotonic()
    while ticks[-1] < ended + 3:
        if time.monotonic() > ticks[-1] + 300:
            raise SystemExit(f"The guest's program makes no calls on {destination.name}.")
        look()
    return max(later - earlier for earlier, later in itertools.pairwise(ticks)), ended - started


def _plain_pause(source: Any, destination: Any) -> tuple[float, float]:
    """As the guest's program has it, and by libvirt's own account."""
    command = "virsh", "migrate", "--live", "--copy-storage-inc", "vm", destination.uri
    gap, _ = _longest_gap(source, destination, *command)
    report = destination.call("virsh", "domjobinfo", "vm", "--completed").stdout
    (milliseconds,) = re.findall(r"Total downtime: *(\d+)", report)
    return gap - _REST, int(milliseconds) / 1000


def _size(log: Path) -> int:
    try:
        return log.stat().st_size
    except FileNotFoundError:
        return 0


if __name__ == "__main__":
    main()
