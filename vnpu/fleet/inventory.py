"""A host in Placement's terms: what it has, what is free, and what each server holds. Pure."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from vnpu.allocation import cards, templates
from vnpu.allocation.claims import Claims, shared_vcpus
from vnpu.allocation.inventory import Inventory
from vnpu.fleet.demand import CARD_MEMORY, DEDICATED_CPUS, MEMORY, SHARE, SHARED_CPUS, custom, without_zeros
from vnpu.fleet.placement import Amounts
from vnpu.types.host import Host
from vnpu.types.records import Vm, key_of
from vnpu.types.spec import SliceSpec
from vnpu.types.units import MIB, WHOLE

HOST = ""  # In the place of a card's name.


class Stock(NamedTuple):
    total: int
    free: int


class Holdings(NamedTuple):
    stocks: dict[str, dict[str, Stock]]  # By card, and then by resource class.
    servers: dict[str, dict[str, Amounts]]  # By server, and then by card.


def of_host(host: Host, cpu_ratio: int) -> Holdings:
    inventory = Inventory(host)
    units = _units(inventory)
    stocks: dict[str, dict[str, Stock]] = defaultdict(dict, {HOST: _of_machine(inventory, cpu_ratio)})
    for card in inventory.cards():
        stocks[card.name][SHARE] = Stock(WHOLE, cards.grantable_share(inventory, card))
        if card.memory:
            stocks[card.name][CARD_MEMORY] = Stock(card.memory // MIB, (inventory.ungranted(card).memory or 0) // MIB)
    for name, unit in units.items():
        for card_name, count in cards.how_many(inventory, unit, key_of("vm", "")).items():
            stocks[card_name][name] = Stock(count, count)
    servers = [vm for vm in inventory.records(Vm) if vm.spec.server and vm.placement]
    return Holdings(dict(stocks), {vm.name: _held_by(inventory, vm, units) for vm in servers})


def _units(inventory: Inventory) -> dict[str, SliceSpec]:
    """What one of each counted resource class is on this host."""
    settings, found = inventory.host.settings, inventory.cards()
    names = {size.name for card in found for offer in card.offers for size in offer.templates} | {*settings.templates}
    functions = [inventory.host.topology.functions.get(card.address or "") for card in found]
    known = [function for function in functions if function]
    ids = [(own.vendor, device) for own in known if own.vendor for device in (own.device, own.vf_device)]
    classes = [*settings.resources, *(f"CUSTOM_PCI_{vendor:04X}_{device:04X}" for vendor, device in ids if device)]
    units = {name: templates.resource_unit(name, settings) for name in classes if name.startswith(("VGPU", "CUSTOM_"))}
    units |= {custom("ALIAS", name): templates.alias_unit(name, settings) for name in settings.aliases}
    units |= {custom("TEMPLATE", name): SliceSpec("", template=name) for name in sorted(names)}
    return {name: templates.sized(unit, settings) for name, unit in units.items()}


def _of_machine(inventory: Inventory, cpu_ratio: int) -> dict[str, Stock]:
    """As in Nova, huge pages count as memory too."""
    topology, claims = inventory.host.topology, Claims(inventory)
    huge = sum(claims.free_memory(node, pool.size) or 0 for node in topology.nodes for pool in node.huge_pages)
    return {
        SHARED_CPUS: Stock(len(topology.cpus) * cpu_ratio, claims.free_vcpus(cpu_ratio)),
        DEDICATED_CPUS: Stock(len(topology.cpus), len(claims.free_cpus(topology.cpus))),
        MEMORY: Stock((topology.memory or 0) // MIB, ((claims.host_memory or 0) + huge) // MIB),
    }


def _of_vm(vm: Vm) -> Amounts:
    assert vm.placement is not None
    memory = sum(cell.memory for cell in vm.placement.cells) // MIB
    return without_zeros({SHARED_CPUS: shared_vcpus(vm), DEDICATED_CPUS: len(vm.placement.owned), MEMORY: memory})


def _held_by(inventory: Inventory, vm: Vm, units: dict[str, SliceSpec]) -> dict[str, Amounts]:
    asked = {wanted.name: replace(wanted, name="") for wanted in vm.spec.slices}
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for granted in (child for child in inventory.slices_of(key_of("vm", vm.name)) if child.parent is None):
        held[granted.card].update({SHARE: granted.grant.share, CARD_MEMORY: granted.grant.memory // MIB})
        held[granted.card].update(name for name, unit in units.items() if unit == asked.get(granted.name))
    return {HOST: _of_vm(vm)} | {card: dict(+amounts) for card, amounts in held.items() if +amounts}
