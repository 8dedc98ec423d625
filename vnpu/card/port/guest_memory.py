"""The device's page table: which of its bus addresses lie where in the guest's RAM.

Behind an IOMMU, QEMU sends a descriptor with every page. One is kept for each file, and the file
is mapped once, whole, when a queue first needs it.
"""

import bisect
import errno
import mmap
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from vnpu.types.errors import BadInput
from vnpu.wire.window import PAGE_SIZE

MAX_MAPS, MAX_FILES = 65535, 256
ADDRESS_SPACE = 1 << 64


def refusal(code: int) -> OSError:
    return OSError(code, os.strerror(code))


@dataclass(eq=False)
class _File:
    identity: tuple[int, int]
    descriptor: int
    maps: int = 0
    memory: memoryview | None = None


class _Map(NamedTuple):
    end: int
    file: _File | None  # None where the device cannot both read and write.
    offset: int


class _Loan(NamedTuple):
    end: int
    on_loss: Callable[[], None]


class GuestMemory:
    def __init__(self) -> None:
        self._starts: list[int] = []
        self._maps: dict[int, _Map] = {}
        self._files: dict[tuple[int, int], _File] = {}
        self._loans: dict[int, _Loan] = {}
        self._is_bus_master = False

    def add(self, address: int, size: int, descriptor: int | None, offset: int) -> None:
        """The caller keeps the descriptor. Raises OSError, as does `remove`."""
        if not size or (address | size | offset) % PAGE_SIZE or address + size > ADDRESS_SPACE:
            raise refusal(errno.EINVAL)
        first, after = self._touching(address, address + size)
        if first < after:
            raise refusal(errno.EEXIST)
        if len(self._starts) >= MAX_MAPS:
            raise refusal(errno.ENOSPC)
        file = None if descriptor is None else self._file(descriptor, offset + size)
        self._starts.insert(first, address)
        self._maps[address] = _Map(address + size, file, offset)

    def remove(self, address: int, size: int) -> None:
        """Every map in a range, which must split none. Whoever has a loan there loses it first."""
        end = address + size
        first, after = self._touching(address, end)
        starts = self._starts[first:after]
        if not size or (starts and (starts[0] < address or self._maps[starts[-1]].end > end)):
            raise refusal(errno.EINVAL)
        self._recall(address, end)
        del self._starts[first:after]
        for file in filter(None, [self._maps.pop(start).file for start in starts]):
            file.maps -= 1
            if not file.maps:
                os.close(self._files.pop(file.identity).descriptor)

    def set_bus_master(self, enabled: bool) -> None:
        self._is_bus_master = enabled
        if not enabled:
            self._recall(0, ADDRESS_SPACE)

    def lend(self, address: int, size: int, on_loss: Callable[[], None]) -> list[memoryview]:
        """A range for one borrower alone, as its pieces. `on_loss` must drop them, and give the range back."""
        if not self._is_bus_master:
            raise BadInput("The device may not do DMA. Turn its bus mastering on.")
        if self._loans_in(address, address + size):
            raise BadInput(f"Another queue has memory in the range at {address:#x}. Give each its own.")
        pieces = [_mapped(file, end)[start:end] for file, start, end in self._runs(address, address + size)]
        self._loans[address] = _Loan(address + size, on_loss)
        return pieces

    def give_back(self, address: int) -> None:
        del self._loans[address]

    def _runs(self, at: int, end: int) -> list[tuple[_File, int, int]]:
        runs: list[tuple[_File, int, int]] = []
        for start in self._starts[slice(*self._touching(at, end))]:
            mapping = self._maps[start]
            if start > at or mapping.file is None:
                break
            begins, length = mapping.offset + at - start, min(mapping.end, end) - at
            joins = runs and runs[-1][0] is mapping.file and runs[-1][2] == begins
            runs.append((mapping.file, runs.pop()[1] if joins else begins, begins + length))
            at += length
        if at < end:
            raise BadInput(f"The address {at:#x} is not mapped for reading and writing, in RAM that QEMU shares.")
        return runs

    def _touching(self, address: int, end: int) -> tuple[int, int]:
        """The places among the starts of the first map in a range, and of the first beyond it."""
        first = bisect.bisect_right(self._starts, address)
        if first and self._maps[self._starts[first - 1]].end > address:
            first -= 1
        return first, bisect.bisect_left(self._starts, end)

    def _loans_in(self, address: int, end: int) -> list[_Loan]:
        return [loan for start, loan in self._loans.items() if start < end and address < loan.end]

    def _recall(self, address: int, end: int) -> None:
        for loan in self._loans_in(address, end):
            loan.on_loss()

    def _file(self, descriptor: int, needed: int) -> _File | None:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return None  # Another device's BAR.
        if status.st_size < needed:
            raise refusal(errno.EINVAL)
        identity = (status.st_dev, status.st_ino)
        if identity not in self._files:
            if len(self._files) >= MAX_FILES:
                raise refusal(errno.ENOSPC)
            self._files[identity] = _File(identity, os.dup(descriptor))
        self._files[identity].maps += 1
        return self._files[identity]


def _mapped(file: _File, needed: int) -> memoryview:
    try:
        if file.memory is None or len(file.memory) < needed:
            whole = mmap.mmap(file.descriptor, max(needed, os.fstat(file.descriptor).st_size))
            whole.madvise(mmap.MADV_DONTDUMP)
            file.memory = memoryview(whole)
    except (OSError, ValueError, OverflowError) as error:
        raise BadInput(f"The guest's RAM cannot be mapped: {error}. Open the queue without DMA.") from error
    return file.memory
