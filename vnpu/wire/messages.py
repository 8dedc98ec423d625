"""Messages on a queue: a prefix, a JSON document, then binary parts of any length.

Both halves work a piece at a time, so that a message may be larger than the ring and a slow peer
never blocks a server.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from vnpu.types.errors import ProtocolError
from vnpu.wire import documents
from vnpu.wire.documents import Document
from vnpu.wire.ring import Queue

MAGIC = b"vNPU"
PREFIX = struct.Struct("<4sI")
MAX_PARTS = 65536
_JOINED = 8192  # Copying so few bytes twice costs less than a second write.


class Message(NamedTuple):
    document: Document
    parts: list[bytearray] | None  # None if they were too large to keep, and were skipped.


class _Heading(NamedTuple):
    """All of a message but its parts. Calls in a row mostly have the same, so each side keeps the last."""

    document: Document
    sizes: list[int]
    encoded: bytes


def heading_of(document: Document) -> bytes:
    body = documents.encode(document)
    return PREFIX.pack(MAGIC, len(body)) + body


class Sender:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._unsent: deque[memoryview] = deque()
        self._last: _Heading | None = None

    def put(self, document: Document, parts: Sequence[memoryview] = ()) -> None:
        """The document must not change afterwards."""
        last, sizes = self._last, list(map(len, parts))
        if last is None or last.sizes != sizes or last.document != document:
            last = self._last = _Heading(document, sizes, heading_of({**document, "parts": sizes}))
        if sum(sizes) < _JOINED:
            self._unsent.append(memoryview(b"".join((last.encoded, *parts))))
        else:
            self._unsent.extend((memoryview(last.encoded), *parts))

    def flush(self) -> bool:
        """Write what fits. True once nothing is left."""
        unsent = self._unsent
        while unsent:
            count = self._queue.write(unsent[0])
            if count < len(unsent[0]):
                unsent[0] = unsent[0][count:]
                return False
            unsent.popleft()
        return True


class Receiver:
    def __init__(self, queue: Queue, limit: int, awaits_memory: Callable[[], bool] = bool) -> None:
        """Keep a message's parts only if together they are at most `limit` bytes.

        If there is no memory for them, and `awaits_memory` says that there may be soon, the next poll tries again.
        """
        self._queue, self._awaits_memory = queue, awaits_memory
        self.limit = limit
        self._reading: Generator[None, None, tuple[_Heading, list[bytearray] | None]] | None = None
        self._last: _Heading | None = None

    def poll(self) -> Message | None:
        """Read what has arrived, and return the next message if that completes it. Its document must not be changed."""
        if self._reading is None:
            unread = self._queue.unread()
            if not unread:
                return None
            if self._last is not None and (message := self._like_the_last(self._last, unread)):
                return message
            self._reading = _read_message(self._queue, self.limit, self._awaits_memory)
        try:
            next(self._reading)
        except StopIteration as done:
            heading, parts = done.value
            self._reading, self._last = None, heading
            return Message(heading.document, parts)
        return None

    def _like_the_last(self, last: _Heading, unread: int) -> Message | None:
        queue, at, size = self._queue, len(last.encoded), sum(last.sizes)
        if at + size > unread or size > self.limit or queue.copy(0, at) != last.encoded:
            return None
        parts = []
        try:
            for size in last.sizes:
                parts.append(queue.copy(at, size))
                at += size
        except MemoryError:
            return None
        queue.consume(at)
        return Message(last.document, parts)


# Not methods: a generator that held its Receiver would keep a dropped client's memory until a collection.
def _read_message(
    queue: Queue, limit: int, awaits_memory: Callable[[], bool]
) -> Generator[None, None, tuple[_Heading, list[bytearray] | None]]:
    prefix = bytearray(PREFIX.size)
    yield from _read(queue, len(prefix), prefix)
    magic, length = PREFIX.unpack(prefix)
    if magic != MAGIC or length > documents.MAX_DOCUMENT:
        raise ProtocolError("The peer sent something that is not a message.")
    body = bytearray(length)
    yield from _read(queue, length, body)
    document = documents.decode(body)
    sizes = documents.field(document, "parts", list)
    if len(sizes) > MAX_PARTS or not {*map(type, sizes)} <= {int} or min(sizes, default=0) < 0:
        raise ProtocolError("The peer sent a bad list of part sizes.")
    parts = None
    while parts is None and sum(sizes) <= limit:
        try:
            parts = [bytearray(size) for size in sizes]
        except MemoryError:
            if not awaits_memory():
                break
            yield
    for index, size in enumerate(sizes):
        if size:  # A kept tensor's is empty.
            yield from _read(queue, size, None if parts is None else parts[index])
    return _Heading(document, sizes, bytes(prefix + body)), parts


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
