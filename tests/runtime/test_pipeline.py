"""One model over several slices."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests.support import models
from tests.support.machine import eventually, kill
from tests.support.models import FLOAT
from vnpu.runtime import BadInput, DoesNotFit, InferenceSession
from vnpu.tools import sample_model

FEED = {"x": np.full((2, 1024), 1e-3, "f")}


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(a=(30, "48MiB"), b=(30, "96MiB"), c=(30, "48MiB"))
    return shared_host


def across(card, names, model, **options):
    return InferenceSession(model, slice=[str(card.socket(name)) for name in names], **options)


def test_a_model_that_fits_on_neither_slice_runs_on_both(card, tmp_path):
    model = models.layers(30, 1024)
    onnx.save(onnx.load_from_string(model), tmp_path / "m.onnx", save_as_external_data=True)
    with pytest.raises(DoesNotFit):
        across(card, "b", tmp_path / "m.onnx")
    session, expected = across(card, "ab", tmp_path / "m.onnx"), models.directly(model, FEED)[0]
    assert [card.usage(name)["models"][0]["memory"] >> 22 for name in "ab"] == [10, 20]
    assert (session.get_inputs(), session.get_outputs()[0].name) == ([("x", "tensor(float)", ["n", 1024])], "y")
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(y, expected) for (y,) in pool.map(lambda _: session.run(None, FEED), range(9)))
    kill(card.usage("b")["worker_pid"])
    eventually(lambda: not session._replicas[1].connection.alive())
    np.testing.assert_array_equal(session.run(None, FEED, keep=["y"])[0].numpy(), expected)
    for feed, names, said in [
        (FEED | {"z": 1}, None, "no input 'z'"),
        (FEED, ["h1"], "no output"),
        ({}, None, "missing"),
    ]:
        with pytest.raises(BadInput, match=said):
            session.run(names, feed)


def test_a_model_runs_over_two_cards(host):
    model = models.layers(20, 1024)
    for name, cpu in zip("ab", sorted(os.sched_getaffinity(0))[-2:], strict=True):
        host.run("card-create", f"card-{name}", "--cpus", cpu, "--memory", "64MiB")
        host.run("slice-create", name, "--card", f"card-{name}", "--share", 100, "--memory", "64MiB")
    session = across(host, "ab", model)
    np.testing.assert_array_equal(session.run(None, FEED)[0], models.directly(model, FEED)[0])
    assert [host.usage(name)["models"][0]["memory"] >> 22 for name in "ab"] == [10, 10]


def test_a_model_too_large_for_all_of_them_says_by_how_much(card):
    with pytest.raises(DoesNotFit, match=r"weights take 120MiB, and its slices have 9\d.* free"):
        across(card, "ac", models.layers(30, 1024))
    eventually(lambda: card.usage("a")["sessions"] == card.usage("c")["sessions"] == 0)


def test_a_convolutional_network_gives_the_same_results(card):
    session = across(card, "abc", sample_model.model(), split=True)
    assert len(session._replicas) > 1
    got = session.run(None, {"image": sample_model.images(1)})[0]
    np.testing.assert_allclose(got, sample_model.run_directly(sample_model.images(1)), rtol=1e-5)


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(["Add", "Mul", "weigh", "quantized", "If"]), *[st.integers(0, 99)] * 2),
        min_size=1,
        max_size=10,
    ),
    st.sets(st.integers(0, 99), min_size=1, max_size=3),
    st.booleans(),
)
def test_any_graph_gives_the_same_results(card, steps, shown, is_reversed):
    """With skips, shared weights, unused inputs, subgraphs that read from outside, and outputs from anywhere."""
    random, names, nodes = np.random.default_rng(0), ["p", "q"], []
    weights = [numpy_helper.from_array(random.integers(-1, 2, (96, 96)).astype("f"), f"w{n}") for n in range(3)]
    weights += [numpy_helper.from_array(np.eye(96, dtype="i1"), "eye"), numpy_helper.from_array(np.float32(2), "two")]
    nodes.append(helper.make_node("DequantizeLinear", ["eye", "two"], ["doubling"]))
    for kind, first, second in steps:
        left, right, result = names[-1 - first % len(names)], names[second % len(names)], f"t{len(names)}"
        if kind == "If":
            branches = {
                side: helper.make_graph(
                    [helper.make_node("Neg", [name], [side + result])],
                    side,
                    [],
                    [helper.make_tensor_value_info(side + result, FLOAT, None)],
                )
                for side, name in (("then_branch", left), ("else_branch", right))
            }
            nodes.append(helper.make_node("If", ["flag"], [result], **branches))
        else:
            other = {"weigh": f"w{second % 3}", "quantized": "doubling"}.get(kind)
            nodes.append(helper.make_node("MatMul" if other else kind, [left, other or right], [result]))
        names.append(result)
    outputs = [
        (name, FLOAT, None) for name in {names[-1], *(names[number % len(names)] for number in shown)} - {"p", "q"}
    ]
    inputs = [("p", FLOAT, [96, 96]), ("q", FLOAT, [96, 96]), ("flag", onnx.TensorProto.BOOL, [])]
    model = models.build(nodes[:: -1 if is_reversed else 1], inputs, sorted(outputs), weights).SerializeToString()
    feed = {name: random.integers(-1, 2, (96, 96)).astype("f") for name in "pq"} | {"flag": np.array(is_reversed)}
    session = across(card, "abc", model, split=True)
    for asked in (None, [min(outputs)[0]]):
        for got, expected in zip(session.run(asked, feed), models.directly(model, feed, asked), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-5 * (1 + abs(expected).max()))
