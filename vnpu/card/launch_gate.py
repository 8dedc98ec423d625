"""The worker's side of its gate: says when it has work, and holds calls back until they may be launched."""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import TypeVar

from vnpu.card.gate import ASKING, BUSY, GRANT, IDLE, PREEMPT, REPEAT

T = TypeVar("T")
_MOST_RESTARTS = 3  # So that a call ends, however often a high priority comes.


class Preempted(Exception):
    """The engine dropped a call between two operators. Nothing of it has had any effect."""


class Caller:
    has_left = False


class LaunchGate:
    def __init__(self, scheduler: socket.socket, set_abort: Callable[[bool], None]) -> None:
        self.level = 3
        self._scheduler, self._set_abort = scheduler, set_abort
        self._state = IDLE
        self._is_preemptible = False
        self._caller: Caller | None = None
        self._lock = threading.Lock()
        self._granted = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def say(self, state: bytes | None) -> None:
        """None repeats the last word, for a scheduler that has just started."""
        with self._lock, contextlib.suppress(OSError):
            self._state = state or self._state
            self._scheduler.send(self._state, socket.MSG_DONTWAIT)

    def launch(self, caller: Caller, call: Callable[[], T]) -> T:
        """Raises Preempted only if the caller has left."""

        def unless_left() -> T:
            if caller.has_left:
                raise Preempted
            return call()

        self._caller = caller
        try:
            return unless_left() if self.level == 3 else self._when_granted(unless_left)
        finally:
            with self._lock:
                self._caller = None
                if caller.has_left:
                    self._set_abort(False)

    def abandon(self, caller: Caller) -> None:
        """Drop its call, which might otherwise keep the slice from its other clients for ever."""
        with self._lock:
            caller.has_left = True
            if self._caller is caller:
                self._set_abort(True)

    def _when_granted(self, call: Callable[[], T]) -> T:
        for _ in range(_MOST_RESTARTS if self.level == 2 else 0):
            with contextlib.suppress(Preempted):
                return self._in_turn(call, is_preemptible=True)
        return self._in_turn(call, is_preemptible=False)

    def _in_turn(self, call: Callable[[], T], is_preemptible: bool) -> T:
        self._granted.clear()
        self._is_preemptible = is_preemptible
        self.say(ASKING)
        self._granted.wait()
        try:
            return call()
        finally:
            with self._lock:
                self._is_preemptible = False
                self._set_abort(False)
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
                elif word == PREEMPT and self._is_preemptible and self._state == BUSY:
                    self._set_abort(True)
