"""A model's file, or one of its external data."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

from vnpu.types.errors import BadInput


class ModelFile:
    """Held open, so that the file may be deleted or replaced while the session lives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        self.descriptor = self._file.fileno()
        self._stamp = self._current_stamp()

    def check(self) -> None:
        if self._current_stamp() != self._stamp:
            raise BadInput(f"{self.path} has changed since it was loaded. Make a new InferenceSession.")

    def view(self) -> memoryview:
        self.check()
        try:
            return memoryview(mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ))
        except (OSError, ValueError):  # It is empty, or its file system cannot map.
            # A descriptor of its own, since forked processes share the position of the first.
            return memoryview(Path(f"/proc/self/fd/{self.descriptor}").read_bytes())

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
