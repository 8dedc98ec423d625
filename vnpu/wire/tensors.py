"""Tensors as message parts: dense, row-major and little-endian, described in the document."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vnpu.types.errors import BadInput, ProtocolError
from vnpu.wire.documents import Document

Tensor = NDArray[Any]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
STANDARD = {
    np.dtype(name): name for name in ("bool", *_INTEGERS, "float16", "float32", "float64", "complex64", "complex128")
}
# Types that numpy lacks, by their ml_dtypes name, and the integers that hold their bits without it.
EXTENDED = {"bfloat16": "uint16", "int4": "uint8", "uint4": "uint8"}
EXTENDED |= {f"float8_{layout}": "uint8" for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
HOLDERS = {name: np.dtype(holder) for name, holder in ({name: name for name in STANDARD.values()} | EXTENDED).items()}


def pack(name: str, tensor: Tensor, dtype: str | None = None) -> tuple[Document, memoryview]:
    """A tensor's description and bytes. `dtype` names the type of bits held as integers."""
    dtype = dtype or STANDARD.get(tensor.dtype)
    if dtype is None:
        tensor, dtype = tensor.astype(tensor.dtype.newbyteorder("="), copy=False), tensor.dtype.name
    if dtype not in HOLDERS:
        raise BadInput(f"'{name}' has type {tensor.dtype}, which ONNX lacks. Pass numbers, booleans or strings.")
    return {"name": name, "dtype": dtype, "shape": tensor.shape}, tensor.ravel().view(np.uint8).data


def unpack(description: Document, data: bytearray) -> Tensor:
    """A tensor over `data`, with an extended type left as integers."""
    try:
        tensor: Tensor = np.ndarray(description["shape"], HOLDERS[description["dtype"]], data)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ProtocolError("A tensor has an unknown type, or a shape that its bytes do not fill.") from error
    if tensor.nbytes != len(data):
        raise ProtocolError("A tensor's shape does not match its length.")
    return tensor


def lying_in(memory: memoryview, description: Document, places: Collection[int]) -> list[Tensor]:
    try:
        if min(places) < 0:
            raise ValueError
        shape, holder = description["shape"], HOLDERS[description["dtype"]]
        return [np.ndarray(shape, holder, memory, at) for at in places]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ProtocolError("A tensor has an unknown type, or does not lie within the heap.") from error


def with_true_type(tensor: Tensor, dtype: str) -> Tensor:
    if dtype in EXTENDED:
        with contextlib.suppress(ImportError, AttributeError):
            return tensor.view(getattr(importlib.import_module("ml_dtypes"), dtype))  # type: ignore[no-any-return]
    return tensor
