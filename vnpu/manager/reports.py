"""Cards, slices and containers as they stand. The keys of these rows are public JSON fields."""

import os
from collections.abc import Collection, Iterable
from typing import Any

from vnpu.drivers import DRIVERS
from vnpu.manager import guest_reports, lifecycle
from vnpu.manager.core import Manager
from vnpu.manager.guest_reports import PATIENCE
from vnpu.model.driver import Reading
from vnpu.model.errors import NotFound
from vnpu.model.host import Host
from vnpu.model.plan import Resource, State
from vnpu.model.records import Card, Container, Setup, Slice, Vm, describe, key_of
from vnpu.model.spec import SliceSpec
from vnpu.model.topology import PciFunction
from vnpu.model.units import parse_address, percent
from vnpu.planner import claims
from vnpu.planner.draft import Draft
from vnpu.runtimes import domains, podman
from vnpu.runtimes.guest import Guest

Row = dict[str, Any]
AT_WORK = "A command is at work on it"
_USAGE = ("sessions", "busy_seconds", "memory_used", "worker_pid", "worker_failures", "last_failure")


def one(rows: list[Row], kind: str, name: str) -> Row:
    for row in rows:
        if row["name"] == name or row.get("address") == (parse_address(name) or ""):
            return row
    raise NotFound(f"There is no {kind} '{name}'. See `vnpu {kind}-list`.")


def cards(manager: Manager, host: Host | None = None) -> list[Row]:
    listed, readings = manager.cards(), manager.readings()
    host = host or manager.observe(None if any(card.address and card.driver != "guest" for card in listed) else False)
    draft = Draft(host, DRIVERS)
    holders = claims.domain_holders(draft) | claims.slice_holders(draft)
    rows = []
    for card in listed:
        free, reading = claims.free_on(draft, card), readings.get(card.name, Reading())
        problem = _ledger_problem(host.resources.get(key_of("card", card.name))) or reading.problem
        holder = holders.get(card.address or "")
        row = {name: getattr(card, name) for name in ("name", "driver", "address", "numa_node", "policy")}
        disabled = key_of("setup", card.off_switch) in host.resources
        row |= {
            "state": "unavailable" if problem else "disabled" if disabled else "available",
            "problem": problem,
            "cpus": list(card.cpus),
        }
        row |= {"memory": card.memory or None, "free_memory": free.memory}
        row |= {
            "free_share": 0 if holder else percent(max(free.share, 0)),
            "held_by": holder,
            "max_instances": card.max_instances,
        }
        row |= {"slices": [one.name for one in draft.records(Slice) if one.card == card.name]}
        row |= _pci_facts(host.topology.functions.get(card.address or ""))
        rows.append(row | (_emulation(card) if card.cpus else {}) | reading.details)
    return rows


def _emulation(card: Card) -> Row:
    engine = card.engine
    return {
        "sandbox": card.sandbox,
        "engine": {"name": engine.name, "provider": engine.provider.name, "device": engine.device}
        | {"path": engine.path, "options": engine.options, "preemption_levels": list(engine.levels)}
        | {"memory_cap": engine.caps_memory},
        "preemption_level": engine.level,
    }


def _pci_facts(function: PciFunction | None) -> Row:
    if function is None:
        return dict.fromkeys(("pci_id", "host_driver", "iommu_group", "pcie_path"))
    known = function.vendor is not None and function.device is not None
    return {
        "pci_id": f"{function.vendor:04x}:{function.device:04x}" if known else None,
        "host_driver": function.driver,
        "iommu_group": function.iommu_group,
        "pcie_path": list(function.path),
    }


def slices(manager: Manager) -> list[Row]:
    resources, readings = manager.ledger.resources(), manager.readings()
    granted = {r.record.name: r.record for r in resources.values() if isinstance(r.record, Slice)}
    by_name = {card.name: card for card in manager.cards()}
    # A vendor's mode shows in its cards' readings, and asking for it again would be slow.
    setups = [one for one in resources.values() if isinstance(one.record, Setup) and one.record.card]
    undone = {one.key for one in setups if one.state == State.READY and not manager.upkeep.holds(one)}
    leases = _leases(readings.values())
    rows = []
    for name, one in granted.items():
        reading = readings.get(one.card) or Reading(problem="Its card is gone.")
        problem = _slice_problem(resources[key_of("slice", name)], reading, undone)
        use, part = reading.slices.get(name, {}), _part_of_card(one, granted)
        rows.append(_slice(one, by_name.get(one.card), use, leases.get(name, []), problem, part))
    return rows


def _leases(readings: Iterable[Reading]) -> dict[str, list[Row]]:
    """The slices that guests have cut, by the slice that each guest holds."""
    found: dict[str, list[Row]] = {}
    for name, lease in (pair for reading in readings for pair in reading.slices.items() if "@" in pair[0]):
        held, _, inner = name.partition("@")
        row = {"name": inner, "share": percent(lease["share"]), "memory": lease["memory"]}
        row |= {"priority": lease["priority"], "ceiling": lease["ceiling"] and percent(lease["ceiling"])}
        row |= {"parent": lease["parent"].partition("@")[2] or None, "usage": _usage(lease)}
        found.setdefault(held, []).append(row)
    return found


