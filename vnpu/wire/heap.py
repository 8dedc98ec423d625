"""A heap: memory that a client on the host shares with its worker, so that large tensors need not pass the rings.

The client writes inputs into its first part. The worker's engine allocates from the rest, and lends outputs there.

A staged input is a row with `at` for its place. Lent tensors have no rows and no parts, since a language model
passes dozens each way with every token. A message lists them under `lent`, in groups of one `dtype` and `shape`.
A group's `at` gives each one's place, by an input's name or an output's index.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from typing import Any

from vnpu.wire.documents import Document

LARGE = 32 << 10  # Copying a smaller tensor costs less than telling where it lies.
STAGING_SIZE = 32 << 20
MOST_DESCRIPTORS = 64  # With one request.
UNMAPPED = "Unmapped"  # The cause of an error: descriptors did not arrive, or are of no use.
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
Groups = dict[tuple[str, tuple[int, ...]], dict[Any, int]]

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
libc.mmap.restype = ctypes.c_ssize_t
libc.munmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t)
libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def lent_field(groups: Groups) -> Document:
    rows = [{"dtype": dtype, "shape": shape, "at": places} for (dtype, shape), places in groups.items()]
    return {"lent": rows} if rows else {}


def map_file(size: int, access: int, flags: int, file: int, offset: int = 0, at: int = 0) -> int:
    """Its address. Python's mmap can neither replace a range, nor map a file without keeping it open."""
    address: int = libc.mmap(at, size, access, flags | (_MAP_FIXED if at else 0), file, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def bytes_at(address: int, size: int, owner: object = None) -> memoryview:
    """Which keep their `owner` alive."""
    memory = (ctypes.c_char * size).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")
