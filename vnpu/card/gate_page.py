"""The card's side of the memory that it shares with a slice's programs. shims/core/page.h lays it out."""

import ctypes
import mmap
import os
import struct
import time

from vnpu.card import meter
from vnpu.wire.channel import sealed_memory

VERSION, SLOTS = 1, 64
HELLO = struct.Struct("ii24s992s")  # The version, the slot, the platform, and its device or a refusal.
IS_OPEN, CARD_BEAT, BUDGET, LEAST_DEPTH, LINGER, CAP, MEMORY, IS_COUNTING, IS_DELETED, BUSY = range(10)
_WAITING, _IN_FLIGHT, _BEAT, _HELD = range(4)
_FIRST_SLOT, _SLOT_WORDS = 16, 8
_END = _FIRST_SLOT + SLOTS * _SLOT_WORDS
_STOPPED_AFTER = 300_000_000  # A running program beats three times in this long.
_FUTEX, _WAKE = 202 if os.uname().machine == "x86_64" else 98, 1
_syscall = ctypes.CDLL(None).syscall


def new_memory() -> int:
    return sealed_memory("vnpu-gate", 8 * (_END + meter.WORDS))


class GatePage:
    """A program can write any word. All that it can spoil is its own slice's, since the words are only ever summed."""

    def __init__(self, memory: int) -> None:
        self._mapped = mmap.mmap(memory, 0)
        self._gate = ctypes.c_int32.from_buffer(self._mapped)
        self.words = memoryview(self._mapped).cast("q")
        self.meter = meter.Meter(memory)

    @property
    def is_open(self) -> bool:
        return bool(self._gate.value)

    def set_open(self, is_open: bool) -> None:
        """The system call is also the fence between this and `demand`."""
        self._gate.value = is_open
        _syscall(_FUTEX, ctypes.byref(self._gate), _WAKE, 0x7FFFFFFF)

    def demand(self) -> tuple[bool, bool]:
        """Whether a program is waiting, and whether one has work in flight. One that is stopped has neither."""
        waiting, in_flight = self._column(_WAITING), self._column(_IN_FLIGHT)
        if not any(waiting) and not any(in_flight):
            return False, False
        since = time.monotonic_ns() - _STOPPED_AFTER
        alive = [slot for slot, beat in enumerate(self._column(_BEAT)) if beat > since]
        return any(waiting[slot] for slot in alive), any(in_flight[slot] for slot in alive)

    def memory_used(self) -> int:
        return max(sum(self._column(_HELD)), 0)

    def clear(self, slot: int) -> None:
        for word in range(_SLOT_WORDS):
            self.words[_FIRST_SLOT + slot * _SLOT_WORDS + word] = 0

    def _column(self, which: int) -> list[int]:
        return self.words[_FIRST_SLOT + which : _END : _SLOT_WORDS].tolist()
