"""The CPU engine's gate: all that the scheduler knows of a worker."""

import contextlib
import os
import signal
import socket
import time

BUSY, IDLE = b"1", b"0"


def cpu_seconds(pid: int) -> float:
    """The CPU time of all of a process's threads. Raises OSError once it is gone."""
    return time.clock_gettime(~pid << 3 | 2)  # The id that clock_getcpuclockid(3) would give.


class Gate:
    def __init__(self, pid: int, pidfd: int, activity: socket.socket) -> None:
        self._pid, self._pidfd = pid, pidfd
        self.activity = activity
        self._open: bool | None = None  # An earlier scheduler may have left it either way.
        self._charged = 0.0
        self.take_time_used()

    def set_open(self, granted: bool) -> None:
        if granted != self._open:
            self._open = granted
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGCONT if granted else signal.SIGSTOP)

    def take_time_used(self) -> float:
        """CPU seconds since the last call. The kernel counts them, so a worker cannot lie."""
        before = self._charged
        with contextlib.suppress(OSError):
            self._charged = max(before, cpu_seconds(self._pid))
        return self._charged - before

    def has_work(self) -> bool | None:
        """The worker's latest word, or None if it has ended."""
        try:
            said = self.activity.recv(65536)
        except OSError:
            return None
        return said.endswith(BUSY) if said else None

    def close(self) -> None:
        self.activity.close()
        os.close(self._pidfd)
