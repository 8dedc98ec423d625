"""Asking a slice's programs to step off it for a while, so that it can be moved or saved.

Each program keeps a connection to the slice's notice socket. On a byte from there it lets its calls end, fetches its
device tensors and closes its sessions. Its next call connects again, and waits while that is refused as PAUSED.
"""

from __future__ import annotations

import contextlib
import socket
import time
from pathlib import Path

from vnpu.types.errors import NotReady, VnpuError
from vnpu.wire import control
from vnpu.wire.documents import Document

PAUSED = "Paused"
_MOST_PROGRAMS = 256
_LAPSE = 150.0  # Seconds after the last request, in case its sender has died. An unplug can take 60.


class Notices:
    def __init__(self) -> None:
        self._programs: list[socket.socket] = []
        self._paused_until = 0.0

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def accept(self, listener: socket.socket) -> None:
        self._tell(b"")
        with contextlib.suppress(OSError):
            program, _ = listener.accept()
            program.close() if len(self._programs) >= _MOST_PROGRAMS else self._programs.append(program)

    def check_open(self) -> None:
        if self.is_paused:
            raise NotReady("The slice is being moved or saved.").caused_by(PAUSED)

    def pause(self) -> None:
        """Repeat it until the sessions are gone, since a program may have been just connecting."""
        self._paused_until = time.monotonic() + _LAPSE
        self._tell(b"!")

    def resume(self) -> None:
        self._paused_until = 0.0

    def close(self) -> None:
        while self._programs:
            self._programs.pop().close()

    def _tell(self, word: bytes) -> None:
        """Also forgets the programs that have ended."""
        for program in list(self._programs):
            try:
                program.send(word, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            except BlockingIOError:
                pass
            except OSError:
                self._programs.remove(program)
                program.close()


def pause(daemons: list[Path], timeout: float, name: str | None = None) -> None:
    """Return once no session is left. If one stays, all go on as before."""

    def ask(op: str) -> list[Document]:
        return [control.call(folder, op, name=name) for folder in daemons]

    try:
        deadline = time.monotonic() + timeout
        while left := sum(answer["sessions"] for answer in ask("pause")):
            if time.monotonic() > deadline:
                raise NotReady(
                    f"{left} of its sessions did not pause in {timeout:g} s. A program may be in a long call, be "
                    "stopped, lack the memory for its device tensors, or use an older vnpu. End it, or try again."
                )
            time.sleep(0.02)
    except BaseException:
        with contextlib.suppress(VnpuError):
            ask("resume")
        raise
