"""A model takes its own size, once, wherever its weights lie."""

import contextlib
import multiprocessing
import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import models
from tests.support.models import FLOAT, NEGATE, assert_works
from vnpu.runtime import BadInput, DoesNotFit, connection

FEED = {"x": np.full((1, 1024), 1e-3, "f")}
MODEL = models.layers(16, 1024)  # 64 MiB.
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(50, "72MiB"), b=(50, "256MiB"))
    (shared_host.folder / "whole.onnx").write_bytes(MODEL)
    onnx.save(onnx.load_from_string(MODEL), shared_host.folder / "external.onnx", save_as_external_data=True)
    return shared_host


@pytest.fixture(params=["near", "in a guest"])
def way(request, monkeypatch):
    """A guest's sessions can pass no descriptor."""
    connect = connection._connect

    def far(path):
        channel = connect(path)
        channel.is_near = request.param == "near"
        return channel

    monkeypatch.setattr(connection, "_connect", far)
    return request.param


@pytest.mark.parametrize("form", ["whole.onnx", "external.onnx", "bytes"])
def test_sessions_share_a_model_that_nearly_fills_their_slice(card, form):
    sessions = [card.session("a", MODEL if form == "bytes" else card.folder / form) for _ in range(3)]
    for session in sessions:
        np.testing.assert_array_equal(session.run(None, FEED)[0], models.directly(MODEL, FEED)[0])
    usage = card.usage("a")
    name = None if form == "bytes" else form
    assert [(row["model"], row["memory"] >> 22) for row in usage["models"]] == [(name, 16)] * 3
    assert usage["models"][0]["program"].endswith(f"[{os.getpid()}]")
    assert 64 << 20 <= usage["peak_memory"] <= 88 << 20


@pytest.mark.skipif(not HUGE_PAGES.exists() or "[never]" in HUGE_PAGES.read_text(), reason="the kernel gives none")
def test_weights_may_lie_in_huge_pages(card):
    with contextlib.closing(card.session("b", card.folder / "external.onnx")):
        mappings = Path(f"/proc/{card.usage('b')['worker_pid']}/smaps").read_text()
    sizes = re.findall(r"^Rss: +(\d+).*?THPeligible:\s+(\d)", mappings, re.MULTILINE | re.DOTALL)
    assert sum(int(kibibytes) for kibibytes, is_eligible in sizes if is_eligible == "1") >= 64 << 10


def test_forked_workers_need_no_more_memory(card, way):
    session, forks = card.session("b", MODEL), multiprocessing.get_context("fork")
    all_have_called = forks.Barrier(6)

    def serve():
        session.run(None, FEED)
        all_have_called.wait(60)

    children = [forks.Process(target=serve) for _ in range(6)]
    for step in ("start", "join"):
        for child in children:
            getattr(child, step)()
    assert [child.exitcode for child in children] == [0] * 6


def test_weights_that_stay_mapped_count_against_the_slice(card, tmp_path):
    def table(rows):
        weights = numpy_helper.from_array(np.arange(rows << 18, dtype="f"), "table")
        node = helper.make_node("Gather", ["table", "x"], ["y"])
        model = models.build([node], [("x", onnx.TensorProto.INT64, [1])], [("y", FLOAT, [1])], [weights])
        onnx.save(model, tmp_path / f"{rows}.onnx", save_as_external_data=True, location=f"{rows}.data")
        return tmp_path / f"{rows}.onnx"

    first = card.session("a", table(50))
    assert first.run(None, {"x": [12345]})[0] == 12345
    with pytest.raises(DoesNotFit, match=rf"72MiB: at least 6\d.*Held are 50.* by 50.onnx of .*\[{os.getpid()}\]"):
        card.session("a", table(60))
    with (tmp_path / "50.data").open("r+b") as file:
        file.truncate(10)
    with pytest.raises(BadInput, match=r"50\.data has changed"):
        first.run(None, {"x": [12345]})


