"""InferenceSession against a real card."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.models import FLOAT, NEGATE, assert_works
from vnpu.runtime import BadInput, DoesNotFit, InferenceSession, NotFound, connection
from vnpu.tools import sample_model
from vnpu.wire.ring import RING_SIZE


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(80, "1GiB"), small=(20, "64MiB"))
    return shared_host


def test_output_equals_onnx_runtimes_and_depends_on_the_input(card):
    session = card.session("a", sample_model.model())
    outputs = [session.run(None, {"image": sample_model.images(seed)})[0] for seed in (1, 2)]
    np.testing.assert_array_equal(outputs[0], sample_model.run_directly(sample_model.images(1)))
    assert not np.allclose(*outputs)
    assert session.get_inputs() == [("image", "tensor(float)", ["batch", 3, 32, 32])]
    assert session.get_outputs()[0].name == "scores"


@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint4),
        *(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz),
    ],
)
def test_every_type_is_computed_on_in_both_directions(card, dtype):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x = np.array([[0, 1, 2], [3, 4, 6], [7, 1, 0]], np.float32).astype(dtype)
    (widened,) = card.session("a", models.single("Cast", element, FLOAT, to=FLOAT)).run(None, {"x": x})
    np.testing.assert_array_equal(widened, x.astype(np.float32))
    (narrowed,) = card.session("a", models.single("Cast", FLOAT, element, to=element)).run(None, {"x": widened})
    assert narrowed.dtype == dtype
    assert narrowed.tobytes() == x.tobytes()


@pytest.mark.parametrize(
    "x",
    [
        np.array(3, np.float32),
        np.zeros((0, 4), np.float32),
        np.arange(12, dtype=np.float32).reshape(3, 4).T,
        np.arange(12, dtype=np.float32)[::-2],
        np.arange(4, dtype=">f4"),
        np.broadcast_to(np.float32(2), (3, 2)),
        [[1, 2], [3, 4]],
    ],
    ids=["scalar", "empty", "transposed", "strided", "big-endian", "broadcast", "list"],
)
def test_any_shape_and_layout(card, x):
    (y,) = card.session("a", NEGATE).run(None, {"x": x})
    np.testing.assert_array_equal(y, -np.asarray(x, np.float32), strict=True)
    assert y.flags.writeable


def test_several_inputs_and_outputs_in_the_order_asked(card):
    nodes = [helper.make_node("Add", ["p", "q"], ["sum"]), helper.make_node("Less", ["p", "q"], ["less"])]
    inputs, outputs = [("p", FLOAT, None), ("q", FLOAT, None)], [("sum", FLOAT, None), ("less", TensorProto.BOOL, None)]
    session = card.session("a", models.build(nodes, inputs, outputs).SerializeToString())
    feed = {"q": np.float32([2, 2]), "p": np.float32([1, 5])}
    assert [y.tolist() for y in session.run(None, feed)] == [[3, 7], [True, False]]
    assert [y.tolist() for y in session.run(["less", "sum"], feed)] == [[True, False], [3, 7]]


def test_models_and_tensors_larger_than_the_ring(card):
    model = models.dense(2048, 4096).SerializeToString()
    x = np.random.default_rng(0).random((600, 2048), np.float32)
    assert min(len(model), x.nbytes) > 4 * RING_SIZE
    np.testing.assert_array_equal(card.session("a", model).run(None, {"x": x})[0], models.directly(model, {"x": x})[0])


def test_tensors_can_fill_most_of_the_slice(card):
    x = np.arange(7 << 20, dtype=np.float32)  # 28 MiB each way, on 64 MiB.
    np.testing.assert_array_equal(card.session("small", NEGATE).run(None, {"x": x})[0], -x)


def test_threads_share_a_session_beside_other_models(card):
    negate, square_root = card.session("a", NEGATE), card.session("a", models.single("Sqrt"))

    def call(n):
        x = np.full(n + 1, n * n, np.float32)
        return negate.run(None, {"x": x})[0].tolist(), square_root.run(None, {"x": x})[0].tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(200))) == [([-n * n] * (n + 1), [n] * (n + 1)) for n in range(200)]


def test_forked_processes_go_on_with_their_parents_session(card):
    session = card.session("a", NEGATE)

    def work():
        for _ in range(200):
            assert_works(session)

    children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
    for child in children:
        child.start()
    work()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]


def test_an_interrupted_call_does_not_leave_its_reply_for_the_next(card):
    session = card.session("a", models.spinner())
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), subprocess.Popen(["sh", "-c", f"sleep 0.05; kill -USR1 {os.getpid()}"]):
            session.run(None, {"rounds": np.array(200_000)})
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert session.run(None, {"rounds": np.array(0)})[0].tolist() == [1] * 4096


@pytest.mark.parametrize(
    ("names", "feed", "said"),
    [
        (None, {"x": np.ones((1, 5), np.float32)}, "invalid dimensions"),
        (None, {"x": np.ones((1, 4), np.float64)}, "Unexpected input data type"),
        (None, {"x": np.ones((1, 4), ml_dtypes.bfloat16)}, "no bfloat16 input 'x'"),
        (None, {"z": np.ones((1, 4), np.float32)}, "missing"),
        (None, {"x": np.array(["text"])}, "Actual: .tensor.string"),
        (None, {"x": [[1], [2, 3]]}, "not a tensor"),
        (["nope"], {"x": np.ones((1, 4), np.float32)}, "nope"),
    ],
)
def test_a_bad_call_is_explained_and_the_next_one_works(card, names, feed, said):
    model, good = models.dense(4, 2).SerializeToString(), {"x": np.ones((1, 4), np.float32)}
    session = card.session("a", model)
    with pytest.raises(BadInput, match=said):
        session.run(names, feed)
    np.testing.assert_array_equal(session.run(None, good)[0], models.directly(model, good)[0])


@pytest.mark.parametrize(
    ("attempt", "error", "said"),
    [
        (lambda card: card.session("small", b"not a model"), BadInput, "cannot be loaded"),
        (lambda card: card.session("small", b""), BadInput, "cannot be loaded"),
        (lambda card: card.session("small", sample_model.model()[:5000]), BadInput, "cannot be loaded"),
        (lambda card: card.session("small", bytes(65 << 20)), DoesNotFit, "model needs more memory.*64MiB"),
        (lambda card: card.session("small", models.dense(4096, 3500).SerializeToString()), DoesNotFit, "model needs"),
        (lambda card: card.session("small", NEGATE).run(None, {"x": np.ones(20 << 20, "f")}), DoesNotFit, "call needs"),
        (
            lambda card: card.session("small", models.filler()).run(None, {"count": [30 << 20]}),
            DoesNotFit,
            "call needs",
        ),
    ],
)
def test_a_failure_reaches_only_its_own_client(card, attempt, error, said):
    bystanders = [card.session("small", NEGATE), card.session("a", NEGATE)]
    with pytest.raises(error, match=said):
        attempt(card)
    for session in bystanders:
        assert session._replicas[0].connection.alive()
        assert_works(session)
    assert card.session("small", models.filler()).run(None, {"count": [8 << 20]})[0] == 1


def test_a_loaded_model_keeps_one_copy_of_its_weights(host):
    host.card(a=(100, "1GiB"))
    session = host.session("a", models.layers(16, 1024))  # 64 MiB, part of which fills the baseline's free heap.
    assert 32 << 20 < host.usage("a")["memory_used"] < 80 << 20
    assert session.get_inputs()


def test_closing_a_session_gives_its_memory_back(card):
    model = models.dense(1024, 2048)
    sessions = []
    with pytest.raises(DoesNotFit):
        while len(sessions) < 20:
            model.doc_string += "another"  # Equal models would share their weights.
            sessions.append(card.session("small", model.SerializeToString()))
    assert len(sessions) >= 3
    sessions.clear()
    assert card.session("small", model.SerializeToString()).get_inputs()[0].shape == ["n", 1024]


def test_external_weights_travel_with_their_model(card, tmp_path):
    path, feed = tmp_path / "model.onnx", {"x": np.ones((1, 64), np.float32)}
    onnx.save(models.dense(64, 64), path, save_as_external_data=True, location="weights.bin")
    expected = models.directly(str(path), feed)[0]
    session = card.session("a", path)
    path.unlink()
    session.close()  # So that it must load again, from files that are gone.
    np.testing.assert_array_equal(session.run(None, feed)[0], expected)


@pytest.mark.parametrize(
    "location", ["{secret}", "../../../..{secret}", "{secret_name}", sys.executable, "../usr/bin/env"]
)
def test_a_model_cannot_read_the_hosts_files(card, tmp_path, monkeypatch, location):
    secret = tmp_path / "secret"
    secret.write_bytes(bytes(range(64)))
    monkeypatch.chdir(tmp_path)
    model = models.dense(4, 4)
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0], location.format(secret=secret, secret_name=secret.name), 0, 64
    )
    model.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(BadInput, match="cannot be loaded"):
        card.session("a", model.SerializeToString())


def test_a_missing_model_file(card):
    with pytest.raises(BadInput, match=r"/no/such\.onnx: No such file"):
        card.session("a", "/no/such.onnx")


def test_finding_a_slice(card, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "DEVICES_FOLDER", tmp_path)
    with pytest.raises(NotFound, match="vnpu exec"):
        InferenceSession(NEGATE)
    (tmp_path / "a").symlink_to(card.socket("a").parent)
    assert_works(InferenceSession(NEGATE))
    (tmp_path / "small").symlink_to(card.socket("small").parent)
    with pytest.raises(BadInput, match="one or more of: a, small"):
        InferenceSession(NEGATE)
    monkeypatch.setenv("VNPU_SLICE", "small")
    assert_works(InferenceSession(NEGATE))
    with pytest.raises(NotFound, match="no slice 'b'"):
        InferenceSession(NEGATE, slice="b")
