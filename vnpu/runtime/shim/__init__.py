"""What a program on a slice imports as `onnxruntime`. With VNPU_SHIM=0 it gets the real one.

This folder is linked under that name, so its own imports are relative.
"""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

from vnpu.runtime import ModelMetadata, NodeArg
from vnpu.runtime.connection import describe, find_slices, knock

__path__ = [os.path.dirname(__file__)]

from . import capi, installed
from .binding import IOBinding
from .options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from .session import InferenceSession
from .values import OrtDevice, OrtValue, copy_tensors

__path__ += installed.folders()  # For `quantization`, `transformers`, `tools` and `datasets`.
__all__ = ["IOBinding", "InferenceSession", "ModelMetadata", "NodeArg", "OrtDevice", "OrtValue", "capi", "copy_tensors"]
__all__ += ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "RunOptions", "SessionOptions"]
__all__ += ["get_all_providers", "get_available_providers", "get_device", "get_version_string"]
# They set up a library in this process, which runs no model.
_WITHOUT_EFFECT = (
    *("set_default_logger_severity", "set_default_logger_verbosity", "preload_dlls", "set_global_thread_pool_sizes"),
    *("enable_telemetry_events", "disable_telemetry_events", "create_and_register_allocator"),
    "create_and_register_allocator_v2",
)
_REFUSED = (
    *("set_seed", "LoraAdapter", "AdapterFormat", "ModelCompiler", "SparseTensor", "print_debug_info"),
    "register_execution_provider_library",
)
_BUILD_FACTS = ("package_name", "version", "cuda_version")


@functools.cache
def _card() -> dict[str, Any]:
    return describe(find_slices(None)[0])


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
    if name in _REFUSED:
        raise AttributeError(
            f"onnxruntime.{name} is not available on a vnpu slice. Set VNPU_SHIM=0 for the real module."
        )
    if name == "OrtDeviceVendorId":
        return installed.member(name, "onnxruntime_inference_collection")
    if name in _BUILD_FACTS and installed.spec():
        facts = importlib.import_module("onnxruntime.capi.onnxruntime_validation").get_package_name_and_version_info()
        return facts[_BUILD_FACTS.index(name)]
    # `from onnxruntime import quantization` asks here first, and must not load the compiled module.
    if any(os.path.isdir(f"{folder}/{name}") for folder in __path__):
        raise AttributeError(f"onnxruntime.{name} is a package. Import it.")
    return installed.member(name)


if __name__ == "onnxruntime" and os.environ.get("VNPU_SHIM") == "0":
    installed.take_over()
elif __name__ == "onnxruntime":
    knock()