def _slice_problem(resource: Resource, reading: Reading, undone: set[str]) -> str | None:
    name = resource.record.name
    if problem := _ledger_problem(resource) or reading.problem:
        return problem
    if name not in reading.slices:
        return reading.lapsed.get(name, "Its card does not serve it.")
    for key in resource.needs:
        if key in undone:
            return f"The {describe(key)} is undone. Run `vnpu restore`."
    return None


def _asked(spec: SliceSpec) -> Row:
    return {"share": spec.share and percent(spec.share), "memory": spec.memory, "template": spec.template}


def _slice(one: Slice, card: Card | None, use: Row, leases: list[Row], problem: str | None, part_of_card: float) -> Row:
    sessions = use.get("sessions") or any(lease["usage"]["sessions"] for lease in leases)
    return {
        "name": one.name,
        "card": one.card,
        "parent": one.parent,
        "share": percent(one.grant.share),
        "memory": one.grant.memory or None,
        "priority": one.grant.priority,
        "ceiling": one.grant.ceiling and percent(one.grant.ceiling),
        "policy": one.grant.policy,
        "asked": one.grant.asked and _asked(one.grant.asked),
        "state": "unavailable" if problem else "in-use" if sessions else "available",
        "problem": problem,
        "owner": one.owner,
        "cdi_name": one.attachment.cdi_name,
        "specification": {
            "share_of_card": round(part_of_card * 100, 6),
            "memory": one.grant.memory or None,
            "via": one.grant.via,
            "template": one.grant.template,
            "instance": one.grant.seat,
            "enforced_by": one.grant.enforced_by,
        },
        "topology": {
            "host": os.uname().nodename,
            "card": one.card,
            "address": card.address if card else None,
            "numa_node": card.numa_node if card else None,
            "cpus": list(card.cpus) if card else [],
            "attachment": one.attachment.kind,
            "path": one.attachment.path,
        },
        "usage": _usage(use),
        "guest_slices": leases,
    }


def _usage(use: Row) -> Row:
    return {key: use.get(key) for key in _USAGE}


def _part_of_card(one: Slice, others: dict[str, Slice]) -> float:
    return one.grant.share / 1000 * (_part_of_card(others[one.parent], others) if one.parent else 1)


def _ledger_problem(resource: Resource | None) -> str | None:
    if resource is None or resource.state == State.READY:
        return None
    return f"Quarantined: {resource.problem}" if resource.problem else f"{AT_WORK} ({resource.state})."


def vms(manager: Manager) -> list[Row]:
    resources = manager.ledger.resources().values()
    ours = {r.record.uuid: r.needs for r in resources if isinstance(r.record, Vm)}
    return [
        {"name": domain.name, "uuid": domain.uuid, "state": domain.state, "managed": domain.uuid in ours}
        | {"slices": [key.partition("/")[2] for key in ours.get(domain.uuid, ()) if key.startswith("slice/")]}
        for domain in domains.list_all(manager.uri)
    ]


def vm_info(manager: Manager, name: str) -> Row:
    uuid = domains.named(manager.uri, name).uuid
    (row,) = (row for row in vms(manager) if row["uuid"] == uuid)
    return domains.info(manager.uri, uuid) | row | {"addresses": domains.addresses(manager.uri, uuid)}


def guest_info(manager: Manager, name: str, patience: float = PATIENCE) -> Row:
    guest, uuid = lifecycle.guest_of(manager, name, patience), domains.named(manager.uri, name).uuid
    owners = [key_of("vm", vm.name) for vm in manager.records(Vm) if vm.uuid == uuid]
    return guest_reports.info(guest, [row for row in slices(manager) if row["owner"] in owners])


def containers(
    manager: Manager, vm_name: str | None = None, patience: float = PATIENCE, also: Collection[str] = ()
) -> list[Row]:
    """Those of one VM. Or those of this machine, of every VM whose spec has any, and `also` of these VMs."""
    if vm_name is not None:
        return guest_reports.containers(Guest(manager.uri, domains.named(manager.uri, vm_name).uuid, patience))
    own = manager.records(Container)
    listing = podman.listing() if own else {}
    rows = [_container(container, listing.get(container.podman_name, {})) for container in own]
    asked = [vm for vm in manager.records(Vm) if vm.spec.containers or (vm.spec.agent and vm.name in also)]
    return rows + (guest_reports.containers_of_all(asked, patience) if asked else [])


def _container(container: Container, found: Row) -> Row:
    return {
        "name": container.name,
        "vm": None,
        "slice": container.spec.slice.name if container.spec.slice else None,
        "state": str(found.get("State", "missing")).lower(),
        "exit_code": found.get("ExitCode") if found.get("Exited") else None,
        "finished": podman.has_finished(found),
        "podman_name": container.podman_name,
    }
