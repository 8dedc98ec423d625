"""ONNX Runtime's compiled module. Its exceptions are vnpu's own, and each is also a vnpu.runtime.BadInput."""

from __future__ import annotations

import sys
from typing import Any

from vnpu.types.errors import BadInput

from .. import installed

_NAMES = ("EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "ModelLoadCanceled")
_NAMES += ("ModelLoaded", "NoModel", "NoSuchFile", "NotFound", "NotImplemented", "RuntimeException")  # type: ignore[assignment]
_OURS = ("SessionOptions", "RunOptions", "GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder")
ERRORS: dict[str, type[Exception]] = {name: type(name, (BadInput,), {"__module__": __name__}) for name in _NAMES}


def __getattr__(name: str) -> Any:
    if name in ERRORS:
        return ERRORS[name]
    if name in _OURS or name in ("get_available_providers", "get_all_providers", "get_device"):
        return getattr(sys.modules[__name__.rsplit(".", 2)[0]], name)
    return installed.member(name)
