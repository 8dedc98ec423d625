"""The worker's side of its gate: says when it has work, and holds calls back until they may be launched."""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from vnpu.card.gate import ASKING, BUSY, GRANT, IDLE, PREEMPT, REPEAT

T = TypeVar("T")
_MOST_RESTARTS = 3  # So that a call ends, however often a high priority comes.


class Preempted(Exception):
    """The engine dropped a call between two operators. Nothing of it has had any effect."""


class Launch:
    """One call's way through the engine, which drops it between two operators once `options.terminate` is set."""

    def __init__(self, options: Any) -> None:
        self.options, self.is_cancelled = options, False

    def cancel(self) -> None:
        self.is_cancelled = self.options.terminate = True

    def renewed(self) -> "Launch":
        if self.is_cancelled:
            self.is_cancelled = self.options.terminate = False
        return self


class LaunchGate:
    def __init__(self, scheduler: socket.socket) -> None:
        self.level = 3
        self._scheduler = scheduler
        self._state = IDLE
        self._preemptible: Launch | None = None
        self._lock = threading.Lock()
        self._granted = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def say(self, state: bytes | None) -> None:
        """None repeats the last word, for a scheduler that has just started."""
        with self._lock, contextlib.suppress(OSError):
            self._state = state or self._state
            self._scheduler.send(self._state, socket.MSG_DONTWAIT)

    def launch(self, launch: Launch, call: Callable[[], T], may_restart: bool) -> T:
        """Raises Preempted only if it is cancelled. Below level 3, there must be one at a time."""
        if self.level == 3:
            return call()
        for _ in range(_MOST_RESTARTS if self.level == 2 and may_restart else 0):
            with contextlib.suppress(Preempted):
                return self._in_turn(launch, call, is_preemptible=True)
        return self._in_turn(launch, call, is_preemptible=False)

    def _in_turn(self, launch: Launch, call: Callable[[], T], is_preemptible: bool) -> T:
        if launch.is_cancelled:
            raise Preempted
        self._granted.clear()
        self._preemptible = launch if is_preemptible else None
        self.say(ASKING)
        self._granted.wait()
        try:
            return call()
        finally:
            with self._lock:
                self._preemptible, launch.options.terminate = None, False
            self.say(BUSY)

    def _listen(self) -> None:
        while word := self._scheduler.recv(1):
            if word == REPEAT:
                self.say(None)
                continue
            with self._lock:
                if word == GRANT and self._state == ASKING:
                    self._state = BUSY
                    self._granted.set()
                elif word == PREEMPT and self._preemptible and self._state == BUSY:
                    self._preemptible.options.terminate = True
