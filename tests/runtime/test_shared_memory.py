"""Large tensors lie in memory that a client shares with its worker. A program must not be able to tell."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import models
from tests.support.machine import eventually, kill
from tests.support.models import NEGATE, assert_works, parsed
from vnpu.runtime import DoesNotFit

GROW = parsed(
    "g (float[n, 1024] past, float[1, 1024] new) => (float[m, 1024] now) { now = Concat<axis = 0>(past, new) }"
)
MIB = 1 << 18  # In floats.


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(100, "64MiB"))
    return shared_host


def lending(card):
    """A session of NEGATE that has learnt that its outputs are large."""
    session = card.session("a", NEGATE)
    session.run(None, {"x": np.ones(MIB, "f")})
    return session


def negated(session, x):
    return session.run(None, {"x": x})[0]


def is_shared(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return line.split()[1].endswith("s")
    raise AssertionError


def test_a_cache_that_comes_back_is_not_copied(card):
    session, cache, before = card.session("a", GROW), np.zeros((1024, 1024), "f"), card.bytes_moved("a")
    for step in range(50):
        (cache,) = session.run(None, {"past": cache, "new": np.full((1, 1024), step, "f")})
        cache[0, step] = step  # The slice sees this too.
    assert card.bytes_moved("a") - before < 14 << 20  # The first two calls, of 4 MiB.
    np.testing.assert_array_equal(cache[1024:, 7], np.arange(50))
    np.testing.assert_array_equal(cache[0, :50], np.arange(50))


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(["new", "again", "view", "drop", "close"]), st.integers(0, 99)), max_size=25))
def test_no_array_ever_changes_behind_its_owner(card, steps):
    session, held = lending(card), []
    for kind, number in steps:
        x, expected = held[number % len(held)] if held else (None, None)
        if kind == "new" or not held:
            x = expected = np.arange(3000 * (number + 1), dtype="f")
        elif kind == "view":
            x, expected = (array[number * 7 :: 1 + number % 2] for array in (x, expected))
        elif kind == "drop":
            held.pop(number % len(held))
        elif kind == "close":
            session.close()
        held.append((negated(session, x)[number % 3 :], -expected[number % 3 :]))
        for array, expected in held:
            np.testing.assert_array_equal(array, expected)


def test_lent_and_copied_tensors_of_several_shapes_keep_their_order(card):
    graph = "g (float[n] a, float[m] b, int32[n] c) => (float[n] p, float q, float[m] r, int32[n] s, float[n] t) "
    model = parsed(graph + "{ p = Neg(a) q = ReduceMax<keepdims = 0>(b) r = Add(b, q) s = Neg(c) t = Abs(a) }")
    feed = {"a": np.arange(MIB, dtype="f"), "b": np.ones(2 * MIB, "f"), "c": np.arange(MIB, dtype="i")}
    session, names = card.session("a", model), list("tqrspqt")
    for _ in range(4):
        outputs = session.run(names, feed)
        for got, expected in zip(outputs, models.directly(model, feed, names), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
        feed = {"c": outputs[3], "a": outputs[4], "b": outputs[2]}
    assert all(map(is_shared, feed.values()))


def test_a_program_may_collect_more_outputs_than_the_slice_holds(card):
    session = lending(card)
    outputs = [negated(session, np.full(8 * MIB, number, "f")) for number in range(20)]
    assert [(output.min(), output.max()) for output in outputs] == [(-number, -number) for number in range(20)]
    assert sum(map(is_shared, outputs)) == 8
    assert card.session("a", models.filler()).run(None, {"count": [48 * MIB]})[0] == 1


def test_the_heap_counts_against_the_slice_and_gives_way_to_a_model(card):
    doubled = parsed("g (float[n] x, int64[1] times) => (float[m] y) { y = Tile(x, times) }")
    session, x = card.session("a", doubled), np.ones(MIB, "f")
    for _ in range(2):
        assert session.run(None, {"x": x, "times": [40]})[0].shape == (40 * MIB,)
    with pytest.raises(DoesNotFit, match=r"at least 10[01]"):
        session.run(None, {"x": x, "times": [100]})
    assert card.session("a", models.layers(12, 1024)).get_inputs()


def test_arrays_outlive_their_session_and_its_worker(card):
    first, second = lending(card), lending(card)
    outputs = [negated(session, np.full(MIB, 3, "f")) for session in (first, second)]
    assert all(map(is_shared, outputs))
    del first
    assert not is_shared(outputs[0])
    kill(card.usage("a")["worker_pid"])
    eventually(lambda: not second._replicas[0].connection.alive())
    assert [set(negated(second, output)) for output in outputs] == [{3}, {3}]
    assert [set(output) for output in outputs] == [{-3}, {-3}]


def test_a_forked_process_has_arrays_of_its_own(card):
    session, forks = lending(card), multiprocessing.get_context("fork")
    mine, theirs = (negated(session, np.full(MIB, number, "f")) for number in (1, 2))
    may_go_on = forks.Event()

    def child():
        mine[:] = 7
        may_go_on.wait(60)
        assert set(theirs) == {-2} and set(negated(session, mine)) == {-7}

    process = forks.Process(target=child)
    process.start()
    theirs[:] = 9
    may_go_on.set()
    process.join()
    assert (process.exitcode, set(mine), set(negated(session, theirs))) == (0, {-1}, {-9})


def test_an_input_that_is_an_output_is_a_copy(card):
    session = card.session("a", parsed("g (float[n] x) => (float[n] x, float[n] y) { y = Identity(x) }"))
    outputs = [session.run(None, {"x": np.full(MIB, n, "f")}, keep=["x"] * (n == 3)) for n in range(5)]
    outputs[3][0] = outputs[3][0].numpy()
    assert [set(np.concatenate(pair)) for pair in outputs] == [{n} for n in range(5)]


def test_threads_pass_large_tensors_through_one_session(card):
    session = lending(card)

    def twice(number):
        return set(negated(session, negated(session, np.full(MIB // 4 + number, number, "f")))[::1000])

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(twice, range(300))) == [{number} for number in range(300)]


def test_heaps_go_with_their_sessions(card):
    bystander = card.session("a", NEGATE)
    maps = [Path(f"/proc/{pid}/maps") for pid in ("self", card.usage("a")["worker_pid"])]
    gc.collect()
    for _ in range(5):
        output = negated(lending(card), np.ones(MIB, "f"))
    del output
    eventually(lambda: not any("vnpu-heap" in file.read_text() for file in maps))
    assert_works(bystander)
