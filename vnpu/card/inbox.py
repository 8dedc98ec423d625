"""One client's requests, from their first byte to their reply's last."""

import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from vnpu.card.client_channel import ClientChannel
from vnpu.card.launch_gate import Launch
from vnpu.card.routine import Routine
from vnpu.card.stopwatch import Request, Stopwatch
from vnpu.types.errors import ProtocolError
from vnpu.wire.documents import Document
from vnpu.wire.messages import Receiver, Sender
from vnpu.wire.ring import RING_SIZE
from vnpu.wire.tensors import Tensor

_MOST_WAITING = 64  # They are read ahead, so that a cancellation behind them is found.


class Inbox:
    def __init__(self, channel: ClientChannel, stopwatch: Stopwatch, is_crowded: Callable[[], bool]) -> None:
        self.channel, self._stopwatch, self._is_crowded = channel, stopwatch, is_crowded
        self._sender = Sender(channel.queue)
        self._receiver = Receiver(channel.queue, 0, self._may_await_memory)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Launch] = {}
        self.awaits_memory = self.has_left = False
        self._taken_up = self._rung = 0

    def first(self, memory: int) -> Request | None:
        """Move what can be moved. Returns the oldest request that waits, unless a reply does."""
        self._receiver.limit, self.awaits_memory = memory, False
        if self.has_left or not self._flush():
            return None
        while (self.channel.queue.unread() or self._taken_up) and self._has_room() and self._receive():
            pass
        self.channel.notify()
        return self.waiting[0] if self.waiting else None

    def again(self, request: Request, routine: Routine) -> list[Tensor] | None:
        """The next request's inputs, if it is like this one, which has been answered and now stands for it."""
        if self._taken_up or self._stopwatch.unsent:
            return None
        if (inputs := routine.request.take()) is not None:
            request.rung = self.channel.rung_at(time.monotonic_ns())
        return inputs

    def put_again(self, routine: Routine, results: list[Any]) -> bool:
        """If so, `answered_again` must follow."""
        return not self._stopwatch.unsent and routine.reply.put(results)

    def answered_again(self, request: Request, routine: Routine) -> None:
        self.channel.ring()
        self._stopwatch.repeated(request, routine.reply.tensor_bytes)

    def put_back(self, request: Request, inputs: list[Tensor]) -> None:
        """One that `again` has taken, to be run in the ordinary way."""
        sizes, request.taken_up = request.document["parts"], time.monotonic_ns()
        request.parts = [bytearray(tensor.data if size else 0) for tensor, size in zip(inputs, sizes, strict=True)]
        request.received = request.taken_up
        if not self.has_left:
            self.waiting.appendleft(request)

    def has_more(self) -> bool:
        return bool(self.waiting or self.channel.queue.unread())

    def is_quiet(self) -> bool:
        """Nothing is to be read or sent. Garbage is left to the reader."""
        with contextlib.suppress(ProtocolError):
            return not (self.has_more() or self._taken_up or self._stopwatch.unsent)
        return False

    def answer(self, request: Request, reply: Document, parts: list[memoryview]) -> None:
        answered = time.monotonic_ns()
        self._sender.put(request.numbered(reply), parts)
        is_sent = self._sender.flush()
        self.channel.notify()
        self._stopwatch.answered(request, reply, parts, answered)
        if is_sent:
            self._stopwatch.sent()

    def leave(self) -> None:
        """Drop its calls, which might otherwise keep the slice from its other clients for ever."""
        self.has_left = True
        self.waiting.clear()
        self._receiver = Receiver(self.channel.queue, 0)  # The old one refers to this, and would wait for a collection.
        for launch in self.running.values():
            launch.cancel()
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def _flush(self) -> bool:
        if not self._stopwatch.unsent:
            return True
        is_sent = self._sender.flush()
        self.channel.notify()
        if is_sent:
            self._stopwatch.sent()
        return is_sent

    def _has_room(self) -> bool:
        waiting = self.waiting
        return not waiting or (len(waiting) < _MOST_WAITING and sum(request.size for request in waiting) < RING_SIZE)

    def _receive(self) -> bool:
        if not self._taken_up:
            self._taken_up = time.monotonic_ns()
            self._rung = self.channel.rung_at(self._taken_up)
        message = self._receiver.poll()
        if message is None:
            return False
        request, self._taken_up = Request(*message, self._rung, self._taken_up), 0
        if request.op != "cancel":
            self.waiting.append(request)
            return True
        for other in (*self.waiting, *self.running):
            if other.number == request.document.get("call"):
                other.is_cancelled = True
                if other in self.running:
                    self.running[other].cancel()
        self.answer(request, {}, [])
        return not self._stopwatch.unsent

    def _may_await_memory(self) -> bool:
        self.awaits_memory = self._is_crowded() or bool(self.waiting)
        return self.awaits_memory
