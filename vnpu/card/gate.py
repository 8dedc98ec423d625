"""A worker's gate: all that the scheduler knows of it. `vnpu.card.launch_gate` is the worker's side.

A shut gate stops the process. That does not stop a kernel on a GPU, so below level 3 a worker also asks
before it launches each call, and the scheduler leaves its gate open until that call has ended.
"""

import contextlib
import os
import signal
import socket
import time

IDLE, BUSY, ASKING = b"0", b"1", b"2"  # What a worker says.
GRANT, PREEMPT, REPEAT = b"g", b"w", b"r"  # What it is told.
PATIENCE = 1.0  # Seconds that a launched call may hold the card. After that its worker is stopped like any other.


def cpu_seconds(pid: int) -> float:
    """The CPU time of all of a process's threads. Raises OSError once it is gone."""
    return time.clock_gettime(~pid << 3 | 2)  # The id that clock_getcpuclockid(3) would give.


class Gate:
    def __init__(self, pid: int, pidfd: int, activity: socket.socket) -> None:
        self._pid, self._pidfd = pid, pidfd
        self.activity = activity
        self.launched_at: float | None = None
        self._said = IDLE
        self._asked_to_abort = False
        self._open: bool | None = None  # An earlier scheduler may have left it either way.
        self._charged = 0.0
        self.take_time_used()
        self._tell(REPEAT)

    @property
    def has_work(self) -> bool:
        return self._said != IDLE

    def set_open(self, granted: bool) -> None:
        if granted != self._open:
            self._open = granted
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGCONT if granted else signal.SIGSTOP)

    def launch(self, now: float) -> bool:
        """Let a call through, if one is waiting."""
        if self._said != ASKING:
            return False
        self._said, self.launched_at, self._asked_to_abort = BUSY, now, False
        self._tell(GRANT)
        return True

    def ask_to_abort(self) -> None:
        if not self._asked_to_abort:
            self._asked_to_abort = True
            self._tell(PREEMPT)

    def take_time_used(self) -> float:
        """CPU seconds since the last call. The kernel counts them, so a worker cannot lie."""
        before = self._charged
        with contextlib.suppress(OSError):
            self._charged = max(before, cpu_seconds(self._pid))
        return self._charged - before

    def listen(self) -> bool:
        """Take the worker's latest word. False if it has ended."""
        try:
            said = self.activity.recv(65536)
        except OSError:
            said = b""
        self._said, self.launched_at = said[-1:] or IDLE, None
        return bool(said)

    def close(self) -> None:
        self.activity.close()
        os.close(self._pidfd)

    def _tell(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self.activity.send(word, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
