"""One-operator models."""

from vnpu.wire.element_types import BY_DTYPE
from vnpu.wire.protobuf import integer, nested

_IR_VERSION, _OPSET = 8, 17


def unary(operator: str, dtype: str, length: int | None = None) -> bytes:
    """y = operator(x), on a vector of that length or on any shape."""
    shape = b"" if length is None else nested(2, nested(1, integer(1, length)))
    return _model(operator, 1, _tensor_type(dtype, shape), _tensor_type(dtype, shape))


def square(operator: str, dtype: str) -> bytes:
    """y = operator(x, x). Products of bytes are 32-bit."""
    return _model(operator, 2, _tensor_type(dtype), _tensor_type("int32" if dtype == "int8" else dtype))


def _tensor_type(dtype: str, shape: bytes = b"") -> bytes:
    return nested(2, nested(1, integer(1, BY_DTYPE[dtype].number) + shape))


def _model(operator: str, operands: int, x_type: bytes, y_type: bytes) -> bytes:
    node = nested(1, b"x") * operands + nested(2, b"y") + nested(4, operator.encode())
    ends = nested(11, nested(1, b"x") + x_type) + nested(12, nested(1, b"y") + y_type)
    graph = nested(1, node) + nested(2, b"vnpu") + ends
    return integer(1, _IR_VERSION) + nested(7, graph) + nested(8, integer(2, _OPSET))
