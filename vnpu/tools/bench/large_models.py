"""Models that are too large to ship, written with weights that mean nothing. Their speed does not depend on those."""

import json
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from vnpu.types.units import MIB

# SmolLM2-135M's.
_LAYERS, _WIDTH, _HEADS, _CACHED_HEADS, _HEAD_SIZE, _INNER, _WORDS, _POSITIONS = 30, 576, 9, 3, 64, 1536, 49152, 8192


class _Writer:
    def __init__(self, data: IO[bytes]) -> None:
        self._data, self._random = data, np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[TensorProto] = []

    def weights(self, *shape: int) -> str:
        tensor = TensorProto(name=f"w{len(self._weights)}", dims=shape, data_type=TensorProto.FLOAT)
        values = (self._random.random(shape, np.float32) - 0.5) / np.float32(shape[0] ** 0.5)
        place = {
            "location": Path(self._data.name).name,
            "offset": self._data.tell(),
            "length": self._data.write(values.data),
        }
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        tensor.data_location = TensorProto.EXTERNAL
        self._weights.append(tensor)
        return tensor.name

    def node(self, operator: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any) -> str:
        """Its first output."""
        outputs = outputs or [f"t{len(self._nodes)}"]
        self._nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0]

    def save(self, path: Path, inputs: list[Any], outputs: list[Any]) -> None:
        sides = [[helper.make_tensor_value_info(*value) for value in side] for side in (inputs, outputs)]
        graph = helper.make_graph(self._nodes, path.stem, sides[0], sides[1], self._weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        path.write_bytes(helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString())


def layers(path: Path, size: int) -> None:
    """Square layers of 16 MiB each, with external data."""
    with path.with_suffix(".data").open("wb") as data:
        writer, last = _Writer(data), "x"
        for _ in range(size // (16 * MIB)):
            last = writer.node("MatMul", last, writer.weights(2048, 2048))
    writer.save(path, [("x", TensorProto.FLOAT, [1, 2048])], [(last, TensorProto.FLOAT, [1, 2048])])


def language_model(folder: Path) -> None:
    """The graph that onnxruntime-genai's builder makes of SmolLM2-135M, in float32."""
    folder.mkdir()
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"head_size": _HEAD_SIZE}}}))
    with (folder / "model.data").open("wb") as data:
        writer = _Writer(data)
        node, weights = writer.node, writer.weights
        one = node("Constant", value_ints=[1])
        lengths = node("Sub", node("ReduceSum", "attention_mask", one, keepdims=0), one)
        total = node("Gather", node("Shape", "attention_mask"), node("Constant", value_int=1))
        positions = [node("Cast", value, to=TensorProto.INT32) for value in (lengths, total)]
        positions += [weights(_POSITIONS, _HEAD_SIZE // 2) for _ in ("cosines", "sines")]
        words = weights(_WIDTH, _WORDS)
        stream = node("Gather", node("Transpose", words), "input_ids")
        normal = node("SimplifiedLayerNormalization", stream, weights(_WIDTH), axis=-1)
        for layer in range(_LAYERS):
            packed = node("MatMul", normal, weights(_WIDTH, (_HEADS + 2 * _CACHED_HEADS) * _HEAD_SIZE))
            past, present = (
                [f"{side}.{layer}.{part}" for part in ("key", "value")] for side in ("past_key_values", "present")
            )
            how = {"num_heads": _HEADS, "kv_num_heads": _CACHED_HEADS, "do_rotary": 1, "domain": "com.microsoft"}
            attended = node(
                "GroupQueryAttention", packed, "", "", *past, *positions, outputs=[f"a{layer}", *present], **how
            )
            normal, stream = _add_and_norm(writer, stream, node("MatMul", attended, weights(_WIDTH, _WIDTH)))
            gate, up = (node("MatMul", normal, weights(_WIDTH, _INNER)) for _ in range(2))
            gated = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
            normal, stream = _add_and_norm(writer, stream, node("MatMul", gated, weights(_INNER, _WIDTH)))
        node("MatMul", normal, words, outputs=["logits"])
    caches = [f"{layer}.{part}" for layer in range(_LAYERS) for part in ("key", "value")]
    inputs = [
        ("input_ids", TensorProto.INT64, ["batch", "new"]),
        ("attention_mask", TensorProto.INT64, ["batch", "all"]),
    ]
    inputs += [(f"past_key_values.{name}", TensorProto.FLOAT, _cache_shape("past")) for name in caches]
    outputs = [(f"present.{name}", TensorProto.FLOAT, _cache_shape("all")) for name in caches]
    writer.save(folder / "model.onnx", inputs, [("logits", TensorProto.FLOAT, ["batch", "new", _WORDS]), *outputs])


def _cache_shape(tokens: str) -> list[Any]:
    return ["batch", _CACHED_HEADS, tokens, _HEAD_SIZE]


def _add_and_norm(writer: _Writer, stream: str, added: str) -> tuple[str, str]:
    outputs = [f"{added}.normal", "", "", f"{added}.sum"]
    writer.node(
        "SkipSimplifiedLayerNormalization",
        stream,
        added,
        writer.weights(_WIDTH),
        outputs=outputs,
        domain="com.microsoft",
    )
    return outputs[0], outputs[3]
