"""Giving the device a client's memory, through the guest's IOMMU. Each queue has a range of IOVAs of its own."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import struct

from vnpu.wire import heap
from vnpu.wire.documents import Document
from vnpu.wire.window import MAX_DMA_SIZE

QUEUE_SIZE = 8 << 20  # Pinned while its client is connected.
_FIRST_IOVA = 1 << 32  # Above the addresses that are set aside for interrupts.
_MADV_COLLAPSE = 25  # Linux 6.1.
_HUGE_PAGE = 2 << 20

# From <linux/vfio.h>.
_MAP_DMA, _UNMAP_DMA, _READ_WRITE = 0x3B71, 0x3B72, 0b11
_MAP, _UNMAP = struct.Struct("IIQQQ"), struct.Struct("IIQQ")


class DmaSpace:
    def __init__(self, container: int) -> None:
        self._container = container
        self.maps_made = 0

    def map(self, queue: int, memory: int) -> Document:
        """Returns where the device finds it. The kernel keeps the pages until `unmap`."""
        os.posix_fallocate(memory, 0, QUEUE_SIZE)
        with mmap.mmap(-1, QUEUE_SIZE + _HUGE_PAGE, mmap.MAP_PRIVATE) as room:
            # QEMU sends a message for each page, so huge ones are asked for. Those need an aligned address.
            start = ctypes.addressof(ctypes.c_char.from_buffer(room))
            gap = -start % _HUGE_PAGE
            heap.map_file(QUEUE_SIZE, heap.READ_WRITE, mmap.MAP_SHARED, memory, at=start + gap)
            with contextlib.suppress(OSError):
                room.madvise(_MADV_COLLAPSE, gap, QUEUE_SIZE)
            request = _MAP.pack(_MAP.size, _READ_WRITE, start + gap, _iova(queue), QUEUE_SIZE)
            fcntl.ioctl(self._container, _MAP_DMA, request)
        self.maps_made += 1
        return {"address": _iova(queue), "size": QUEUE_SIZE}

    def unmap(self, queue: int) -> None:
        with contextlib.suppress(OSError):  # The device may have been unplugged.
            fcntl.ioctl(self._container, _UNMAP_DMA, _UNMAP.pack(_UNMAP.size, 0, _iova(queue), QUEUE_SIZE))


def _iova(queue: int) -> int:
    return _FIRST_IOVA + queue * MAX_DMA_SIZE
