"""The scheduler process: opens and shuts the workers' gates. No tensor passes through it.

It keeps nothing that the supervisor cannot tell it again, so it may be killed at any time.
"""

import socket
import time

from vnpu.card.gate import PATIENCE, Gate
from vnpu.card.tracer import TURNS, Tracer
from vnpu.linux.loop import Loop
from vnpu.sched.allowances import Allowance
from vnpu.sched.turns import AUDIT, Turns
from vnpu.wire import documents


class Scheduler:
    def __init__(self, supervisor: socket.socket) -> None:
        self._supervisor = supervisor
        self._gates: dict[str, Gate] = {}
        self._working: list[str] = []
        self._traces: dict[str, tuple[Tracer, str]] = {}  # With the state that each was last given.
        self._cores = 1
        self._audited_at = time.monotonic()
        self._turns = Turns(self._audited_at)
        self._loop = Loop()
        self._loop.watch(supervisor, self._hear_supervisor)

    def step(self) -> None:
        now, gates = time.monotonic(), self._gates
        self._settle(now)
        decision = self._turns.decide()
        # Shut before opening, so that two turns never overlap.
        for name in sorted(gates, key=decision.running.__contains__):
            gates[name].set_open(name in decision.running)
        self._working = [name for name in decision.running if name in gates and gates[name].has_work]
        for name in self._working:
            if gates[name].launch(now):
                self._report(name)
            elif name in decision.in_the_way:
                gates[name].ask_to_abort()
        for name, (tracer, before) in self._traces.items():
            has_work = name in gates and gates[name].has_work
            state = "turn" if name in self._working else "waiting" if has_work else "idle"
            if state != before and tracer.is_on:
                tracer.span(state=state, time=time.monotonic_ns())
                self._traces[name] = tracer, state
        self._loop.step(decision.pause if gates else None)

    def _settle(self, now: float) -> None:
        read = [name for name in self._working if name in self._gates]
        for name in read:
            gate = self._gates[name]
            if gate.launched_at is not None and now - gate.launched_at > PATIENCE:
                gate.launched_at = None
                self._report(name)
        if now - self._audited_at >= AUDIT:
            self._audited_at, read = now, list(self._gates)
        self._turns.settle(now, {name: self._gates[name].take_time_used() / self._cores for name in read})

    def _hear_supervisor(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._supervisor, 4096, 2)
        if not data:
            raise SystemExit
        order = documents.decode(data)
        name = order["slice"]
        if order["op"] == "put":
            self._cores = order["cores"]
            self._turns.put(name, order["parent"], order["allowance"] and Allowance(*order["allowance"]))
            return
        if order["op"] in ("trace", "forget") and name in self._traces:
            self._traces.pop(name)[0].end()
        if order["op"] == "trace":
            if order["until"]:
                self._traces[name] = Tracer(order["folder"], TURNS), ""
                self._traces[name][0].start(order["until"])
            return
        self._close_gate(name)
        if order["op"] == "forget":
            self._turns.forget(name)
        else:
            gate = self._gates[name] = Gate(order["pid"], descriptors[0], socket.socket(fileno=descriptors[1]))
            self._loop.watch(gate.activity, lambda: self._hear_worker(name))

    def _hear_worker(self, name: str) -> None:
        if not self._gates[name].listen():
            self._loop.forget(self._gates[name].activity)  # The gate stays: hanging up is no way out.
        self._report(name)

    def _report(self, name: str) -> None:
        gate = self._gates[name]
        self._turns.report(name, gate.has_work, launched=gate.launched_at is not None)

    def _close_gate(self, name: str) -> None:
        gate = self._gates.pop(name, None)
        if gate is not None:
            self._turns.report(name, has_work=False)
            self._loop.forget(gate.activity)
            gate.close()


def main(supervisor_fd: str) -> None:
    scheduler = Scheduler(socket.socket(fileno=int(supervisor_fd)))
    while True:
        scheduler.step()
