"""Locking and replacing files, safely beside other commands."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from vnpu.types.errors import VnpuError


@contextlib.contextmanager
def locked(path: Path, if_held: VnpuError | None = None) -> Iterator[int]:
    """Hold the lock of a folder, or of a file that is made for it. It waits, unless it has an error to raise."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (fcntl.LOCK_NB if if_held else 0))
        except BlockingIOError as error:
            raise if_held or error from None
        yield descriptor
    finally:
        os.close(descriptor)


def replace(path: Path, content: str, mode: int = 0o644) -> None:
    """No reader finds half of it, even after a power cut."""
    new = path.with_name(f"{path.name}+{os.getpid()}")
    try:
        with open(new, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)
