"""Waiting for the card on a thread of its own: a vCPU stands still until the port has answered QEMU."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from vnpu.linux.loop import Loop

T = TypeVar("T")


class BackgroundCalls:
    def __init__(self, loop: Loop) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[tuple[Future[Any], Callable[[Any], None]]] = deque()
        self._finished = os.eventfd(0, os.EFD_CLOEXEC)
        loop.watch(self._finished, self._collect)

    @property
    def are_done(self) -> bool:
        return not self._pending

    def send(self, work: Callable[[], T], then: Callable[[T], None] = lambda _: None) -> None:
        """Calls run in order, and each one's `then` runs in the loop."""
        future = self._thread.submit(work)
        self._pending.append((future, then))
        future.add_done_callback(lambda _: os.eventfd_write(self._finished, 1))

    def _collect(self) -> None:
        os.eventfd_read(self._finished)
        while self._pending and self._pending[0][0].done():
            future, then = self._pending.popleft()
            then(future.result())
