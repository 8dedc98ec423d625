"""A queue: two byte streams in shared memory, one each way. qemu-devices/SPECIFICATION.md has the layout.

The peer can write anything anywhere in it. So each side keeps its own positions in private
memory, reads the peer's once, and checks that copy before using it.
"""

from __future__ import annotations

import bisect
import enum
import itertools
from collections.abc import Sequence

from vnpu.types.errors import ProtocolError
from vnpu.wire.ordering import fence

HEADER_SIZE = 4096
RING_SIZE = 1 << 20
QUEUE_SIZE = HEADER_SIZE + 2 * RING_SIZE

# Indexes of 64-bit words in the header, a cache line apart.
_RING_STRIDE, _PRODUCED, _CONSUMED, _CLOSED, _SIGNALS = 16, 0, 8, 32, 40
SHARED_WORDS = _PRODUCED, _CONSUMED, _RING_STRIDE + _PRODUCED, _RING_STRIDE + _CONSUMED, _CLOSED  # Without DMA.


class Side(enum.IntEnum):
    """Each side's value is the number of the ring that it writes."""

    CLIENT = 0
    CARD = 1


class Closed(enum.IntEnum):
    ENDED = 1
    BAD_COUNT = 2
    DMA_FAULT = 3


def produced_word(side: Side) -> int:
    return side * _RING_STRIDE + _PRODUCED


class Queue:
    def __init__(self, memory: memoryview, side: Side) -> None:
        self._size = (len(memory) - HEADER_SIZE) // 2
        rings = [memory[HEADER_SIZE + n * self._size :][: self._size] for n in Side]
        self._words = memory[:HEADER_SIZE].cast("Q")
        self._outgoing, self._incoming = rings[side], rings[1 - side]
        self._out_base, self._in_base = side * _RING_STRIDE, (1 - side) * _RING_STRIDE
        self._produced = self._consumed = 0
        self._announced_produced = self._announced_consumed = 0

    def room(self) -> int:
        return self._size - self._checked(self._produced - self._words[self._out_base + _CONSUMED])

    def write(self, data: memoryview) -> int:
        """Append as much of `data` as fits, and return how much that was."""
        count = min(self.room(), len(data))
        start = self._produced % self._size
        first = min(count, self._size - start)
        self._outgoing[start : start + first] = data[:first]
        if count > first:
            self._outgoing[: count - first] = data[first:count]
        self._publish(count)
        return count

    def write_whole(self, data: bytes) -> bool:
        """Or nothing, if it does not fit."""
        size, start = len(data), self._produced % self._size
        if size > self.room():
            return False
        if start + size > self._size:
            return bool(self.write(memoryview(data)))
        self._outgoing[start : start + size] = data
        self._publish(size)
        return True

    def take_if(self, prefix: bytes, size: int) -> bytearray | None:
        """The next `size` bytes, if they have arrived and begin so."""
        if self.unread() < size or not (data := self.copy(0, size)).startswith(prefix):
            return None
        self.consume(size)
        return data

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
        fence()
        self._words[self._in_base + _CONSUMED] = self._consumed

    def take_news(self) -> bool:
        """Whether the peer must be woken for what happened since the last time that it was.

        A writer waits only on a full ring, so reading is announced once per half ring. That needs
        no "I am waiting" flag, for which even x86 would need a fence.
        """
        unannounced = self._consumed - self._announced_consumed
        if self._produced == self._announced_produced and unannounced < self._size // 2:
            return False
        self._announced_produced, self._announced_consumed = self._produced, self._consumed
        return True

    @property
    def closed(self) -> int:
        """0, or why. On the PCI device, this stands in for the hang-up of a socket."""
        reason = self._words[_CLOSED]
        fence()
        return reason

    def mark_closed(self, reason: Closed) -> None:
        fence()
        self._words[_CLOSED] = reason

    @property
    def signals(self) -> int:
        """Grows when there is news in the guest memory that stands in for this queue."""
        return self._words[_SIGNALS]

    def signal(self) -> None:
        fence()
        self._words[_SIGNALS] = (self._words[_SIGNALS] + 1) % (1 << 64)

    def _publish(self, count: int) -> None:
        self._produced += count
        fence()
        self._words[self._out_base + _PRODUCED] = self._produced

    def _checked(self, in_ring: int) -> int:
        """Every count of the peer's comes through here, between its load and its use."""
        fence()
        if not 0 <= in_ring <= self._size:
            raise ProtocolError("The peer's ring position is out of range.")
        return in_ring


class ScatteredQueue(Queue):
    """The card's end of a queue in a guest's memory, which lies in pieces of whole pages."""

    def __init__(self, pieces: Sequence[memoryview]) -> None:
        super().__init__(pieces[0][:HEADER_SIZE], Side.CARD)
        self._pieces = pieces
        self._starts = [0, *itertools.accumulate(map(len, pieces))]
        self._size = (self._starts[-1] - HEADER_SIZE) // 2

    def write(self, data: memoryview) -> int:
        """Appends only as much as lies together."""
        place = self._stretch(Side.CARD, self._produced, min(self.room(), len(data)))
        place[:] = data[: len(place)]
        self._publish(len(place))
        return len(place)

    def peek(self) -> memoryview:
        return self._stretch(Side.CLIENT, self._consumed, self.unread())

    def copy(self, offset: int, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            data += self._stretch(Side.CLIENT, self._consumed + offset + len(data), count - len(data))
        return data

    def _stretch(self, ring: Side, position: int, most: int) -> memoryview:
        within = position % self._size
        at = HEADER_SIZE + ring * self._size + within
        piece = bisect.bisect_right(self._starts, at) - 1
        start = at - self._starts[piece]
        return self._pieces[piece][start : start + min(most, self._size - within)]


def relay(source: Queue, sink: Queue) -> int:
    """Move about a ring's worth of bytes at most, without looking at them; return how many."""
    moved = 0
    while moved < RING_SIZE and (data := source.peek()) and (count := sink.write(data)):
        source.consume(count)
        moved += count
    return moved
