"""A session's model on one slice, and the tensors that it keeps there."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vnpu.runtime.connection import Connection
from vnpu.runtime.model_source import ModelSource
from vnpu.types.errors import DoesNotFit, NotFound, VnpuError
from vnpu.wire import documents, tensors, values
from vnpu.wire.documents import Document

_NOTHING = memoryview(b"")
_replicas: weakref.WeakSet[Replica] = weakref.WeakSet()


class DeviceTensor:
    """A tensor that stays on a slice, as an input for later calls of the session that made it.

    It is freed when it is dropped, and is lost if the session is closed or its worker ends.
    """

    def __init__(self, replica: Replica, connection: Connection, handle: int, shape: Sequence[int]) -> None:
        self._replica, self._connection, self._handle = replica, connection, handle
        self.shape = tuple(shape)

    def numpy(self) -> tensors.Tensor:
        """A copy, in this process."""
        copy: tensors.Tensor = self._replica.exchange({"op": "move"}, {"tensor": self})[0]
        return copy

    def __del__(self) -> None:
        self._connection.unwanted.append(self._handle)


class Replica:
    def __init__(self, socket: Path, source: ModelSource) -> None:
        self.socket, self.source = socket, source
        self.lock = threading.RLock()
        self.connection: Connection | None = None
        self.description: Document = {}
        self.is_gone = False
        _replicas.add(self)

    def load(self) -> Connection:
        """On the connection that it has, if that lives, so that its tensors stay."""
        parts, before = self.source.read(), self.connection
        if self.connection is None or not self.connection.alive():
            self.close()
            try:
                self.connection = Connection(self.socket)
            except NotFound:
                self.is_gone = True
                raise
            self.is_gone = False
        try:
            self.description, _ = self._call(self.connection, self.source.request, parts)
        except BaseException:
            if self.connection is not before:
                self.close()
            raise
        return self.connection

    def call(self, request: Document) -> tuple[Document, list[bytearray]]:
        with self.lock:
            return self._call(self._connected(), request, ())

    def exchange(self, request: Document, feed: Mapping[str, Any]) -> list[Any]:
        """Send `feed` as the request's inputs, and return its outputs."""
        with self.lock:
            connection, descriptions, parts = self._connected(), [], []
            for name, value in feed.items():
                if not isinstance(value, DeviceTensor):
                    description, part = values.pack(name, value)
                elif value._connection is connection:
                    description, part = {"name": name, "handle": value._handle}, _NOTHING
                else:
                    raise NotFound(
                        f"The tensor for '{name}' is not on this slice: its worker has ended, its session was "
                        "closed, or it is another's. Upload it again."
                    )
                descriptions.append(description)
                parts.append(part)
            reply, data = self._call(connection, {**request, "inputs": descriptions}, parts)
            if "load_again" in reply:  # For `vnpu profile`. If that fails, the slice keeps the model that it has.
                with contextlib.suppress(VnpuError, OSError, MemoryError):
                    self._call(connection, {**self.source.request, "again": True}, self.source.read())
        return [
            DeviceTensor(self, connection, row["handle"], row["shape"])
            if "handle" in row
            else tensors.with_true_type(values.unpack(row, part), row["dtype"])
            for row, part in zip(reply["outputs"], data, strict=True)
        ]

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()

    def __del__(self) -> None:
        self.close()

    def _connected(self) -> Connection:
        return self.connection if self.connection is not None and self.connection.alive() else self.load()

    def _call(
        self, connection: Connection, request: Document, parts: Sequence[memoryview]
    ) -> tuple[Document, list[bytearray]]:
        # One at a time, since another thread's collector may be adding to them.
        freed = [connection.unwanted.pop() for _ in range(len(connection.unwanted))]
        try:
            reply, reply_parts = connection.call({**request, "free": freed} if freed else request, parts)
            if freed and reply.get("status") == DoesNotFit.exit_status:  # Its parts came before that room was made.
                reply, reply_parts = connection.call(request, parts)
        except BaseException:
            self.close()  # Else the next call could be handed this one's reply.
            raise
        return documents.checked(reply), reply_parts


def home_of(feed: Mapping[str, Any]) -> Replica | None:
    """Where a call must run because of its inputs."""
    return next((value._replica for value in feed.values() if isinstance(value, DeviceTensor)), None)


def _leave_connections_to_parent() -> None:
    for replica in _replicas:
        replica.lock = threading.RLock()
        replica.close()


os.register_at_fork(after_in_child=_leave_connections_to_parent)
