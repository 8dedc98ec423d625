"""ONNX Runtime's session, values and bindings, over `vnpu.runtime`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vnpu import runtime
from vnpu.types.errors import BadInput

from .capi import onnxruntime_pybind11_state as errors
from .options import SessionOptions

_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_BUILT_IN = {kind.__name__: kind for kind in (ValueError, TypeError, RuntimeError)}


def _as_onnx_runtime_would(error: BadInput) -> Exception:
    kinds: dict[str, type[Exception]] = {**_BUILT_IN, **vars(errors)}
    return kinds.get(error.cause or "InvalidArgument", errors.Fail)(str(error))


class OrtValue:
    """Always in this process, whichever device is named. `vnpu.runtime` has tensors that stay on the slice."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(cls, array: Any, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        return cls(array if device_type == "cpu" else array.copy())

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(np.zeros(shape, element_type))

    def numpy(self) -> Any:
        return self._value

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def data_type(self) -> str:
        return f"tensor({_ONNX_NAMES.get(self._value.dtype.name, self._value.dtype.name)})"

    def data_ptr(self) -> int:
        return int(self._value.ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def update_inplace(self, array: Any) -> None:
        np.copyto(self._value, array, casting="no")


class _Memory:
    """Someone else's buffer, in the form that numpy can view."""

    def __init__(self, address: int, element_type: Any, shape: Sequence[int]) -> None:
        typestr = np.dtype(element_type).str
        self.__array_interface__ = {"data": (address, False), "shape": tuple(shape), "typestr": typestr, "version": 3}


def _value_at(device_type: str, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    if device_type != "cpu":
        raise errors.InvalidArgument(f"A slice cannot reach this process's {device_type} memory. Bind a CPU buffer.")
    return OrtValue(np.asarray(_Memory(address, element_type, shape)))


class IOBinding:
    def __init__(self, session: InferenceSession | None = None) -> None:
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = OrtValue(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._inputs[name] = _value_at(device_type, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        self._outputs[name] = _value_at(device_type, element_type, shape or (), buffer_ptr) if buffer_ptr else None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Every call has finished when it returns."""

    synchronize_outputs = synchronize_inputs


class InferenceSession(runtime.InferenceSession):
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: object = None,
        provider_options: object = None,
        **kwargs: Any,
    ) -> None:
        self._options = sess_options or SessionOptions()
        if self._options.enable_profiling or self._options.optimized_model_filepath:
            warnings.warn("A vnpu slice writes no profile and no optimized model.", stacklevel=2)
        try:
            super().__init__(path_or_bytes, self._options, **kwargs)
        except BadInput as error:
            raise _as_onnx_runtime_would(error) from None

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None, **more: Any
    ) -> list[Any]:
        if getattr(run_options, "terminate", False):
            raise errors.Fail("The call was not started, since its RunOptions say to terminate.")
        feed = {name: value.numpy() if isinstance(value, OrtValue) else value for name, value in input_feed.items()}
        try:
            return super().run(output_names, feed, **more)
        except BadInput as error:
            raise _as_onnx_runtime_would(error) from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        results = self.run(list(iobinding._outputs), iobinding._inputs, run_options)
        iobinding._results = []
        for (name, bound), result in zip(iobinding._outputs.items(), results, strict=False):
            if bound is not None:
                if (bound.numpy().shape, bound.numpy().dtype) != (result.shape, result.dtype):
                    raise RuntimeError(
                        f"The output '{name}' is {result.dtype}{list(result.shape)}, and its buffer is not."
                    )
                bound.update_inplace(result)
            iobinding._results.append(bound or OrtValue(result))

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """The slice's card decides."""

    def disable_fallback(self) -> None:
        """A slice never falls back."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        return ""
