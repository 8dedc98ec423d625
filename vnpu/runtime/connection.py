"""Finding a slice, and making calls to it."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from vnpu.runtime.heap import Heap
from vnpu.runtime.routine import Routine
from vnpu.types.errors import BadInput, NotFound, NotReady, VnpuError
from vnpu.wire import documents
from vnpu.wire.channel import Channel
from vnpu.wire.documents import Document
from vnpu.wire.messages import Receiver, Sender
from vnpu.wire.notices import PAUSED
from vnpu.wire.sockets import DEVICES_FOLDER, PROGRAMS_SOCKET, SLICE_SOCKET

_TIMEOUT = 10.0  # Seconds to wait for a card's daemon that is starting again.
_HELLO_TIMEOUT = 60.0
_SPIN = 0.0003
_CANCEL_LAG = 0.05
_MOST_DROPS = 4  # A live migration ends two detours, and the next may follow at once.
T = TypeVar("T")


def find_slices(choice: str | Sequence[str] | None) -> list[Path]:
    """The sockets named by `choice` or VNPU_SLICE, else that of the only slice on offer."""
    choice = choice or os.environ.get("VNPU_SLICE") or ""
    if isinstance(choice, str):
        choice = [choice] if os.path.exists(choice) else choice.split(",")
    return list(dict.fromkeys(map(_find_slice, choice)))


def _find_slice(choice: str) -> Path:
    if choice and "/" in choice:
        return Path(choice).absolute()
    offered = sorted(path.parent.name for path in DEVICES_FOLDER.glob(f"*/{SLICE_SOCKET}"))
    if not offered:
        raise NotFound(
            "This program has no slice. Run it with `vnpu exec SLICE -- COMMAND`, "
            "or in a container or VM that was given one."
        )
    if choice and choice not in offered:
        raise NotFound(f"There is no slice '{choice}' here. Choose one of: {', '.join(offered)}.")
    if not choice and len(offered) > 1:
        raise BadInput(f"There are several slices here. Set VNPU_SLICE to one or more of: {', '.join(offered)}.")
    return DEVICES_FOLDER / (choice or offered[0]) / SLICE_SOCKET


def _connect(path: Path) -> Channel:
    deadline = time.monotonic() + _TIMEOUT
    while True:
        try:
            return Channel.connect(path, _HELLO_TIMEOUT)
        except FileNotFoundError as error:
            raise NotFound(f"There is no slice at {path}. It may have been deleted.") from error
        except OSError as error:
            if isinstance(error, PermissionError) or time.monotonic() > deadline:
                raise NotReady(
                    f"The slice at {path} does not answer ({error.strerror or error}). "
                    "Run `vnpu slice-list` as its owner, which starts its card again."
                ) from error
        except NotReady as error:  # A guest's agent answers so for a card that is starting again.
            if error.cause == PAUSED:
                deadline = time.monotonic() + _TIMEOUT
            elif time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def knock() -> None:
    """Tell the slice that holds this program that it is a client, which gets more room. Its worker starts meanwhile."""
    with contextlib.suppress(VnpuError, OSError):
        if (path := find_slices(None)[0]).with_name(PROGRAMS_SOCKET).exists():
            Channel.connect(path, 1).hang_up()


def describe(path: Path) -> Document:
    """A slice's engine, and its `free` memory."""

    def ask() -> Document:
        with contextlib.closing(Connection(path)) as connection:
            return documents.checked(connection.call({"op": "describe"})[0])

    return again_if_dropped(ask)


class Dropped(NotReady):
    """Another thread of this program closed the connection, or a detour has ended. The call can be made again."""


def again_if_dropped(attempt: Callable[[], T]) -> T:
    for _ in range(_MOST_DROPS):
        with contextlib.suppress(Dropped):
            return attempt()
    return attempt()


class Ticket:
    """A request that awaits its reply."""

    __slots__ = ("number", "parts", "reply")
    number: int
    parts: list[bytearray] | None

    def __init__(self) -> None:
        self.reply: Document | None = None


