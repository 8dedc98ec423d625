"""Measures `vnpu domxml` against virt-install, and the planner against that command's start-up."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vnpu.drivers import DRIVERS
from vnpu.linux.machine import default_uri, find_layout
from vnpu.planner import plan_apply
from vnpu.types.host import Host, Hypervisor
from vnpu.types.spec import CardSpec, SliceSpec, Spec, VmSpec
from vnpu.types.topology import Cache, Node, Topology

ROUNDS = 15
NODES, CORES, CARDS = 8, 32, 16  # With two threads in a core, 512 CPUs.


def medians(*contenders: Callable[[], object]) -> list[float]:
    """Seconds. The contenders take turns, after a round that warms the caches."""

    def timed(contender: Callable[[], object]) -> float:
        started = time.perf_counter()
        contender()
        return time.perf_counter() - started

    rounds = [list(map(timed, contenders)) for _ in range(ROUNDS + 1)][1:]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def process(*command: str | Path) -> Callable[[], object]:
    return lambda: subprocess.run(command, check=True, capture_output=True)


def large_host(folder: Path) -> Host:
    total = NODES * CORES
    cores = tuple((core, core + total) for core in range(total))
    homes = [tuple(sorted(cpu for core in cores[n * CORES : (n + 1) * CORES] for cpu in core)) for n in range(NODES)]
    nodes = tuple(Node(number, cpus, 256 << 30) for number, cpus in enumerate(homes))
    topology = Topology("x86_64", cores, nodes, caches=tuple(Cache(3, 64 << 20, cpus) for cpus in homes))
    host = Host(find_layout(folder), DRIVERS, topology, (), {}, Hypervisor(default_uri(), True, (0, 0)))
    cards = [CardSpec(f"npu{n}", cores[n * total // CARDS], 64 << 30, max_instances=1000) for n in range(CARDS)]
    return applied(host, Spec(cards=tuple(cards)))


def applied(host: Host, spec: Spec) -> Host:
    return replace(
        host, resources=host.resources | {resource.key: resource for resource in plan_apply(host, spec).create}
    )


def planning(host: Host, count: int) -> tuple[Callable[[], object], Callable[[], object]]:
    """Choosing cards for that many new slices, and placing one VM where that many exist."""
    slices = Spec(slices=tuple(SliceSpec(f"s{n}", share=1) for n in range(count)))
    wanted = tuple(SliceSpec(f"v{n}", share=300) for n in range(4))
    vm = Spec(vms=(VmSpec("v", 32, 64 << 30, "dedicated", slices=wanted),))
    crowded = applied(host, slices)
    return lambda: plan_apply(host, slices), lambda: plan_apply(crowded, vm)


def main() -> None:
    cpu = max(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        disk, spec = folder / "disk.qcow2", folder / "spec.json"
        process("qemu-img", "create", "-f", "qcow2", disk, "1G")()
        vm = {"name": "vnpu-bench", "memory": "1GiB", "cpu_policy": "dedicated", "image": str(disk)}
        spec.write_text(json.dumps({"vms": [vm]}))
        vnpu = process(Path(sys.executable).with_name("vnpu"), "--state-dir", folder, "domxml", spec)
        options = f"--name vnpu-bench --memory 1024 --vcpus 1 --cputune vcpupin0.vcpu=0,vcpupin0.cpuset={cpu} "
        options += "--numatune 0 --machine q35 --osinfo generic --import --network none --graphics none --print-xml"
        theirs = process("virt-install", "--connect", default_uri(), "--disk", disk, *options.split())
        ours, baseline = medians(vnpu, theirs)
        print(f"vnpu domxml: {ours / baseline:.2f} of virt-install --print-xml ({ours:.2f} s against {baseline:.2f} s)")
        host = large_host(folder)
        start_up, *times = medians(vnpu, *planning(host, 1000), *planning(host, 10_000))
    for title, small, large in zip(("1,000 new slices", "a VM beside 1,000 slices"), times, times[2:], strict=False):
        print(
            f"Planning {title}: {small / start_up:.2f} of that command; ten times the slices take {large / small:.1f}x"
        )


if __name__ == "__main__":
    main()
