"""Calls beside one another, and cancelling them. The long call never ends by itself, so nothing here is timed."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.machine import card_spec, eventually
from tests.support.models import NEGATE, assert_works, parsed
from vnpu.runtime import BadInput, RunOptions

FOR_EVER = {"rounds": np.array(1 << 40)}


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(100, "64MiB"))
    return shared_host


@contextlib.contextmanager
def endless(host, session, count=1):
    """Calls that run until the block ends, and must then be cancelled."""
    options, before = RunOptions(), host.usage("a")["busy_seconds"]
    with ThreadPoolExecutor(count) as pool:
        calls = [pool.submit(session.run, None, FOR_EVER, options) for _ in range(count)]
        try:
            eventually(lambda: host.usage("a")["busy_seconds"] > before + 0.1)
            yield
            assert not any(call.done() for call in calls)
        finally:
            options.terminate = True
    for call in calls:
        with pytest.raises(BadInput, match="terminate flag"):
            call.result()


def test_a_small_call_passes_a_long_one(card):
    session, other = card.session("a", models.spinner()), card.session("a", NEGATE)
    kept = session.upload(np.array(0))
    with endless(card, session, 3):
        assert_works(other)
        assert session.run(None, {"rounds": np.array(0)})[0][0] == 1
    assert session.run(None, {"rounds": kept})[0][0] == 1


def test_calls_in_turn_stay_on_one_thread_whatever_rings(card):
    """A change of thread costs the engine its warm buffers. A port often rings for what the worker has just read."""
    gc.collect()  # Another session's hang-up would be work.
    session, feed = card.session("a", models.spinner()), {"rounds": np.array(models.rounds_for(0.3))}
    threads = list(Path(f"/proc/{card.usage('a')['worker_pid']}/task").iterdir())

    def ticks():
        return np.array([int((thread / "stat").read_text().rpartition(")")[2].split()[11]) for thread in threads])

    before = ticks()
    with ThreadPoolExecutor() as pool:
        calls = pool.submit(lambda: [session.run(None, feed) for _ in range(4)])
        while not wait([calls], 0.05).done:
            session._replicas[0].connection._channel.socket.send(b"\0")
    assert len(calls.result()) == 4 and sum(ticks() - before > 10) == 1


def test_more_calls_than_run_at_once_are_all_cancelled(card):
    session = card.session("a", models.spinner())
    with endless(card, session, 9):
        pass
    assert session.run(None, {"rounds": np.array(0)})[0][0] == 1


@pytest.mark.parametrize("level", [1, 2])
def test_a_call_is_cancelled_at_each_level(host, level):
    card = card_spec()
    card["emulated"]["engine"] = {"name": "cpu", "preemption_level": level}
    host.run("apply", host.spec({"cards": [card], "slices": [{"name": "a", "card": "npu0", "share": 50}]}))
    session = host.session("a", models.spinner())
    with endless(host, session, 2):
        pass
    assert session.run(None, {"rounds": np.array(0)})[0][0] == 1


def test_calls_that_fit_only_one_at_a_time_all_succeed(card):
    slow = "g (int64[1] n) => (float[1] y) { a = ConstantOfShape(n) b = Cos(a) c = Sin(b) d = Tan(c) y = ReduceMax(d) }"
    session, feed = card.session("a", parsed(slow)), {"n": np.array([6 << 20])}  # Twice 24 MiB, of 64.
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: session.run(None, feed)[0][0], range(8)))
    assert results == [models.directly(parsed(slow), feed)[0][0]] * 8


def test_closing_a_session_fails_no_other_threads_call(card):
    session, feed = card.session("a", models.spinner()), {"rounds": np.array(models.rounds_for(0.5))}
    before = card.usage("a")["busy_seconds"]
    with ThreadPoolExecutor() as pool:
        call = pool.submit(session.run, None, feed)
        eventually(lambda: card.usage("a")["busy_seconds"] > before + 0.02)
        session.close()
    np.testing.assert_array_equal(call.result()[0], models.directly(models.spinner(), feed)[0])