class Connection:
    """Threads share it. Whichever holds the lock moves everyone's bytes, and one at a time listens for more."""

    def __init__(self, path: Path) -> None:
        self._channel = _connect(path)
        self._sender = Sender(self._channel.queue)
        self._receiver = Receiver(self._channel.queue, sys.maxsize)
        self._doorbell = select.poll()
        self._doorbell.register(self._channel.socket, select.POLLIN)
        self._hang_up = select.poll()
        self._hang_up.register(self._channel.socket, select.POLLRDHUP)
        self._lock = threading.Lock()
        self._news = threading.Condition(self._lock)
        self._tickets: dict[int, Ticket] = {}
        self._has_listener = self._has_ended = self._is_closed = self._answers_come_soon = False
        self._followers = 0
        self.unwanted: list[int] = []  # Handles of tensors to free, with the next request.
        self.handles: set[int] = set()  # Of all that it keeps.
        self.rescued: dict[int, Any] = {}  # Copies of those: after a pause, and on a detour all the time.
        self.heap: Heap | None = None
        self.routine: Routine | None = None
        self._last_reply: Document | None = None
        self.is_near, self.is_detour = self._channel.is_near, self._channel.is_detour

    def alive(self) -> bool:
        with self._lock:
            return not self._is_closed and not self._hang_up.poll(0)

    @property
    def is_idle(self) -> bool:
        return not self._tickets

    def call(
        self, request: Document, parts: Sequence[memoryview] = (), descriptors: Sequence[int] = ()
    ) -> tuple[Document, list[Any]]:
        return self.wait(self.send(request, parts, descriptors))

    def send(self, request: Document, parts: Sequence[memoryview] = (), descriptors: Sequence[int] = ()) -> Ticket:
        """It takes `request` over. After an exception here or in `wait`, the connection is closed."""
        try:
            with self._lock:
                if descriptors:
                    self._channel.pass_on(descriptors)
                return self._put(request, parts)
        except BaseException:
            self.close()
            raise

    def wait(self, ticket: Ticket, run_options: Any = None) -> tuple[Document, list[Any]]:
        """The call is cancelled once `run_options.terminate` is true."""
        try:
            with self._lock:
                while ticket.reply is None:
                    if self._is_closed:
                        raise Dropped("The session was closed during this call.")
                    if self._has_ended:
                        raise (Dropped if self.is_detour else NotReady)(
                            "The slice's worker ended during this call. Call again: the session reconnects "
                            "and reloads its model. `vnpu slice-info` shows how the worker ended."
                        )
                    if run_options is not None and getattr(run_options, "terminate", False):
                        self._put({"op": "cancel", "call": ticket.number}, ())
                        run_options = None
                    self._await_news(None if run_options is None else _CANCEL_LAG)
        except BaseException:
            self.close()  # An interrupt may have come in the middle of a message.
            raise
        if ticket.parts is None:
            raise VnpuError("This process has too little memory for the outputs.")
        return ticket.reply, ticket.parts

    def learn(self, request: Document, parts: Sequence[memoryview], reply: Document) -> None:
        """A call becomes the routine once the same reply has come twice. A Receiver gives that as the same object."""
        self.routine, staging = None, self.heap.staging if self.heap else None
        if reply is self._last_reply:
            self.routine = Routine.of(self._channel.queue, request | {"parts": list(map(len, parts))}, reply, staging)
        self._last_reply = None if "lent" in reply else reply  # Its arrays must go back once the program drops them.

    def send_again(self, routine: Routine, inputs: Iterable[Any]) -> Ticket | None:
        """Only while no other call is under way. `wait_again` must follow, or after any exception `close`."""
        with self._lock:
            if self._tickets or self._is_closed or not routine.request.put(inputs) or not self._channel.ring():
                return None
            self._tickets[0] = ticket = Ticket()
            ticket.number, self._has_listener = 0, True
            self._channel.listen()  # The last reply's bell, now that there is time.
            return ticket

    def wait_again(self, routine: Routine) -> list[Any] | None:
        """The outputs, if they come soon and are like the last. Otherwise `wait` must follow."""
        unread, deadline = self._channel.queue.unread, time.monotonic() + _SPIN
        while self._answers_come_soon and not unread() and time.monotonic() < deadline:
            os.sched_yield()
        if not unread():
            self._doorbell.poll(_CANCEL_LAG * 1000)
            self._answers_come_soon = time.monotonic() < deadline
        with self._lock:
            self._has_listener = False
            if self._followers:
                self._news.notify_all()
            if (outputs := routine.reply.take()) is not None:
                del self._tickets[0]
            elif not self._is_closed:
                self._pump()
            return outputs

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self.heap is not None:
                self.heap.leave()
            self._news.notify_all()
            self._channel.hang_up()

    def leave_to_parent(self) -> None:
        """After a fork. A shutdown would cut off the parent too, and a thread that is gone may hold the lock."""
        self._is_closed = True
        self._channel.socket.close()

    def _put(self, request: Document, parts: Sequence[memoryview]) -> Ticket:
        ticket, number = Ticket(), 0
        while number in self._tickets:  # The lowest, so that calls in a row have the same heading.
            number += 1
        ticket.number = request["id"] = number
        self._sender.put(request, parts)
        self._tickets[number] = ticket
        if not self._is_closed:
            self._sender.flush()
            self._channel.notify()
        return ticket

    def _await_news(self, timeout: float | None) -> None:
        if self._has_listener:
            self._followers += 1
            self._news.wait(timeout)
            self._followers -= 1
            return
        self._has_listener = True
        self._lock.release()
        try:
            is_connected = self._listen(timeout)
        finally:
            self._lock.acquire()
            self._has_listener = False
        if not self._is_closed:
            self._pump()
        self._has_ended |= not is_connected
        if self._followers:
            self._news.notify_all()

    def _listen(self, timeout: float | None) -> bool:
        """False if the worker has hung up. While answers come sooner than a core wakes, it does not sleep."""
        deadline = time.monotonic() + _SPIN
        while self._answers_come_soon and not self._doorbell.poll(0) and time.monotonic() < deadline:
            os.sched_yield()
        self._doorbell.poll(timeout and timeout * 1000)
        self._answers_come_soon = time.monotonic() < deadline
        return self._channel.listen()

    def _pump(self) -> None:
        self._sender.flush()
        while self._tickets and (message := self._receiver.poll()):
            reply, parts = message
            # A reply without a number is to the oldest request.
            ticket = self._tickets.pop(reply["id"] if "id" in reply else next(iter(self._tickets)))
            if "lent" in reply and self.heap is not None:  # At once, so that they go back even if nobody waits.
                reply = reply | {"lent": self.heap.borrow(reply["lent"])}
            ticket.reply, ticket.parts = reply, parts
            if "kept" in reply:
                self.handles.update(row["handle"] for row in reply["outputs"] if "handle" in row)
        self._channel.notify()