def test_a_model_in_one_file_may_be_overwritten_while_it_runs(card, tmp_path):
    path = shutil.copy(card.folder / "whole.onnx", tmp_path)
    session = card.session("b", path)
    with open(path, "r+b") as file:
        file.write(models.layers(2, 1024))
        file.truncate()
    np.testing.assert_array_equal(session.run(None, FEED)[0], models.directly(MODEL, FEED)[0])
    np.testing.assert_array_equal(card.session("b", path).run(None, FEED)[0], models.directly(path, FEED)[0])


def everywhere():
    """Weights in a subgraph, a constant, a function and the main graph, where the engine folds one into another."""
    random = np.random.default_rng(0)

    def weights(name, *shape):
        return numpy_helper.from_array(random.random(shape, "f"), name)

    def branch(name):
        result = helper.make_tensor_value_info(f"{name}_y", FLOAT, None)
        node = helper.make_node("Add", ["normal", name], [result.name])
        return helper.make_graph([node], name, [], [result], [weights(name, 256, 8, 8)])

    body = [
        helper.make_node("Constant", [], ["c"], value=weights("c", 8, 8)),
        helper.make_node("Mul", ["p", "c"], ["q"]),
    ]
    nodes = [
        helper.make_node("Conv", ["x", "kernel"], ["conv"], pads=[1] * 4),
        helper.make_node("BatchNormalization", ["conv", "s", "b", "m", "v"], ["normal"]),
        helper.make_node("If", ["which"], ["chosen"], then_branch=branch("then"), else_branch=branch("else")),
        helper.make_node("Constant", [], ["constant"], value=weights("constant", 256, 8, 8)),
        helper.make_node("Sub", ["chosen", "constant"], ["less"]),
        helper.make_node("Scale", ["less"], ["y"], domain="own"),
    ]
    odd = numpy_helper.from_array(np.ones(3, "u1"), "odd")  # So that those after it are not aligned.
    initializers = [odd, weights("kernel", 256, 256, 3, 3), *(weights(name, 256) for name in "sbmv")]
    inputs = [("x", FLOAT, [1, 256, 8, 8]), ("which", onnx.TensorProto.BOOL, [])]
    model = models.build(nodes, inputs, [("y", FLOAT, None)], initializers)
    model.functions.append(helper.make_function("own", "Scale", ["p"], ["q"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    return model


@pytest.mark.parametrize("in_one_file", [True, False])
def test_external_data_works_wherever_onnx_allows_it(card, tmp_path, way, in_one_file):
    feed = {"x": np.random.default_rng(1).random((1, 256, 8, 8), "f"), "which": np.array(False)}
    expected = models.directly(everywhere().SerializeToString(), feed)[0]
    how = {"size_threshold": 0, "convert_attribute": True, "all_tensors_to_one_file": in_one_file}
    onnx.save(everywhere(), tmp_path / "m.onnx", save_as_external_data=True, **how)
    assert (tmp_path / "m.onnx").stat().st_size < 4096
    np.testing.assert_array_equal(card.session("b", tmp_path / "m.onnx").run(None, feed)[0], expected)


@pytest.mark.parametrize(
    ("harm", "said"), [(os.unlink, "w.data is missing"), (lambda p: os.truncate(p, 99), "cut short")]
)
def test_damaged_external_data_is_named(card, tmp_path, harm, said):
    onnx.save(models.dense(512, 512), tmp_path / "m.onnx", save_as_external_data=True, location="w.data")
    harm(tmp_path / "w.data")
    with pytest.raises(BadInput, match=said):
        card.session("b", tmp_path / "m.onnx")
    assert_works(card.session("b", NEGATE))


def test_a_model_goes_by_value_if_its_descriptors_are_kept_back(card, monkeypatch):
    """As a security module may do."""
    monkeypatch.setattr(connection.Channel, "pass_on", lambda *_: None)
    session, x = card.session("b", card.folder / "external.onnx"), np.ones((64, 1024), "f")
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], models.directly(MODEL, {"x": x})[0])
