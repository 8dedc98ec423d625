"""The vNPU's memory BAR: a header page, then queues. docs/protocol.md has the layout."""

from __future__ import annotations

import struct
from typing import NamedTuple

from vnpu.wire.ring import HEADER_SIZE, QUEUE_SIZE, Queue, Side

VERSION = 1
WINDOW_SIZE = 128 << 20  # QEMU aborts unless this is a power of two.
PAGE_SIZE = 4096
CONTROL_QUEUE = 0
MAX_LEASES = 16  # Each costs the host a worker, whose baseline memory the guest does not pay for.
PORT_PEER, GUEST_PEER = 0, 1  # ivshmem's numbers for the two ends.

_MAGIC = b"vNPU-BAR"
_IDENTITY = struct.Struct("<8sIIIIQ64s")
_SESSION_WANTED, _SESSION_GRANTED = 16, 24  # Indexes of 64-bit words.


class Identity(NamedTuple):
    """What a guest can read of its device before it drives it."""

    name: str
    memory: int
    oldest_version: int = VERSION
    newest_version: int = VERSION
    queue_count: int = (WINDOW_SIZE - PAGE_SIZE) // QUEUE_SIZE
    queue_size: int = QUEUE_SIZE

    def pack(self) -> bytes:
        versions, queues = (self.oldest_version, self.newest_version), (self.queue_count, self.queue_size)
        return _IDENTITY.pack(_MAGIC, *versions, *queues, self.memory, self.name.encode())

    @classmethod
    def unpack(cls, page: bytes) -> Identity | None:
        """None for an ivshmem device that is not a vNPU."""
        magic, oldest, newest, count, size, memory, name = _IDENTITY.unpack_from(page)
        if magic != _MAGIC:
            return None
        return cls(name.rstrip(b"\0").decode(errors="replace"), memory, oldest, newest, count, size)


class Window:
    def __init__(self, memory: memoryview, identity: Identity) -> None:
        self._memory = memory
        self._words = memory[:PAGE_SIZE].cast("Q")
        self.identity = identity

    @property
    def session_wanted(self) -> int:
        """The guest writes a new number here to have everything reset."""
        return self._words[_SESSION_WANTED]

    @session_wanted.setter
    def session_wanted(self, session: int) -> None:
        self._words[_SESSION_WANTED] = session

    @property
    def session_granted(self) -> int:
        """The port repeats the guest's number here once the reset is done."""
        return self._words[_SESSION_GRANTED]

    @session_granted.setter
    def session_granted(self, session: int) -> None:
        self._words[_SESSION_GRANTED] = session

    def publish_identity(self) -> None:
        self._memory[: _IDENTITY.size] = self.identity.pack()

    def reset_queue(self, index: int) -> Queue:
        """The port's end of a queue, emptied."""
        memory = self._queue_memory(index)
        memory[:HEADER_SIZE] = bytes(HEADER_SIZE)
        return Queue(memory, Side.CARD)

    def guest_queue(self, index: int) -> Queue:
        """The guest's end of a queue that the port has just reset."""
        return Queue(self._queue_memory(index), Side.CLIENT)

    def _queue_memory(self, index: int) -> memoryview:
        return self._memory[PAGE_SIZE + index * self.identity.queue_size :][: self.identity.queue_size]
