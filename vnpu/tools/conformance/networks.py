"""The standard's four networks as their papers give them, and an encoder for the language load."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from vnpu.tools.conformance.graph import Flow, Graph

_CLASSES = 1000
TOKENS = 128


def _unit(g: Graph, x: Flow, channels: int, kernel: int | tuple[int, int], stride: int = 1, **how: Any) -> Flow:
    return g.op("Relu", g.batch_norm(g.conv(x, channels, kernel, stride, **how)))


def _pooled(g: Graph, x: Flow) -> Flow:
    return g.op("Flatten", g.op("GlobalAveragePool", x))


def mobilenet() -> Graph:
    """The first version, at full width."""
    g = Graph("MobileNet", (1, 3, 224, 224))
    x = _unit(g, g.input, 32, 3, 2)
    stages = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
    for channels, stride in stages:
        x = _unit(g, _unit(g, x, x.channels, 3, stride, groups=x.channels), channels, 1)
    return g.classify(_pooled(g, x), _CLASSES)


def resnet50() -> Graph:
    """Version 1.5, which strides in a block's 3x3 convolution."""
    g = Graph("ResNet-50", (1, 3, 224, 224))
    x = g.pool("MaxPool", _unit(g, g.input, 64, 7, 2), 3, 2, pad=1)
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in (first_stride, *[1] * (blocks - 1)):
            branch = g.conv(_unit(g, _unit(g, x, width, 1), width, 3, stride), 4 * width, 1)
            if x.channels != branch.channels:
                x = g.batch_norm(g.conv(x, branch.channels, 1, stride))
            x = g.op("Relu", g.op("Add", g.batch_norm(branch, scale=0.1), x))  # Else each block doubles the variance.
    return g.classify(_pooled(g, x), _CLASSES)


def vgg16() -> Graph:
    g = Graph("VGG-16", (1, 3, 224, 224))
    x = g.input
    for channels, layers in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(layers):
            x = g.op("Relu", g.conv(x, channels, 3, bias=True))
        x = g.pool("MaxPool", x, 2, 2)
    x = g.op("Flatten", x, channels=512 * 7 * 7)
    for _ in range(2):
        x = g.op("Relu", g.dense(x, 4096))
    return g.classify(x, _CLASSES)


def inception_v3() -> Graph:
    """Without the auxiliary classifier."""
    g = Graph("Inception-v3", (1, 3, 299, 299))
    row, column = (1, 7), (7, 1)

    def chain(x: Flow, *layers: tuple[int, int | tuple[int, int]]) -> Flow:
        for channels, kernel in layers:
            x = _unit(g, x, channels, kernel)
        return x

    def halved(x: Flow, channels: int) -> Flow:
        return _unit(g, x, channels, 3, 2, padded=False)

    def averaged(x: Flow, channels: int) -> Flow:
        return _unit(g, g.pool("AveragePool", x, 3, 1, pad=1), channels, 1)

    def forked(x: Flow) -> tuple[Flow, Flow]:
        return _unit(g, x, 384, (1, 3)), _unit(g, x, 384, (3, 1))

    x = g.pool("MaxPool", chain(_unit(g, halved(g.input, 32), 32, 3, padded=False), (64, 3)), 3, 2)
    x = g.pool("MaxPool", _unit(g, chain(x, (80, 1)), 192, 3, padded=False), 3, 2)
    for channels in (32, 64, 64):
        deep = chain(x, (64, 1), (96, 3), (96, 3))
        x = g.concat(chain(x, (64, 1)), chain(x, (48, 1), (64, 5)), deep, averaged(x, channels))
    x = g.concat(halved(x, 384), halved(chain(x, (64, 1), (96, 3)), 96), g.pool("MaxPool", x, 3, 2))
    for inner in (128, 160, 160, 192):
        deep = chain(x, (inner, 1), (inner, column), (inner, row), (inner, column), (192, row))
        x = g.concat(chain(x, (192, 1)), chain(x, (inner, 1), (inner, row), (192, column)), deep, averaged(x, 192))
    deep = chain(x, (192, 1), (192, row), (192, column))
    x = g.concat(halved(chain(x, (192, 1)), 320), halved(deep, 192), g.pool("MaxPool", x, 3, 2))
    for _ in range(2):
        deep = chain(x, (448, 1), (384, 3))
        x = g.concat(chain(x, (320, 1)), *forked(chain(x, (384, 1))), *forked(deep), averaged(x, 192))
    return g.classify(_pooled(g, x), _CLASSES)


def transformer() -> Graph:
    """BERT-Mini: four layers of width 256. It puts a sentence into one of two classes."""
    g, width = Graph("BERT-Mini", (1, TOKENS), TensorProto.INT64), 256

    def embedded(rows: int, indices: Flow | str) -> Flow:
        return g.op("Gather", Flow(g.weight(rows, width, spread=0.02), width), indices)

    words = embedded(30522, g.op("Reshape", g.input, g.constant([TOKENS])))
    x = g.layer_norm(g.op("Sum", words, embedded(512, g.constant(range(TOKENS))), embedded(2, g.constant(0))))
    for _ in range(4):
        x = g.layer_norm(g.op("Add", x, _attention(g, x, heads=4)))
        x = g.layer_norm(g.op("Add", x, g.dense(g.op("Gelu", g.dense(x, 4 * width)), width)))
    return g.classify(g.op("Tanh", g.dense(g.op("Gather", x, g.constant([0])), width)), 2)


def _attention(g: Graph, x: Flow, heads: int) -> Flow:
    def by_head(*order: int) -> Flow:
        return g.op("Transpose", g.op("Reshape", g.dense(x, x.channels), g.constant([TOKENS, heads, -1])), perm=order)

    scale = g.constant(math.sqrt(heads / x.channels), np.float32)
    attention = g.op("Softmax", g.op("Mul", g.op("MatMul", by_head(1, 0, 2), by_head(1, 2, 0)), scale))
    mixed = g.op("Transpose", g.op("MatMul", attention, by_head(1, 0, 2)), perm=(1, 0, 2))
    return g.dense(g.op("Reshape", mixed, g.constant([TOKENS, -1])), x.channels)


NETWORKS: dict[str, Callable[[], Graph]] = {
    "mobilenet": mobilenet,
    "resnet50": resnet50,
    "vgg16": vgg16,
    "inception-v3": inception_v3,
    "transformer": transformer,
}
