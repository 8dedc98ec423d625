"""The scheduler process: opens and shuts the workers' gates. No tensor passes through it.

It keeps nothing that the supervisor cannot tell it again, so it may be killed at any time.
"""

import socket
import time

from vnpu.device.gate import Gate
from vnpu.host.loop import Loop
from vnpu.sched.turns import Account, Turns
from vnpu.wire import documents


class Scheduler:
    def __init__(self, supervisor: socket.socket) -> None:
        self._supervisor = supervisor
        self._gates: dict[str, Gate] = {}
        self._cores = 1
        self._turns = Turns(time.monotonic())
        self._loop = Loop()
        self._loop.watch(supervisor, self._hear_supervisor)

    def step(self) -> None:
        now = time.monotonic()
        used = {name: gate.take_time_used() / self._cores for name, gate in self._gates.items()}
        self._turns.settle(now, used)
        running, pause = self._turns.decide(now)
        # Shut before opening, so that two turns never overlap.
        for name in sorted(self._gates, key=running.__contains__):
            self._gates[name].set_open(name in running)
        self._loop.step(pause if self._turns.accounts else None)

    def _hear_supervisor(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._supervisor, 4096, 2)
        if not data:
            raise SystemExit
        order = documents.decode(data)
        name = order["slice"]
        if order["op"] == "forget":
            self._close_gate(name)
            self._turns.accounts.pop(name, None)
            return
        self._cores = order["cores"]
        # The account outlives the worker, so that crashing does not clear a debt.
        self._turns.accounts.setdefault(name, Account(None)).cap = order["cap"]
        if descriptors:
            self._close_gate(name)
            gate = self._gates[name] = Gate(order["pid"], descriptors[0], socket.socket(fileno=descriptors[1]))
            self._loop.watch(gate.activity, lambda: self._hear_worker(name))

    def _hear_worker(self, name: str) -> None:
        has_work = self._gates[name].has_work()
        self._turns.accounts[name].has_work = bool(has_work)
        if has_work is None:
            self._loop.forget(self._gates[name].activity)  # The gate stays: hanging up is no way out.

    def _close_gate(self, name: str) -> None:
        gate = self._gates.pop(name, None)
        if gate is not None:
            self._turns.accounts[name].has_work = False
            self._loop.forget(gate.activity)
            gate.close()


def main(supervisor_fd: str) -> None:
    scheduler = Scheduler(socket.socket(fileno=int(supervisor_fd)))
    while True:
        scheduler.step()
