"""A host in Placement's terms: what it has, what is free, and what each server holds. Pure."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from vnpu.fleet.demand import CARD_MEMORY, DEDICATED_CPUS, MEMORY, SHARE, SHARED_CPUS, custom, without_zeros
from vnpu.fleet.placement import Amounts
from vnpu.model.driver import Driver
from vnpu.model.host import Host
from vnpu.model.placement import Placement
from vnpu.model.plan import State
from vnpu.model.records import Card, Slice, Vm, key_of
from vnpu.model.spec import SliceSpec
from vnpu.model.units import MIB, WHOLE
from vnpu.planner import card_choice, claims, flavor
from vnpu.planner.card_choice import Option
from vnpu.planner.draft import Draft

HOST = ""  # In the place of a card's name.


class Stock(NamedTuple):
    total: int
    free: int


class Inventory(NamedTuple):
    stocks: dict[str, dict[str, Stock]]  # By card, and then by resource class.
    servers: dict[str, dict[str, Amounts]]  # By server, and then by card.


def of_host(host: Host, drivers: Mapping[str, Driver], cpu_ratio: int) -> Inventory:
    # What a command is still at work on is as good as taken. The planner would wait for it instead.
    settled = {key: replace(one, plan=None, state=State.READY) for key, one in host.resources.items()}
    draft = Draft(replace(host, resources=settled), drivers)
    units = _units(draft)
    stocks: dict[str, dict[str, Stock]] = defaultdict(dict, {HOST: _of_machine(draft, cpu_ratio)})
    unready = {one.record.name for one in host.resources.values() if one.record.kind == "card" and one.problem}
    holders = claims.domain_holders(draft) | claims.slice_holders(draft)
    for card in draft.cards():
        usable = not (card.name in unready or card.address in holders or card_choice.out_of_pool(draft, card))
        free = claims.free_on(draft, card)
        stocks[card.name][SHARE] = Stock(WHOLE, free.share * (usable and draft.count_on(card) < card.max_instances))
        if card.memory:
            left = card.memory - sum(one.grant.memory for one in draft.slices_on(card) if not one.parent)
            stocks[card.name][CARD_MEMORY] = Stock(card.memory // MIB, left // MIB)
    for name, unit in units.items():
        for option in card_choice.options(draft, unit, key_of("vm", ""))[0]:
            count = max(_how_many(option), stocks[option.card.name].get(name, Stock(0, 0)).free)
            stocks[option.card.name][name] = Stock(count, count)
    servers = {
        vm.name: _held_by(draft, vm, vm.placement, units) for vm in draft.records(Vm) if vm.spec.server and vm.placement
    }
    return Inventory(dict(stocks), servers)


def _units(draft: Draft) -> dict[str, SliceSpec]:
    """What one of each counted resource class is on this host."""
    settings, cards = draft.host.settings, draft.cards()
    templates = {one.name for card in cards for offer in card.offers for one in offer.templates} | {*settings.templates}
    functions = [draft.host.topology.functions.get(card.address or "") for card in cards]
    ids = [(one.vendor, device) for one in functions if one and one.vendor for device in (one.device, one.vf_device)]
    classes = [*settings.resources, *(f"CUSTOM_PCI_{vendor:04X}_{device:04X}" for vendor, device in ids if device)]
    units = {name: flavor.resource_unit(name, settings) for name in classes if name.startswith(("VGPU", "CUSTOM_"))}
    units |= {custom("ALIAS", name): flavor.alias_unit(name, settings) for name in settings.aliases}
    units |= {custom("TEMPLATE", name): SliceSpec("", template=name) for name in sorted(templates)}
    return {name: flavor.sized(unit, settings) for name, unit in units.items()}


def _how_many(option: Option) -> int:
    free, count = option.free, 0
    while count < option.instances and free.covers(option.grant):
        free, count = free.less(option.grant), count + 1
    return count


def _of_machine(draft: Draft, cpu_ratio: int) -> dict[str, Stock]:
    host, taken = draft.host, claims.Claims(draft)
    cpus, used = host.topology.cpus, Counter[str]()
    for amounts in _all_vms(draft):
        used.update(amounts)
    aside = host.settings.reserved_memory * len(host.topology.nodes) + sum(one.memory for one in draft.records(Card))
    memory = host.topology.memory or 0
    return {
        SHARED_CPUS: Stock(len(cpus) * cpu_ratio, len(taken.pool(cpus)) * cpu_ratio - used[SHARED_CPUS]),
        DEDICATED_CPUS: Stock(len(cpus), len(taken.free_cpus(cpus))),
        MEMORY: Stock(memory // MIB, (memory - aside) // MIB - used[MEMORY]),
    }


def _all_vms(draft: Draft) -> Iterator[Amounts]:
    placed = {vm.uuid: _of_vm(vm, vm.placement) for vm in draft.records(Vm) if vm.placement}
    yield from placed.values()
    for domain in draft.host.hypervisor.domains:
        if domain.uuid not in placed:
            facts = domain.facts[-1]
            pinned = len(claims.cpus_owned_by(facts, draft.host.topology))
            yield {SHARED_CPUS: max(len(facts.enabled) - pinned, 0), MEMORY: facts.memory // MIB}


def _of_vm(vm: Vm, placement: Placement) -> Amounts:
    shared = max((vm.spec.vcpus or len(placement.pins)) - sum(map(bool, placement.pins)), 0)
    memory = sum(cell.memory for cell in placement.cells) // MIB
    return without_zeros({SHARED_CPUS: shared, DEDICATED_CPUS: len(placement.owned), MEMORY: memory})


def _held_by(draft: Draft, vm: Vm, placement: Placement, units: dict[str, SliceSpec]) -> dict[str, Amounts]:
    asked = {one.name: replace(one, name="") for one in vm.spec.slices}
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for one in filter(_is_cut_from_card, draft.slices_of(key_of("vm", vm.name))):
        held[one.card].update({SHARE: one.grant.share, CARD_MEMORY: one.grant.memory // MIB})
        held[one.card].update(name for name, unit in units.items() if unit == asked.get(one.name))
    return {HOST: _of_vm(vm, placement)} | {card: dict(+amounts) for card, amounts in held.items() if +amounts}


def _is_cut_from_card(one: Slice) -> bool:
    return one.parent is None
