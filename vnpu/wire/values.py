"""Any of ONNX's values as one message part: a dense tensor as it is, the rest as a JSON tree and then tensors."""

from __future__ import annotations

import json
import struct
from typing import Any

import numpy as np

from vnpu.types.errors import BadInput, ProtocolError
from vnpu.wire import tensors
from vnpu.wire.documents import Document

COMPOSITE = "composite"
_LENGTH = struct.Struct("<Q")


def pack(name: str, value: Any, dtype: str | None = None) -> tuple[Document, memoryview]:
    if isinstance(value, np.ndarray) and not _is_text(value):
        return tensors.pack(name, value, dtype)
    dense: list[memoryview] = []
    tree = json.dumps(_tree(name, value, dense)).encode()
    return {"name": name, "dtype": COMPOSITE}, memoryview(b"".join((_LENGTH.pack(len(tree)), tree, *dense)))


def unpack(description: Document, data: bytearray) -> Any:
    if description.get("dtype") != COMPOSITE:
        return tensors.unpack(description, data)
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        return _value(json.loads(data[_LENGTH.size : end]), [memoryview(data)[end:]])
    except (struct.error, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ProtocolError("A string tensor, sequence or map is malformed.") from error


def _is_text(tensor: tensors.Tensor) -> bool:
    return tensor.dtype.kind in "OSUT" or (tensor.dtype.type is np.void and not tensor.dtype.names)


def _tree(name: str, value: Any, dense: list[memoryview]) -> Any:
    if value is None:
        return None
    if isinstance(value, (list, tuple)):
        return [_tree(name, item, dense) for item in value]
    if isinstance(value, dict):
        return {"map": [[_scalar(name, key), _scalar(name, item)] for key, item in value.items()]}
    value = np.asarray(value)
    if _is_text(value):
        return {"strings": [_text(name, item) for item in value.ravel().tolist()], "shape": value.shape}
    description, part = tensors.pack(name, value)
    dense.append(part)
    return {"dtype": description["dtype"], "shape": value.shape, "size": len(part)}


def _scalar(name: str, value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, (int, float, str)):
        raise BadInput(f"'{name}' is a map with a {type(value).__name__} in it. Use numbers and strings.")
    return value


def _text(name: str, value: object) -> str:
    try:
        return value.decode() if isinstance(value, bytes) else str(value)  # As ONNX Runtime does.
    except UnicodeDecodeError as error:
        raise BadInput(f"'{name}' holds bytes that are not UTF-8. Decode them first.") from error


def _value(tree: Any, rest: list[memoryview]) -> Any:
    """`rest` holds the tensors' bytes that are still to be taken."""
    if tree is None:
        return None
    if isinstance(tree, list):
        return [_value(item, rest) for item in tree]
    if "map" in tree:
        return dict(tree["map"])
    if "strings" in tree:
        return np.fromiter(map(str, tree["strings"]), object).reshape(tree["shape"])
    own, rest[0] = rest[0][: tree["size"]], rest[0][tree["size"] :]
    return tensors.unpack(tree, bytearray(own))
