"""An emulated card's supervisor: serves the slices' sockets, and keeps scheduler and workers alive.

It is told what to serve on its control socket, and stores nothing.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from vnpu.device import tree
from vnpu.device.children import SchedulerProcess
from vnpu.device.slice_server import CardSettings, SliceServer
from vnpu.device.tree import LEASE_SEPARATOR, Node
from vnpu.host import cgroups, daemons
from vnpu.host.loop import Loop
from vnpu.model.errors import NotFound, NotReady, VnpuError
from vnpu.model.units import format_cpus
from vnpu.sched.policies import POLICIES
from vnpu.wire import control, sockets
from vnpu.wire.documents import Document

_RESTART_PAUSE = 0.05  # Keeps a scheduler that cannot start from taking a whole core.


class Supervisor:
    def __init__(self, folder: Path, slices_folder: Path, cgroup_prefix: str) -> None:
        self.loop = Loop()
        self._slices_folder = slices_folder
        self._card = CardSettings(cgroup_prefix)
        self._slices: dict[str, SliceServer] = {}
        self._allowed_cpus = os.sched_getaffinity(0)
        self._start_scheduler()
        listener = sockets.listen(folder / control.CONTROL_SOCKET, 0o600)
        handlers = {
            "configure": self._configure,
            "put_slice": self._put_slice,
            "drop_slice": lambda request: self._drop(request["name"]),
            "set_leases": self._set_leases,
            "status": self._status,
        }
        self.loop.watch(listener, lambda: control.serve_one(listener, handlers))

    def close(self) -> None:
        for server in self._slices.values():
            server.close(keep_folder=True)  # Containers have it mounted, and outlive a restart.
        self._scheduler.end()

    def _configure(self, request: Document) -> None:
        card = self._card
        cpus = tuple(request["cpus"])
        _check_usable(cpus)
        if (len(cpus), request["sandbox"]) != (len(card.cpus), card.sandbox):
            for server in self._slices.values():
                server.stop_worker()  # Its threads and its sandbox are fixed when it starts.
        card.cpus, card.policy, card.sandbox = cpus, request["policy"], request["sandbox"]
        # The card's cores are for its workers, unless there are no others.
        for pid in (0, self._scheduler.process.pid):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pid, self._allowed_cpus - set(cpus) or self._allowed_cpus)
        self._refresh(list(self._slices))

    def _put_slice(self, request: Document) -> None:
        self._put(Node(request["name"], request["parent"], request["share"], request["memory"]))

    def _set_leases(self, request: Document) -> None:
        """Make the children of a slice exactly those that its guest asks for."""
        root = self._server(request["root"])
        leases = tree.checked_leases(root.node, request["leases"])
        for lease in leases:
            self._check_divisible(lease.parent)
        prefix = root.node.name + LEASE_SEPARATOR
        for name, server in list(self._slices.items()):
            kept = any((lease.name, lease.parent) == (name, server.node.parent) for lease in leases)
            if name.startswith(prefix) and not kept:
                self._drop(name)
        for lease in leases:
            self._put(lease)

    def _status(self, _: Document) -> Document:
        return {
            "supervisor_pid": os.getpid(),
            "scheduler_pid": self._scheduler.process.pid,
            "configured": bool(self._card.cpus),
            "slices": {name: server.status() for name, server in self._slices.items()},
        }

    def _server(self, name: str) -> SliceServer:
        if name not in self._slices:
            raise NotFound(f"The card has no slice '{name}'. It may have been deleted.")
        return self._slices[name]

    def _check_divisible(self, name: str | None) -> None:
        if name in self._slices and self._slices[name].sessions():
            raise VnpuError(f"'{name}' is running models, so it cannot be divided. End those programs first.")

    def _put(self, node: Node) -> None:
        server = self._slices.get(node.name)
        if server is None:
            if node.parent is not None:
                self._check_divisible(node.parent)
                self._server(node.parent).stop_worker()
                self._server(node.parent).divided = True
            folder = self._slices_folder / node.name
            self._slices[node.name] = SliceServer(node, folder, self._card, self.loop, self._schedule_worker)
        elif server.node != node:
            server.node = node
            self._refresh(self._subtree(node.name))

    def _drop(self, name: str) -> None:
        if name not in self._slices:
            return
        parent = self._slices[name].node.parent
        for member in self._subtree(name):
            self._slices.pop(member).close()
            self._tell_scheduler({"op": "forget", "slice": member})
        if parent is not None:
            self._slices[parent].divided = len(self._subtree(parent)) > 1

    def _subtree(self, name: str) -> list[str]:
        children = [child for child, server in self._slices.items() if server.node.parent == name]
        return [name, *(member for child in children for member in self._subtree(child))]

    def _refresh(self, names: list[str]) -> None:
        for name in names:
            self._slices[name].apply_limits()
            self._tell_scheduler(self._terms(name))

    def _terms(self, name: str) -> Document:
        nodes = {server.node.name: server.node for server in self._slices.values()}
        cap = POLICIES[self._card.policy](tree.part_of_card(nodes, name))
        return {"op": "put", "slice": name, "cap": cap, "cores": len(self._card.cpus)}

    def _schedule_worker(self, name: str) -> None:
        worker = self._slices[name].worker
        if worker is not None and worker.pid is not None:
            self._tell_scheduler(self._terms(name) | {"pid": worker.pid}, worker.pidfd, worker.activity.fileno())

    def _tell_scheduler(self, order: Document, *descriptors: int) -> None:
        if not self._scheduler.tell(order, descriptors):
            self._scheduler.process.kill()  # The next one is told everything.

    def _start_scheduler(self) -> None:
        self._scheduler = SchedulerProcess()
        self.loop.watch(self._scheduler.exit_notice, self._restart_scheduler)
        for name in self._slices:
            self._schedule_worker(name)

    def _restart_scheduler(self) -> None:
        self.loop.forget(self._scheduler.exit_notice)
        self._scheduler.end()
        time.sleep(_RESTART_PAUSE)
        self._start_scheduler()


def _check_usable(cpus: tuple[int, ...]) -> None:
    before = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
    usable = os.sched_getaffinity(0) == set(cpus)
    os.sched_setaffinity(0, before)
    if not usable:
        raise NotReady(f"This user's cpuset does not allow all of the CPUs {format_cpus(cpus)}. Choose others.")


def main(folder: str, slices_folder: str, cgroup_prefix: str) -> None:
    def prepare(cleanup: contextlib.ExitStack) -> Callable[[], None]:
        cgroups.remove_all(cgroup_prefix)
        supervisor = Supervisor(Path(folder), Path(slices_folder), cgroup_prefix)
        cleanup.callback(supervisor.close)
        return supervisor.loop.step

    daemons.run(Path(folder), prepare)
