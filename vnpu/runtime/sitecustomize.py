"""Run by each Python on a slice as it starts. It must not import vnpu, and must suit any version of Python 3.

Libraries such as onnxruntime-genai ask `find_spec` where ONNX Runtime lies, to load its compiled library from there.
This has them told of the real one's folder.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _find(name: str, paths: "list[str]") -> "importlib.machinery.ModuleSpec | None":
    return importlib.machinery.PathFinder.find_spec(name, paths)


def _elsewhere() -> "list[str]":
    return [folder for folder in sys.path if not os.path.exists(folder + "/onnxruntime/installed.py")]


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "importlib.machinery.ModuleSpec | None":
        real = _find(name, _elsewhere()) if name == "onnxruntime" else None
        if real is None or not real.origin:
            return None
        first = _find(name, sys.path) or real
        first.submodule_search_locations = real.submodule_search_locations
        return first


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder)
    _hidden = _find(__name__, _elsewhere())  # The system's or the program's own.
    if _hidden is not None and _hidden.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(_hidden)
        _hidden.loader.exec_module(sys.modules[__name__])
