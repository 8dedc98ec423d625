"""ONNX Runtime's session, over `vnpu.runtime`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from vnpu import runtime
from vnpu.runtime import DeviceTensor
from vnpu.types.errors import BadInput, DoesNotFit
from vnpu.wire.documents import Document

from .binding import IOBinding
from .capi.onnxruntime_pybind11_state import ERRORS
from .options import SessionOptions
from .refusals import refused
from .values import OrtValue, fetch_all

_KINDS = {kind.__name__: kind for kind in (ValueError, TypeError, RuntimeError)} | ERRORS
# Private in ONNX Runtime, but libraries read them.
_GETTERS = {"_inputs_meta": "get_inputs", "_outputs_meta": "get_outputs", "_model_meta": "get_modelmeta"}
_GETTERS |= {"_providers": "get_providers", "_provider_options": "get_provider_options"}


def _as_onnx_runtime_would(error: BadInput) -> Exception:
    return _KINDS.get(error.cause or "InvalidArgument", ERRORS["Fail"])(str(error))


class InferenceSession(runtime.InferenceSession):
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: object = None,
        provider_options: object = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, (str, bytes, bytearray, memoryview, os.PathLike)):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        # Libraries read these three.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, (str, os.PathLike)) else None
        self._model_bytes = None if self._model_path else bytes(path_or_bytes)  # type: ignore[arg-type]
        self._sess_options = options = sess_options or SessionOptions()
        if options._is_cancelled:
            raise ERRORS["ModelLoadCanceled"]("The load was cancelled by its SessionOptions.")
        disabled = kwargs.pop("disabled_optimizers", None) or ()
        try:
            super().__init__(path_or_bytes, options.for_slice(disabled), **kwargs)
        except BadInput as error:
            raise _as_onnx_runtime_would(error) from None
        options.save_optimized(self._model_path or self._model_bytes or b"", disabled)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        request = {"op": "run", "outputs": list(output_names or ()), "keep": [], "keep_large": True}
        return list(map(OrtValue, self._run(request, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        outputs = iobinding.outputs
        if not outputs:
            raise RuntimeError("At least one output should be requested.")
        buffers = {name: bound for name, bound in outputs.items() if isinstance(bound, OrtValue)}
        keep = [name for name, bound in outputs.items() if isinstance(bound, str) and bound != "cpu"]
        request = {"op": "run", "outputs": list(outputs), "keep": keep, "keep_large": True}
        results = self._run(request, iobinding.inputs, run_options, buffers)
        iobinding.results = [
            _put(name, bound, result) for (name, bound), result in zip(outputs.items(), results, strict=True)
        ]

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: object = None) -> None:
        """The slice's card decides."""
        for name in (provider if isinstance(provider, str) else provider[0] for provider in providers or ()):
            if not name.endswith("ExecutionProvider"):
                raise RuntimeError(f"Unknown Provider Type: {name}")

    def disable_fallback(self) -> None:
        """A slice never falls back."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """A slice captures none."""

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)
    run_with_ortvaluevector = refused("run_with_ortvaluevector", "which has run_with_ort_values instead")

    def __getattr__(self, name: str) -> Any:
        if name in _GETTERS:
            return getattr(self, _GETTERS[name])()
        if name.endswith(("_tuning_results", "_memory_infos", "_epdevices", "_dynamic_options", "_assignment_info")):
            return refused(name, "whose card has the provider")
        raise AttributeError(f"'InferenceSession' object has no attribute '{name}'")

    def _as_declared(self, name: str, value: Any) -> Any:
        return value if isinstance(value, OrtValue) else super()._as_declared(name, value)

    def _repeat(self, names: list[str], feed: Mapping[str, Any], run_options: object) -> list[Any] | None:
        try:
            return super()._repeat(names, feed, run_options)
        except DoesNotFit:
            if not fetch_all():
                raise
            return None
        except BadInput as error:
            raise _as_onnx_runtime_would(error) from None

    def _run(
        self, request: Document, feed: Mapping[str, Any], run_options: object, buffers: Mapping[str, OrtValue] = {}
    ) -> list[Any]:
        try:
            try:
                return self._run_once(request, feed, run_options, buffers, len(self._replicas) == 1)
            except DoesNotFit:
                if not fetch_all():
                    raise
                return self._run_once(request, feed, run_options, buffers, False)
        except BadInput as error:
            raise _as_onnx_runtime_would(error) from None

    def _run_once(
        self,
        request: Document,
        feed: Mapping[str, Any],
        run_options: object,
        buffers: Mapping[str, OrtValue],
        may_keep: bool,
    ) -> list[Any]:
        """A value that is both an input and an output is placed once, so that the engine finds them to be one."""
        values = {id(value): value for value in (*feed.values(), *buffers.values()) if isinstance(value, OrtValue)}
        if not may_keep and request.get("keep_large"):  # Among several slices, the next call may go to another.
            request = {"op": "run", "outputs": request["outputs"], "keep": []}
        if not values:
            return super()._run(request, feed, run_options)
        living = [own for replica in self._replicas if (own := replica.connection) and own.alive()]
        placed = {key: value.for_call(self, living, may_keep) for key, value in values.items()}
        into = {
            name: placed[id(value)] for name, value in buffers.items() if isinstance(placed[id(value)], DeviceTensor)
        }
        feed = {name: placed.get(id(value), value) for name, value in feed.items()}
        return super()._run(request | {"into": into} if into else request, feed, run_options)


def _put(name: str, bound: OrtValue | str, result: Any) -> OrtValue:
    if isinstance(bound, str):
        return OrtValue(result, device=bound)
    if result is bound._kept:
        bound.was_written_on_slice()
        return bound
    output = OrtValue(result)
    if (bound.shape(), bound.tensor_size_in_bytes()) != (output.shape(), output.tensor_size_in_bytes()) or (
        bound.element_type() != output.element_type() and result.dtype != bound._here.dtype
    ):
        raise RuntimeError(f"The output '{name}' is {output.data_type()}{output.shape()}, and its buffer is not.")
    bound._here[...] = output.numpy().view(bound._here.dtype)
    return bound
