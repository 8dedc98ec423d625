"""ONNX Runtime's exceptions. Each is also a vnpu.runtime.BadInput."""

from vnpu.types.errors import BadInput


class EPFail(BadInput):
    pass


class Fail(BadInput):
    pass


class InvalidArgument(BadInput):
    pass


class InvalidGraph(BadInput):
    pass


class InvalidProtobuf(BadInput):
    pass


class NoSuchFile(BadInput):
    pass


class NotImplemented(BadInput):
    pass


class RuntimeException(BadInput):
    pass
