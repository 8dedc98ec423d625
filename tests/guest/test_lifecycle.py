"""Changes that end a guest's boot, or cannot be undone within it. Each test boots a guest of its own."""

import os
from pathlib import Path

import pytest

from tests.support import workloads
from tests.support.guests import Guest
from tests.support.machine import card_spec, eventually
from tests.support.workloads import TRANSPORT, classified, container
from vnpu.libvirt import domains
from vnpu.linux import daemons, machine
from vnpu.wire.window import WINDOW_SIZE

pytestmark = [pytest.mark.vm, pytest.mark.vfio_user]


@pytest.fixture
def guest(host, images):
    """Its slice `a` is undivided. Half of `b` goes to the container `steady`, which calls for ever."""
    made = Guest(host, "lifecycle")
    workloads.write_job(host.folder / "job")
    a, b, neighbour = (
        {"name": name, "card": "npu0", "share": 25, "memory": "256MiB"} for name in ("a", "b", "neighbour")
    )
    steady = container(images, "steady", "steady.py", {"from": "b", "share": 50})
    vm = workloads.vm(images, made.name, max_vcpus=2, slices=[a, b], files=["./job:/job"], containers=[steady])
    spec = host.spec({"cards": [card_spec()], "slices": [neighbour], "vms": [vm]})
    host.run("apply", spec)
    made.wait_until_used("b")
    yield made
    host.run("delete", "--remove-all-storage", spec)
    assert made.name not in [row["name"] for row in host.json("list", "--all")]


@pytest.mark.skipif(TRANSPORT == "ivshmem", reason="QEMU tells an ivshmem server nothing of a reset")
def test_a_reboot_finds_a_clean_device(host, guest):
    port = daemons.pid_of(host.layout.port_folder("b"))
    window = next(link for link in Path(f"/proc/{port}/fd").iterdir() if "vnpu-window" in os.readlink(link))
    assert guest.leases("b")
    domain = domains.connection(machine.default_uri()).lookupByName(guest.name)
    guest.run("sync")
    domain.suspend()
    domain.reset()
    eventually(lambda: guest.leases("b") == [])
    assert window.read_bytes()[128:].count(0) == WINDOW_SIZE - 128
    domain.resume()
    classify = ("env", "VNPU_SLICE=a", "python3", "/job/classify.py")
    classified(eventually(lambda: guest.run(*classify, status=None).stdout, 300))


@pytest.mark.long
def test_reboot_brings_the_containers_back(host, guest):
    boot_id = "cat /proc/sys/kernel/random/boot_id"
    before = guest.sh(boot_id)
    host.run("reboot", guest.name)
    assert guest.sh(boot_id) != before
    guest.wait_until_used("b")


def test_a_vcpu_is_added_while_the_guest_runs(host, guest):
    host.run("setvcpus", guest.name, 2)
    online = "echo 1 > /sys/devices/system/cpu/cpu1/online; cat /sys/devices/system/cpu/online"
    eventually(lambda: guest.sh(online) == "0-1\n", 60)
    guest.assert_keeps_off_the_cards_cpu()
    assert "apply at its next start" in host.run("apply", host.folder / "spec.yaml").stderr or machine.has_kvm()


def test_shutdown_then_start_brings_the_containers_back_and_undefine_keeps_the_disk_until_told(host, guest):
    assert not host.json("start", guest.name)["changed"]
    host.run("shutdown", guest.name)
    eventually(lambda: guest.name not in host.names("list"), 120)
    eventually(lambda: guest.leases("b") == [])
    host.run("start", guest.name)
    guest.wait_until_used("b")
    host.run("container-stop", "--time=0", "steady")
    assert {row["name"]: row["state"] for row in host.json("container-list")} == {"steady": "exited"}
    host.run("destroy", guest.name)
    assert "vnpu start" in guest.run("true", status=1).stderr

    disk = host.layout.vm_folder(guest.name) / "disk.qcow2"
    host.run("undefine", guest.name)
    assert guest.name not in [row["name"] for row in host.json("list", "--all")]
    assert host.names("slice-list") == ["neighbour"] and disk.exists()
    host.run("undefine", guest.name, "--remove-all-storage")
    assert not disk.parent.exists()
    host.run("undefine", guest.name, "--remove-all-storage", status=3)
