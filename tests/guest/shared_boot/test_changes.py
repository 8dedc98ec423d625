"""Changes to a guest that keeps running."""

import contextlib

import pytest

from tests.support.hot_plug import plug_and_unplug
from tests.support.machine import eventually
from tests.support.workloads import classified

pytestmark = pytest.mark.guest


def apply_again(host):
    return host.json("apply", host.folder / "spec.yaml")["changed"]


def test_applying_again_changes_nothing(host):
    assert not apply_again(host)


def test_slices_are_resized_from_the_host_and_within_the_guest_without_losing_a_call(host, guest):
    failures = sum(line.startswith("failed") for line in guest.steady_lines())
    with contextlib.ExitStack() as undo:
        host.run("slice-resize", "b", "--share", "10", "--memory", "256M")
        undo.callback(host.run, "slice-resize", "b", "--share", "20", "--memory", "128M")
        guest.json("slice-resize", "steady", "--share", "80", "--memory", "200M", "--priority", "high")
        undo.callback(guest.json, "slice-resize", "steady", "--share", "50", "--memory", "64M", "--priority", "normal")
        assert "would never run" in guest.run("vnpu", "slice-resize", "steady", "--share", "0", status=2).stderr
        guest.json("card-set", "b", "--policy", "weighted")
        undo.callback(guest.json, "card-set", "b", "--policy", "fixed")
        (lease,) = guest.leases("b")
        assert (lease["share"], lease["memory"] >> 20, lease["priority"]) == (80, 200, "high")
        assert "has 'b' hold 200MiB" in host.run("slice-resize", "b", "--memory", "128M", status=4).stderr
        assert "no high priority" in guest.run("vnpu", "card-set", "b", "--policy", "hybrid", status=2).stderr
    assert sum(line.startswith("failed") for line in guest.steady_lines()) == failures
    assert not apply_again(host)
    classified(guest.run("vnpu", "exec", "a", "--", "python3", "/job/unmodified.py").stdout)


def test_a_slice_is_plugged_in_and_out_while_the_guest_runs(host, guest):
    plug_and_unplug(host, guest.name, "neighbour", rounds=2)
    assert [card["name"] for card in guest.json("card-list")] == ["a", "b", "c"]
    assert not apply_again(host)


def test_the_balloon_and_the_quota_change_while_the_guest_runs(host, guest):
    def memory():
        return int(guest.run("grep", "MemTotal", "/proc/meminfo").stdout.split()[1]) >> 10

    before = memory()
    try:
        host.run("setmem", guest.name, "1280MiB")
        eventually(lambda: memory() == before - 256, 60)
        host.run("setcpushare", guest.name, 80)
        assert "<quota>80000</quota>" in host.run("dumpxml", guest.name).stdout
    finally:
        apply_again(host)
    eventually(lambda: memory() == before, 60)
    assert "<quota>80000</quota>" not in host.run("dumpxml", guest.name).stdout
