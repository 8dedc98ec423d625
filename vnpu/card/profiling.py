"""A slice's profile within the supervisor: the one folder that its worker can write, and only meanwhile."""

import contextlib
import shutil
import time
from pathlib import Path

from vnpu.wire.documents import Document

_GRACE = 60 * 10**9  # For its reader, after which it counts as abandoned.


class Profiling:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.order: Document | None = None  # For the worker and the scheduler.
        self._held_until = 0

    @property
    def is_held(self) -> bool:
        return time.monotonic_ns() < self._held_until

    @property
    def is_abandoned(self) -> bool:
        return bool(self._held_until) and not self.is_held

    def make_folder(self) -> None:
        self.folder.parent.mkdir(0o700, exist_ok=True)
        self.folder.mkdir(0o500, exist_ok=True)
        if not self.is_held:
            self.clear()  # A supervisor may have been killed during a profile.

    def start(self, seconds: float, operators: bool) -> None:
        self.make_folder()
        self.folder.chmod(0o700)
        until = time.monotonic_ns() + int(seconds * 1e9)
        self.order, self._held_until = {"until": until, "operators": operators}, until + _GRACE

    def clear(self) -> None:
        self.order, self._held_until = None, 0
        with contextlib.suppress(OSError):
            self.folder.chmod(0o700)
            for file in self.folder.iterdir():
                file.unlink()
            self.folder.chmod(0o500)

    def remove(self) -> None:
        self.clear()
        shutil.rmtree(self.folder, ignore_errors=True)
