"""A running plan holds a lock of its own, so a plan whose lock is free has lost its process.

Each lock is one byte of one file, so there are no lock files to leak.
"""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")


@contextlib.contextmanager
def hold(folder: Path, plan: int, wait: bool) -> Iterator[bool]:
    """Yields whether the lock was had. Programs started meanwhile do not inherit it."""
    with open(folder / "plans.lock", "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        try:
            command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
            fcntl.fcntl(file, command, _FLOCK.pack(fcntl.F_WRLCK, 0, plan, 1, 0))
            held = True
        except BlockingIOError:
            held = False
        yield held
