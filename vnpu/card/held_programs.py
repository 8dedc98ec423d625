"""The supervisor's handle on the programs that run on a slice of a CPU card."""

import mmap
import os
from pathlib import Path

from vnpu.card.schedule import Admission
from vnpu.linux.program_groups import ProgramGroup
from vnpu.types.units import MIB
from vnpu.wire.channel import sealed_memory
from vnpu.wire.documents import Document

_LEAST_MEMORY = 64 * MIB  # An interpreter must be able to start, however small the slice's models are.
_CLIENT_MEMORY = 256 * MIB  # For a client's interpreter and libraries, beside its own copy of what the worker holds.


class HeldPrograms:
    def __init__(self, folder: Path) -> None:
        self._folder, self.group = folder, ProgramGroup(folder)
        self._tally: tuple[int, memoryview] | None = None  # The scheduler's count of the nanoseconds that it charged.
        self._limit = self._allowance = self._kills = 0

    @property
    def is_held(self) -> bool:
        return bool(self._limit)

    def limit(self, memory: int, has_clients: bool) -> None:
        is_running = self.are_running()
        self._allowance = _CLIENT_MEMORY if has_clients else self._allowance * is_running
        wanted = max(memory + self._allowance, _LEAST_MEMORY)
        if wanted != self._limit or not self.group.exists():
            self.group.limit(wanted)
            self._kills = self._kills if self.is_held else self.group.kills()
            self._limit = wanted

    def admission(self, cpus: tuple[int, ...], meter: int) -> Admission:
        if self._tally is None:
            memory = sealed_memory("vnpu-tally", 8)
            self._tally = memory, memoryview(mmap.mmap(memory, 0)).cast("q")
        return Admission("programs", self.terms(cpus) | {"folder": str(self._folder)}, (meter, self._tally[0]))

    def terms(self, cpus: tuple[int, ...]) -> Document:
        return {"group": self.group.name, "cpus": cpus, "memory": self._limit}

    def are_running(self) -> bool:
        return self.is_held and self.group.is_populated()

    def seconds(self) -> float:
        return self._tally[1][0] / 1e9 if self._tally else 0.0

    def memory_used(self) -> int:
        return max(self.group.memory_used() - self._allowance, 0) if self.are_running() else 0

    def newly_killed(self) -> int:
        before, self._kills = self._kills, self.group.kills() if self.is_held else 0
        return max(self._kills - before, 0)

    def release(self) -> None:
        if self.group.exists():
            self.group.keep_to(os.sched_getaffinity(0))
            self.group.remove()
        self._limit = 0

    def close(self, keep_group: bool) -> None:
        if not keep_group or not self.are_running():
            self.release()
        if self._tally is not None:
            os.close(self._tally[0])
