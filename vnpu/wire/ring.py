"""A queue: two byte streams in shared memory, one each way. docs/protocol.md has the layout.

The peer can write anything anywhere in it. So each side keeps its own positions in private
memory, reads the peer's once, and checks that copy before using it.
"""

from __future__ import annotations

import enum

from vnpu.model.errors import ProtocolError

HEADER_SIZE = 4096
RING_SIZE = 1 << 20
QUEUE_SIZE = HEADER_SIZE + 2 * RING_SIZE

# Indexes of 64-bit words in the header, a cache line apart.
_RING_STRIDE, _PRODUCED, _CONSUMED, _CLOSED = 16, 0, 8, 32


class Side(enum.IntEnum):
    """Each side's value is the number of the ring that it writes."""

    CLIENT = 0
    CARD = 1


class Queue:
    def __init__(self, memory: memoryview, side: Side) -> None:
        self._size = (len(memory) - HEADER_SIZE) // 2
        rings = [memory[HEADER_SIZE + n * self._size :][: self._size] for n in Side]
        self._words = memory[:HEADER_SIZE].cast("Q")
        self._outgoing, self._incoming = rings[side], rings[1 - side]
        self._out_base, self._in_base = side * _RING_STRIDE, (1 - side) * _RING_STRIDE
        self._produced = self._consumed = 0
        self._announced_produced = self._announced_consumed = 0

    def write(self, data: memoryview) -> int:
        """Append as much of `data` as fits, and return how much that was."""
        room = self._size - self._checked(self._produced - self._words[self._out_base + _CONSUMED])
        count = min(room, len(data))
        start = self._produced % self._size
        first = min(count, self._size - start)
        self._outgoing[start : start + first] = data[:first]
        if count > first:
            self._outgoing[: count - first] = data[first:count]
        self._produced += count
        self._words[self._out_base + _PRODUCED] = self._produced
        return count

    def peek(self) -> memoryview:
        """The next unread bytes that lie together. They are still shared: copy before parsing."""
        start = self._consumed % self._size
        return self._incoming[start : start + self.unread()]

    def unread(self) -> int:
        return self._checked(self._words[self._in_base + _PRODUCED] - self._consumed)

    def copy(self, offset: int, count: int) -> bytearray:
        """Unread bytes, which the caller knows to be there."""
        start = (self._consumed + offset) % self._size
        if start + count <= self._size:
            return bytearray(self._incoming[start : start + count])
        return bytearray().join((self._incoming[start:], self._incoming[: start + count - self._size]))

    def consume(self, count: int) -> None:
        self._consumed += count
        self._words[self._in_base + _CONSUMED] = self._consumed

    def take_news(self) -> bool:
        """Whether the peer must be woken for what happened since the last time that it was.

        A writer waits only on a full ring, so reading is announced once per half ring. That needs
        no "I am waiting" flag, which could not be made safe without a memory fence.
        """
        unannounced = self._consumed - self._announced_consumed
        if self._produced == self._announced_produced and unannounced < self._size // 2:
            return False
        self._announced_produced, self._announced_consumed = self._produced, self._consumed
        return True

    @property
    def closed(self) -> bool:
        """On the PCI device, this stands in for the hang-up of a socket."""
        return self._words[_CLOSED] != 0

    def mark_closed(self) -> None:
        self._words[_CLOSED] = 1

    def _checked(self, in_ring: int) -> int:
        if not 0 <= in_ring <= self._size:
            raise ProtocolError("The peer's ring position is out of range.")
        return in_ring


def relay(source: Queue, sink: Queue) -> int:
    """Move up to one ring's worth of bytes without looking at them; return how many."""
    moved = 0
    for _ in range(2):  # Unread bytes wrap round the end at most once.
        data = source.peek()
        count = sink.write(data) if data else 0
        if not count:
            break
        source.consume(count)
        moved += count
    return moved
