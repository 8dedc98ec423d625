"""What the supervisor has told its scheduler, and must tell the next one."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from vnpu.card.children import SchedulerProcess
from vnpu.linux.loop import Loop
from vnpu.sched.allowances import Allowance
from vnpu.wire.documents import Document

log = logging.getLogger(__name__)
_RESTART_PAUSE = 0.05  # Keeps a scheduler that cannot start from taking a whole core.


class Admission(NamedTuple):
    """What the scheduler needs to make one of a slice's gates."""

    kind: str
    facts: Document
    descriptors: tuple[int, ...]


class Schedule:
    """The scheduler hears of a slice when that first has a gate, so unused ones cost it nothing."""

    def __init__(self, loop: Loop, admissions: Callable[[], Mapping[str, list[Admission]]]) -> None:
        self._loop, self._admissions = loop, admissions
        self._orders: dict[str, Document] = {}
        self._told: dict[str, Document] = {}
        self._start()

    @property
    def pid(self) -> int:
        return self._process.process.pid

    def update(self, allowances: Mapping[str, Allowance | None], parents: Mapping[str, str | None], cores: int) -> None:
        self._orders = {
            name: {"op": "put", "slice": name, "parent": parent, "allowance": allowances[name], "cores": cores}
            for name, parent in parents.items()
        }
        for name in reversed(list(self._told)):  # Children first.
            if name in self._orders:
                self._put(name)
            else:
                del self._told[name]
                self._tell({"op": "forget", "slice": name})

    def admit(self, name: str, gate: Admission) -> None:
        """In place of the slice's earlier gate of that kind."""
        self._put(name)
        self._tell({"op": "gate", "slice": name, "kind": gate.kind, **gate.facts}, *gate.descriptors)

    def dismiss(self, name: str, kind: str) -> None:
        self._tell({"op": "dismiss", "slice": name, "kind": kind})

    def note_client(self, name: str) -> None:
        self._tell({"op": "client", "slice": name})

    def trace(self, name: str, folder: Path, order: Document | None) -> None:
        self._tell({"op": "trace", "slice": name, "folder": str(folder), "until": order["until"] if order else 0})

    def keep_to(self, cpus: Collection[int]) -> None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(self.pid, cpus)

    def close(self) -> None:
        self._process.end()

    def _put(self, name: str) -> None:
        order = self._orders[name]
        if name not in self._told and order["parent"] is not None:
            self._put(order["parent"])
        if self._told.get(name) != order:
            self._told[name] = order
            self._tell(order)

    def _tell(self, order: Document, *descriptors: int) -> None:
        if not self._process.tell(order, descriptors):
            self._process.process.kill()  # The next one is told everything.

    def _start(self) -> None:
        self._process = SchedulerProcess()
        self._loop.watch(self._process.exit_notice, self._restart)
        self._told.clear()
        for name, gates in self._admissions().items():
            for gate in gates:
                self.admit(name, gate)

    def _restart(self) -> None:
        self._loop.forget(self._process.exit_notice)
        log.warning("The scheduler ended with status %d, and is started again.", self._process.end())
        time.sleep(_RESTART_PAUSE)
        self._start()
