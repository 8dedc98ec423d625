"""A worker's execution provider: starting it, and opening sessions on it within the slice's memory."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnxruntime

from vnpu.card import small_models
from vnpu.types.engines import Engine
from vnpu.types.errors import NotReady
from vnpu.wire.documents import Document
from vnpu.wire.tensors import Tensor

_FATAL_ONLY = 4  # A tenant's errors go to the tenant, not into the card's log.
_ERRORS = 3
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LARGEST_REGION = (2 << 30) - (1 << 20)  # ONNX Runtime holds it in an int.

onnxruntime.set_default_logger_severity(_FATAL_ONLY)


@contextlib.contextmanager
def _errors_logged() -> Iterator[Callable[[], str]]:
    """ONNX Runtime names a missing library only in its log."""
    log, standard_error = os.memfd_create("log"), os.dup(2)
    os.dup2(log, 2)
    onnxruntime.set_default_logger_severity(_ERRORS)
    try:
        yield lambda: os.pread(log, 1000, 0).decode(errors="replace")
    finally:
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        os.dup2(standard_error, 2)
        os.close(standard_error)
        os.close(log)


class Backend:
    def __init__(self, engine: Engine, threads: int, memory: int) -> None:
        self.engine, self._threads, self._memory = engine, threads, memory
        self.tensor_home = engine.provider.tensor_home
        self.can_lend = engine.name == "cpu"  # Another's libraries may not bear shared memory.
        self.run_options = onnxruntime.RunOptions
        self._copiers: dict[str, Any] = {}

    def start(self) -> None:
        """Load its libraries and compute something, so that a provider which does not work is found now."""
        provider = self.engine.provider
        if provider.name not in onnxruntime.get_available_providers():
            raise NotReady(
                f"The ONNX Runtime in {onnxruntime.__path__[0]} has no {provider.name}. Run "
                f"`pip install --target FOLDER {provider.package}`, and give that folder as the engine's path."
            )
        with _errors_logged() as logged:
            try:
                if self.engine.name == "cuda":
                    onnxruntime.preload_dlls()
                    self._share_one_cuda_arena()
                session = self.open(small_models.unary("Relu", "float32", 4), self.options())
                session.run(None, {"x": np.zeros(4, np.float32)})
            except Exception as error:
                reason = " ".join(_COLOUR.sub("", f"{logged()} {error}").split())[:1500]
                raise NotReady(
                    f"The {self.engine.name} engine cannot start: {reason} Check its libraries, driver and options."
                ) from None

    def describe(self) -> Document:
        providers = list(dict.fromkeys((self.engine.provider.name, "CPUExecutionProvider")))
        return {"providers": providers, "version": onnxruntime.__version__, "on_device": bool(self.engine.device)}

    def options(self) -> "onnxruntime.SessionOptions":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = _FATAL_ONLY
        # Spinning would be charged to the slice, and an arena would keep memory from its other models.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        if self.engine.name == "cuda":
            options.add_session_config_entry("session.use_env_allocators", "1")
        return options

    def open(self, model: bytes, options: "onnxruntime.SessionOptions", **more: Any) -> "onnxruntime.InferenceSession":
        name = self.engine.provider.name
        providers = [(name, self._provider_options())]
        session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False, **more)
        if session.get_providers()[0] != name:  # ONNX Runtime only logs this.
            raise RuntimeError(f"{name} did not load, and vnpu does not fall back to the CPU.")
        session._model_bytes = None  # Kept only for a fall-back that is off; it would count.
        return session

    def to_device(self, tensor: Tensor) -> Any:
        """By way of a model, whose memory counts against the limit, as that of a bare OrtValue would not."""
        dtype = tensor.dtype.name
        if self.tensor_home is None or tensor.dtype.kind not in "biuf":
            return tensor
        if dtype not in self._copiers:
            self._copiers[dtype] = self.open(small_models.unary("Identity", dtype), self.options())
        return self.run_bound(self._copiers[dtype], ["y"], {"x": tensor}, ["y"], {}, None)[0]

    def run_bound(
        self, session: Any, names: list[str], feed: dict[str, Any], keep: list[str], into: dict[str, Any], options: Any
    ) -> list[Any]:
        """The outputs to `keep` stay on the device. Those in `into` are written over these tensors."""
        binding, home = session.io_binding(), self.tensor_home
        for name, value in feed.items():
            (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(name, value)
        for name in names:
            if name not in into:
                binding.bind_output(name, home if home and name in keep else "cpu")
            elif isinstance(into[name], np.ndarray):
                binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(into[name]))
            else:
                binding.bind_ortvalue_output(name, into[name])
        session.run_with_iobinding(binding, options)
        results = zip(names, _apart(binding.get_outputs_as_ortvaluevector()), strict=True)
        return [value if name in into or (home and name in keep) else value.numpy() for name, value in results]

    def _provider_options(self) -> dict[str, str]:
        engine, own = self.engine, {}
        if engine.provider.memory_option:
            own[engine.provider.memory_option] = str(self._memory)
        if engine.name == "openvino":
            cpu = {"INFERENCE_NUM_THREADS": str(self._threads), "ENABLE_CPU_PINNING": "NO"}
            # Left to itself, it computes in bfloat16 on CPUs that have it.
            config = json.dumps({"CPU": cpu | {"INFERENCE_PRECISION_HINT": "f32"}})
            own |= {"device_type": "GPU"} if engine.device else {"device_type": "CPU", "load_config": config}
        return own | engine.options

    def _share_one_cuda_arena(self) -> None:
        """Else the limit would be for each model, and not for the slice."""
        kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
        memory = onnxruntime.OrtMemoryInfo("Cuda", kinds[0], 0, kinds[1])
        onnxruntime.create_and_register_allocator_v2(self.engine.provider.name, memory, {}, arena_of(self._memory))


def _apart(outputs: Any) -> Iterator["onnxruntime.OrtValue"]:
    """Each in a vector of its own. Else it would keep its binding alive, with the call's other tensors and model."""
    for index in range(len(outputs)):
        (own := type(outputs)()).push_back(outputs[index])
        yield onnxruntime.OrtValue(own[0])


def arena_of(limit: int) -> "onnxruntime.OrtArenaCfg":
    """In few regions, since free space in two of them can never be joined."""
    region = min(limit, _LARGEST_REGION)
    sizes = {"max_mem": limit, "initial_chunk_size_bytes": region, "max_power_of_two_extend_bytes": region}
    return onnxruntime.OrtArenaCfg(sizes)
