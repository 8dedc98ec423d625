"""An emulated card's supervisor: serves the slices' sockets, and keeps scheduler and workers alive.

It is told what to serve on its control socket, and stores nothing.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vnpu.card.children import try_engine
from vnpu.card.leases import check_holds_leases, checked_leases
from vnpu.card.profiling import Profiling
from vnpu.card.schedule import Schedule
from vnpu.card.shim_server import ShimServer
from vnpu.card.slice_server import SliceServer
from vnpu.card.totals import Totals
from vnpu.card.worker_server import WorkerServer
from vnpu.linux import cgroups, daemons
from vnpu.linux.loop import Loop
from vnpu.sched import policies
from vnpu.sched.allowances import Allowance, Node, allowances, broken_promises
from vnpu.types.codec import from_plain
from vnpu.types.engines import CardSettings
from vnpu.types.errors import BadInput, NotFound, NotReady, VnpuError
from vnpu.types.records import LEASE_SEPARATOR
from vnpu.types.units import format_cpus, percent
from vnpu.wire import control, sockets
from vnpu.wire.documents import Document

_TENDING = 0.5  # Seconds.


class Supervisor:
    def __init__(self, folder: Path, slices_folder: Path, cgroup_prefix: str) -> None:
        self.loop = Loop()
        self._name, self._slices_folder = folder.name, slices_folder
        self._card = CardSettings(cgroup_prefix)
        self._slices: dict[str, SliceServer] = {}
        self._guests_policies: dict[str, str] = {}  # By the slice that the guest holds.
        self._totals = Totals(self._slices)
        self._profiles_folder = folder / "profiles"
        self._alerts: tuple[float, dict[str, list[str]]] = 0.0, {}  # When they lapse, and their names by slice.
        self._allowances: dict[str, Allowance | None] = {}
        self._allowed_cpus = os.sched_getaffinity(0)
        self._schedule = Schedule(self.loop, lambda: {name: own.admissions() for name, own in self._slices.items()})
        self._is_configured, self._tended_at = False, 0.0
        listener = sockets.listen(folder / control.CONTROL_SOCKET, 0o600)
        handlers = {
            "configure": self._configure,
            "put_slice": lambda request: self._put([from_plain(Node, request)]),
            "drop_slice": lambda request: self._drop(request["name"], bool(request.get("has_moved"))),
            "pause": self._pause,
            "resume": self._resume,
            "set_leases": self._set_leases,
            "describe": lambda request: self._describe(request["name"]),
            "wipe": lambda request: self._server(request["name"]).wipe(),
            "status": self._status,
            "totals": self._report_totals,
            "set_alerts": self._set_alerts,
            "profile": self._profile,
        }
        self.loop.watch(listener, lambda: control.serve_one(listener, handlers))

    def step(self) -> None:
        self.loop.step(_TENDING if self._slices else None)
        if time.monotonic() - self._tended_at >= _TENDING:
            self._tended_at = time.monotonic()
            for server in self._slices.values():
                server.tend()

    def close(self) -> None:
        for server in self._slices.values():
            server.close(keep_folder=True)  # Containers have it mounted, and outlive a restart.
        self._schedule.close()

    def _configure(self, request: Document) -> None:
        card = from_plain(CardSettings, request)
        if not card.platform:
            _check_usable(card.cpus)
        self._check_leases_still_run(card)
        reckoned = self._reckon(card)
        if not card.platform and card.fixed_at_start != self._card.fixed_at_start:
            try_engine(card)
            for server in self._slices.values():
                server.stop_worker()
        self._card, self._is_configured = card, True
        # The card's cores are for its workers, unless there are no others.
        others = self._allowed_cpus - set(card.cpus) or self._allowed_cpus
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, others)
        self._schedule.keep_to(others)
        for server in self._slices.values():
            server.change(server.node, card)
        self._enforce(reckoned)

    def _set_leases(self, request: Document) -> None:
        """Make the children of a slice exactly those that its guest asks for."""
        root = self._server(request["root"]).node
        leases = checked_leases(root, request["leases"])
        chosen = request.get("policy") and policies.built_in(request["policy"])
        for lease in leases:
            self._check_change(lease)
        kept = {(lease.name, lease.parent) for lease in leases}
        for name, server in list(self._slices.items()):
            if name.startswith(root.name + LEASE_SEPARATOR) and (name, server.node.parent) not in kept:
                self._drop(name)
        if chosen != self._guests_policies.get(root.name):
            self._guests_policies.pop(root.name, None)
            self._guests_policies |= {root.name: chosen} if chosen else {}
            self._enforce_what_is_left()
        self._put(leases)

    def _status(self, _: Document) -> Document:
        slices: Document = {}
        for name, server in self._slices.items():  # Parents first.
            if server.profiling.is_abandoned:
                self._profile({"name": name, "step": "clear"})
            node = server.node
            inherited = slices[node.parent]["policy"] if node.parent else self._card.policy
            policy = self._guests_policies.get(name) or node.policy or inherited
            slices[name] = vars(node) | {"policy": policy} | server.usage()
        return {
            "supervisor_pid": os.getpid(),
            "unit": daemons.own_unit(),
            "scheduler_pid": self._schedule.pid,
            "configured": self._is_configured,
            "preemption_level": self._card.level,
            "slices": slices,
        }

    def _pause(self, request: Document) -> Document:
        servers = self._servers_within(request["name"])
        for server in servers:
            server.notices.pause()
        return {"sessions": sum(server.sessions() for server in servers)}

    def _resume(self, request: Document) -> None:
        for server in self._servers_within(request["name"]):
            server.notices.resume()

    def _servers_within(self, name: str) -> list[SliceServer]:
        return [self._slices[member] for member in self._subtree(name) if member in self._slices]

    def _report_totals(self, request: Document) -> Document:
        root = request.get("root")
        return self._totals.report(root and self._server(root).node.name)

    def _set_alerts(self, request: Document) -> None:
        self._alerts = time.monotonic() + request["seconds"], request["alerts"]

    def _profile(self, request: Document) -> Document:
        """Of a slice and all that is cut from it. The steps are start, end, and once it has been read, clear."""
        self._server(request["name"])
        servers = {name: self._slices[name] for name in self._subtree(request["name"])}
        if request["step"] == "start" and any(server.profiling.is_held for server in servers.values()):
            raise VnpuError(f"'{request['name']}' is being profiled. Try again a minute after that ends.")
        for name, server in servers.items():
            if request["step"] == "start":
                server.profiling.start(request["seconds"], request["operators"])
            elif request["step"] == "end":
                server.profiling.order = None
            else:
                server.profiling.clear()
            self._schedule.trace(name, server.profiling.folder, server.profiling.order)
            server.instruct_worker()
        return {"folders": {name: str(server.profiling.folder) for name, server in servers.items()}}

    def _describe(self, name: str) -> Document:
        """For the slice's own tenant. Nothing in it changes with what any other slice is or does."""
        server = self._server(name)
        node, use, part = server.node, server.usage(), self._totals.part_of_card(name)
        alerts = self._alerts[1].get(name, []) if time.monotonic() < self._alerts[0] else []
        size = {"share": percent(node.share), "share_of_card": round(part * 100, 6), "memory": node.memory}
        terms = {"priority": node.priority, "ceiling": node.ceiling and percent(node.ceiling)}
        return {
            "name": node.name.rpartition(LEASE_SEPARATOR)[2],
            "state": "in-use" if use["sessions"] or server.divided else "available",
            "specification": size | terms | {"engine": self._card.engine_name, "cores": len(self._card.cpus)},
            "topology": {"host": os.uname().nodename, "card": self._name, "device": self._card.device},
            "usage": {key: use[key] for key in ("sessions", "busy_seconds", "memory_used")},
            "faults": {"problem": None, "alerts": alerts}
            | {key: use[key] for key in ("worker_failures", "last_failure")},
        }

    def _server(self, name: str) -> SliceServer:
        if name not in self._slices:
            raise NotFound(f"The card has no slice '{name}'. It may have been deleted.")
        return self._slices[name]

    def _check_change(self, node: Node) -> None:
        if node.name in self._slices:
            check_holds_leases(node, (server.node for server in self._slices.values()))
            self._slices[node.name].check_memory(node.memory)
        elif node.parent in self._slices:
            self._slices[node.parent].check_divisible()

    def _put(self, nodes: list[Node]) -> None:
        """All of them or none. Parents come first."""
        nodes = [node for node in nodes if node.name not in self._slices or self._slices[node.name].node != node]
        if not nodes:
            return
        if nodes[0].parent is not None:
            self._server(nodes[0].parent)
        for node in nodes:
            self._check_change(node)
        self._check_leases_still_run(self._card, *nodes)
        reckoned = self._reckon(self._card, *nodes)
        try:
            for node in nodes:
                if node.name in self._slices:
                    self._slices[node.name].change(node, self._card)
                else:
                    self._add(node)
        finally:
            self._enforce(reckoned)

    def _add(self, node: Node) -> None:
        folder = self._slices_folder / node.name
        describe = functools.partial(self._describe, node.name)
        profiling, kind = (
            Profiling(self._profiles_folder / node.name),
            ShimServer if self._card.platform else WorkerServer,
        )
        self._slices[node.name] = kind(node, folder, self._card, self.loop, self._schedule, describe, profiling)
        self._totals.begin(node.name)
        if node.parent is not None:
            self._slices[node.parent].stop_worker()
            self._slices[node.parent].divided = True

    def _drop(self, name: str, has_moved: bool = False) -> None:
        if name not in self._slices:
            return
        parent = self._slices[name].node.parent
        for member in reversed(self._subtree(name)):
            server = self._slices.pop(member)
            server.close(keep_folder=has_moved)
            self._totals.retire(server)
            self._alerts[1].pop(member, None)
            self._guests_policies.pop(member, None)
        if parent is not None:
            self._slices[parent].divided = len(self._subtree(parent)) > 1
        self._enforce_what_is_left()

    def _subtree(self, name: str) -> list[str]:
        children = [child for child, server in self._slices.items() if server.node.parent == name]
        return [name, *(member for child in children for member in self._subtree(child))]

    def _reckon(self, card: CardSettings, *changed: Node) -> dict[str, Allowance | None]:
        """Raises if a user's policy fails, before anything has changed."""
        return allowances(self._nodes(*changed), card.policy, card.max_instances)

    def _nodes(self, *changed: Node) -> list[Node]:
        nodes = {name: server.node for name, server in self._slices.items()} | {node.name: node for node in changed}
        nodes |= {name: replace(nodes[name], policy=policy) for name, policy in self._guests_policies.items()}
        return list(nodes.values())

    def _check_leases_still_run(self, card: CardSettings, *changed: Node) -> None:
        """The host's ledger knows nothing of a guest's slices, so only the card can refuse this."""
        if any(LEASE_SEPARATOR in node.name for node in (*self._nodes(), *changed)):
            before = broken_promises(self._nodes(), self._card.policy)
            for name, problem in broken_promises(self._nodes(*changed), card.policy).items():
                if LEASE_SEPARATOR in name and name not in before:
                    raise BadInput(f"{problem} A guest has cut it, and can keep a policy of its own with `card-set`.")

    def _enforce(self, reckoned: dict[str, Allowance | None]) -> None:
        self._allowances = reckoned
        parents = {name: server.node.parent for name, server in self._slices.items()}
        self._schedule.update(reckoned, parents, len(self._card.cpus))

    def _enforce_what_is_left(self) -> None:
        """A user's policy that fails cannot keep a slice from going. The others then keep their terms."""
        with contextlib.suppress(BadInput):
            self._allowances = self._reckon(self._card)
        self._enforce(self._allowances)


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
        if daemons.own_unit():
            cgroups.take_delegation()
        cgroups.remove_all(cgroup_prefix)
        supervisor = Supervisor(Path(folder), Path(slices_folder), cgroup_prefix)
        cleanup.callback(supervisor.close)
        return supervisor.step

    daemons.run(Path(folder), prepare)
