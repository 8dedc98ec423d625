"""A vNPU's window, mirrored over a virtio serial port while the device is unplugged for a live migration.

Each end has a window of its own, and sends what it has written there. The stream breaks off anywhere when the VM
changes hosts. So a frame counts only once it has ended with the port's nonce, and the new port begins with enough zeros
to end any frame wrongly. qemu-devices/SPECIFICATION.md has the layout.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator

from vnpu.types.errors import ProtocolError
from vnpu.wire import ring, window
from vnpu.wire.ring import HEADER_SIZE, QUEUE_SIZE, RING_SIZE, Side
from vnpu.wire.window import PAGE_SIZE, WINDOW_SIZE

_MAGIC, _NONCE_SIZE, _WORD = b"vNPU-TTY", 8, 8
_HEADING = struct.Struct(f"<{_NONCE_SIZE}sII")
_MOST_DATA = 1 << 15
# The control queue and the session come last, since they tell of what was done to the others.
_QUEUES = range(PAGE_SIZE, WINDOW_SIZE - QUEUE_SIZE + 1, QUEUE_SIZE)[::-1]


def port_name(slice_name: str) -> str:
    return f"org.vnpu.detour.{slice_name}"


def greeting() -> tuple[bytes, bytes]:
    """A new nonce, and what a port first sends."""
    nonce = b"\xff" + os.urandom(_NONCE_SIZE - 2) + b"\xff"  # No part of it can be taken for the zeros.
    return nonce, bytes(_HEADING.size + _MOST_DATA + _NONCE_SIZE) + _MAGIC + nonce


def take_greeting(heard: bytearray) -> bytes | None:
    """The nonce, once it has come. What came before it is dropped."""
    if not _skip_to(heard, _MAGIC) or len(heard) < len(_MAGIC) + _NONCE_SIZE:
        return None
    nonce = bytes(heard[len(_MAGIC) :][:_NONCE_SIZE])
    del heard[: len(_MAGIC) + _NONCE_SIZE]
    return nonce


class Mirror:
    def __init__(self, memory: memoryview, side: Side, nonce: bytes) -> None:
        self._memory, self._words, self._side, self._nonce = memory, memory.cast("Q"), side, nonce
        self._is_in_step = side == Side.CLIENT  # A port may first hear the rest of what was meant for another.
        indexes = [at // _WORD + word for at in _QUEUES for word in ring.SHARED_WORDS] + [*window.SESSION_WORDS]
        self._known = dict.fromkeys(indexes, 0)  # What the peer has, in the order in which it is told.
        self._rings = {at // _WORD + ring.produced_word(side): at + HEADER_SIZE + side * RING_SIZE for at in _QUEUES}

    def changes(self) -> bytearray:
        """The frames that bring the peer up to date."""
        frames, words = bytearray(), self._words
        for index in [index for index, known in self._known.items() if words[index] != known]:
            for at, size in (*self._produced(index), (index * _WORD, _WORD)):
                frames += b"".join((_HEADING.pack(self._nonce, at, size), self._memory[at : at + size], self._nonce))
            self._known[index] = words[index]
        return frames

    def take(self, heard: bytearray) -> None:
        """Carry out the whole frames at its start, and remove them. One that is not this stream's is left there."""
        self._is_in_step = self._is_in_step or _skip_to(heard, self._nonce)
        while self._is_in_step and len(heard) >= _HEADING.size:
            nonce, at, size = _HEADING.unpack_from(heard)
            end = _HEADING.size + size
            if nonce != self._nonce or size > _MOST_DATA or at + size > WINDOW_SIZE:
                raise ProtocolError("The detour's stream has broken off.")
            if len(heard) < end + _NONCE_SIZE:
                return
            if heard[end : end + _NONCE_SIZE] != nonce:
                del heard[:end]  # Its data is a user's, and must not be searched for a greeting.
                raise ProtocolError("The detour's stream has broken off.")
            self._memory[at : at + size] = heard[_HEADING.size : end]
            if at // _WORD in self._known:
                self._known[at // _WORD] = self._words[at // _WORD]
            del heard[: end + _NONCE_SIZE]

    def _produced(self, index: int) -> Iterator[tuple[int, int]]:
        """The places and sizes of the bytes that this count newly covers. One that has fallen was reset."""
        if index in self._rings:
            end = self._words[index]
            position = max(self._known[index], end - RING_SIZE)
            while position < end:
                size = min(end - position, RING_SIZE - position % RING_SIZE, _MOST_DATA)
                yield self._rings[index] + position % RING_SIZE, size
                position += size


def _skip_to(heard: bytearray, mark: bytes) -> bool:
    found = heard.find(mark)
    del heard[: found if found >= 0 else 1 - len(mark)]
    return found >= 0
