"""Writing an ONNX graph layer by layer, with seeded weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Flow(NamedTuple):
    """A tensor between two layers."""

    name: str
    channels: int


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    mean: float
    spread: float
    trained: bool


class Graph:
    """Weights are drawn only by `model`, so that a network can be counted without filling memory."""

    def __init__(self, name: str, shape: Sequence[int], element_type: int = TensorProto.FLOAT) -> None:
        self.input = Flow("input", shape[1])
        self._name, self._declared = name, helper.make_tensor_value_info("input", element_type, shape)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._weights: dict[str, _Weight] = {}
        self._classes = 0

    @property
    def parameters(self) -> int:
        """Without batch normalization's running statistics, as they are usually counted."""
        return sum(math.prod(weight.shape) for weight in self._weights.values() if weight.trained)

    def weight(self, *shape: int, mean: float = 0, spread: float = 0, trained: bool = True) -> str:
        name = f"weight{len(self._weights)}"
        self._weights[name] = _Weight(shape, mean, spread, trained)
        return name

    def constant(self, value: object, kind: type[np.generic] = np.int64) -> str:
        self._constants.append(numpy_helper.from_array(np.array(value, kind), f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def op(self, kind: str, x: Flow, *more: Flow | str, channels: int = 0, **attributes: Any) -> Flow:
        names = [source if isinstance(source, str) else source.name for source in (x, *more)]
        result = Flow(f"{kind.lower()}{len(self._nodes)}", channels or x.channels)
        self._nodes.append(helper.make_node(kind, names, [result.name], **attributes))
        return result

    def conv(
        self,
        x: Flow,
        channels: int,
        kernel: int | tuple[int, int],
        stride: int = 1,
        padded: bool = True,
        groups: int = 1,
        bias: bool = False,
    ) -> Flow:
        sides = (kernel, kernel) if isinstance(kernel, int) else kernel
        each = (x.channels // groups, *sides)
        # He's spread keeps activations near 1 at any depth, away from the slow arithmetic of subnormal numbers.
        weights = [self.weight(channels, *each, spread=math.sqrt(2 / math.prod(each)))]
        weights += [self.weight(channels)] if bias else []
        pads = [side // 2 * padded for side in sides] * 2
        return self.op("Conv", x, *weights, channels=channels, strides=[stride] * 2, pads=pads, group=groups)

    def batch_norm(self, x: Flow, scale: float = 1) -> Flow:
        learnt = self.weight(x.channels, mean=scale), self.weight(x.channels)
        running = self.weight(x.channels, trained=False), self.weight(x.channels, mean=1, trained=False)
        return self.op("BatchNormalization", x, *learnt, *running)

    def layer_norm(self, x: Flow) -> Flow:
        return self.op("LayerNormalization", x, self.weight(x.channels, mean=1), self.weight(x.channels))

    def pool(self, kind: str, x: Flow, kernel: int, stride: int, pad: int = 0) -> Flow:
        return self.op(kind, x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[pad] * 4)

    def concat(self, *branches: Flow) -> Flow:
        return self.op("Concat", *branches, channels=sum(flow.channels for flow in branches), axis=1)

    def dense(self, x: Flow, channels: int) -> Flow:
        weights = self.weight(x.channels, channels, spread=math.sqrt(1 / x.channels)), self.weight(channels)
        return self.op("Gemm", x, *weights, channels=channels)

    def classify(self, x: Flow, classes: int) -> "Graph":
        self._classes = classes
        self.op("Softmax", self.dense(x, classes))
        return self

    def model(self) -> onnx.ModelProto:
        scores = helper.make_tensor_value_info(self._nodes[-1].output[0], TensorProto.FLOAT, [1, self._classes])
        graph = helper.make_graph(self._nodes, self._name, [self._declared], [scores], self._constants)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
        random = np.random.default_rng(0)
        for name, (shape, mean, spread, _) in self._weights.items():
            values = random.standard_normal(shape, np.float32) * np.float32(spread) + np.float32(mean)
            model.graph.initializer.append(numpy_helper.from_array(values, name))
        return model
