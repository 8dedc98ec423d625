"""A session's model on one slice, and the tensors that it keeps there."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vnpu.runtime import loading, notices
from vnpu.runtime.connection import Connection, Dropped, again_if_dropped
from vnpu.runtime.heap import Heap
from vnpu.runtime.model_file import ModelFile
from vnpu.runtime.model_source import ModelSource
from vnpu.types.errors import DoesNotFit, NotFound, VnpuError
from vnpu.wire import documents, tensors, values
from vnpu.wire.documents import Document
from vnpu.wire.heap import LARGE, STAGING_SIZE, Groups, lent_field

_NOTHING = memoryview(b"")
_replicas: weakref.WeakSet[Replica] = weakref.WeakSet()


class DeviceTensor:
    """A tensor that stays on a slice, as an input for later calls of the session that made it.

    It is freed when it is dropped, and is lost if the session is closed or its worker ends.
    """

    def __init__(self, replica: Replica, connection: Connection, description: Document) -> None:
        self._replica, self._connection, self._handle = replica, connection, description["handle"]
        self.shape: tuple[int, ...] = tuple(description["shape"])
        self._dtype: str | None = description.get("dtype")

    def numpy(self) -> tensors.Tensor:
        """A copy, in this process."""
        with self._replica.lock:
            rescued = self._connection.rescued.get(self._handle)
        if rescued:
            copy: tensors.Tensor = _unpacked(rescued[0], bytearray(rescued[1]))
        else:
            copy = self._replica.exchange({"op": "move"}, {"tensor": self})[0]
        return copy

    def __del__(self) -> None:
        self._connection.handles.discard(self._handle)
        self._connection.rescued.pop(self._handle, None)
        self._connection.unwanted.append(self._handle)

    def _handle_on(self, connection: Connection, name: str) -> int:
        """After a pause, that puts it back on the slice."""
        if self._connection is not connection:
            if self._handle not in self._connection.rescued or self._replica.connection is not connection:
                raise NotFound(
                    f"The tensor for '{name}' is not on this slice: its worker has ended, its session was "
                    "closed, or it is another's. Upload it again."
                )
            description, part = self._connection.rescued[self._handle]
            reply = documents.checked(connection.call({"op": "move", "inputs": [description], "keep": [""]}, [part])[0])
            del self._connection.rescued[self._handle]
            self._connection, self._handle = connection, reply["outputs"][0]["handle"]
            if connection.is_detour:
                connection.rescued[self._handle] = description, part
        return int(self._handle)


class Replica:
    def __init__(self, socket: Path, source: ModelSource) -> None:
        self.socket, self.source = socket, source
        self.lock = threading.RLock()  # Held to connect, to load and to send, but not to wait for a call.
        self.connection: Connection | None = None
        self.description: Document = {}
        self.is_gone = False
        self._loaded: ModelSource | None = None
        self._mapped: list[ModelFile] = []
        self._wants_heap = False
        _replicas.add(self)

    def load(self) -> Connection:
        """On the connection that it has, if that lives, so that its tensors stay."""
        return again_if_dropped(self._connect_and_load)

    def _connect_and_load(self) -> Connection:
        before = self.connection
        if self.connection is None or not self.connection.alive():
            self.close()
            try:
                self.connection = Connection(self.socket)
            except NotFound:
                self.is_gone = True
                raise
            self.is_gone = False
            notices.watch(self.socket, _sessions_on)
        try:
            self._load(self.connection, self.description.get("model") if self._loaded is self.source else None)
        except BaseException:
            if self.connection is not before:
                self.close()
            raise
        return self.connection

    def call(self, request: Document) -> tuple[Document, list[bytearray]]:
        with self.lock:
            reply, parts = again_if_dropped(lambda: self._connected().call(request))
        return documents.checked(reply), parts

    def exchange(self, request: Document, feed: Mapping[str, Any], run_options: object = None) -> list[Any]:
        """Send `feed` as the request's inputs, and return its outputs."""
        attempt = functools.partial(self._exchange, request, feed, run_options)
        connection, reply, parts, has_freed = again_if_dropped(attempt)
        if has_freed and reply.get("status") == DoesNotFit.exit_status:  # Its parts came before that room was made.
            connection, reply, parts, _ = again_if_dropped(attempt)
        return self._outputs(connection, request, reply, parts)

    def repeat(self, names: list[str], feed: Mapping[str, Any], run_options: object) -> list[Any] | None:
        """The short way, for a call like the last. None if it is not that, and nothing has been done."""
        connection = self.connection
        if connection is None or (routine := connection.routine) is None or connection.unwanted:
            return None
        if names != routine.document["outputs"] or [*feed] != routine.request.names:
            return None
        for file in self._mapped:
            file.check()
        if (heap := connection.heap) and (heap.returned or not heap.staging_lock.acquire(False)):
            return None
        try:
            with self.lock:
                ticket = connection.send_again(routine, feed.values())
            if ticket is None:
                return None
            if (outputs := connection.wait_again(routine)) is not None:
                return outputs
            reply, parts = connection.wait(ticket, run_options)
        except Dropped:
            return None
        except BaseException:
            connection.close()
            raise
        finally:
            if heap:
                heap.staging_lock.release()
        return self._outputs(connection, routine.document, reply, parts)

    def _outputs(self, connection: Connection, request: Document, reply: Document, parts: list[Any]) -> list[Any]:
        if "load_again" in documents.checked(reply):  # For `vnpu profile`. If that fails, the slice keeps its model.
            with self.lock, contextlib.suppress(VnpuError, OSError, MemoryError):
                self._load(connection, None, again=True)
        outputs: list[Any] = []
        for row, part in zip(reply["outputs"], parts, strict=True):
            if "handle" in row:
                outputs.append(DeviceTensor(self, connection, row))
                self._wants_heap |= "keep_large" in request
                continue
            if "into" in row:
                outputs.append(request["into"][row["name"]])
                continue
            self._wants_heap |= len(part) >= LARGE
            outputs.append(_unpacked(row, part))
        for index in sorted(lent := reply.get("lent", ())):
            outputs.insert(index, lent[index])
        return outputs

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()

    def __del__(self) -> None:
        self.close()

    def step_off(self, is_wanted: Callable[[], bool]) -> None:
        """New calls are held back while those under way end. If it fails, it waits to be asked again."""
        with self.lock, contextlib.suppress(VnpuError, MemoryError):
            connection = self.connection
            while connection is not None and not connection.is_idle and is_wanted():
                time.sleep(0.002)
            if connection is not None and is_wanted():
                _rescue(connection, () if connection.is_detour else list(connection.handles))
                self.close()

    def _load(self, connection: Connection, same_as: str | None, **more: object) -> None:
        self._make_room(connection)
        description, mapped = loading.load(connection, self.source, same_as, **more)
        self._mapped = mapped or (self._mapped if self._loaded is self.source else [])
        self.description, self._loaded = description, self.source

    def _make_room(self, connection: Connection) -> None:
        if freed := _let_go(connection):
            connection.call({"op": "move", "inputs": [], **freed})

    def _connected(self) -> Connection:
        return self.connection if self.connection is not None and self.connection.alive() else self.load()

    def _exchange(
        self, request: Document, feed: Mapping[str, Any], run_options: object
    ) -> tuple[Connection, Document, list[Any], bool]:
        staging = None
        try:
            with self.lock:
                connection = self._connected()
                for file in self._mapped:
                    file.check()
                if self._wants_heap and connection.heap is None and connection.is_near:
                    _share_heap(connection, self.description.get("memory", 0))
                # What the slice keeps must not lie where this process can change it.
                heap = connection.heap if request["op"] == "run" else None
                if heap is not None and heap.staging_lock.acquire(False):
                    staging = heap.staging_lock
                inputs, parts = self._described(connection, feed, heap, 0 if staging else STAGING_SIZE)
                request = request | inputs
                if "into" in request:
                    request["into"] = {name: own._handle_on(connection, name) for name, own in request["into"].items()}
                request |= (freed := _let_go(connection))
                ticket = connection.send(request, parts)
            reply, outputs = connection.wait(ticket, run_options)
        finally:
            if staging:
                staging.release()
        if connection.is_detour and "error" not in reply:  # Until then the call does not count, and is made again.
            kept = [row["handle"] for row in reply["outputs"] if "handle" in row]
            _rescue(connection, [*kept, *request.get("into", {}).values()])
        connection.learn(request, parts, reply)
        return connection, reply, outputs, bool(freed)

    def _described(
        self, connection: Connection, feed: Mapping[str, Any], heap: Heap | None, staged: int
    ) -> tuple[Document, list[Any]]:
        """The fields of a request that give its inputs, and its parts."""
        descriptions, parts = [], []
        groups: Groups = defaultdict(dict)
        for name, value in feed.items():
            description, part = None, _NOTHING
            if isinstance(value, DeviceTensor):
                description = {"name": name, "handle": value._handle_on(connection, name)}
            elif isinstance(value, np.ndarray) and value.nbytes >= LARGE and value.dtype in tensors.STANDARD:
                self._wants_heap, dtype = True, tensors.STANDARD[value.dtype]
                if heap and (at := heap.place_of(value)) is not None:
                    groups[dtype, value.shape][name] = at
                    continue
                if heap and (end := heap.stage(value, staged)):
                    description, staged = {"name": name, "dtype": dtype, "shape": value.shape, "at": staged}, end
            if description is None:
                description, part = values.pack(name, value)
            descriptions.append(description)
            parts.append(part)
        return {"inputs": descriptions, **lent_field(groups)}, parts


