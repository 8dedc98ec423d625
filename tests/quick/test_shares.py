"""The `fixed` policy: exactly on a simulated clock, and as a cap on real workers."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import models
from vnpu.device.gate import cpu_seconds
from vnpu.sched.turns import BURST, Account, Turns


def simulate(caps, busy, seconds=20.0, silent=(), asleep=(), lateness=0.0):
    """Each slice's part of the time. Those in `silent` compute and claim to be idle; those `asleep`, the reverse."""
    turns, now, total = Turns(0.0), 0.0, dict.fromkeys(caps, 0.0)
    turns.accounts = {name: Account(cap, has_work=name in busy) for name, cap in caps.items()}
    while now < seconds:
        running, pause = turns.decide(now)
        pause = max(pause, 1e-4) + lateness
        working = running & {*busy, *silent} - set(asleep)
        used = {name: pause / len(working) for name in working}
        now += pause
        turns.settle(now, used)
        total = {name: total[name] + used.get(name, 0) for name in caps}
    return {name: spent / now for name, spent in total.items()}


def test_a_share_is_a_cap_even_on_an_idle_card():
    assert simulate({"a": 0.05, "b": 0.15}, "ab") == pytest.approx({"a": 0.05, "b": 0.15}, abs=0.002)


def test_an_idle_slices_time_stays_unused():
    assert simulate({"a": 0.25, "b": 0.75}, "a") == pytest.approx({"a": 0.25, "b": 0}, abs=0.002)


def test_a_whole_card_is_never_stopped():
    assert simulate({"a": 1.0}, "a") == pytest.approx({"a": 1.0})


def test_overruns_are_paid_back():
    assert simulate({"a": 0.25}, "a", lateness=0.03)["a"] == pytest.approx(0.25, abs=0.005)


def test_claiming_to_be_idle_gains_nothing():
    assert simulate({"a": 0.1, "b": 0.5}, "b", 100, silent="a")["a"] == pytest.approx(0.1, abs=0.005)


def test_holding_a_turn_without_using_it_starves_nobody():
    assert simulate({"a": 0.25, "b": 0.75}, "ab", asleep="a")["b"] == pytest.approx(0.75, abs=0.005)


def test_time_that_the_cpu_clock_shows_late_is_charged_once():
    turns = Turns(0.0)
    turns.accounts["a"] = Account(0.25, has_work=True)
    turns.decide(0.0)
    turns.settle(0.010, {"a": 0.007})
    turns.decide(0.010)
    turns.settle(0.040, {"a": 0.003})
    assert turns.accounts["a"].credit == pytest.approx(0)


def test_rest_saves_up_no_more_than_the_burst():
    turns = Turns(0.0)
    turns.accounts["a"] = Account(0.25)
    turns.settle(3600.0, {})
    assert turns.accounts["a"].credit == 0.25 * BURST


def test_uncapped_slices_all_run_at_once():
    turns = Turns(0.0)
    turns.accounts = {name: Account(None, has_work=True) for name in "ab"}
    assert turns.decide(0.0)[0] == {"a", "b"}


@settings(max_examples=20)
@given(st.lists(st.integers(1, 100), min_size=1, max_size=8))
def test_every_slice_of_a_full_card_gets_its_share(weights):
    caps = {str(index): weight / sum(weights) for index, weight in enumerate(weights)}
    assert simulate(caps, caps, 10) == pytest.approx(caps, abs=0.005)


def test_real_workers_are_held_to_their_part_of_the_card(host):
    """Only what a slow machine cannot upset is checked here. The benchmark measures how close they come."""
    host.card(quarter=(25, "256MiB"), half=(50, "512MiB"))
    host.run("slice-create", "inner", "--from", "half", "--share", "20")
    caps = {"quarter": 0.25, "inner": 0.10}
    sessions = [host.session(name, models.spinner()) for name in caps]
    workers = {name: host.usage(name)["worker_pid"] for name in caps}

    def parts(seconds):
        started, before = time.monotonic(), {name: cpu_seconds(pid) for name, pid in workers.items()}
        time.sleep(seconds)
        return {name: (cpu_seconds(pid) - before[name]) / (time.monotonic() - started) for name, pid in workers.items()}

    with ThreadPoolExecutor() as pool:
        try:
            for session in sessions:
                pool.submit(session.run, None, {"rounds": np.array(1 << 40)})
            time.sleep(0.3)
            capped = parts(2)
            host.run("card-set", "npu0", "--policy", "native")
            uncapped = parts(0.5)
        finally:
            for pid in workers.values():
                os.kill(pid, 9)
    for name, cap in caps.items():
        assert cap / 3 < capped[name] < cap * 1.25
    assert uncapped["inner"] / uncapped["quarter"] > 0.7
