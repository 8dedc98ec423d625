"""The CPU engine: ONNX Runtime on the card's cores. Imported by workers only."""

import ctypes
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnxruntime

from vnpu.model.errors import BadInput
from vnpu.wire.documents import Document
from vnpu.wire.tensors import EXTENDED, Tensor

# ONNX's numbers for the types that numpy lacks.
_ELEMENT_TYPES = {
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "uint4": 21,
    "int4": 22,
}
_EXTENDED_BY_DECLARATION = {f"tensor({name.replace('_', '')})": name for name in EXTENDED}
_OUT_OF_MEMORY = re.compile(r"bad_alloc|Failed to allocate|Could not allocate|Cannot allocate memory")
_ERROR_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FATAL_ONLY = 4  # A tenant's errors go to the tenant, not into the card's log.

onnxruntime.set_default_logger_severity(_FATAL_ONLY)


def keep_freed_blocks(largest: int) -> None:
    """Keep freed blocks of up to this size for reuse, and give larger ones back to the kernel.

    Faulting buffers in anew slows every call, while holes in the heap count against the slice's memory.
    """
    largest = min(largest, 32 << 20)  # glibc allows no more.
    _LIBC.mallopt(_M_MMAP_THRESHOLD, largest)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 * largest)


@contextmanager
def _explained(failed: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base.
        if _OUT_OF_MEMORY.search(str(error)):
            raise MemoryError from None
        reason = " ".join(_ERROR_PREFIX.sub("", str(error)).split())
        raise BadInput(f"{failed}: {reason[:2000]}") from None


class Model:
    """Raises BadInput for a fault of the model or its inputs, and MemoryError at the slice's cap."""

    def __init__(self, model: bytes, external: dict[str, bytearray], threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        # Spinning would be charged to the slice, and an arena would keep memory from its other models.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        with _explained("The model cannot be loaded"):
            if external:
                files = list(external.values())
                options.add_external_initializers_from_files_in_memory(
                    list(external), files, [len(file) for file in files]
                )
            self._session = onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        self._session._model_bytes = None  # Kept only for a fall-back that is off; it would count.
        self.inputs, self.outputs = (
            [{"name": arg.name, "type": arg.type, "shape": arg.shape} for arg in side]
            for side in (self._session.get_inputs(), self._session.get_outputs())
        )
        self._extended = _extended_types(self.inputs + self.outputs)

    def run(self, names: list[str], feed: dict[str, Tensor]) -> list[tuple[str, Tensor, str | None]]:
        """Each output's name and value, and its true type if the value holds that as integers."""
        names = names or [output["name"] for output in self.outputs]
        with _explained("The model cannot run on these inputs"):
            values = self._run_extended(names, feed) if self._extended else self._session.run(names, feed)
        for name, value in zip(names, values, strict=True):
            if not isinstance(value, np.ndarray):
                raise BadInput(f"The output '{name}' is not a tensor. Ask only for tensor outputs.")
        return [(name, value, self._extended.get(name)) for name, value in zip(names, values, strict=True)]

    def extended_type(self, name: str) -> str | None:
        return self._extended.get(name)

    def _run_extended(self, names: list[str], feed: dict[str, Tensor]) -> list[Tensor]:
        bits = {name: _to_bits(name, tensor, self._extended.get(name)) for name, tensor in feed.items()}
        values = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(tensor, _ELEMENT_TYPES[self._extended[name]])
            if name in self._extended
            else onnxruntime.OrtValue.ortvalue_from_numpy(tensor)
            for name, tensor in bits.items()
        }
        results = self._session.run_with_ort_values(names, values)
        return [
            _from_bits(value, self._extended[name]) if name in self._extended else value.numpy()
            for name, value in zip(names, results, strict=True)
        ]


def _extended_types(args: list[Document]) -> dict[str, str]:
    declared = {arg["name"]: _EXTENDED_BY_DECLARATION.get(arg["type"]) for arg in args}
    return {name: dtype for name, dtype in declared.items() if dtype}


def _to_bits(name: str, tensor: Tensor, dtype: str | None) -> Tensor:
    if dtype is None:
        return tensor
    if tensor.dtype != EXTENDED[dtype]:
        raise ValueError(f"'{name}' must be {dtype}, or its bits as {EXTENDED[dtype]}, not {tensor.dtype}.")
    if not dtype.endswith("int4"):
        return tensor
    # ONNX packs two 4-bit values to a byte. The array keeps its shape, and its second half is unused.
    nibbles = np.append(tensor.ravel() & 15, np.zeros(tensor.size % 2, np.uint8))
    return np.resize(nibbles[0::2] | nibbles[1::2] << 4, tensor.shape)


def _from_bits(value: "onnxruntime.OrtValue", dtype: str) -> Tensor:
    bits = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), EXTENDED[dtype])
    if dtype.endswith("int4"):
        bits = np.stack([bits & 15, bits >> 4], axis=1).ravel()[: math.prod(value.shape())]
    return bits.reshape(value.shape())