def home_of(feed: Mapping[str, Any]) -> Replica | None:
    """Where a call must run because of its inputs."""
    return next((value._replica for value in feed.values() if isinstance(value, DeviceTensor)), None)


def _unpacked(row: Document, part: bytearray) -> Any:
    return tensors.with_true_type(values.unpack(row, part), row["dtype"])


def _rescue(connection: Connection, handles: Iterable[int]) -> None:
    """All or none. One at a time, since the slice may have room for no more copies."""
    copies = {}
    for handle in handles:
        reply, parts = connection.call({"op": "move", "inputs": [{"name": "", "handle": handle}]}, [_NOTHING])
        copies[handle] = documents.checked(reply)["outputs"][0], memoryview(parts[0])
    connection.rescued.update(copies)


def _sessions_on(socket: Path) -> list[Replica]:
    return [replica for replica in list(_replicas) if replica.socket == socket and replica.connection]


def _let_go(connection: Connection) -> Document:
    """The fields of a request that free what has been dropped since the last."""
    freed = {}
    for key, dropped in (("free", connection.unwanted), ("returned", connection.heap and connection.heap.returned)):
        if dropped:  # One at a time, since another thread's collector may be adding to them.
            freed[key] = [dropped.pop() for _ in range(len(dropped))]
    return freed


def _share_heap(connection: Connection, memory: int) -> None:
    """With room for a call that fills the slice, and for as much again that is lent."""
    connection.is_near = False
    with contextlib.suppress(OSError):  # A limit on this process's files or address space.
        heap = Heap(STAGING_SIZE + 2 * (memory - memory % LARGE) + LARGE)
        if "error" not in connection.call({"op": "share", "descriptors": 1}, (), [heap.descriptor])[0]:
            connection.heap, connection.is_near = heap, True


def _leave_connections_to_parent() -> None:
    for replica in _replicas:
        connection, replica.connection, replica.lock = replica.connection, None, threading.RLock()
        if connection is not None:
            connection.leave_to_parent()


os.register_at_fork(after_in_child=_leave_connections_to_parent)
