"""The gate of the programs that run on a slice of a CPU card: their cgroup's freezer, and its clock.

A mere client only copies tensors and waits, which would be slow on the worker's CPUs and in its turns. So each call
earns the programs a little time on the host's other CPUs. They are held only once that is spent.
"""

import math
import mmap
import os
import subprocess
import time

from vnpu.card.meter import Meter
from vnpu.linux.program_groups import ProgramGroup
from vnpu.sched.account import QUANTUM
from vnpu.sched.queues import Company, Order
from vnpu.sched.turns import AUDIT

_PER_SESSION, _PER_CALL, _PER_BYTE, _MOST_EARNED = 0.1, 0.0005, 2e-9, 0.2  # Seconds.
_WINDOW = 0.010  # The kernel's clock lags by a tick, so no shorter time tells whether they have work.
_WORKING = 0.25  # Of one CPU.
_AT_REST = 0.1


class ProgramGate:
    is_launched = False

    def __init__(self, group: ProgramGroup, cpus: list[int], meter: int, tally: int) -> None:
        self._group, self._cpus = group, cpus
        self._meter, self._tally = Meter(meter), memoryview(mmap.mmap(tally, 0)).cast("q")
        os.close(meter)
        os.close(tally)
        self.has_work, self.next_look = False, 0.0
        self._seconds, self._sent = self._group.seconds(), self._meter.calls_and_bytes()
        self._earned = self._unpaid = 0.0
        self._window = time.monotonic(), 0.0  # When it began, and what they have used in it.
        self._is_frozen, self._is_client, self._checked_at = False, False, -math.inf
        # It thaws them when this process ends, however that comes about.
        thaw = group.thaw_command
        self._guard = subprocess.Popen(thaw, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)

    def note_client(self) -> None:
        self._earned, self.next_look = max(self._earned, _PER_SESSION), 0.0
        if self._is_client:  # This one started on the card's CPUs, while an earlier one's credit lasted.
            self._group.keep_to(os.sched_getaffinity(0))

    def look(self, now: float) -> None:
        if now < self.next_look:
            return
        before, self._seconds = self._seconds, self._group.seconds()
        (calls, size), self._sent = self._sent, self._meter.calls_and_bytes()
        used = max(self._seconds - before, 0)
        earned = self._earned + max((self._sent[0] - calls) * _PER_CALL + (self._sent[1] - size) * _PER_BYTE, 0)
        charged = max(used - earned, 0) if self._is_client else used
        self._earned = min(max(earned - used, 0), _MOST_EARNED)
        self._unpaid += charged
        self._tally[0] += round(charged * 1e9)
        began, in_window = self._window[0], self._window[1] + charged
        self._window = began, in_window
        if self._is_frozen or now - began >= _WINDOW:
            self._window = now, 0.0
            self.has_work = self.has_work if self._is_frozen else in_window >= _WORKING * min(now - began, _AT_REST)
        if (is_client := self._earned > 0) != self._is_client:
            self._is_client = is_client
            self._group.keep_to(os.sched_getaffinity(0) if is_client else self._cpus)
        self.has_work &= not is_client
        is_resting = self._is_client or self._is_frozen
        self.next_look = now + (_AT_REST if is_resting else _WINDOW if self.has_work else 2 * QUANTUM)

    def follow(self, order: Order, company: Company, now: float) -> None:
        is_frozen, is_audit = order == Order.SUSPEND and not self._is_client, now - self._checked_at >= AUDIT
        if is_frozen != self._is_frozen:
            self._window, self.next_look = (now, 0.0), now + (_AT_REST if is_frozen else _WINDOW)
        if is_frozen != self._is_frozen or is_audit:
            self._is_frozen = is_frozen
            self._group.freeze(is_frozen)
        if is_audit:  # A container starts on all CPUs, and a program may choose its own.
            self._checked_at = now
            self._group.gather()
            if not self._is_client:
                self._group.keep_to(self._cpus, unless_within=True)

    def take_time_used(self) -> float:
        used, self._unpaid = self._unpaid / len(self._cpus), 0.0
        return used

    def close(self) -> None:
        self._guard.communicate()
