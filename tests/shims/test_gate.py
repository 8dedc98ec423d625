"""The core that all shims share: its gate and its accounts, while processes and daemons come and go."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.machine import eventually, kill

pytestmark = pytest.mark.shims


def test_a_cap_holds_over_all_of_a_slices_processes_and_follows_a_resize(device):
    device.cut(a=30)
    programs = [device.start("a") for _ in range(2)]
    for share in (30, 60):
        device.host.run("slice-resize", "a", "--share", share)
        before = device.host.usage("a")["busy_seconds"]
        parts = [program.answer() for program in [program.send("work(4, batch=5)") for program in programs]]
        assert sum(parts) == pytest.approx(share / 100, abs=0.08)
        assert device.host.usage("a")["busy_seconds"] - before == pytest.approx(4 * sum(parts), rel=0.3)


def test_work_in_flight_is_bounded(device):
    device.cut(a=50)
    assert device.start("a")("work(1, 0.002, 1000); word('most_ahead').value / 2e6") <= 3


def test_top_metrics_and_the_timeline_show_a_program(device):
    device.cut(a=40)
    device.start("a").send("allocate(64); work(60)")
    eventually(lambda: device.host.usage("a")["busy_seconds"])
    (row,) = json.loads(device.host.run("top", "--once", "--json").stdout)["slices"]
    assert 25 < row["measured_share"] < 55 and row["demand"] > 80 and row["calls_per_second"] > 100
    assert (row["memory_used"], row["sessions"]) == (64 << 20, 1)
    assert 'vnpu_slice_busy_seconds_total{slice="a"' in device.host.run("metrics").stdout
    summary = device.host.json("profile", "a", "--seconds", 1, "--output", device.host.folder / "timeline.json")
    assert summary["turns"] > 5 and summary["waiting_for_turn_seconds"] > 0.2


def test_racing_processes_get_exactly_the_slices_memory(device):
    device.cut(a=50)
    programs = [device.start("a") for _ in range(4)]
    assert sum(program.answer() for program in [program.send("fill(1)") for program in programs]) == 256
    refused = device.host.run("slice-resize", "a", "--memory", "128M", status=4)
    assert "is using 256MiB" in refused.stderr
    device.host.run("slice-resize", "a", "--memory", "300M")
    assert programs[0]("fill(1)") == 44


def test_a_child_has_an_account_of_its_own_and_exec_closes_one(device):
    device.cut(a=50)
    program = device.start("a")
    assert program("allocate(200), launch(), in_child(lambda: allocate(57)), in_child(lambda: free() or 0)") == [
        0,
        True,
        2,
        0,
    ]
    assert program("in_child(lambda: allocate(56) or not launch())") == 0
    eventually(lambda: device.used("a") == 200)
    program.send("os.execvp('sleep', ['sleep', '60'])")
    eventually(lambda: device.host.usage("a")["sessions"] == 0)
    assert device.used("a") == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_program_that_is_killed_or_stopped_in_its_turn_does_not_keep_the_device(device, number):
    device.cut(a=90, b=10)
    device.host.run("card-set", "gpu", "--policy", "weighted")
    victim, other = device.start("a").send("work(60)"), device.start("b")
    eventually(lambda: device.host.usage("a")["busy_seconds"])
    os.kill(victim.pid, number)
    assert other("work(1); work(2)") > 0.5


def test_a_program_keeps_to_its_share_without_daemons_and_to_its_memory_with_new_ones(device):
    device.cut(a=30)
    program = device.start("a")
    program("allocate(200), work(0.2)")
    card = device.host.json("card-info", "gpu")
    kill(card["scheduler_pid"])
    assert program("work(2)") < 0.45
    card = device.host.json("card-info", "gpu")
    for role in ("supervisor_pid", "scheduler_pid"):
        subprocess.run(["kill", "-KILL", str(card[role])], capture_output=True)
    assert 0.15 < program("work(3, batch=10)") < 0.45
    assert program("allocate(57)") == 2
    assert device.start("a")("allocate(57), allocate(56)") == [2, 0]
    assert device.used("a") == 256 and 0.15 < program("work(2, batch=10)") < 0.45


def test_a_hung_scheduler_hangs_no_program(device):
    device.cut(a=30)
    program, scheduler = device.start("a"), device.host.json("card-info", "gpu")["scheduler_pid"]
    os.kill(scheduler, signal.SIGSTOP)
    assert program("launch(); work(2, batch=10)") < 0.45
    os.kill(scheduler, signal.SIGCONT)


def test_a_deleted_slice_fails_launches_and_a_divided_one_refuses_programs(device):
    device.cut(a=30, whole=50)
    program = device.start("a")
    device.host.run("slice-delete", "a")
    assert program("launch(), allocate(1)") == [False, 2]
    assert program.complaints().count("has been deleted") == 1
    device.host.run("slice-create", "part", "--from", "whole", "--share", 50)
    program = device.start("whole")
    assert not program("launch()") and "is divided" in program.complaints()
    assert device.start("part")("fill(8)") == 128


def test_a_card_is_refused_what_its_device_lacks(device):
    assert "has cuda:0 already" in device.create("again", "cuda:0", status=4).stderr
    assert "Choose 0 to 1" in device.create("third", "cuda:2", status=3).stderr
    assert "cuda:1 has 8GiB" in device.create("second", "cuda:1", "--memory", "9G", status=4).stderr
    device.create("second", "CUDA:1")
    assert device.host.json("card-info", "second")["memory"] >> 20 == 7372
    device.cut(a=10, b=10)
    assert "only one slice" in device.host.run("exec", "a,b", "true", status=2).stderr
