"""Cards, slices and templates as they stand."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from vnpu.allocation import cards as allocation
from vnpu.allocation import devices
from vnpu.allocation.inventory import Inventory
from vnpu.drivers import DRIVERS
from vnpu.manager.core import Manager
from vnpu.types.driver import Reading
from vnpu.types.host import Host
from vnpu.types.plan import Resource, State
from vnpu.types.records import Card, Grant, Setup, Slice, describe, key_of, missing
from vnpu.types.reports import Asked, CardReport, SliceReport, SliceTopology, Specification, TemplateReport, Usage
from vnpu.types.spec import SliceSpec
from vnpu.types.units import WHOLE, parse_address, percent

N = TypeVar("N", CardReport, SliceReport)


def card(manager: Manager, name: str) -> CardReport:
    """By its name or PCI address."""
    address = parse_address(name) or ""
    return _first((card for card in cards(manager) if card.name == name or card.address == address), "card", name)


def slice(manager: Manager, name: str) -> SliceReport:
    return _first((report for report in slices(manager) if report.name == name), "slice", name)


def _first(found: Iterable[N], kind: str, name: str) -> N:
    for report in found:
        return report
    raise missing(key_of(kind, name))


def cards(manager: Manager, host: Host | None = None) -> list[CardReport]:
    listed, readings = manager.cards(), manager.readings()
    host = host or manager.observe(None if any(card.address and card.driver != "guest" for card in listed) else False)
    inventory = Inventory(host)
    holders = devices.holders(inventory)
    return [
        _card(inventory, card, readings.get(card.name, Reading()), holders.get(card.address or "")) for card in listed
    ]


def _card(inventory: Inventory, card: Card, reading: Reading, holder: str | None) -> CardReport:
    resource = inventory.resources.get(key_of("card", card.name))
    function = inventory.host.topology.functions.get(card.address or "")
    problem = _ledger_problem(resource) or reading.problem
    is_disabled = key_of("setup", card.off_switch) in inventory.resources
    own = {granted.name: granted for granted in inventory.slices_on(card)}
    parts = [_part_of_card(granted, own) for granted in own.values() if _is_in_use(granted, reading)]
    return CardReport(
        *(card.name, card.driver, card.address, card.numa_node, card.policy),
        state="unavailable" if problem else "disabled" if is_disabled else "available",
        problem=problem,
        is_changing=bool(resource and resource.is_changing),
        cpus=card.cpus,
        memory=card.memory or None,
        free_memory=allocation.free_on(inventory, card).memory,
        free_share=percent(allocation.free_share(inventory, card)),
        held_by=holder,
        max_instances=card.max_instances,
        slices=tuple(own),
        slices_in_use=len(parts),
        share_in_use=round(sum(parts) * 100, 6),
        pci_id=f"{function.vendor:04x}:{function.device or 0:04x}" if function and function.vendor else None,
        host_driver=function.driver if function else None,
        iommu_group=function.iommu_group if function else None,
        pcie_path=function.path if function else None,
        extra=reading.details,
    )


def slices(manager: Manager) -> list[SliceReport]:
    resources, readings = manager.ledger.resources(), manager.readings()
    granted = {
        resource.record.name: resource.record for resource in resources.values() if isinstance(resource.record, Slice)
    }
    by_name = {card.name: card for card in manager.cards()}
    # A vendor's mode shows in its cards' readings, and asking for it again would be slow.
    setups = [
        resource for resource in resources.values() if isinstance(resource.record, Setup) and resource.record.card
    ]
    undone = {setup.key for setup in setups if setup.state == State.READY and not manager.recovery.holds(setup)}
    found = []
    for name, own in granted.items():
        reading = readings.get(own.card) or Reading(problem="Its card is gone.")
        resource = resources[key_of("slice", name)]
        problem = _slice_problem(resource, reading, undone)
        found.append(
            _slice(own, by_name.get(own.card), reading, problem, resource.is_changing, _part_of_card(own, granted))
        )
    return found


def _slice(
    granted: Slice, card: Card | None, reading: Reading, problem: str | None, is_changing: bool, part: float
) -> SliceReport:
    grant, attachment, asked = granted.grant, granted.attachment, granted.grant.asked
    place = (card.address, card.numa_node, card.cpus) if card else (None, None, ())
    return SliceReport(
        *(granted.name, granted.card, granted.parent, percent(grant.share), grant.memory or None, grant.priority),
        ceiling=grant.ceiling and percent(grant.ceiling),
        policy=grant.policy,
        asked=Asked(asked.share and percent(asked.share), asked.memory, asked.template) if asked else None,
        state="unavailable" if problem else "in-use" if _is_in_use(granted, reading) else "available",
        problem=problem,
        is_changing=is_changing,
        owner=granted.owner,
        cdi_name=attachment.cdi_name,
        specification=Specification(
            *(round(part * 100, 6), grant.memory or None, grant.via, grant.template, grant.instance, grant.enforced_by),
            video=grant.video,
            bitstream=asked.bitstream if asked else None,
        ),
        topology=SliceTopology(os.uname().nodename, granted.card, *place, attachment.kind, attachment.path),
        usage=reading.slices.get(granted.name) or Usage(),
        guest_slices=tuple(reading.guest_slices.get(granted.name, ())),
    )


def templates(manager: Manager, name: str) -> list[TemplateReport]:
    """Each fixed size, and how many more of it alone would fit."""
    inventory = Inventory(manager.observe(ask_libvirt=None))
    card, found = inventory.require_card(name), dict[tuple[str, str | None], TemplateReport]()
    problem = allocation.out_of_pool(inventory, card)

    def add(grant: Grant, spec: SliceSpec, obstacle: str | None, label: str | None = None) -> None:
        fits = allocation.how_many(inventory, replace(spec, card=card.name)).get(card.name, 0)
        sizes = percent(grant.share), grant.memory or None
        report = TemplateReport(grant.template, grant.via, *sizes, grant.uses, fits, obstacle, label, grant.video)
        found.setdefault((grant.via, grant.template), report)

    for title, spec in inventory.host.settings.all_templates.items() if not card.offers else ():
        add(replace(DRIVERS[card.driver].carve(card, spec, card.memory, None)[0], template=title), spec, problem)
    for offer in card.offers:
        if offer.obstacle:
            found[offer.via, None] = TemplateReport(None, offer.via, None, None, {}, 0, offer.obstacle)
        for size in {size.name: size for size in offer.templates}.values():
            grant = Grant(
                size.share, size.memory, offer.via, template=size.name, uses=dict(size.uses), video=size.video
            )
            add(grant, SliceSpec("", via=offer.via, template=size.name), offer.obstacle or problem, size.label)
    return list(found.values())


def _is_in_use(granted: Slice, reading: Reading) -> bool:
    uses = [reading.slices.get(granted.name), *(lease.usage for lease in reading.guest_slices.get(granted.name, ()))]
    return any(use.sessions for use in uses if use)


def _slice_problem(resource: Resource, reading: Reading, undone: set[str]) -> str | None:
    name = resource.record.name
    if problem := _ledger_problem(resource) or reading.problem:
        return problem
    if name not in reading.slices:
        return reading.faults.get(name, "Its card does not serve it.")
    return next(
        (f"The {describe(key)} is undone. Run `vnpu restore`." for key in resource.needs if key in undone), None
    )


def _part_of_card(granted: Slice, others: dict[str, Slice]) -> float:
    return granted.grant.share / WHOLE * (_part_of_card(others[granted.parent], others) if granted.parent else 1)


def _ledger_problem(resource: Resource | None) -> str | None:
    if resource is None or resource.state == State.READY:
        return None
    return f"Quarantined: {resource.problem}" if resource.problem else f"A command is at work on it ({resource.state})."
