"""A slice's worker: the only process that parses a tenant's models and computes on its tensors.

The supervisor passes it each client's socket and queue. A connection holds one model, which is
freed when its last client leaves.
"""

import contextlib
import itertools
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from vnpu.card import memory
from vnpu.card.backend import Backend
from vnpu.card.client import Client, Shared
from vnpu.card.client_channel import ClientChannel
from vnpu.card.gate import BUSY, IDLE
from vnpu.card.inbox import Inbox
from vnpu.card.launch_gate import Launch, LaunchGate
from vnpu.card.meter import Meter
from vnpu.card.relief import MOST_CALLS, Relief
from vnpu.card.routine import Routine
from vnpu.card.stopwatch import Request, Stopwatch
from vnpu.card.tracer import Tracer
from vnpu.linux.loop import Loop
from vnpu.types.errors import DoesNotFit, ProtocolError
from vnpu.types.units import format_size
from vnpu.wire import documents
from vnpu.wire.tensors import Tensor

# It keeps its turn this long after a call, since a client that calls in a loop is about to call again.
_LINGER = 0.001
_MOST_NAMED = 5


class Worker:
    def __init__(
        self, supervisor: socket.socket, scheduler: socket.socket, backend: Backend, meter: Meter, tracer: Tracer
    ) -> None:
        self._meter, self._tracer, self._supervisor = meter, tracer, supervisor
        self._clients: dict[Inbox, Client] = {}
        self._numbers = itertools.count(1)
        self._due: dict[Inbox, None] = {}
        self._running: set[Request] = set()
        self._launches = [Launch(backend.run_options()) for _ in range(MOST_CALLS)]
        self._last: documents.Document | None = None
        self._is_busy = self._may_go_on = self._calls_come_in_a_row = False
        self._gate, self._loop = LaunchGate(scheduler), Loop()
        self._relief = Relief(self._lead, self._has_work)
        self._shared = Shared(backend, self._gate, self._relief, tracer)
        self._loop.watch(supervisor, self._hear_supervisor)
        self._loop.watch(self._relief.bell, self._relief.hush)

    def run(self) -> None:
        memory.held.value = memory.peak.value = 0
        self._relief.run()

    def _lead(self) -> None:
        may_rest = not self._may_go_on and not self._running
        self._relief.lock.release()
        try:
            events = self._linger() if may_rest and self._is_busy else self._loop.wait(0 if self._may_go_on else None)
        finally:
            self._relief.lock.acquire()
        if self._is_busy != (bool(events) or not may_rest):
            self._set_busy(not self._is_busy)
        while events:
            events.pop(0)()
        self._serve_due()

    def _has_work(self) -> bool:
        """While the leader is in a call. A bell may be for the message that has already been read."""
        ready = {number for number, _ in self._loop.poll(0)}
        for inbox in self._clients:
            if (number := inbox.channel.socket.fileno()) in ready and inbox.channel.listen():
                ready.remove(number)
                if not inbox.is_quiet():
                    self._due[inbox], self._may_go_on = None, True
        return bool(self._due or ready)

    def _set_busy(self, is_busy: bool) -> None:
        self._is_busy = is_busy
        self._gate.say(BUSY if is_busy else IDLE)
        (self._meter.start_work if is_busy else self._meter.end_work)()
        (self._relief.is_busy.set if is_busy else self._relief.is_busy.clear)()

    def _linger(self) -> list[Callable[[], None]]:
        """Waking a core can take longer than a small call, so it stays awake for as long as that pays."""
        if self._calls_come_in_a_row:
            self._spin()
        events = self._loop.wait(0 if self._calls_come_in_a_row else _LINGER)
        self._calls_come_in_a_row = bool(events)
        return events

    def _spin(self) -> list[tuple[int, int]]:
        deadline = time.monotonic() + _LINGER
        while not (events := self._loop.poll(0)) and time.monotonic() < deadline:
            os.sched_yield()  # The client may be waiting for this very core.
        return events

    def _serve_due(self) -> None:
        """Start at most one request, so that clients take turns. None passes one that must wait."""
        is_held_up = self._may_go_on = False
        for inbox in list(self._due):
            try:
                request = inbox.first(self._shared.memory)
                if request is None and not inbox.awaits_memory:
                    del self._due[inbox]
                elif request is None or is_held_up or not self._may_start(inbox, request):
                    is_held_up = True
                else:
                    self._carry_out(inbox, request)
                    return
            except (ProtocolError, MemoryError):
                inbox.leave()
                self._may_go_on = True
                return

    def _may_start(self, inbox: Inbox, request: Request) -> bool:
        if not self._running:
            return True
        # A client that gives no numbers expects its replies in order.
        is_in_order = inbox.running and any(other.number is None for other in (request, *inbox.running))
        is_alone = any(other.is_alone for other in (request, *self._running))
        return not is_in_order and not is_alone and self._gate.level == 3 and bool(self._launches)

    def _carry_out(self, inbox: Inbox, request: Request) -> None:
        client, crowd = self._clients[inbox], len(self._running) - self._relief.calls_begun
        inbox.waiting.popleft()
        del self._due[inbox]
        if inbox.has_more():
            self._due[inbox] = None
        self._may_go_on = bool(self._due)  # For a thread that takes the lead meanwhile.
        launch = inbox.running[request] = self._launches.pop()
        self._running.add(request)
        request.started, held = time.monotonic_ns(), memory.held.value
        memory.wanted.value = 0
        try:
            reply = client.answer(request, launch)
        except MemoryError as error:
            reply, least = None, error.args[0] if error.args and type(error.args[0]) is int else 0
        finally:
            self._end(inbox, request)
        if reply is not None:
            inbox.answer(request, *reply)
        elif crowd + self._relief.calls_begun > 1 and not request.is_alone and "into" not in request.document:
            request.is_alone = request.is_repeated = True  # The calls beside it may have had what it lacked.
            inbox.waiting.appendleft(request)
        else:
            needed = max(memory.wanted.value - held + request.size, sum(request.document["parts"]), least)
            inbox.answer(request, documents.failure(self._refusal(request, needed)), [])
        client.tidy()
        self._meter.count_peak(memory.peak.value)
        if request.op == "load":
            self._report_sessions()
        is_routine, self._last = self._calls_come_in_a_row and request.document is self._last, request.document
        if is_routine and reply and not inbox.waiting and (routine := client.routine_of(request, *reply)):
            self._repeat(inbox, request, routine)
        if not inbox.has_left and inbox.has_more():
            self._due[inbox] = None
        self._may_go_on = bool(self._due)

    def _repeat(self, inbox: Inbox, request: Request, routine: Routine) -> None:
        """Answer the same call for as long as nothing else happens. One that fails is left to the ordinary way."""
        launch = inbox.running[request] = self._launches.pop()
        self._running.add(request)
        engine, names, wanted, options = routine.engine, routine.request.names, routine.reply.names, launch.options
        inputs: list[Tensor] | None = None

        def run() -> list[Any]:
            return engine(wanted, dict(zip(names, inputs or ())), options)  # noqa: B905  A keyword is slow.

        try:
            while not request.is_cancelled and self._hears_only(inbox):
                if (inputs := inbox.again(request, routine)) is None:
                    return
                if inbox.channel.queue.unread():  # It shared this one's bell.
                    self._due[inbox], self._may_go_on = None, True
                try:
                    results = self._shared.launch(launch, run)
                    other = None if inbox.put_again(routine, results) else routine.other_reply(results)
                except Exception:
                    inbox.put_back(request, inputs)
                    return
                if other is None:
                    inbox.answered_again(request, routine)
                else:
                    inbox.answer(request, *other)
        finally:
            self._end(inbox, request)
            if self._is_busy and not inbox.has_left:  # A bell that it took may have been for room in the ring.
                self._due[inbox] = None

    def _hears_only(self, inbox: Inbox) -> bool:
        """Whether this client is the next to ring, with nothing else under way."""
        if self._due or len(self._running) > 1 or inbox.has_left or not self._relief.leads():
            return False
        if not (events := self._spin()):
            self._calls_come_in_a_row = False
            self._set_busy(False)
        return len(events) == 1 and events[0][0] == inbox.channel.socket.fileno() and inbox.channel.listen()

    def _end(self, inbox: Inbox, request: Request) -> None:
        self._launches.append(inbox.running.pop(request).renewed())
        self._running.remove(request)

    def _refusal(self, request: Request, needed: int) -> DoesNotFit:
        holdings = {what: size for client in self._clients.values() for what, size in client.holdings().items()}
        largest = sorted(holdings.items(), key=lambda holding: -holding[1])[:_MOST_NAMED]
        holders = ", ".join(f"{format_size(size)} by {what}" for (_, what), size in largest if size)
        return DoesNotFit(
            f"{'The model' if request.op == 'load' else 'This call'} needs more memory than is left of the slice's "
            f"{format_size(self._shared.memory)}: at least {format_size(needed)}. "
            + (f"Held are {holders}. Use a larger slice, or close a session." if holders else "Use a larger slice.")
        )

    def _report_sessions(self) -> None:
        rows = [client.summary() for client in self._clients.values()]
        with contextlib.suppress(OSError, MemoryError):
            self._supervisor.send(documents.encode({"sessions": rows}), socket.MSG_DONTWAIT)

    def _hear_supervisor(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._supervisor, 1024, 2)
        if not data:
            raise SystemExit
        order = documents.decode(data)
        self._shared.memory, self._gate.level = order["memory"], order["level"]
        self._follow_profile(order.get("profile"))
        if descriptors:
            peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptors[0])
            channel, number = ClientChannel(peer, descriptors[1]), next(self._numbers)
            os.close(descriptors[1])
            inbox = Inbox(channel, Stopwatch(self._meter, self._tracer, number), lambda: bool(self._running))
            self._clients[inbox] = Client(self._shared, channel, number)
            self._loop.watch(peer, lambda: self._hear_client(inbox))

    def _follow_profile(self, order: documents.Document | None) -> None:
        if self._tracer.until != (order["until"] if order else 0):
            for client in self._clients.values():
                client.end_profile()
            self._tracer.end()
            if order:
                self._tracer.start(order["until"], order["operators"])

    def _hear_client(self, inbox: Inbox) -> None:
        if inbox.channel.listen():
            self._due[inbox] = None
            return
        inbox.leave()
        self._clients.pop(inbox).end_profile()
        self._due.pop(inbox, None)
        self._loop.forget(inbox.channel.socket)
        inbox.channel.hang_up()
        self._report_sessions()
