"""A worker's threads. One leads: it listens, and runs each call itself, since a hand-over would slow every call.

Another looks in now and then. If the leader is deep in a call while work waits, it takes the lead.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
MOST_CALLS = 4  # At once. One more thread is always free to lead.
_LOOK_EVERY = 0.008


class Relief:
    def __init__(self, lead: Callable[[], None], has_work: Callable[[], bool]) -> None:
        """Only the holder of `lock` may touch the worker's state. `lead` is called with it, and does one round."""
        self.lock = threading.Lock()
        self.lock.acquire()
        self.calls_begun = 0
        self.is_busy = threading.Event()
        self.bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)  # For the leader, when another's call has ended.
        self._lead, self._has_work = lead, has_work
        self._leader: int | None = threading.get_ident()
        self._deputy = threading.Lock()
        for _ in range(MOST_CALLS):  # Now, since their stacks would count against the slice's memory later.
            threading.Thread(target=self._stand_by, daemon=True).start()

    def run(self) -> None:
        self._keep_leading()
        self._stand_by()

    def during(self, call: Callable[[], T]) -> T:
        """For the leader, which may no longer be that afterwards."""
        self._leader = None
        self.calls_begun += 1
        self.lock.release()
        try:
            return call()
        finally:
            self.lock.acquire()
            if self._leader is None:
                self._leader = threading.get_ident()
            else:
                os.eventfd_write(self.bell, 1)

    def leads(self) -> bool:
        return self._leader == threading.get_ident()

    def hush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.bell)

    def _keep_leading(self) -> None:
        me = self._leader = threading.get_ident()
        try:
            while self._leader == me:
                self._lead()
        except BaseException as error:  # The lock is held, so no other thread could go on.
            if not isinstance(error, SystemExit):
                threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, None)))
            os._exit(not isinstance(error, SystemExit))
        self.lock.release()

    def _stand_by(self) -> None:
        while True:
            with self._deputy:
                while not self._takes_over():
                    pass
                self._leader = threading.get_ident()
            self._keep_leading()

    def _takes_over(self) -> bool:
        """If so, it holds the lock."""
        self.is_busy.wait()
        begun = self.calls_begun
        time.sleep(_LOOK_EVERY)
        if self._leader is not None or begun != self.calls_begun:
            return False
        self.lock.acquire()
        with contextlib.suppress(MemoryError):
            if self._leader is None and self._has_work():
                return True
        self.lock.release()
        return False
