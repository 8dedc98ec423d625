"""Where programs look for ONNX Runtime's exceptions and its compiled functions."""

from .. import installed
from . import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
__path__ += installed.folders("capi")
