"""The client's side of a heap: staging inputs, and arrays over the outputs that the worker has lent."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from typing import Any

import numpy as np

from vnpu.wire import tensors
from vnpu.wire.channel import sealed_memory
from vnpu.wire.documents import Document
from vnpu.wire.heap import LARGE, READ_WRITE, STAGING_SIZE, bytes_at, libc, map_file
from vnpu.wire.tensors import Tensor

_MADV_POPULATE_WRITE = 23  # Linux 5.14.
_PUNCH_HOLE = 3
_ALIGNMENT = 64
_heaps: weakref.WeakSet[Heap] = weakref.WeakSet()
_before_fork: dict[_Loan, bytes] = {}


class _Loan:
    """The base of a lent array, and so alive for as long as any view of that is."""

    __slots__ = ("__array_interface__", "__weakref__", "at", "heap", "size")
    __array_interface__: dict[str, Any]
    heap: Heap
    at: int
    size: int

    def __del__(self) -> None:
        self.heap.take_back(self.at, self.size)


class Heap:
    def __init__(self, size: int) -> None:
        self.descriptor, self._start = sealed_memory("vnpu-heap", size), 0
        self._size, self._is_shared = size, True
        self._start = map_file(size, READ_WRITE, mmap.MAP_SHARED, self.descriptor)
        libc.madvise(self._start, size, mmap.MADV_DONTDUMP)
        self.staging = bytes_at(self._start, STAGING_SIZE)
        self.staging_lock = threading.Lock()
        self._loans: dict[int, weakref.ref[_Loan]] = {}
        self.returned: list[int] = []  # For the next request.
        _heaps.add(self)

    def place_of(self, tensor: Tensor) -> int | None:
        """Where it lies, if that is among the lent outputs."""
        base: object = tensor.base
        if base is None or not tensor.flags.c_contiguous:
            return None
        if type(base) is _Loan:  # The base of a view is an array.
            return base.at if base.heap is self else None
        at: int = tensor.__array_interface__["data"][0] - self._start
        return at if STAGING_SIZE <= at < self._size else None

    def stage(self, tensor: Tensor, at: int) -> int | None:
        """Copy it to that place. Returns the next, or None if it does not fit."""
        if at + tensor.nbytes > STAGING_SIZE:
            return None
        np.ndarray(tensor.shape, tensor.dtype, self.staging, at)[...] = tensor
        return at + tensor.nbytes + -tensor.nbytes % _ALIGNMENT

    def borrow(self, groups: list[Document]) -> dict[int, Tensor]:
        """The outputs that a reply has lent, by their indexes."""
        found = {}
        for group in groups:
            shape, dtype = tuple(group["shape"]), group["dtype"]
            code, is_extended = tensors.HOLDERS[dtype].str, dtype in tensors.EXTENDED
            size = -(-math.prod(shape) * tensors.HOLDERS[dtype].itemsize // LARGE) * LARGE
            for index, at in group["at"].items():
                loan, place = _Loan(), (self._start + at, False)
                loan.heap, loan.at, loan.size = self, at, size
                loan.__array_interface__ = {"data": place, "shape": shape, "typestr": code, "version": 3}
                self._loans[at], tensor = weakref.ref(loan), np.asarray(loan)
                found[int(index)] = tensors.with_true_type(tensor, dtype) if is_extended else tensor
        return found

    def take_back(self, at: int, size: int) -> None:
        """Any thread's collector may call this, at any time."""
        del self._loans[at]
        if self._is_shared:
            self.returned.append(at)
        elif not sys.is_finalizing():
            libc.madvise(self._start + at, size, mmap.MADV_DONTNEED)

    def leave(self) -> None:
        """Make the arrays this process's own, where they lie, since the worker's cgroup would pay for them.

        Pages are copied on write, so that another thread's write is never lost.
        """
        if not self._is_shared or sys.is_finalizing():
            return
        self._is_shared, are_copied = False, True
        for loan in self._living_loans():
            map_file(loan.size, READ_WRITE, mmap.MAP_PRIVATE, self.descriptor, loan.at, self._start + loan.at)
            are_copied &= not libc.madvise(self._start + loan.at, loan.size, _MADV_POPULATE_WRITE)
        if are_copied:
            libc.fallocate(self.descriptor, _PUNCH_HOLE, ctypes.c_long(0), ctypes.c_long(self._size))

    def _living_loans(self) -> list[_Loan]:
        return [loan for reference in list(self._loans.values()) if (loan := reference())]

    def __del__(self) -> None:
        if hasattr(self, "descriptor") and not sys.is_finalizing():
            os.close(self.descriptor)
            if self._start:
                libc.munmap(self._start, self._size)


def _shared_loans() -> list[_Loan]:
    return [loan for heap in list(_heaps) if heap._is_shared for loan in heap._living_loans()]


def _copy_for_child() -> None:
    """Before the fork, since the parent may change or return an array as soon as it goes on."""
    for loan in _shared_loans():
        if loan not in _before_fork:
            _before_fork[loan] = bytes(bytes_at(loan.heap._start + loan.at, loan.size))


def _take_copies() -> None:
    _copy_for_child()  # Another thread may have borrowed more.
    for heap in _heaps:
        heap._is_shared = False
    for loan, data in _before_fork.items():
        start = loan.heap._start + loan.at
        map_file(loan.size, READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, at=start)
        ctypes.memmove(start, data, loan.size)
    _before_fork.clear()


os.register_at_fork(before=_copy_for_child, after_in_parent=_before_fork.clear, after_in_child=_take_copies)
