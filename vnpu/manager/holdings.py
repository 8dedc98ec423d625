"""Who holds what: card, slice, VM, the guest's own slice, container. The keys are public JSON fields."""

from collections import defaultdict

from vnpu.manager import reports
from vnpu.manager.core import Manager
from vnpu.manager.reports import Row
from vnpu.model.records import Vm, is_vm
from vnpu.runtimes import domains


def tree(manager: Manager, patience: float) -> list[Row]:
    """Each card, with what hangs from it as nested `children`."""
    slices, vms = reports.slices(manager), {vm.name: vm for vm in manager.records(Vm)}
    # A guest that has cut slices may run containers that its spec does not name.
    dividers = {_holder(row) or "" for row in slices if row["guest_slices"]}
    containers = reports.containers(manager, None, patience, dividers)
    uris = filter(domains.is_running, {vm.uri for vm in vms.values()})
    states = {domain.uuid: domain.state for uri in uris for domain in domains.list_all(uri)}
    cut: dict[tuple[str, str | None], list[Row]] = defaultdict(list)
    for row in slices:
        cut[row["card"], row["parent"]].append(row)

    def users(vm: str | None, name: str | None) -> list[Row]:
        return [_node("container", one, []) for one in containers if (one["vm"], one["slice"]) == (vm, name)]

    def inner(vm: Vm, leases: list[Row], parent: str | None) -> list[Row]:
        own = [lease for lease in leases if lease["parent"] == parent]
        return [_node("slice", one, inner(vm, leases, one["name"]) + users(vm.name, one["name"])) for one in own]

    def guest(vm: Vm, row: Row) -> Row:
        # Only a vNPU tells the host how a guest has cut it. For a real card, the spec says who was given it.
        given = [one.slice.name for one in vm.spec.containers if one.slice and one.slice.parent == row["name"]]
        unseen = [name for name in given if all(lease["name"] != name for lease in row["guest_slices"])]
        children = inner(vm, row["guest_slices"], None) + [one for name in unseen for one in users(vm.name, name)]
        return _node("vm", {"name": vm.name, "state": states.get(vm.uuid)}, children)

    def branch(row: Row) -> Row:
        children = [*map(branch, cut[row["card"], row["name"]]), *users(None, row["name"])]
        holder = vms.get(_holder(row) or "")
        return _node("slice", row, children + ([guest(holder, row)] if holder else []))

    return [_node("card", card, list(map(branch, cut[card["name"], None]))) for card in reports.cards(manager)]


def _holder(row: Row) -> str | None:
    return row["owner"].partition("/")[2] if is_vm(row["owner"]) else None


def _node(kind: str, row: Row, children: list[Row]) -> Row:
    facts: Row = {key: row[key] for key in ("name", "share", "memory", "policy", "state") if key in row}
    return {"kind": kind, **facts, "children": children}
