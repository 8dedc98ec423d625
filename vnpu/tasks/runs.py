"""One task's run, as the pool's daemon sees it: starting its keeper, and clearing up after it."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

from vnpu.containers import podman
from vnpu.linux import daemons, files, tools
from vnpu.manager import Manager, workloads
from vnpu.tasks import container, keeper, processes
from vnpu.tasks.keeper import Order, Outcome
from vnpu.tasks.task import Task
from vnpu.types.codec import to_plain
from vnpu.types.errors import NotReady
from vnpu.types.layout import Layout
from vnpu.types.records import Slice
from vnpu.types.spec import ContainerSpec
from vnpu.wire.sockets import DEVICES_FOLDER, SLICE_SOCKET

_KEY = "VNPU_TASK_KEY"  # Tells a task's processes from all others, once their keeper is dead.
_KILL_TIMEOUT = 2.0
_LOST = "Its keeper was killed, or the machine restarted, while it ran."


def pool_folder(layout: Layout) -> Path:
    return layout.state / "tasks"


def folder_of(layout: Layout, number: int) -> Path:
    return pool_folder(layout) / str(number)


class Run:
    def __init__(self, layout: Layout, task: Task) -> None:
        self._task, self._folder = task, folder_of(layout, task.id)
        self._key = f"{layout.id}.{task.id}"
        self._container = f"vnpu.task.{self._key}"  # The ledger's containers all begin with "vnpu-".

    @property
    def has_begun(self) -> bool:
        return (self._folder / keeper.SESSION).exists()

    def begin(self, manager: Manager, environment: dict[str, str]) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        make = self._container_order if self._task.request.image else self._command_order
        order = make(manager, environment)._replace(conditions=to_plain(self._task.request.conditions))
        order = order._replace(environment=order.environment | {_KEY: self._key})
        files.replace(self._folder / keeper.ORDER, json.dumps(order), 0o600)
        daemons.ensure(self._folder, "vnpu.tasks.keeper")

    def open_keeper(self) -> int | None:
        """A pidfd, or None if it has ended."""
        pid = daemons.pid_of(self._folder)
        with contextlib.suppress(ProcessLookupError):
            if pid is not None:
                pidfd = os.pidfd_open(pid)
                if daemons.pid_of(self._folder) == pid:
                    return pidfd
                os.close(pidfd)
        return None

    def stop(self, pidfd: int) -> None:
        with contextlib.suppress(OSError):  # A full disk must not keep a task from being cancelled.
            files.replace(self._folder / keeper.GRACE, json.dumps(self._task.grace))
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(pidfd, signal.SIGTERM)

    def outcome(self) -> Outcome:
        """Once its keeper has ended."""
        try:
            return Outcome(*json.loads((self._folder / keeper.OUTCOME).read_text()))
        except FileNotFoundError:
            return Outcome(time.time(), None, _LOST, was_stopped=self._task.grace is not None)

    def clear_up(self) -> None:
        """Return only once nothing of it can be using its slices."""
        (self._folder / keeper.ORDER).unlink(missing_ok=True)
        if not self.has_begun:
            return
        session = json.loads((self._folder / keeper.SESSION).read_text())
        is_left = session and processes.has_variable(session, f"{_KEY}={self._key}")
        if is_left and not processes.kill(session, _KILL_TIMEOUT):
            raise NotReady(f"A process of its session {session} does not end. See `ps -s {session}`.")
        if self._task.request.image:
            podman.remove(self._container, with_volumes=True)

    def _command_order(self, manager: Manager, environment: dict[str, str]) -> Order:
        environment = workloads.environment(manager, [held.name for held in self._task.slices], environment)
        folders = {held.label: manager.layout.slices / held.name for held in self._task.slices}
        variables = self._variables({label: str(folder / SLICE_SOCKET) for label, folder in folders.items()})
        request, first = self._task.request, str(next(iter(folders.values())))
        return Order(list(request.command), environment | variables, request.directory, slice_folder=first)

    def _container_order(self, manager: Manager, environment: dict[str, str]) -> Order:
        request, slices = self._task.request, self._task.slices
        assert request.image is not None
        attachments = [manager.record(Slice, held.name).attachment for held in slices]
        served = [held for held, attachment in zip(slices, attachments, strict=True) if attachment.kind != "devices"]
        sockets = {held.label: str(DEVICES_FOLDER / held.name / SLICE_SOCKET) for held in served}
        inside = environment | self._variables(sockets)
        spec = ContainerSpec(
            self._container, request.image, None, request.command, inside, request.volumes, network=request.network
        )
        told = {container.VARIABLE: json.dumps(to_plain((spec, attachments))), "PATH": tools.search_path()}
        return Order(daemons.python_command(container.__name__), {**os.environ, **told}, "/")

    def _variables(self, sockets: dict[str, str]) -> dict[str, str]:
        each = {f"VNPU_SLICE_{label.upper()}": path for label, path in sockets.items()}
        return {"VNPU_TASK": self._task.name, "VNPU_SLICE": ",".join(sockets.values()), **each}
