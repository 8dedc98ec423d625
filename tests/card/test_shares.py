"""Policies, priorities and resizing, on real workers."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import models
from tests.support.machine import card_spec, eventually, is_stopped, kill
from tests.support.models import NEGATE, assert_works
from vnpu.card.gate import cpu_seconds
from vnpu.runtime import DoesNotFit
from vnpu.wire import control


def workers_of(host):
    slices = control.call(host.layout.card_folder("npu0"), "status")["slices"]
    return {name: row["worker_pid"] for name, row in slices.items() if row["worker_pid"]}


@contextlib.contextmanager
def kept_busy(host, *names, rounds=1 << 40):
    """Gives a function that measures each one's part of the card. A slow machine lowers them all alike."""
    sessions = [host.session(name, models.spinner()) for name in names]
    workers = {name: workers_of(host)[name] for name in names}

    def spin(session):
        while True:
            session.run(None, {"rounds": np.array(rounds)})
            if not workers:
                return

    def parts(seconds):
        time.sleep(0.3)
        started, before = time.monotonic(), {name: cpu_seconds(pid) for name, pid in workers.items()}
        time.sleep(seconds)
        return {name: (cpu_seconds(pid) - before[name]) / (time.monotonic() - started) for name, pid in workers.items()}

    with ThreadPoolExecutor() as pool:
        try:
            for session in sessions:
                pool.submit(spin, session)
            yield parts
        finally:
            while workers:
                os.kill(workers.popitem()[1], 9)


def test_real_workers_follow_each_change_of_policy(host):
    """Only what a slow machine cannot upset is checked here. `vnpu bench` measures how close they come."""
    host.card(quarter=(25, "256MiB"), half=(50, "512MiB"))
    host.run("slice-create", "inner", "--from", "half", "--share", "20")
    (host.folder / "own.py").write_text(
        "from vnpu.sched import Terms\n"
        "def rule(member, family): return Terms(1, cap=0.05 if member.name == 'quarter' else 1)"
    )
    with kept_busy(host, "quarter", "inner") as parts:
        for name, part in parts(2).items():
            assert 1 / 3 < part / {"quarter": 0.25, "inner": 0.10}[name] < 1.25
        for policy, least, most in [("native", 0.7, 1.4), ("6", 1.6, 2.5), ("own.py:rule", 5, 40)]:
            host.run("card-set", "npu0", "--policy", policy, cwd=host.folder)
            got = parts(1)
            assert least < got["inner"] / got["quarter"] < most, policy
        host.run("slice-resize", "half", "--policy", "fixed")
        assert parts(1)["inner"] < 0.13
    assert host.json("card-info", "npu0")["policy"] == f"{host.folder}/own.py:rule"
    (host.folder / "own.py").write_text("def rule(member, family): return 1 / 0")
    assert "ZeroDivisionError" in host.run("slice-create", "more", "--share", "5", status=2).stderr
    host.run("slice-delete", "quarter")
    host.run("card-set", "npu0", "--policy", "fixed")
    assert host.names("slice-list") == ["half", "inner"]


def test_64_slices_on_one_card(host):
    slices = [{"name": f"s{number}", "share": 0, "memory": "16M"} for number in range(64)]
    host.run("apply", host.spec({"cards": [card_spec() | {"policy": "average"}], "slices": slices}))
    for name in ("s0", "s63"):
        assert_works(host.session(name, NEGATE))
    with kept_busy(host, "s0") as parts:
        assert 0 < parts(1.5)["s0"] < 2 / 64
    assert "allows 64" in host.run("slice-create", "more", "--card", "npu0", "--share", "1", status=4).stderr
    assert "would never run" in host.run("card-set", "npu0", "--policy", "fixed", status=2).stderr


@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_high_priority_gets_in_as_soon_as_the_level_allows(host, level):
    host.card(front=(50, "128MiB"), back=(50, "128MiB"))
    host.run("card-set", "npu0", "--policy", "weighted", "--preemption-level", level)
    host.run("slice-resize", "front", "--priority", "high")
    assert host.json("card-info", "npu0")["preemption_level"] == level
    front, back = host.session("front", NEGATE), host.session("back", models.spinner())
    worker, feed = workers_of(host)["back"], {"rounds": np.array(models.rounds_for(0.35))}

    def used_by(work):
        before = cpu_seconds(worker)
        return work(), cpu_seconds(worker) - before

    expected, whole = used_by(lambda: back.run(None, feed)[0])
    with ThreadPoolExecutor() as pool:
        before, call = cpu_seconds(worker), pool.submit(back.run, None, feed)
        eventually(lambda: cpu_seconds(worker) - before > whole / 8)
        _, waited_for = used_by(lambda: assert_works(front))
        np.testing.assert_array_equal(call.result()[0], expected)
    assert (waited_for > whole / 4) == (level == 1)


def test_at_level_1_shares_hold_and_outlive_the_scheduler_and_an_endless_call(host):
    host.card(a=(20, "128MiB"), b=(60, "128MiB"))
    host.run("card-set", "npu0", "--policy", "weighted", "--preemption-level", 1)
    with kept_busy(host, "a", "b", rounds=models.rounds_for(0.02)) as parts:
        kill(host.json("card-info", "npu0")["scheduler_pid"])
        time.sleep(0.5)
        got = parts(2)
        assert 2 < got["b"] / got["a"] < 4.5
    other = host.session("b", NEGATE)
    with kept_busy(host, "a") as parts:
        assert parts(0.1)["a"] > 0
        assert_works(other)


def test_a_slice_is_resized_under_load_without_losing_a_call(host):
    host.card(a=(10, "64MiB"))
    session, stop, large = host.session("a", NEGATE), threading.Event(), {"count": [30 << 20]}
    filler, worker = host.session("a", models.filler()), workers_of(host)["a"]

    def call_until_stopped():
        while not stop.is_set():
            assert_works(session)

    def part():
        started, before = time.monotonic(), cpu_seconds(worker)
        time.sleep(1)
        return (cpu_seconds(worker) - before) / (time.monotonic() - started)

    with ThreadPoolExecutor() as pool:
        calls = pool.submit(call_until_stopped)
        try:
            eventually(lambda: is_stopped(worker))
            small = part()
            host.run("slice-resize", "a", "--share", "40", "--memory", "512M")
            assert part() > 2 * small
            assert filler.run(None, large)[0] == 1
            weights = host.session("a", models.layers(20, 1024))
            assert "Close some of its sessions" in host.run("slice-resize", "a", "--memory", "32M", status=4).stderr
            assert host.json("slice-info", "a")["memory"] == 512 << 20
            weights.close()
            host.run("slice-resize", "a", "--share", "10", "--memory", "64M", "--ceiling", "50")
            assert part() > 2 * small
            with pytest.raises(DoesNotFit, match="64MiB"):
                filler.run(None, large)
            host.run("slice-resize", "a", "--ceiling", "none")
            assert part() < 0.2
        finally:
            stop.set()
        calls.result()
    assert workers_of(host)["a"] == worker
