"""A small image classifier with seeded weights, whose output depends on its input."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from vnpu.wire.tensors import Tensor


def model() -> bytes:
    random = np.random.default_rng(0)
    shapes = {"filters": (16, 3, 3, 3), "dense": (16 * 8 * 8, 10)}
    weights = [
        numpy_helper.from_array(random.normal(0, 0.05, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("Conv", ["image", "filters"], ["features"], pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["features"], ["active"]),
        helper.make_node("MaxPool", ["active"], ["pooled"], kernel_shape=[4, 4], strides=[4, 4]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("MatMul", ["flat", "dense"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["scores"]),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 32, 32])
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(nodes, "classifier", [image], [scores], weights)
    return bytes(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    )


def images(seed: int) -> Tensor:
    return np.random.default_rng(seed).normal(size=(2, 3, 32, 32)).astype(np.float32)


def run_directly(image: Tensor) -> Tensor:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model(), options, providers=["CPUExecutionProvider"])
    return np.asarray(session.run(None, {"image": image})[0])
