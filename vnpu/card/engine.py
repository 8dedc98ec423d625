"""A tenant's model on a worker's backend. Imported by workers only."""

import os
import re
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

from vnpu.card import narrow_types
from vnpu.card.backend import Backend
from vnpu.card.launch_gate import Preempted
from vnpu.card.shipment import Shipment
from vnpu.types.errors import BadInput
from vnpu.wire import tensors
from vnpu.wire.documents import Document
from vnpu.wire.element_types import BY_DECLARATION

_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|(Failed to|Could not|Cannot) allocate|is smaller than requested bytes|out of memory", re.IGNORECASE
)
_ERROR_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_METADATA = (
    *("producer_name", "graph_name", "domain", "description", "graph_description", "version"),
    "custom_metadata_map",
)
_IN_PLACE = "session.use_external_initializer_file_buffers_directly"  # An older ONNX Runtime copies them.


def explained(failed: str, error: Exception) -> Exception:
    """ONNX Runtime's errors have no common base, and its only sign of running out of memory is in their text."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return MemoryError()
    reason = " ".join(_ERROR_PREFIX.sub("", str(error)).split())
    return BadInput(f"{failed}: {reason[:2000]}").caused_by(type(error).__name__)


def from_device(value: Any) -> Any:
    return value.numpy() if isinstance(value, onnxruntime.OrtValue) else value


def size_of(value: Any) -> int:
    return int(value.tensor_size_in_bytes() if isinstance(value, onnxruntime.OrtValue) else getattr(value, "nbytes", 0))


def described(name: str, value: Any, narrow_type: str | None) -> Document:
    """A tensor whose bytes are not sent."""
    if isinstance(value, onnxruntime.OrtValue):
        return {"name": name, "dtype": BY_DECLARATION[value.data_type()].dtype, "shape": value.shape()}
    if not isinstance(value, np.ndarray):
        raise BadInput(f"'{name[:80]}' is not a tensor, so it cannot stay on the device.")
    return {"name": name, "dtype": narrow_type or tensors.STANDARD.get(value.dtype, "object"), "shape": value.shape}


def _apply(settings: Document, options: "onnxruntime.SessionOptions") -> None:
    if "optimization" in settings:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(settings["optimization"])
    for name, value in settings.get("attributes", {}).items():
        setattr(options, name, type(getattr(options, name))(value))
    for key, add in (
        ("entries", options.add_session_config_entry),
        ("dimensions", options.add_free_dimension_override_by_name),
        ("denotations", options.add_free_dimension_override_by_denotation),
    ):
        for name, value in settings.get(key, {}).items():
            add(name, value)


class Model:
    """Raises BadInput for a fault of the model or its inputs, and MemoryError at the slice's cap."""

    key = title = ""

    def __init__(
        self, backend: Backend, shipment: Shipment, profile_prefix: str | None, held: Callable[[], int]
    ) -> None:
        """`held` tells how much of the slice's memory is in use."""
        self._backend, options, before = backend, backend.options(), held()
        self.is_profiled = profile_prefix is not None
        try:
            if self.is_profiled:
                options.enable_profiling, options.profile_file_prefix = True, profile_prefix
            _apply(shipment.settings, options)
            np.empty(backend.engine.provider.copies_to_load * shipment.size, np.uint8)  # Fails cleanly, if it must.
            if is_in_place := shipment.settle():
                options.add_session_config_entry(_IN_PLACE, "1")
            if weights := list(shipment.weights.values()):
                names, sizes = list(shipment.weights), list(map(len, weights))
                options.add_external_initializers_from_files_in_memory(names, weights, sizes)
            disabled = shipment.settings.get("disabled_optimizers")
            self._session = session = backend.open(shipment.model, options, disabled_optimizers=disabled)
            self._in_place: object = weights if is_in_place else None
            if is_in_place and not backend.engine.device:
                shipment.drop_pages()
                # No limit counts mapped pages. So memory that is never touched stands for the weights that stay there.
                self._in_place = weights, np.empty(max(sum(sizes) - (held() - before), 0), np.uint8)
            self.size = shipment.size if backend.engine.device else max(held() - before, 0)
            sides = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
            self.description: Document = {
                side: [{"name": arg.name, "type": arg.type, "shape": arg.shape} for arg in args]
                for side, args in (sides | {"initializers": session.get_overridable_initializers()}).items()
            }
        except Exception as error:
            refusal = explained("The model cannot be loaded", error)
            raise (MemoryError(shipment.size) if isinstance(refusal, MemoryError) else refusal) from None
        self.narrow_types = narrow_types.declared(self.description["inputs"] + self.description["outputs"])
        self.output_names = [output["name"] for output in self.description["outputs"]]
        self.run_unchecked = session._sess.run  # For inputs like those that `run` has taken. Its wrapper is slow.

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

    def run(
        self, names: list[str], feed: dict[str, Any], keep: list[str], into: dict[str, Any], options: Any
    ) -> list[Any]:
        try:
            if self.narrow_types:
                if into:
                    raise ValueError("a model with narrow types cannot write into kept tensors.")
                return self._run_narrow(names, feed, options)
            if into or (keep and self._backend.tensor_home):
                return self._backend.run_bound(self._session, names, feed, keep, into, options)
            results: list[Any] = self._session.run(names, feed, options)
        except Exception as error:
            if options.terminate:
                raise Preempted from None
            raise explained("The model cannot run on these inputs", error) from None
        return results

    def _run_narrow(self, names: list[str], feed: dict[str, Any], options: Any) -> list[Any]:
        arrays = {name: np.asarray(from_device(value)) for name, value in feed.items()}
        values = {name: narrow_types.to_value(name, arrays[name], self.narrow_types.get(name)) for name in feed}
        results = self._session.run_with_ort_values(names, values, options)
        return list(map(narrow_types.from_value, results, map(self.narrow_types.get, names)))
