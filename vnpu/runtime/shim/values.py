"""ONNX Runtime's values. One lies in this process, on a slice, or both, and crosses only when it must."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vnpu.runtime import DeviceTensor, VnpuError
from vnpu.wire import tensors
from vnpu.wire.element_types import BY_DTYPE, BY_NUMBER
from vnpu.wire.heap import LARGE

from .refusals import refused

_DEVICE_TYPES = {"cpu": 0, "cuda": 1, "gpu": 1, "webgpu": 1, "dml": 4, "cann": 3, "npu": 3}
_NOT_SOON = -1000
_on_slices: weakref.WeakSet[OrtValue] = weakref.WeakSet()


@dataclass(frozen=True)
class OrtDevice:
    name: str
    number: int
    vendor: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name not in _DEVICE_TYPES:
            raise ValueError(f"Unsupported device type: {ort_device_name}")
        return OrtDevice(ort_device_name, device_id, max(vendor_id, 0))

    def device_id(self) -> int:
        return self.number

    def device_type(self) -> int:
        return _DEVICE_TYPES[self.name]

    def device_vendor_id(self) -> int:
        return self.vendor

    device_mem_type = refused("device_mem_type", "whose card has the memory")


class OrtValue:
    def __init__(self, value: Any, dtype: str | None = None, device: str = "cpu") -> None:
        """`dtype` is the true type of an array that holds bits."""
        self._here: Any = None
        self._was_fetched = False
        self._kept: DeviceTensor | None = None
        self._dtype, self._device, self._uses, self._has_given_address = dtype, device, 0, False
        if isinstance(value, DeviceTensor):
            self._kept, self._dtype = value, value._dtype
            _on_slices.add(self)
        else:
            self._here = value

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Any, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OSUT":
            raise RuntimeError("Creation of OrtValues is currently only supported from non-string numpy arrays")
        OrtDevice.make(device_type, device_id)
        return cls(array if device_type == "cpu" else array.copy(), device=device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Any, /, onnx_element_type: int) -> OrtValue:
        holder, dtype = holder_of(onnx_element_type)
        return cls(data.view(holder), dtype)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        holder, dtype = holder_of(element_type)
        return cls(np.zeros(shape, holder), dtype, OrtDevice.make(device_type, device_id).name)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(np.from_dlpack(data))

    def numpy(self) -> Any:
        """Its memory itself, as in ONNX Runtime. So the slice's copy may go out of date, and is dropped."""
        self.fetch()
        return self._here

    def shape(self) -> list[int]:
        return list((self._kept or self._here).shape)

    def data_type(self) -> str:
        if isinstance(self._here, list):
            return f"seq({OrtValue(self._here[0]).data_type()})" if self._here else "seq(tensor(float))"
        return f"tensor({BY_DTYPE[self._true_type()].declared})"

    def element_type(self) -> int:
        return BY_DTYPE[self._true_type()].number

    def tensor_size_in_bytes(self) -> int:
        return (math.prod(self.shape()) * BY_DTYPE[self._true_type()].bits + 7) // 8

    def data_ptr(self) -> int:
        self._has_given_address = True
        return int(self.numpy().ctypes.data)

    def device_name(self) -> str:
        return self._device

    def has_value(self) -> bool:
        return self._kept is not None or self._here is not None

    def is_tensor(self) -> bool:
        return self._kept is not None or isinstance(self._here, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._here, list)

    def is_sparse_tensor(self) -> bool:
        return False

    as_sparse_tensor = refused("as_sparse_tensor", "which takes no sparse tensor")
    ort_value_from_sparse_tensor = refused("ort_value_from_sparse_tensor", "which takes no sparse tensor")

    def update_inplace(self, data: Any) -> None:
        source = data.numpy() if isinstance(data, OrtValue) else data
        if not isinstance(source, np.ndarray):
            raise TypeError("data must be a numpy.ndarray or an OrtValue.")
        if source.nbytes != self.numpy().nbytes:
            raise RuntimeError("The input size of numpy arrays does not match the size of the OrtValue.")
        np.copyto(self._here, source.reshape(self._here.shape), casting="no")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.numpy(), dtype, copy=True) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def fetch(self) -> None:
        if self._here is None and self._kept is not None:
            self._here, self._was_fetched = self._kept.numpy(), True
        self._kept, self._uses = None, 0

    def for_call(self, session: Any, connections: Sequence[object], may_move: bool) -> Any:
        """An array, or its tensor on one of those connections. One that is used again and again moves to the slice."""
        kept = self._kept
        if kept is not None:
            if kept._connection in connections:
                return kept
            self.fetch()
        self._uses += may_move
        if self._uses >= 2 and may_move and self._could_move():
            self._uses = _NOT_SOON  # In case there is no room.
            with contextlib.suppress(VnpuError):
                self._kept = session.upload(self._here)
                _on_slices.add(self)
                return self._kept
        return tensors.with_true_type(self._here, self._dtype) if self._dtype in tensors.EXTENDED else self._here

    def was_written_on_slice(self) -> None:
        self._dtype, self._here = self._true_type(), None

    def _could_move(self) -> bool:
        """Only if the program has no other way to its memory, by which it could change that unseen."""
        if not isinstance(self._here, np.ndarray) or self._here.nbytes < LARGE or self._dtype in tensors.EXTENDED:
            return False
        is_own = (self._was_fetched or self._here.flags.owndata) and sys.getrefcount(self._here) == _SOLE_REFERENCE
        return is_own and not self._has_given_address

    def _true_type(self) -> str:
        return self._dtype or ("object" if self._here.dtype.kind in "OSUT" else str(self._here.dtype.name))


_probe = OrtValue(np.zeros(1))
_SOLE_REFERENCE = sys.getrefcount(_probe._here)


def holder_of(element_type: Any) -> tuple[np.dtype[Any], str]:
    """For numpy's type or ONNX's number: the type of an array that holds it, and its own name."""
    kind = BY_NUMBER.get(element_type) if isinstance(element_type, int) else BY_DTYPE.get(np.dtype(element_type).name)
    if kind is None or kind.dtype not in tensors.HOLDERS or kind.bits < 8:
        raise RuntimeError(f"A buffer on a vnpu slice cannot have the element type {element_type}.")
    return tensors.HOLDERS[kind.dtype], kind.dtype


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def fetch_all() -> bool:
    """Before a fork, whose child cannot reach them, and to make room. True if there were any."""
    kept = [value for value in list(_on_slices) if value._kept is not None]
    for value in kept:
        with contextlib.suppress(VnpuError):
            value.fetch()
    return bool(kept)


os.register_at_fork(before=fetch_all)
