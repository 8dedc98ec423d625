"""The scheduler process: opens and shuts the slices' gates. No tensor passes through it.

It keeps nothing that the supervisor cannot tell it again, so it may be killed at any time.
"""

import socket
import time
from pathlib import Path

from vnpu.card.gate import Gate
from vnpu.card.program_gate import ProgramGate
from vnpu.card.shim_gate import ShimGate
from vnpu.card.tracer import TURNS, Tracer
from vnpu.linux.loop import Loop
from vnpu.linux.program_groups import ProgramGroup
from vnpu.sched.allowances import Allowance
from vnpu.sched.queues import Dispatcher
from vnpu.wire import documents
from vnpu.wire.documents import Document


class Scheduler:
    def __init__(self, supervisor: socket.socket) -> None:
        self._supervisor = supervisor
        self._dispatcher = Dispatcher(time.monotonic())
        self._programs: dict[str, ProgramGate] = {}
        self._traces: dict[str, tuple[Tracer, str]] = {}  # With the state that each was last given.
        self._cores = 1
        self._loop = Loop()
        self._loop.watch(supervisor, self._hear_supervisor)

    def step(self) -> None:
        dispatcher = self._dispatcher
        pause = dispatcher.step(time.monotonic())
        for name, (tracer, before) in self._traces.items():
            state = "turn" if name in dispatcher.working else "waiting" if dispatcher.has_work(name) else "idle"
            if state != before and tracer.is_on:
                tracer.span(state=state, time=time.monotonic_ns())
                self._traces[name] = tracer, state
        self._loop.step(pause)

    def _hear_supervisor(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._supervisor, 65536, 2)
        if not data:
            raise SystemExit
        order = documents.decode(data)
        op, name = order["op"], order["slice"]
        if op in ("trace", "forget") and name in self._traces:
            self._traces.pop(name)[0].end()
        if op in ("gate", "dismiss", "forget"):
            for kind in ("worker", "programs", "shim") if op == "forget" else [order["kind"]]:
                self._close_gate(name, kind)
        if op == "put":
            self._cores = order["cores"]
            self._dispatcher.turns.put(name, order["parent"], order["allowance"] and Allowance(*order["allowance"]))
        elif op == "trace" and order["until"]:
            self._traces[name] = Tracer(order["folder"], TURNS), ""
            self._traces[name][0].start(order["until"])
        elif op == "forget":
            self._dispatcher.turns.forget(name)
        elif op == "gate":
            self._open_gate(name, order, *descriptors)
        elif op == "client" and name in self._programs:
            self._programs[name].note_client()

    def _open_gate(self, name: str, order: Document, first: int, second: int) -> None:
        if order["kind"] == "programs":
            group = ProgramGroup(Path(order["folder"]), order["group"])
            self._programs[name] = ProgramGate(group, order["cpus"], first, second)
            self._dispatcher.add(name, order["kind"], self._programs[name])
            return
        bell = socket.socket(fileno=second)
        gate = Gate(order["pid"], first, bell, self._cores) if order["kind"] == "worker" else ShimGate(first, bell)
        self._dispatcher.add(name, order["kind"], gate)
        self._loop.watch(bell, lambda: self._hear(name, gate))

    def _hear(self, name: str, gate: Gate | ShimGate) -> None:
        if not gate.listen():
            self._loop.forget(gate.doorbell)  # The gate stays: hanging up is no way out.
        self._dispatcher.report(name)

    def _close_gate(self, name: str, kind: str) -> None:
        gate = self._dispatcher.remove(name, kind)
        if isinstance(gate, Gate | ShimGate):
            self._loop.forget(gate.doorbell)
        elif gate is not None:
            del self._programs[name]
        if gate is not None:
            gate.close()


def main(supervisor_fd: str) -> None:
    scheduler = Scheduler(socket.socket(fileno=int(supervisor_fd)))
    while True:
        scheduler.step()
