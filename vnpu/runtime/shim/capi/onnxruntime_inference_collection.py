"""Where ONNX Runtime defines its classes. Some programs import them from here."""

import sys
from typing import Any

from .. import installed

_PUBLIC = ("InferenceSession", "IOBinding", "OrtValue", "OrtDevice", "copy_tensors")
_PUBLIC += ("AdapterFormat", "ModelCompiler", "SparseTensor")  # type: ignore[assignment]


def __getattr__(name: str) -> Any:
    if name in _PUBLIC or name == "Session":
        return getattr(sys.modules[__name__.rsplit(".", 2)[0]], "InferenceSession" if name == "Session" else name)
    return installed.member(name, "onnxruntime_inference_collection")
