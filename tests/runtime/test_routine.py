"""Calls in a row take a short way on both sides. Each test settles into that, and then does something else."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import models
from tests.support.machine import eventually
from tests.support.models import NEGATE, assert_works, parsed
from vnpu.runtime import BadInput, RunOptions
from vnpu.wire.channel import Channel

ROW = 200


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(100, "64MiB"))
    return shared_host


def counts(card):
    (row,) = card.json("top", "--once")["slices"]
    return np.array([row["calls"], row["failed_calls"]])


def settle(session, feed):
    for _ in range(ROW):
        session.run(None, feed)
    assert session._replicas[0].connection.routine is not None


@pytest.mark.parametrize("size", [0, 3, 5000])
def test_each_call_has_its_own_values(card, size):
    session = card.session("a", NEGATE)
    settle(session, {"x": np.zeros(size, np.float32)})
    inputs = [
        (np.arange(2 * size, dtype=np.float32) + number)[:: 2 if number % 2 else 1][:size] for number in range(ROW)
    ]
    outputs = [session.run(None, {"x": x})[0] for x in inputs]
    np.testing.assert_array_equal(outputs, np.negative(inputs))


@pytest.mark.parametrize("is_staged", [True, False])
def test_a_large_input_from_several_threads(card, is_staged):
    session = card.session("a", parsed("g (float[n] x) => (float[1] y) { y = ReduceMin(x) }"))
    session._replicas[0].connection.is_near = is_staged
    settle(session, {"x": np.zeros(50_000, np.float32)})
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda number: session.run(None, {"x": np.full(50_000, number, "f")})[0][0], range(ROW))
    assert list(results) == list(range(ROW))
    settle(session, {"x": np.zeros(50_000, np.float32)})
    assert session.run(None, {"x": np.arange(7, 100_007, dtype="f")[::2]})[0] == 7


def test_another_shape_type_or_name_is_not_taken_for_the_last(card):
    session, feed = card.session("a", NEGATE), {"x": np.ones(4, np.float32)}
    for wrong in ({"x": np.ones(4, np.int32)}, {"z": feed["x"]}, {}):
        settle(session, feed)
        with pytest.raises(BadInput):
            session.run(None, wrong)
    settle(session, feed)
    assert session.run(None, {"x": np.ones(4, ">f4")})[0].tolist() == [-1] * 4
    settle(session, feed)
    assert session.run(None, {"x": np.ones((2, 2), np.float32)})[0].shape == (2, 2)


def test_outputs_whose_shape_depends_on_the_values(card):
    session = card.session("a", parsed("g (float[4] x) => (int64[1, n] y) { y = NonZero(x) }"))
    for count in (1, 3, 0, 1):
        settle(session, {"x": np.float32([1, 1, 0, 0])})
        assert session.run(None, {"x": np.float32(np.arange(4) < count)})[0].tolist() == [list(range(count))]


def test_a_failure_is_explained_and_every_call_is_counted_once(card):
    session = card.session("a", parsed("g (float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"))
    feed, before = {"x": np.float32([5, 6]), "i": np.array([1])}, counts(card)
    settle(session, feed)
    with pytest.raises(BadInput, match="out of data bounds"):
        session.run(None, feed | {"i": np.array([9])})
    assert session.run(None, feed)[0] == 6
    assert list(counts(card) - before) == [ROW + 1, 1]


def test_one_that_turns_long_is_passed_and_cancelled(card):
    session, other, options = card.session("a", models.spinner()), card.session("a", NEGATE), RunOptions()

    def call():
        settle(session, {"rounds": np.array(0)})
        session.run(None, {"rounds": np.array(1 << 40)}, options)

    before = card.usage("a")["busy_seconds"]
    with ThreadPoolExecutor() as pool:
        long = pool.submit(call)
        try:
            eventually(lambda: card.usage("a")["busy_seconds"] > before + 0.5)
            assert_works(other)
            assert session.run(None, {"rounds": np.array(0)})[0][0] == 1
        finally:
            options.terminate = True
    with pytest.raises(BadInput, match="terminate flag"):
        long.result()


def test_a_long_call_rings_once(card, monkeypatch):
    session, feed, bells = card.session("a", models.spinner()), {"rounds": np.array(models.rounds_for(0.3))}, []
    settle(session, {"rounds": np.array(0)})
    ring = Channel.ring
    monkeypatch.setattr(Channel, "ring", lambda channel: bells.append(channel) or ring(channel))
    session.run(None, feed)
    assert len(bells) == 1


def test_a_new_model_and_a_new_worker(card):
    session, feed = card.session("a", NEGATE), {"x": np.float32([-2])}
    settle(session, feed)
    session.swap(parsed("g (float[n] x) => (float[n] y) { y = Relu(x) }"))
    assert session.run(None, feed)[0] == 0
    settle(session, feed)
    os.kill(card.usage("a")["worker_pid"], signal.SIGKILL)
    eventually(lambda: card.usage("a")["worker_pid"] is None)
    assert session.run(None, feed)[0] == 0
