"""Passing ONNX Runtime the types that numpy lacks. They travel as their bits, one value to an integer."""

import ctypes
import math

import numpy as np
import onnxruntime

from vnpu.wire.documents import Document
from vnpu.wire.element_types import BY_DECLARATION, BY_DTYPE
from vnpu.wire.tensors import EXTENDED, Tensor

_BY_DECLARATION = {declared: kind.dtype for declared, kind in BY_DECLARATION.items() if kind.dtype in EXTENDED}


def declared(args: list[Document]) -> dict[str, str]:
    """Which of a model's inputs and outputs have such a type."""
    return {arg["name"]: _BY_DECLARATION[arg["type"]] for arg in args if arg["type"] in _BY_DECLARATION}


def to_value(name: str, tensor: Tensor, dtype: str | None) -> "onnxruntime.OrtValue":
    if dtype is None:
        return onnxruntime.OrtValue.ortvalue_from_numpy(tensor)
    if tensor.dtype != EXTENDED[dtype]:
        raise ValueError(f"'{name}' must be {dtype}, or its bits as {EXTENDED[dtype]}, not {tensor.dtype}.")
    if dtype.endswith("int4"):
        # ONNX packs two 4-bit values to a byte. The array keeps its shape, and its second half is unused.
        nibbles = np.append(tensor.ravel() & 15, np.zeros(tensor.size % 2, np.uint8))
        tensor = np.resize(nibbles[0::2] | nibbles[1::2] << 4, tensor.shape)
    value = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(tensor, BY_DTYPE[dtype].number)
    value.bits = tensor  # Not every release holds on to the memory that it points into.
    return value


def from_value(value: "onnxruntime.OrtValue", dtype: str | None) -> Tensor:
    if dtype is None:
        return np.asarray(value.numpy())
    bits = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), EXTENDED[dtype])
    if dtype.endswith("int4"):
        bits = np.stack([bits & 15, bits >> 4], axis=1).ravel()[: math.prod(value.shape())]
    return bits.reshape(value.shape())
