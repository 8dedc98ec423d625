"""A worker's memory: how much is in use, and the heaps that it shares. shims/worker_memory.c does the work."""

import ctypes
import fcntl
import functools
import mmap
import os
from typing import Any

import numpy as np

from vnpu.types.errors import BadInput
from vnpu.wire.heap import LARGE, READ_WRITE, STAGING_SIZE, UNMAPPED, bytes_at, libc, map_file

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_first_byte: Any = ctypes.c_char.from_buffer  # Four times as quick as asking numpy for an address.
_library = ctypes.PyDLL(None)  # It is preloaded.
_library.vnpu_open.argtypes = (ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
_library.vnpu_open.restype = _library.vnpu_claim.restype = ctypes.c_size_t
_library.vnpu_close.argtypes = _library.vnpu_begin_call.argtypes = _library.vnpu_claim.argtypes = (ctypes.c_size_t,)
_library.vnpu_lend.argtypes = (ctypes.c_int64,)
# Bytes in large blocks: now, at most, and when one was last refused, with that one.
held, peak, wanted = (ctypes.c_int64.in_dll(_library, f"vnpu_{name}") for name in ("held", "peak", "wanted"))


@functools.lru_cache(maxsize=1)  # Nothing to do if it is as it was.
def keep_freed_blocks(largest: int) -> None:
    """Keep freed blocks of up to this size for reuse, and give larger ones back to the kernel.

    Faulting buffers in anew slows every call, while holes in the heap count against the slice's memory.
    """
    largest = min(largest, 32 << 20)  # glibc allows no more.
    libc.mallopt(_M_MMAP_THRESHOLD, largest)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * largest)


class _Mapping:
    """Apart from its Heap, since the inputs that lie in it keep it alive."""

    all_lent = 0
    handle = 0

    def __init__(self, descriptor: int) -> None:
        self.lent: dict[int, tuple[Any, int]] = {}  # By its place: an output, and its size.
        self.size = os.fstat(descriptor).st_size
        if not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise OSError(0, "it is not sealed")
        if self.size <= STAGING_SIZE or self.size % LARGE:
            raise OSError(0, "its size is wrong")
        own = os.dup(descriptor)
        try:
            self.start = map_file(self.size, READ_WRITE, mmap.MAP_SHARED, own)
            self.handle = _library.vnpu_open(own, STAGING_SIZE, self.start + STAGING_SIZE, self.size - STAGING_SIZE)
            if not self.handle:
                libc.munmap(self.start, self.size)
                raise OSError(0, "there is no room")
        finally:
            if not self.handle:
                os.close(own)

    def count_lent(self, change: int) -> None:
        _Mapping.all_lent += change
        _library.vnpu_lend(change)

    def take_back(self, places: list[int]) -> None:
        self.count_lent(-sum(self.lent.pop(place, (None, 0))[1] for place in places))

    def __del__(self) -> None:
        if self.handle:
            _library.vnpu_close(self.handle)
            self.take_back(list(self.lent))
            libc.munmap(self.start, STAGING_SIZE)


class Heap:
    def __init__(self, descriptor: int) -> None:
        try:
            self._mapping = mapping = _Mapping(descriptor)
        except OSError as error:
            raise BadInput(f"The heap cannot be used: {error.strerror}.").caused_by(UNMAPPED) from None
        self.memory = bytes_at(mapping.start, mapping.size, mapping)
        self.take_back = mapping.take_back

    def begin_call(self) -> None:
        """From now on, this thread's large tensors are made in the heap."""
        _library.vnpu_begin_call(self._mapping.handle)

    def end_call(self, outputs: list[Any]) -> dict[int, tuple[int, int]]:
        """The place and size of each output that lies in the heap, by its index."""
        found, start = {}, self._mapping.start
        for index, output in enumerate(outputs):
            if type(output) is np.ndarray and output.nbytes >= LARGE and not output.dtype.hasobject:
                address = ctypes.addressof(_first_byte(output))
                if size := _library.vnpu_claim(address):
                    found[index] = address - start, size
        _library.vnpu_end_call()
        return found

    def lend(self, outputs: list[Any], places: dict[int, tuple[int, int]], most: int) -> dict[int, int]:
        """The place of each that is lent. A worker lends no more than `most` in all, so later outputs are copied."""
        lent, total = {}, 0
        for index, (place, size) in places.items():
            if _Mapping.all_lent + total + size <= most:
                self._mapping.lent[place], lent[index] = (outputs[index], size), place
                total += size
        self._mapping.count_lent(total)
        return lent
