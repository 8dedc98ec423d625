"""One-operator models, written as protobuf by hand: importing `onnx` would cost every worker 30 MiB."""

# ONNX's numbers for numpy's types.
ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9}
ELEMENT_TYPES |= {"float16": 10, "float64": 11, "uint32": 12, "uint64": 13}
_IR_VERSION, _OPSET = 8, 17


def unary(operator: str, dtype: str, length: int | None = None) -> bytes:
    """y = operator(x), on a vector of that length or on any shape."""
    shape = b"" if length is None else _nested(2, _nested(1, _number(1, length)))
    return _model(operator, 1, _tensor_type(dtype, shape), _tensor_type(dtype, shape))


def square(operator: str, dtype: str) -> bytes:
    """y = operator(x, x). Products of bytes are 32-bit."""
    return _model(operator, 2, _tensor_type(dtype), _tensor_type("int32" if dtype == "int8" else dtype))


def _tensor_type(dtype: str, shape: bytes = b"") -> bytes:
    return _nested(2, _nested(1, _number(1, ELEMENT_TYPES[dtype]) + shape))


def _model(operator: str, operands: int, x_type: bytes, y_type: bytes) -> bytes:
    node = _nested(1, b"x") * operands + _nested(2, b"y") + _nested(4, operator.encode())
    ends = _nested(11, _nested(1, b"x") + x_type) + _nested(12, _nested(1, b"y") + y_type)
    graph = _nested(1, node) + _nested(2, b"vnpu") + ends
    return _number(1, _IR_VERSION) + _nested(7, graph) + _nested(8, _number(2, _OPSET))


def _number(field: int, value: int) -> bytes:
    return bytes([field << 3]) + _varint(value)


def _nested(field: int, content: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
