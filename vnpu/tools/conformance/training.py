"""Turning a classifier into one step of its own training, since ONNX Runtime has no gradients.

The step runs the whole network forward, and descends the cross-entropy in its last dense layer.
"""

import onnx
from onnx import TensorProto, helper

from vnpu.tools.conformance.workload import LABEL, LOSS, NEXT

_RATE = 0.001
_AXES_AS_INPUT = 13  # The opset. A supplied model may be older.


def step_of(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """None if it has no dense layer. Each trained weight is an input, and comes out again under a name with NEXT."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type == "Gemm" and set(node.input[1:]) <= set(stored)]
    if not layers or stored[layers[-1].input[1]].data_type != TensorProto.FLOAT:
        return None
    step = onnx.ModelProto()
    step.CopyFrom(model)
    step.ir_version = max(step.ir_version, 4)  # Before that, no input could take a weight's place.
    graph, last = step.graph, layers[-1]
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in last.attribute)
    classes = stored[last.input[1]].dims[0 if is_transposed else 1]
    graph.initializer.append(helper.make_tensor("step/rate", TensorProto.FLOAT, [], [_RATE]))
    graph.initializer.append(helper.make_tensor("step/rows", TensorProto.INT64, [1], [0]))
    opset = max(opset.version for opset in step.opset_import if opset.domain in ("", "ai.onnx"))
    graph.node.extend(_backward(last, is_transposed, opset))
    graph.input.append(_floats(LABEL, ["batch", classes]))
    del graph.output[:]
    graph.output.append(_floats(LOSS, []))
    for name in last.input[1:]:
        if name not in (source.name for source in graph.input):
            graph.input.append(_floats(name, list(stored[name].dims)))
        graph.output.append(_floats(NEXT + name, list(stored[name].dims)))
    return step


def _floats(name: str, shape: list[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _backward(layer: onnx.NodeProto, is_transposed: bool, opset: int) -> list[onnx.NodeProto]:
    features, weights, *biases = layer.input
    node, factors = helper.make_node, ["step/push", features] if is_transposed else [features, "step/push"]
    over_batch = node("ReduceSum", ["step/push", "step/rows"], ["step/change"], keepdims=0)
    if opset < _AXES_AS_INPUT:
        over_batch = node("ReduceSum", ["step/push"], ["step/change"], keepdims=0, axes=[0])
    return [
        node("LogSoftmax", [layer.output[0]], ["step/log"], axis=1),
        node("Mul", ["step/log", LABEL], ["step/picked"]),
        node("ReduceSum", ["step/picked"], ["step/sum"], keepdims=0),
        node("Neg", ["step/sum"], [LOSS]),
        node("Exp", ["step/log"], ["step/guess"]),
        node("Sub", [LABEL, "step/guess"], ["step/miss"]),
        node("Mul", ["step/miss", "step/rate"], ["step/push"]),
        node("Gemm", [*factors, weights], [NEXT + weights], transA=1),
        over_batch,
        *(node("Add", [bias, "step/change"], [NEXT + bias]) for bias in biases),
    ]
