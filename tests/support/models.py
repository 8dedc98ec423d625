"""Small ONNX models for tests."""

import time

import numpy as np
import onnx.parser
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

FLOAT = TensorProto.FLOAT


def build(nodes, inputs, outputs, weights=()):
    """Inputs and outputs are (name, element type, shape)."""
    sides = [[helper.make_tensor_value_info(*value) for value in side] for side in (inputs, outputs)]
    graph = helper.make_graph(nodes, "test", *sides, list(weights))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def parsed(graph):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]> {graph}'
    ).SerializeToString()


def single(op, element=FLOAT, result=None, **attributes):
    node = helper.make_node(op, ["x"], ["y"], **attributes)
    return build([node], [("x", element, None)], [("y", result or element, None)]).SerializeToString()


def dense(rows, columns):
    """y = x @ seeded weights, which take 4 * rows * columns bytes."""
    weights = np.random.default_rng(1).random((rows, columns), np.float32)
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    ends = [("x", FLOAT, ["n", rows])], [("y", FLOAT, ["n", columns])]
    return build([node], *ends, [numpy_helper.from_array(weights, "w")])


def layers(count, width):
    """A chain of square layers, which take 4 * count * width ** 2 bytes."""
    names = ["x", *(f"h{index}" for index in range(1, count)), "y"]
    nodes = [helper.make_node("MatMul", [names[index], f"w{index}"], [names[index + 1]]) for index in range(count)]
    random = np.random.default_rng(1)
    drawn = (
        random.random((width, width), np.float32) * np.float32(2 / width) for _ in nodes
    )  # So that none overflows.
    weights = [numpy_helper.from_array(values, node.input[1]) for values, node in zip(drawn, nodes, strict=True)]
    return build(nodes, [("x", FLOAT, ["n", width])], [("y", FLOAT, ["n", width])], weights).SerializeToString()


def filler():
    """Makes as many ones as it is asked for, and returns the largest."""
    item = numpy_helper.from_array(np.ones(1, np.float32))
    nodes = [
        helper.make_node("ConstantOfShape", ["count"], ["ones"], value=item),
        helper.make_node("ReduceMax", ["ones"], ["y"]),
    ]
    return build(nodes, [("count", TensorProto.INT64, [1])], [("y", FLOAT, None)]).SerializeToString()


def spinner():
    """Computes for as many rounds as it is asked for."""
    body = helper.make_graph(
        [helper.make_node("Identity", ["go"], ["again"]), helper.make_node("Sin", ["before"], ["after"])],
        "round",
        [
            helper.make_tensor_value_info("round", TensorProto.INT64, []),
            helper.make_tensor_value_info("go", TensorProto.BOOL, []),
            helper.make_tensor_value_info("before", FLOAT, [4096]),
        ],
        [
            helper.make_tensor_value_info("again", TensorProto.BOOL, []),
            helper.make_tensor_value_info("after", FLOAT, [4096]),
        ],
    )
    start = numpy_helper.from_array(np.ones(4096, np.float32), "start")
    loop = helper.make_node("Loop", ["rounds", "", "start"], ["y"], body=body)
    return build([loop], [("rounds", TensorProto.INT64, [])], [("y", FLOAT, [4096])], [start]).SerializeToString()


def directly(model, feed, names=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(names, feed)


def rounds_for(seconds):
    """Of the spinner, to take about that much CPU time on this machine."""
    started = time.process_time()
    directly(spinner(), {"rounds": np.array(10_000)})
    return int(10_000 * seconds / (time.process_time() - started))


NEGATE = single("Neg")
ADD = parsed("g (float[n] x, float[1] step) => (float[n] y) { y = Add(x, step) }")


def assert_works(session):
    """For a session of NEGATE."""
    x = np.random.default_rng().random(5, np.float32)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x)
