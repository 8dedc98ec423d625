"""A container in a guest checks each result while its VM is saved, snapshotted, and its slice moved."""

import os
import subprocess

import pytest

from tests.support import workloads
from tests.support.guests import Guest
from tests.support.machine import CARD_CPU, card_spec, eventually, sandboxed_host
from vnpu.linux.machine import default_uri

pytestmark = pytest.mark.migration


@pytest.fixture(scope="module")
def guest(images):
    with sandboxed_host() as host:
        guest = Guest(host, "saved")
        workloads.write_job(host.folder / "job")
        steady = workloads.container(images, "steady", "steady.py", {"from": "a", "share": 50})
        slices = [{"name": "a", "card": "npu0", "share": 40}]
        vm = workloads.vm(images, guest.name, slices=slices, containers=[steady])
        host.run("apply", host.spec({"cards": [card_spec()], "vms": [vm]}))
        eventually(guest.steady_lines, 120)
        yield guest


def assert_carries_on(guest):
    count = len(guest.steady_lines())
    lines = eventually(lambda: len(now := guest.steady_lines()) > count and now, 180)
    assert lines == [f"ok {number}" for number in range(len(lines))]
    assert guest.run("vnpu", "logs").stdout.count("starting its agent") == 1
    assert [lease["share"] for lease in guest.leases("a")] == [50]


def virsh(*arguments):
    return subprocess.run(["virsh", "-c", default_uri(), *arguments], capture_output=True, text=True)


def test_plain_virsh_is_refused_before_anything_changes(guest):
    for command in ("managedsave", "snapshot-create-as"):
        assert "shmem" in virsh(command, guest.name).stderr
    assert (guest.host.json("snapshot-list", guest.name), virsh("domstate", guest.name).stdout) == ([], "running\n\n")
    assert_carries_on(guest)


def test_managedsave_and_a_start_by_virsh(guest):
    guest.host.run("managedsave", guest.name)
    assert guest.host.run("domstate", guest.name).stdout == "shut off\n"
    assert virsh("start", guest.name).returncode == 0
    assert_carries_on(guest)


def test_save_and_wake(guest):
    file = guest.host.folder / "state.saved"
    guest.host.run("save", guest.name, file)
    guest.host.run("wake", file)
    assert "is running" in guest.host.run("wake", file, status=1).stderr
    assert_carries_on(guest)


def test_a_snapshot_with_memory(guest):
    guest.host.run("snapshot-create", guest.name, "<then>")
    guest.run("touch", "/run/since")
    assert_carries_on(guest)
    guest.host.run("snapshot-revert", guest.name, "<then>")
    guest.run("test", "!", "-e", "/run/since")
    assert_carries_on(guest)
    assert [row["name"] for row in guest.host.json("snapshot-list", guest.name)] == ["<then>"]
    guest.host.run("snapshot-delete", guest.name, "<then>")


def test_suspend_and_resume(guest):
    guest.host.run("suspend", guest.name)
    assert "Resume it first" in guest.host.run("managedsave", guest.name, status=1).stderr
    guest.host.run("resume", guest.name)
    assert_carries_on(guest)


def test_its_slice_moves_to_another_card(guest):
    guest.host.run("card-create", "npu1", "--cpus", min(os.sched_getaffinity(0) - {CARD_CPU}), "--memory", "2GiB")
    for card in ("npu1", "npu0"):
        guest.host.run("slice-move", "a", "--card", card)
        assert_carries_on(guest)
        assert guest.host.json("card-info", card)["slices_in_use"] == 1
    guest.host.run("card-delete", "npu1")
