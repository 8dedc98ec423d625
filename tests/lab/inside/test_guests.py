"""Real devices reach real guests and containers."""

import json
import os
import re
from pathlib import Path

import pytest
from lab import EDU, EDU_1, GUEST, NVME, driver_of, probed, report, shell, spec, vnpu

from vnpu.libvirt import plugging
from vnpu.libvirt.domxml import facts, xml

pytestmark = pytest.mark.usefixtures("as_it_was")
HUGE_PAGES = Path("/sys/devices/system/node/node1/hugepages/hugepages-2048kB")


def placed(name):
    """The CPUs of its vCPU threads, and the nodes of its RAM, according to /proc."""
    process = Path("/proc", Path(f"/run/libvirt/qemu/{name}.pid").read_text())
    threads = [task for task in (process / "task").iterdir() if "CPU" in (task / "comm").read_text()]
    ram = max(
        (line for line in (process / "numa_maps").read_text().splitlines() if "bind:" in line and "anon=" in line),
        key=lambda line: int(re.search(r"anon=(\d+)", line)[1]),
    )
    return sorted(cpu for task in threads for cpu in os.sched_getaffinity(int(task.name))), re.findall(r" N(\d)=", ram)


def test_the_host_reads_as_it_is_built():
    host = report("nodeinfo")
    assert (host["cores"], host["nodes"]["1"]["cpus"]) == ([[0, 1], [2, 3], [4, 5], [6, 7]], [4, 5, 6, 7])
    assert [card["name"] for card in host["cards"]] == ["pci_0000_00_09_0", "mtty"]
    assert [(row["name"], row["fits"]) for row in report("template-list", "mtty")] == [("mtty-1", 24), ("mtty-2", 12)]
    findings = {
        finding["check"]: finding["status"] for finding in json.loads(vnpu("doctor", "--json", status=None).stdout)
    }
    assert [findings[check] for check in ("iommu", "modules", "groups", "memlock")] == ["ok"] * 4


def test_a_whole_two_function_device_and_an_mdev_reach_a_guest_on_their_node():
    slices = [{"name": "whole", "card": EDU}, {"name": "tty", "card": "mtty", "share": 5}]
    path = spec({"vms": [{"name": "edu", "vcpus": 2, "cpu_policy": "dedicated", "slices": slices, **GUEST}]})
    vnpu("apply", path)
    try:
        seen = probed("edu")
        assert (
            len(set(re.findall(r"(\S+)\.[01] 1234:11e8 id=010000ed dma=ok", seen))) == 1 and seen.count("dma=ok") == 2
        )
        assert "4348:3253 loopback=ok" in seen
        port = facts.port_address(xml.parse(shell("virsh dumpxml edu"), "domain"), EDU)
        assert f"{port.removeprefix('0000:')} 1b36:000c" in seen  # A root port, where the guest is told to look.
        assert placed("edu") == ([2, 3], ["0"])
        assert (driver_of(EDU), driver_of(EDU_1)) == ("vfio-pci", "vfio-pci")
        tty = report("slice-info", "tty")
        assert (tty["asked"]["share"], tty["share"], tty["specification"]["template"]) == (5, 8.3, "mtty-2")
        assert "cannot save the device's state" in vnpu("snapshot-create", "edu", status=1).stderr
        assert report("check", "edu")["findings"] == [] and not report("apply", path)["changed"]
    finally:
        vnpu("delete", path)


def test_a_vf_reaches_a_guest_and_stays_claimed_until_it_lets_go():
    vm = {"name": "vf", "cpu_policy": "dedicated", "slices": [{"name": "vf", "card": NVME, "via": "sriov"}]}
    path = spec({"vms": [vm | GUEST | {"spare_ports": 1, "properties": {"hw:mem_page_size": "2MB"}}]})
    assert "it has 0 free huge pages of 2MiB, and 32 are needed" in vnpu("apply", path, status=4).stderr
    (HUGE_PAGES / "nr_hugepages").write_text("32")
    vnpu("apply", path)
    try:
        assert "1b36:0010" in probed("vf")
        assert (placed("vf"), (HUGE_PAGES / "free_hugepages").read_text()) == (([4], ["1"]), "0\n")
        assert "while the VM 'vf' has 0000:81:00.1" in vnpu("card-set", NVME, "--vfs", 2, status=4).stderr
        for command in (["managedsave", "vf"], ["migrate", "vf", "qemu+ssh://localhost/system", "--live"]):
            assert "cannot save the device's state" in vnpu(*command, status=1).stderr
        vnpu("slice-create", "second", "--card", NVME, "--share", 25)
        vnpu("attach-slice", "vf", "second")
        assert shell("virsh dumpxml vf").count("<hostdev ") == 2
        refused = vnpu("detach-slice", "vf", "second", status=1, prepare=lambda: setattr(plugging, "UNPLUG_TIMEOUT", 1))
        assert "has not let go of 0000:81:00.2" in refused.stderr  # The probe answers no such request.
        assert report("slice-info", "second")["owner"] == "vm/vf"
        shell("virsh destroy vf; virsh undefine vf")
        assert [(row["name"], row["owner"]) for row in report("slice-list")] == [("second", None)]
    finally:
        vnpu("delete", path)
        vnpu("slice-delete", "second", status=None)
        (HUGE_PAGES / "nr_hugepages").write_text("0")


def test_any_other_card_goes_to_a_container_by_its_nodes():
    listing = ["/bin/busybox", "sh", "-c", "busybox stat -c '%n %F' /dev/nvme*"]
    path = spec(
        {"containers": [{"name": "c", "image": "/opt/lab/container", "command": listing, "slice": {"card": NVME}}]}
    )
    vnpu("apply", path)
    try:
        assert vnpu("container-wait", "c").stdout == "0\n"
        assert shell("podman logs vnpu-c") == "/dev/nvme0 character special file\n"
        assert driver_of(NVME) == "nvme"
        assert "has 0% free" in vnpu("slice-create", "vf", "--card", NVME, "--via", "sriov", status=4).stderr
    finally:
        vnpu("delete", path)
