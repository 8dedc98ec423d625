"""ONNX's element types."""

from __future__ import annotations

from typing import NamedTuple


class ElementType(NamedTuple):
    number: int
    declared: str  # As in "tensor(float)".
    dtype: str  # numpy's name, or that of ml_dtypes.
    bits: int


_ALL = [
    ElementType(*row)
    for row in (
        *((1, "float", "float32", 32), (10, "float16", "float16", 16), (11, "double", "float64", 64)),
        *((2, "uint8", "uint8", 8), (4, "uint16", "uint16", 16), (12, "uint32", "uint32", 32)),
        *((3, "int8", "int8", 8), (5, "int16", "int16", 16), (6, "int32", "int32", 32)),
        *((7, "int64", "int64", 64), (13, "uint64", "uint64", 64), (9, "bool", "bool", 8), (8, "string", "object", 0)),
        *((14, "complex64", "complex64", 64), (15, "complex128", "complex128", 128), (16, "bfloat16", "bfloat16", 16)),
        *((17, "float8e4m3fn", "float8_e4m3fn", 8), (18, "float8e4m3fnuz", "float8_e4m3fnuz", 8)),
        *((19, "float8e5m2", "float8_e5m2", 8), (20, "float8e5m2fnuz", "float8_e5m2fnuz", 8)),
        *((21, "uint4", "uint4", 4), (22, "int4", "int4", 4)),
    )
]
BY_NUMBER = {kind.number: kind for kind in _ALL}
BY_DTYPE = {kind.dtype: kind for kind in _ALL}
BY_DECLARATION = {f"tensor({kind.declared})": kind for kind in _ALL}
