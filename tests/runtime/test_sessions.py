"""What a session does beyond one call on one slice: device tensors, swaps, several cards, and ONNX's other values."""

import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests.support import models
from tests.support.machine import CARD_CPU, CHECKOUT, eventually, kill
from tests.support.models import NEGATE, assert_works, parsed
from vnpu.runtime import BadInput, DoesNotFit, InferenceSession, NotFound

X = np.float32([1, 4, 9])


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(100, "64MiB"))
    return shared_host


def test_tensors_stay_on_the_device_between_calls_and_across_a_swap(card):
    session = card.session("a", NEGATE)
    (negative,) = session.run(None, {"x": session.upload(X)}, keep=["y"])
    (positive,) = session.run(["y"], {"x": negative}, keep=["y"])
    assert (negative.shape, negative.numpy().tolist()) == ((3,), [-1, -4, -9])
    worker = card.usage("a")["worker_pid"]
    session.swap(models.single("Sqrt"))
    assert session.run(None, {"x": positive})[0].tolist() == [1, 2, 3]
    with pytest.raises(BadInput, match="cannot be loaded"):
        session.swap(b"not a model")
    assert session.run(None, {"x": positive})[0].tolist() == [1, 2, 3]
    assert card.usage("a")["worker_pid"] == worker
    with pytest.raises(BadInput, match="not among the outputs"):
        session.run(None, {"x": X}, keep=["z"])


def test_a_narrow_type_stays_what_it_is_on_the_device(card):
    session = card.session("a", models.single("Identity", TensorProto.BFLOAT16))
    (kept,) = session.run(None, {"x": session.upload(X.astype(ml_dtypes.bfloat16))}, keep=["y"])
    assert (kept.numpy().dtype, kept.numpy().tolist()) == (ml_dtypes.bfloat16, [1, 4, 9])


def test_device_tensors_count_against_the_slice_until_they_are_dropped(card):
    session, kept, block = card.session("a", NEGATE), [], np.ones(2 << 20, np.float32)
    with pytest.raises(DoesNotFit):
        while len(kept) < 20:
            kept.append(session.upload(block))
    assert len(kept) >= 7
    kept.clear()
    for _ in range(20):
        assert session.upload(block).shape == block.shape


def test_a_device_tensor_is_refused_where_it_is_not(card):
    session, other = card.session("a", NEGATE), card.session("a", NEGATE)
    tensor, _same_handle = session.upload(X), other.upload(-X)
    with pytest.raises(NotFound, match="another's"):
        other.run(None, {"x": tensor})
    kill(card.usage("a")["worker_pid"])
    eventually(lambda: not session._replicas[0].connection.alive())
    with pytest.raises(NotFound, match="Upload it again"):
        tensor.numpy()
    assert_works(session)


def test_calls_never_see_half_of_a_swap(card):
    session = card.session("a", NEGATE)
    with ThreadPoolExecutor() as pool:
        calls = pool.submit(lambda: {tuple(session.run(None, {"x": X})[0]) for _ in range(500)})
        for model in [models.single("Sqrt"), NEGATE] * 10:
            session.swap(model)
    assert calls.result() <= {(-1, -4, -9), (1, 2, 3)}


def test_the_readmes_example_runs_on_its_slice(card):
    before = card.usage("a")["busy_seconds"]
    printed = card.run("exec", "a", "--", sys.executable, CHECKOUT / "examples/infer.py").stdout
    assert printed == "[[7.0, 10.0], [15.0, 22.0]]\n"
    assert card.usage("a")["busy_seconds"] > before


def test_a_network_is_trained_on_a_slice(card):
    printed = card.run("exec", "a", "--", sys.executable, CHECKOUT / "examples/train.py").stdout
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 50


@pytest.mark.parametrize(
    ("graph", "x"),
    [
        ("g (string[n] x) => (string[n] y) { y = StringConcat(x, x) }", np.array(["", "é\0x", "😀"], object)),
        ("g (string[2, 1] x) => (string[2, 1] y) { y = Identity(x) }", np.array([["a"], ["bc"]])),
        ("g (string[n] x) => (float[n] y) { y = Cast<to = 1>(x) }", ["1.5", "2"]),
        ("g (float[n] x) => (seq(float[1]) y) { y = SplitToSequence(x) }", X),
        ("g (seq(float[n]) x) => (float[m] y) { y = ConcatFromSequence<axis = 0>(x) }", [X, X[:1]]),
        ("g (optional(float[n]) x) => (bool y) { y = OptionalHasElement(x) }", None),
        (
            "g (float[3] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8, 9]>(x) }",
            X,
        ),
        (
            "g (map(string, float) x) => (float[1, 2] y) "
            '{ y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["p", "q"]>(x) }',
            {"q": 2.5},
        ),
    ],
)
def test_strings_sequences_maps_and_optionals(card, graph, x):
    got, expected = card.session("a", parsed(graph)).run(None, {"x": x}), models.directly(parsed(graph), {"x": x})
    assert repr(got) == repr(expected)


def test_one_session_spreads_its_calls_over_two_cards(card, host):
    host.run("card-create", "npu0", "--cpus", min(os.sched_getaffinity(0) - {CARD_CPU}), "--memory", "128M")
    host.run("slice-create", "b", "--share", "100")
    session = InferenceSession(models.spinner(), slice=[str(card.socket("a")), str(host.socket("b"))])
    feed, results = {"rounds": np.array(models.rounds_for(0.02))}, queue.Queue()
    before = [card.usage("a")["busy_seconds"], host.usage("b")["busy_seconds"]]
    for number in range(16):
        session.run_async(None, feed, lambda *result: results.put(result), number)
    finished, expected = [results.get(timeout=60) for _ in range(16)], models.directly(models.spinner(), feed)[0]
    assert sorted((number, error) for _, number, error in finished) == [(number, "") for number in range(16)]
    assert all(np.array_equal(outputs[0], expected) for outputs, _, _ in finished)
    used = np.array([card.usage("a")["busy_seconds"], host.usage("b")["busy_seconds"]]) - before
    assert used.min() > used.max() / 4

    session.swap(NEGATE)
    kept = [session.run(None, {"x": X}, keep=["y"])[0] for _ in range(2)]
    assert [session.run(None, {"x": item})[0].tolist() for item in kept * 2] == [X.tolist()] * 4
    host.run("slice-delete", "b")
    for _ in range(4):
        assert_works(session)
    session.run_async(None, {}, lambda *result: results.put(result), None)
    assert "are missing" in results.get(timeout=60)[2]
