"""ONNX Runtime's option objects. Each option reaches the slice, is the card's to set, or is refused by name."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from vnpu.runtime import weights
from vnpu.runtime.model_source import LoadOptions
from vnpu.types import session_settings
from vnpu.types.errors import BadInput
from vnpu.wire.protobuf import integer, nested, text

from . import installed
from .refusals import refused
from .values import OrtValue

_FOLDER = "session.model_external_initializers_file_folder_path"
# They tune threads and memory, or go with `optimized_model_filepath`.
_THE_CARDS = (
    *("session.intra_op", "session.inter_op", "session.force_spinning_stop", "session.dynamic_block_base"),
    *("session.use_env_allocators", "session.use_device_allocator_for_initializers", "session.use_ort_model_bytes"),
    *("session.external_data_loader.", "session.prepack.", "session.optimized_model_", "session.save_", _FOLDER),
    "session.use_external_initializer_file_buffers_directly",
)


class _Choice(enum.IntEnum):
    __str__ = enum.Enum.__str__  # As ONNX Runtime prints them.


class GraphOptimizationLevel(_Choice):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Choice):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Choice):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False)
class _Logged:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


@dataclass(eq=False)
class RunOptions(_Logged):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """They all tune a provider, which is the card's."""
        self._entries[key] = value

    get_run_config_entry = _Logged._entry
    add_active_adapter = refused("add_active_adapter", "which takes no LoRA adapter")


@dataclass(eq=False)
class SessionOptions(_Logged):
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _dimensions: dict[str, int] = field(default_factory=dict)
    _denotations: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, OrtValue] = field(default_factory=dict)
    _files: dict[str, memoryview] = field(default_factory=dict)
    _is_cancelled: bool = False

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    get_session_config_entry = _Logged._entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dimensions[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denotations[denotation] = int(size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        if name in self._initializers:
            raise RuntimeError(f"An OrtValue for this name has already been added: {name}")
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = np.frombuffer(buffer, np.uint8, length).data

    def set_load_cancellation_flag(self, value: bool) -> None:
        self._is_cancelled = value

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise BadInput(f"A slice runs none of its tenants' code, so it cannot load {path}. Use standard operators.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("add_provider", "set_provider_", "set_ep_", "clear_ep_")):
            return refused(name, "whose card chooses the provider")
        raise AttributeError(f"'SessionOptions' object has no attribute '{name}'")

    def for_slice(self, disabled_optimizers: Iterable[str]) -> LoadOptions:
        entries = {key: value for key, value in self._entries.items() if session_settings.is_tenants(key)}
        ignored = [key for key in self._entries if key not in entries and not key.startswith(_THE_CARDS)]
        ignored += ["enable_profiling (see `vnpu profile`)"] * self.enable_profiling
        if self.optimized_model_filepath and installed.spec() is None:
            ignored.append("optimized_model_filepath (install onnxruntime beside it)")
        if ignored:
            warnings.warn(f"A vnpu slice does not follow these options: {', '.join(ignored)}.", stacklevel=3)
        settings = {
            "optimization": int(self.graph_optimization_level),
            "attributes": {name: int(getattr(self, name)) for name in session_settings.ATTRIBUTES},
            "entries": entries,
            "dimensions": dict(self._dimensions),
            "denotations": dict(self._denotations),
            "disabled_optimizers": sorted(disabled_optimizers),
        }
        initializers = {name: _tensor_proto(name, value) for name, value in self._initializers.items()}
        folder = self._entries.get(_FOLDER)
        return LoadOptions(settings, initializers, dict(self._files), Path(folder) if folder else None)

    def save_optimized(self, model: str | bytes, disabled_optimizers: Iterable[str]) -> None:
        """That runs no model, so the real ONNX Runtime does it, in this process."""
        if not self.optimized_model_filepath or (native := installed.capi(installed.NATIVE)) is None:
            return
        options = native.SessionOptions()
        options.optimized_model_filepath = self.optimized_model_filepath
        options.graph_optimization_level = native.GraphOptimizationLevel(int(self.graph_optimization_level))
        for entries, add in (
            (self._entries, options.add_session_config_entry),
            (self._dimensions, options.add_free_dimension_override_by_name),
            (self._denotations, options.add_free_dimension_override_by_denotation),
        ):
            for entry in entries.items():
                add(*entry)
        session = native.InferenceSession(options, model, isinstance(model, str), False)
        session.initialize_session(["CPUExecutionProvider"], [{}], set(disabled_optimizers))


def _tensor_proto(name: str, value: OrtValue) -> bytes:
    dims = [integer(weights.DIMS, size) for size in value.shape()]
    data = nested(weights.RAW_DATA, value.numpy().tobytes())
    return b"".join((*dims, integer(weights.DATA_TYPE, value.element_type()), text(weights.NAME, name), data))
