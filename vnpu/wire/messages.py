"""Messages on a queue: a prefix, a JSON document, then binary parts of any length.

Both halves work a piece at a time, so that a message may be larger than the ring and a slow peer
never blocks a server.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Generator, Sequence
from typing import NamedTuple

from vnpu.model.errors import ProtocolError
from vnpu.wire import documents
from vnpu.wire.documents import Document
from vnpu.wire.ring import Queue

MAGIC = b"vNPU"
PREFIX = struct.Struct("<4sI")
MAX_PARTS = 65536


class Message(NamedTuple):
    document: Document
    parts: list[bytearray] | None  # None if they were too large to keep, and were skipped.


class Sender:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._unsent: deque[memoryview] = deque()

    def put(self, document: Document, parts: Sequence[memoryview] = ()) -> None:
        body = documents.encode({**document, "parts": [len(part) for part in parts]})
        self._unsent.append(memoryview(PREFIX.pack(MAGIC, len(body)) + body))
        self._unsent.extend(parts)

    def flush(self) -> bool:
        """Write what fits. True once nothing is left."""
        while self._unsent:
            count = self._queue.write(self._unsent[0])
            if count < len(self._unsent[0]):
                self._unsent[0] = self._unsent[0][count:]
                return False
            self._unsent.popleft()
        return True


class Receiver:
    def __init__(self, queue: Queue, limit: int) -> None:
        """Keep a message's parts only if together they are at most `limit` bytes."""
        self._queue = queue
        self.limit = limit
        self._reading: Generator[None, None, Message] | None = None

    def poll(self) -> Message | None:
        """Read what has arrived, and return the next message if that completes it."""
        if self._reading is None:
            if not self._queue.peek():
                return None
            self._reading = _read_message(self._queue, self.limit)
        try:
            next(self._reading)
        except StopIteration as done:
            self._reading = None
            message: Message = done.value
            return message
        return None


# Not methods: a generator that held its Receiver would keep a dropped client's memory until a collection.
def _read_message(queue: Queue, limit: int) -> Generator[None, None, Message]:
    prefix = bytearray(PREFIX.size)
    yield from _read(queue, len(prefix), prefix)
    magic, length = PREFIX.unpack(prefix)
    if magic != MAGIC or length > documents.MAX_DOCUMENT:
        raise ProtocolError("The peer sent something that is not a message.")
    body = bytearray(length)
    yield from _read(queue, length, body)
    document = documents.decode(body)
    sizes = documents.field(document, "parts", list)
    if len(sizes) > MAX_PARTS or not all(type(size) is int and size >= 0 for size in sizes):
        raise ProtocolError("The peer sent a bad list of part sizes.")
    try:
        parts = [bytearray(size) for size in sizes] if sum(sizes) <= limit else None
    except MemoryError:
        parts = None
    for index, size in enumerate(sizes):
        yield from _read(queue, size, None if parts is None else parts[index])
    return Message(document, parts)


def _read(queue: Queue, size: int, into: bytearray | None) -> Generator[None, None, None]:
    done = 0
    while done < size:
        data = queue.peek()[: size - done]
        if not data:
            yield
            continue
        if into is not None:
            memoryview(into)[done : done + len(data)] = data
        queue.consume(len(data))
        done += len(data)
