"""A tenant's model on a worker's backend. Imported by workers only."""

import ctypes
import functools
import os
import re
import time
from typing import Any

import numpy as np
import onnxruntime

from vnpu.card import narrow_types
from vnpu.card.backend import Backend
from vnpu.card.launch_gate import Preempted
from vnpu.types.errors import BadInput
from vnpu.wire.documents import Document

_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|(Failed to|Could not|Cannot) allocate|is smaller than requested bytes|out of memory", re.IGNORECASE
)
_ERROR_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_METADATA = (
    *("producer_name", "graph_name", "domain", "description", "graph_description", "version"),
    "custom_metadata_map",
)
_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.lru_cache(maxsize=1)  # Nothing to do if it is as it was.
def keep_freed_blocks(largest: int) -> None:
    """Keep freed blocks of up to this size for reuse, and give larger ones back to the kernel.

    Faulting buffers in anew slows every call, while holes in the heap count against the slice's memory.
    """
    largest = min(largest, 32 << 20)  # glibc allows no more.
    _LIBC.mallopt(_M_MMAP_THRESHOLD, largest)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 * largest)


def explained(failed: str, error: Exception) -> Exception:
    """ONNX Runtime's errors have no common base, and its only sign of running out of memory is in their text."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return MemoryError()
    reason = " ".join(_ERROR_PREFIX.sub("", str(error)).split())
    return BadInput(f"{failed}: {reason[:2000]}").caused_by(type(error).__name__)


def from_device(value: Any) -> Any:
    return value.numpy() if isinstance(value, onnxruntime.OrtValue) else value


class Model:
    """Raises BadInput for a fault of the model or its inputs, and MemoryError at the slice's cap."""

    def __init__(
        self,
        backend: Backend,
        model: bytes,
        external: dict[str, bytearray],
        optimization: int | None,
        profile_prefix: str | None = None,
    ) -> None:
        self._backend, options = backend, backend.options()
        self.is_profiled = profile_prefix is not None
        try:
            if self.is_profiled:
                options.enable_profiling, options.profile_file_prefix = True, profile_prefix
            if optimization is not None:
                options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(optimization)
            if external:
                files = list(external.values())
                options.add_external_initializers_from_files_in_memory(list(external), files, list(map(len, files)))
            self._session = session = backend.open(model, options)
            sides = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
            self.description: Document = {
                side: [{"name": arg.name, "type": arg.type, "shape": arg.shape} for arg in args]
                for side, args in (sides | {"initializers": session.get_overridable_initializers()}).items()
            }
        except Exception as error:
            raise explained("The model cannot be loaded", error) from None
        self.narrow_types = narrow_types.declared(self.description["inputs"] + self.description["outputs"])
        self.output_names = [output["name"] for output in self.description["outputs"]]

    def metadata(self) -> Document:
        try:
            return {key: getattr(self._session.get_modelmeta(), key) for key in _METADATA}
        except UnicodeDecodeError as error:
            raise explained("The model's metadata cannot be read", error) from None

    def end_profile(self) -> Document:
        """The profiler's file, and when its times start. The model goes on at full speed."""
        self.is_profiled = False
        started = time.monotonic_ns() - (time.time_ns() - self._session.get_profiling_start_time_ns())
        try:
            return {"operators": os.path.basename(self._session.end_profiling()), "started": started}
        except Exception:  # Out of memory, most likely. That is no reason to fail a call.
            return {}

    def run(self, names: list[str], feed: dict[str, Any], keep: list[str]) -> list[Any]:
        backend = self._backend
        try:
            if self.narrow_types:
                return self._run_narrow(names, feed)
            if keep and backend.tensor_home:
                return backend.run_bound(self._session, names, feed, keep)
            results: list[Any] = self._session.run(names, feed, backend.run_options)
        except Exception as error:
            if backend.run_options.terminate:
                raise Preempted from None
            raise explained("The model cannot run on these inputs", error) from None
        return results

    def _run_narrow(self, names: list[str], feed: dict[str, Any]) -> list[Any]:
        arrays = {name: np.asarray(from_device(value)) for name, value in feed.items()}
        values = {name: narrow_types.to_value(name, arrays[name], self.narrow_types.get(name)) for name in feed}
        results = self._session.run_with_ort_values(names, values, self._backend.run_options)
        return list(map(narrow_types.from_value, results, map(self.narrow_types.get, names)))
