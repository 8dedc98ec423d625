"""A worker's gate: all that the scheduler knows of it. `vnpu.card.launch_gate` is the worker's side.

A shut gate stops the process. That does not stop a kernel on a GPU, so below level 3 a worker also asks
before it launches each call, and the scheduler leaves its gate open until that call has ended.
"""

import contextlib
import math
import os
import signal
import socket
import time

from vnpu.sched.queues import PATIENCE, Company, Order

IDLE, BUSY, ASKING = b"0", b"1", b"2"  # What a worker says.
GRANT, PREEMPT, REPEAT = b"g", b"w", b"r"  # What it is told.


def cpu_seconds(pid: int) -> float:
    """The CPU time of all of a process's threads. Raises OSError once it is gone."""
    return time.clock_gettime(~pid << 3 | 2)  # The id that clock_getcpuclockid(3) would give.


class Gate:
    def __init__(self, pid: int, pidfd: int, activity: socket.socket, cores: int) -> None:
        self._pid, self._pidfd, self._cores = pid, pidfd, cores
        self.doorbell = activity
        self.has_work = self.is_launched = False
        self.next_look = math.inf
        self._said = IDLE
        self._asked_to_abort = False
        self._open: bool | None = None  # An earlier scheduler may have left it either way.
        self._charged = 0.0
        self.take_time_used()
        self._tell(REPEAT)

    def look(self, now: float) -> None:
        if now >= self.next_look:  # It is then stopped like any other.
            self.is_launched, self.next_look = False, math.inf

    def follow(self, order: Order, company: Company, now: float) -> None:
        if (is_open := order != Order.SUSPEND) != self._open:
            self._open = is_open
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGCONT if is_open else signal.SIGSTOP)
        if order == Order.RUN and self._said == ASKING:
            self._said, self._asked_to_abort = BUSY, False
            self.is_launched, self.next_look = True, now + PATIENCE
            self._tell(GRANT)
        elif order == Order.PREEMPT and not self._asked_to_abort:
            self._asked_to_abort = True
            self._tell(PREEMPT)

    def take_time_used(self) -> float:
        """The kernel counts it, so a worker cannot lie."""
        before = self._charged
        with contextlib.suppress(OSError):
            self._charged = max(before, cpu_seconds(self._pid))
        return (self._charged - before) / self._cores

    def listen(self) -> bool:
        """Take the worker's latest word. False if it has ended."""
        try:
            said = self.doorbell.recv(65536)
        except OSError:
            said = b""
        self._said = said[-1:] or IDLE
        self.has_work, self.is_launched, self.next_look = self._said != IDLE, False, math.inf
        return bool(said)

    def close(self) -> None:
        self.doorbell.close()
        os.close(self._pidfd)

    def _tell(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self.doorbell.send(word, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
