"""A slice's worker: the only process that parses a tenant's models and computes on its tensors.

The supervisor passes it each client's socket and queue. A connection holds one model, which is
freed when the client leaves.
"""

import functools
import itertools
import os
import socket
import time
from collections.abc import Callable

from vnpu.card.backend import Backend
from vnpu.card.client import Client
from vnpu.card.gate import BUSY, IDLE
from vnpu.card.hangups import HangupWatcher
from vnpu.card.launch_gate import LaunchGate, Preempted
from vnpu.card.meter import Meter
from vnpu.card.stopwatch import Stopwatch
from vnpu.card.tracer import Tracer
from vnpu.linux.loop import Loop
from vnpu.types.errors import ProtocolError
from vnpu.wire import documents
from vnpu.wire.channel import Channel
from vnpu.wire.ring import Side

# It keeps its turn this long after a call, since a client that calls in a loop is about to call again.
_LINGER = 0.001


class Worker:
    def __init__(
        self, supervisor: socket.socket, scheduler: socket.socket, backend: Backend, meter: Meter, tracer: Tracer
    ) -> None:
        self._meter, self._tracer = meter, tracer
        self._clients: set[Client] = set()
        self._numbers = itertools.count(1)
        self._supervisor, self._backend = supervisor, backend
        self._gate = LaunchGate(scheduler, lambda wanted: setattr(backend.run_options, "terminate", wanted))
        self._hangups = HangupWatcher()
        self._memory = 0
        self._calls_come_in_a_row = False
        self._due: dict[Client, None] = {}
        self._loop = Loop()
        self._loop.watch(supervisor, self._hear_supervisor)

    def run(self) -> None:
        while True:
            events = self._loop.wait(None)
            self._meter.start_work()
            self._gate.say(BUSY)
            while events or self._due:
                while events:
                    events.pop(0)()
                self._serve_due()
                events = self._loop.wait(0) if self._due else self._linger()
            self._meter.end_work()
            self._gate.say(IDLE)

    def _linger(self) -> list[Callable[[], None]]:
        """Waking a core can take longer than a small call, so it stays awake for as long as that pays."""
        if self._calls_come_in_a_row:
            deadline = time.monotonic() + _LINGER
            while not (events := self._loop.wait(0)) and time.monotonic() < deadline:
                os.sched_yield()  # The client may be waiting for this very core.
        else:
            events = self._loop.wait(_LINGER)
        self._calls_come_in_a_row = bool(events)
        return events

    def _serve_due(self) -> None:
        for client in list(self._due):
            try:
                if not client.serve(self._memory):
                    del self._due[client]
            except (ProtocolError, MemoryError, Preempted):
                self._drop(client)

    def _hear_supervisor(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._supervisor, 1024, 2)
        if not data:
            raise SystemExit
        order = documents.decode(data)
        self._memory, self._gate.level = order["memory"], order["level"]
        self._follow_profile(order.get("profile"))
        if descriptors:
            peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptors[0])
            stopwatch = Stopwatch(self._meter, self._tracer, next(self._numbers))
            client = Client(Channel(peer, descriptors[1], Side.CARD), self._backend, self._gate, stopwatch)
            self._clients.add(client)
            os.close(descriptors[1])
            self._loop.watch(peer, lambda: self._hear_client(client))
            self._hangups.watch(peer, functools.partial(self._gate.abandon, client.caller))

    def _follow_profile(self, order: documents.Document | None) -> None:
        if self._tracer.until != (order["until"] if order else 0):
            for client in self._clients:
                client.end_profile()
            self._tracer.end()
            if order:
                self._tracer.start(order["until"], order["operators"])

    def _hear_client(self, client: Client) -> None:
        if client.channel.listen():
            self._due[client] = None
        else:
            self._drop(client)

    def _drop(self, client: Client) -> None:
        client.end_profile()
        self._clients.discard(client)
        self._due.pop(client, None)
        self._loop.forget(client.channel.socket)
        client.channel.hang_up()
