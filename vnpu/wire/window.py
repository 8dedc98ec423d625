"""The vNPU's memory BAR: a header page, then queues. qemu-devices/SPECIFICATION.md has the layout."""

from __future__ import annotations

import struct
from typing import NamedTuple

from vnpu.wire.ordering import fence
from vnpu.wire.ring import HEADER_SIZE, QUEUE_SIZE, Queue, Side

OLDEST_VERSION, NEWEST_VERSION = 1, 2
DMA_VERSION = 2  # The first that has it.
WINDOW_SIZE = 128 << 20  # QEMU aborts unless this is a power of two.
PAGE_SIZE = 4096
CONTROL_QUEUE = 0
MAX_LEASES = 16  # Each costs the host a worker, whose baseline memory the guest does not pay for.
FEATURE_DMA = 1
MIN_DMA_SIZE, MAX_DMA_SIZE = 3 * PAGE_SIZE, 64 << 20

_MAGIC = b"vNPU-BAR"
_IDENTITY = struct.Struct("<8sIIIIQ64sQ")
_SESSION_WANTED, _VERSION_WANTED, _SESSION_GRANTED, _VERSION_GRANTED = 16, 17, 24, 25  # Indexes of 64-bit words.
SESSION_WORDS = _VERSION_WANTED, _SESSION_WANTED, _VERSION_GRANTED, _SESSION_GRANTED  # In the order of writing.


class Identity(NamedTuple):
    """What a guest can read of its device before it drives it."""

    name: str
    memory: int
    oldest_version: int = OLDEST_VERSION
    newest_version: int = NEWEST_VERSION
    queue_count: int = (WINDOW_SIZE - PAGE_SIZE) // QUEUE_SIZE
    queue_size: int = QUEUE_SIZE
    features: int = 0

    def pack(self) -> bytes:
        versions, queues = (self.oldest_version, self.newest_version), (self.queue_count, self.queue_size)
        return _IDENTITY.pack(_MAGIC, *versions, *queues, self.memory, self.name.encode(), self.features)

    @classmethod
    def unpack(cls, page: bytes) -> Identity | None:
        """None for an ivshmem device that is not a vNPU."""
        magic, oldest, newest, count, size, memory, name, features = _IDENTITY.unpack_from(page.ljust(PAGE_SIZE, b"\0"))
        if magic != _MAGIC:
            return None
        return cls(name.rstrip(b"\0").decode(errors="replace"), memory, oldest, newest, count, size, features)


class Session(NamedTuple):
    number: int
    version: int


class Window:
    def __init__(self, memory: memoryview, identity: Identity) -> None:
        self._memory = memory
        self._words = memory[:PAGE_SIZE].cast("Q")
        self.identity = identity

    def ask(self, session: Session) -> None:
        """The guest asks with a new number to have everything reset."""
        self._put(_SESSION_WANTED, _VERSION_WANTED, session)

    def asked(self) -> Session:
        return self._get(_SESSION_WANTED, _VERSION_WANTED)

    def grant(self, session: Session) -> None:
        """The port repeats the guest's number once the reset is done."""
        self._words[_VERSION_WANTED] = 0  # The next driver may be too old to write it.
        self._put(_SESSION_GRANTED, _VERSION_GRANTED, session)

    def granted(self) -> Session:
        return self._get(_SESSION_GRANTED, _VERSION_GRANTED)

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

    def _put(self, number_at: int, version_at: int, session: Session) -> None:
        self._words[version_at] = session.version
        fence()
        self._words[number_at] = session.number

    def _get(self, number_at: int, version_at: int) -> Session:
        number = self._words[number_at]
        fence()
        return Session(number, self._words[version_at])
