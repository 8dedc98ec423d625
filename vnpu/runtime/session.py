"""ONNX Runtime's InferenceSession, with the arithmetic done on a slice."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vnpu.model.errors import BadInput
from vnpu.runtime.connection import Connection, find_slice
from vnpu.runtime.model_source import ModelSource
from vnpu.wire import documents, tensors
from vnpu.wire.documents import Document


class NodeArg(NamedTuple):
    """An input or output of a model. A dimension is a number, a symbol, or None if unknown."""

    name: str
    type: str
    shape: list[int | str | None]


_sessions: weakref.WeakSet[InferenceSession] = weakref.WeakSet()


class InferenceSession:
    """A model loaded on a slice. Threads may share it, and a forked child may go on using it.

    The slice's card decides how models run, so `sess_options`, `providers`, `provider_options`
    and `run_options` are accepted and have no effect. `slice` chooses among several slices, by
    name or by the path of a socket.

    Every error is a VnpuError, and leaves the session usable.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        slice: str | None = None,
        **kwargs: object,
    ) -> None:
        self._connection: Connection | None = None
        self._lock = threading.Lock()
        self._source = ModelSource(path_or_bytes)
        self._socket = find_slice(slice)
        _sessions.add(self)
        self._load()

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[tensors.Tensor]:
        """Compute the named outputs, or all of them for None."""
        packed = [tensors.pack(name, self._as_tensor(name, value)) for name, value in input_feed.items()]
        request = {"op": "run", "outputs": list(output_names or ()), "inputs": [pair[0] for pair in packed]}
        with self._lock:
            if self._connection is None or not self._connection.alive():
                self._load()
            reply, parts = self._call(request, [pair[1] for pair in packed])
        return [
            tensors.with_true_type(tensors.unpack(description, part), description["dtype"])
            for description, part in zip(reply["outputs"], parts, strict=True)
        ]

    def close(self) -> None:
        """Give the model's memory back to the slice now. A later `run` loads it again."""
        with self._lock:
            self._disconnect()

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self._disconnect()

    def _as_tensor(self, name: str, value: Any) -> tensors.Tensor:
        if isinstance(value, np.ndarray):
            return value
        # As in ONNX Runtime, a list takes the type that the model declares.
        declared = next((arg.type[len("tensor(") : -1] for arg in self._inputs if arg.name == name), None)
        dtype = "float32" if declared == "float" else declared
        try:
            return np.asarray(value, dtype if isinstance(value, (list, tuple)) else None)
        except (TypeError, ValueError, OverflowError) as error:
            raise BadInput(f"'{name}' is not a tensor ({error}). Pass a numpy array.") from error

    def _load(self) -> None:
        self._disconnect()
        parts = self._source.read()
        self._connection = Connection(self._socket)
        try:
            reply, _ = self._call({"op": "load", "external": self._source.external_names}, parts)
        except BaseException:
            self._disconnect()
            raise
        self._inputs, self._outputs = (
            [NodeArg(arg["name"], arg["type"], arg["shape"]) for arg in reply[side]] for side in ("inputs", "outputs")
        )

    def _call(self, request: Document, parts: Sequence[memoryview]) -> tuple[Document, list[bytearray]]:
        assert self._connection is not None
        try:
            reply, reply_parts = self._connection.call(request, parts)
        except BaseException:
            self._disconnect()  # Else the next call could be handed this one's reply.
            raise
        return documents.checked(reply), reply_parts

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()


def _leave_connections_to_parent() -> None:
    for session in _sessions:
        session._lock = threading.Lock()
        session._disconnect()


os.register_at_fork(after_in_child=_leave_connections_to_parent)
