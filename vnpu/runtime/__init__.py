"""What a workload imports. Everything in `__all__` is public and stays compatible.

from vnpu.runtime import InferenceSession

outputs = InferenceSession("model.onnx").run(None, {"x": x})
"""

from vnpu.runtime.query import slice_info
from vnpu.runtime.replica import DeviceTensor
from vnpu.runtime.session import InferenceSession, ModelMetadata, NodeArg, RunOptions
from vnpu.types.errors import BadInput, DoesNotFit, NotFound, NotReady, VnpuError

__all__ = ["DeviceTensor", "InferenceSession", "ModelMetadata", "NodeArg", "RunOptions", "slice_info"]
__all__ += ["BadInput", "DoesNotFit", "NotFound", "NotReady", "VnpuError"]
