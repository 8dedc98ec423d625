"""The real ONNX Runtime, if the program has it. Whatever runs no model comes from there."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

NATIVE = "onnxruntime_pybind11_state"
_PRIVATE_NAME = "_vnpu_onnxruntime"


@functools.cache
def spec() -> importlib.machinery.ModuleSpec | None:
    elsewhere = [folder for folder in sys.path if not os.path.exists(f"{folder}/onnxruntime/installed.py")]
    found = importlib.machinery.PathFinder.find_spec("onnxruntime", elsewhere)
    return found if found and found.origin else None


def folders(*within: str) -> list[str]:
    found = spec()
    return [os.path.join(folder, *within) for folder in found.submodule_search_locations or ()] if found else []


@functools.cache
def capi(name: str) -> ModuleType | None:
    """A module of that package, whose usual name is taken."""
    found = importlib.machinery.PathFinder.find_spec(f"{_PRIVATE_NAME}.{name}", folders("capi"))
    if found is None or found.loader is None:
        return None
    importlib.import_module("onnxruntime.capi._ld_preload")
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def member(name: str, of: str = NATIVE) -> Any:
    module = None if name.startswith("__") else capi(of)
    if module is None:
        raise AttributeError(f"onnxruntime.{name} is not a part of a vnpu slice. Install onnxruntime beside it.")
    if not hasattr(module, name):
        raise AttributeError(f"module 'onnxruntime' has no attribute '{name}'")
    return getattr(module, name)


def take_over() -> None:
    found = spec()
    if found is None or found.loader is None:
        raise ModuleNotFoundError("VNPU_SHIM is 0, and ONNX Runtime is not installed here.", name="onnxruntime")
    for name in [name for name in sys.modules if name.startswith("onnxruntime.")]:
        del sys.modules[name]
    sys.modules["onnxruntime"] = importlib.util.module_from_spec(found)
    found.loader.exec_module(sys.modules["onnxruntime"])
