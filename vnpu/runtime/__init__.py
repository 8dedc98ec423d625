"""What a workload imports. Everything in `__all__` is public and stays compatible.

from vnpu.runtime import InferenceSession

outputs = InferenceSession("model.onnx").run(None, {"x": x})
"""

from vnpu.model.errors import BadInput, DoesNotFit, NotFound, NotReady, VnpuError
from vnpu.runtime.query import slice_info
from vnpu.runtime.replica import DeviceTensor
from vnpu.runtime.session import InferenceSession, ModelMetadata, NodeArg

__all__ = [
    "BadInput",
    "DeviceTensor",
    "DoesNotFit",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "NotFound",
    "NotReady",
    "VnpuError",
    "slice_info",
]
