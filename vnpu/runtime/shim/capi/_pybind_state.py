"""The name under which ONNX Runtime's own packages import its compiled module."""

from .onnxruntime_pybind11_state import __getattr__

__all__ = ["__getattr__"]
