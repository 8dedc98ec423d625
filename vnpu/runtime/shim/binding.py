"""ONNX Runtime's IOBinding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .capi.onnxruntime_pybind11_state import ERRORS
from .values import OrtValue, holder_of


class _Memory:
    """Someone else's buffer, in the form that numpy can view."""

    def __init__(self, address: int, holder: np.dtype[Any], shape: Sequence[int]) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": tuple(shape),
            "typestr": holder.str,
            "version": 3,
        }


def _value_at(device_type: str, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    if device_type != "cpu":
        raise ERRORS["InvalidArgument"](f"A slice cannot reach this process's {device_type} memory. Bind a CPU buffer.")
    holder, dtype = holder_of(element_type)
    return OrtValue(np.asarray(_Memory(address, holder, shape)) if address else np.zeros(shape, holder), dtype)


class IOBinding:
    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, OrtValue] = {}
        self.outputs: dict[str, OrtValue | str] = {}  # A buffer, or the device on which to make one.
        self.results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.inputs[name] = OrtValue(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.inputs[name] = _value_at(device_type, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self.outputs[name] = device_type
        elif element_type is None or shape is None:
            raise ValueError("`element_type` and `shape` are to be provided if pre-allocated memory is provided")
        else:
            self.outputs[name] = _value_at(device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self.results)

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() for value in self.results]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self.results = []

    def synchronize_inputs(self) -> None:
        """Every call has finished when it returns."""

    synchronize_outputs = synchronize_inputs
