"""The scheduler's side of the gate at which a shim holds its program's launches. shims/core/queue.c is the other."""

import contextlib
import math
import os
import socket
import time

from vnpu.card import gate_page
from vnpu.card.gate_page import GatePage
from vnpu.sched.queues import PATIENCE, Company, Order

_MILLISECOND = 1_000_000
_WHILE_BUSY = 0.1  # A program that is stopped does not ring.


class ShimGate:
    def __init__(self, memory: int, doorbell: socket.socket) -> None:
        self._page, self.doorbell = GatePage(memory), doorbell
        os.close(memory)
        self.has_work = self.is_launched = False
        self.next_look = 0.0
        self._shut_at = self._worked_at = time.monotonic()
        self._charged, self._charged_at = self._page.words[gate_page.BUSY], self._shut_at
        self._page.meter.end_work()

    def listen(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            for _ in range(64):
                self.doorbell.recv(1, socket.MSG_DONTWAIT)
        self.look(time.monotonic())
        return True

    def look(self, now: float) -> None:
        """Behind an open gate a program may launch at any time, so that counts as launched."""
        page = self._page
        is_open, (is_waiting, is_in_flight) = page.is_open, page.demand()
        self.is_launched = is_open or (is_in_flight and now - self._shut_at < PATIENCE)
        had_work, self.has_work = self.has_work, is_open or is_waiting or is_in_flight
        if had_work != self.has_work:
            page.meter.start_work() if self.has_work else page.meter.end_work()
        self.next_look = now + _WHILE_BUSY if self.has_work else math.inf

    def follow(self, order: Order, company: Company, now: float) -> None:
        words = self._page.words
        words[gate_page.CARD_BEAT] = time.monotonic_ns()
        words[gate_page.CAP] = round((company.cap or 1) * 1e6)
        if not self.has_work:
            return
        is_alone = not (company.cap or company.has_rivals or company.has_urgent_rivals)
        # With one command in flight the device rests between two, which is the price of getting it back at once.
        words[gate_page.BUDGET] = (
            _MILLISECOND // 2 if company.has_urgent_rivals else _MILLISECOND * (20 if is_alone else 5)
        )
        words[gate_page.LEAST_DEPTH] = 1 if company.has_urgent_rivals else 2
        words[gate_page.LINGER] = _MILLISECOND * (10 if is_alone else 1)
        is_open = order == Order.RUN
        if is_open and self._page.is_open and now - self._worked_at > _WHILE_BUSY:
            is_open = any(self._page.demand())
        if is_open != self._page.is_open:
            self._page.set_open(is_open)
            self._shut_at = self._worked_at = now
            self.look(now)

    def take_time_used(self) -> float:
        now, before, self._charged = time.monotonic(), self._charged, self._page.words[gate_page.BUSY]
        used = min(max(self._charged - before, 0) / 1e9, now - self._charged_at + _WHILE_BUSY)
        self._charged_at = now
        self._worked_at = now if used else self._worked_at
        return used

    def close(self) -> None:
        self._page.set_open(False)
        self._page.meter.end_work()
        self.doorbell.close()
