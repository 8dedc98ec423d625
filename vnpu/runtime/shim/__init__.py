"""What a program on a slice imports as `onnxruntime`. With VNPU_SHIM=0 it gets the real one.

This folder is linked under that name, so its own imports are relative.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

from vnpu.runtime import ModelMetadata, NodeArg
from vnpu.runtime.connection import Connection, find_slices
from vnpu.wire import documents

from . import capi
from .options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from .session import InferenceSession, IOBinding, OrtValue

__all__ = ["IOBinding", "InferenceSession", "ModelMetadata", "NodeArg", "OrtValue", "capi"]
__all__ += ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "RunOptions", "SessionOptions"]
__all__ += ["get_all_providers", "get_available_providers", "get_device", "get_version_string"]
# They set up a library in this process, and there is none.
_WITHOUT_EFFECT = (
    *("set_default_logger_severity", "set_default_logger_verbosity", "preload_dlls"),
    *("enable_telemetry_events", "disable_telemetry_events"),
)


@functools.cache
def _card() -> documents.Document:
    connection = Connection(find_slices(None)[0])
    try:
        return documents.checked(connection.call({"op": "describe"}, ())[0])
    finally:
        connection.close()


def get_available_providers() -> list[str]:
    return list(_card()["providers"])


get_all_providers = get_available_providers


def get_device() -> str:
    return "GPU" if _card()["on_device"] else "CPU"


def get_version_string() -> str:
    return str(_card()["version"])


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return get_version_string()
    if name in _WITHOUT_EFFECT:
        return lambda *_, **__: None
    raise AttributeError(f"onnxruntime.{name} is not available on a vnpu slice. Set VNPU_SHIM=0 for the real module.")


def _give_way_to_the_real_one() -> None:
    elsewhere = [folder for folder in sys.path if not os.path.exists(f"{folder}/onnxruntime/options.py")]
    found = importlib.machinery.PathFinder.find_spec("onnxruntime", elsewhere)
    if found is None or found.loader is None:
        raise ModuleNotFoundError("VNPU_SHIM is 0, and ONNX Runtime is not installed here.", name="onnxruntime")
    for name in [name for name in sys.modules if name.startswith("onnxruntime.")]:
        del sys.modules[name]
    sys.modules["onnxruntime"] = importlib.util.module_from_spec(found)
    found.loader.exec_module(sys.modules["onnxruntime"])


if __name__ == "onnxruntime" and os.environ.get("VNPU_SHIM") == "0":
    _give_way_to_the_real_one()
