"""Plugging a slice in and out of a running guest, and counting what that leaves behind."""

import os
import re
from pathlib import Path

from tests.support.machine import eventually, processes_naming
from tests.support.workloads import classified

_IN_GUEST = "ls /sys/kernel/iommu_groups /dev/vfio /run/vnpu/devices"
_IN_GUEST += "; grep -la 'vnpu[.]guest[.]agent' /proc/[0-9]*/cmdline"


def holdings(pid):
    """A process's descriptors, and its mappings of shared memory."""
    kinds = [re.sub(r"\d+", "", os.readlink(link)) for link in Path(f"/proc/{pid}/fd").iterdir()]
    return sorted(kinds), sorted(re.findall(r"/memfd:\S+", Path(f"/proc/{pid}/maps").read_text()))


def plug_and_unplug(host, vm, name, rounds):
    """Each time, the device is pulled from under a running call. Nothing may grow after the first round."""

    def inside(script):
        return host.run("guest-exec", vm, "--", "sh", "-c", script).stdout

    def held():
        card, (qemu,) = host.json("card-info", "npu0"), processes_naming(f"guest={vm},")
        daemons = [holdings(card[role]) for role in ("supervisor_pid", "scheduler_pid")]
        return holdings(qemu), daemons, processes_naming(str(host.layout.run / "ports")), inside(_IN_GUEST)

    first = None
    for _ in range(rounds):
        host.run("attach-slice", vm, name)
        classified(inside(f"VNPU_SLICE={name} python3 /job/classify.py"))
        resting = host.usage(name)["busy_seconds"]
        inside(f"VNPU_SLICE={name} python3 /job/spin.py > /tmp/pulled.log 2>&1 &")
        eventually(lambda: host.usage(name)["busy_seconds"] > resting + 0.1, 120)  # noqa: B023
        host.run("detach-slice", vm, name)
        eventually(lambda: "ended during this call" in inside("cat /tmp/pulled.log"), 120)
        first = first or held()
        assert held() == first
