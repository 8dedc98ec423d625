"""What is taken: by the settings, by the ledger, and by domains that vnpu did not create."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from vnpu.model.domain import Domain, Facts
from vnpu.model.errors import DoesNotFit
from vnpu.model.placement import Cell
from vnpu.model.records import Attachment, Card, Grant, Slice, Vm, describe, key_of
from vnpu.model.topology import Node, Topology
from vnpu.model.units import WHOLE, format_cpus
from vnpu.planner.draft import Draft
from vnpu.planner.free import Free

RESERVED, SHARED = "the host (reserved_cpus)", "shared vCPUs (shared_cpus)"


def cpus_owned_by(facts: Facts, topology: Topology) -> set[int]:
    """A domain's pins. One that spans a whole node, and is wider than the domain, only says where it floats."""
    if facts.marked_cpus is not None:
        return set(facts.marked_cpus)
    pins = {*facts.pins.values(), *map(facts.cpus_of, facts.enabled), facts.emulator, *facts.iothreads.values()}
    nodes = [set(node.cpus) for node in topology.nodes if node.cpus]
    owned = [pin for pin in pins if len(pin) <= facts.max_vcpus or not any(node.issubset(pin) for node in nodes)]
    return {cpu for pin in owned for cpu in pin}


class Claims:
    """As one card or VM sees them: its own claims, under its `key` or its domain's `uuid`, are left out."""

    def __init__(self, draft: Draft, key: str = "", uuid: str = "") -> None:
        self._draft, self._host = draft, draft.host
        self._vms = [vm for vm in draft.records(Vm) if key_of("vm", vm.name) != key]
        self._placed = {vm.uuid for vm in self._vms if vm.placement}
        self._domains = [domain for domain in self._host.hypervisor.domains if domain.uuid != uuid]
        self._own_domain = self._host.hypervisor.domain(uuid)
        self.owners: dict[int, str] = {cpu: owner for owner, cpus in self._cpu_claims(key) for cpu in cpus}
        self._memory, self._in_use = self._memory_claims()

    def free_cpus(self, among: Iterable[int]) -> list[int]:
        """Those that could be dedicated."""
        return [cpu for cpu in among if cpu not in self.owners]

    def pool(self, among: Iterable[int]) -> list[int]:
        """Those that shared vCPUs may run on."""
        shared = SHARED if self._host.settings.shared_cpus else None
        return [cpu for cpu in among if self.owners.get(cpu) == shared]

    def check_free(self, cpus: Iterable[int]) -> None:
        online = self._host.topology.cpus
        for cpu in cpus:
            if cpu not in online or cpu in self.owners:
                reason = f"belongs to {self.owners[cpu]}" if cpu in online else "is not online"
                raise DoesNotFit(f"CPU {cpu} {reason}. Free CPUs: {format_cpus(self.free_cpus(online)) or 'none'}.")

    def by_owner(self, among: Iterable[int]) -> dict[str, list[int]]:
        owned = defaultdict(list)
        for cpu in among:
            if cpu in self.owners:
                owned[self.owners[cpu]].append(cpu)
        return owned

    def free_memory(self, node: Node, page_size: int | None) -> int | None:
        """In bytes of that kind of page. None if the node's size is not known."""
        claimed = self._memory[node.id, page_size]
        if page_size is None:
            set_aside = self._host.settings.reserved_memory + sum(pool.size * pool.total for pool in node.huge_pages)
            return None if node.memory is None else max(node.memory - set_aside - claimed, 0)
        for pool in node.huge_pages:
            if pool.size == page_size:
                # Pages in use that no running domain accounts for are someone else's, such as DPDK's.
                used = 0 if pool.free is None else (pool.total - pool.free) * pool.size
                return max(pool.total * pool.size - claimed - max(used - self._in_use[node.id, page_size], 0), 0)
        return 0

    def _cpu_claims(self, key: str) -> Iterator[tuple[str, Iterable[int]]]:
        yield SHARED, self._host.settings.shared_cpus
        yield RESERVED, self._host.settings.reserved_cpus
        for domain in self._domains:
            # One that the ledger has placed may still be running on the CPUs that it had before.
            for facts in domain.facts[1:] if domain.uuid in self._placed else domain.facts:
                yield f"the VM '{domain.name}'", cpus_owned_by(facts, self._host.topology)
        for vm in self._vms:
            yield f"the VM '{vm.name}'", vm.placement.owned if vm.placement else ()
        for card in self._draft.records(Card):
            if key_of("card", card.name) != key:
                yield f"the card '{card.name}'", card.cpus

    def _memory_claims(self) -> tuple[Counter[tuple[int | None, int | None]], ...]:
        claimed, in_use = Counter[tuple[int | None, int | None]](), Counter[tuple[int | None, int | None]]()
        cells = [cell for vm in self._vms if vm.placement for cell in vm.placement.cells]
        cells += [cell for one in self._domains if one.uuid not in self._placed for cell in _cells(one, 0)]
        for cell in cells:
            claimed[self._home(cell), cell.page_size] += cell.memory
        for domain in filter(None, (*self._domains, self._own_domain)):
            for cell in _cells(domain, 1):
                in_use[self._home(cell), cell.page_size] += cell.memory
        return claimed, in_use

    def _home(self, cell: Cell) -> int | None:
        nodes = self._host.topology.nodes
        return nodes[0].id if cell.page_size and len(nodes) == 1 else cell.node


def _cells(domain: Domain, which: int) -> tuple[Cell, ...]:
    return domain.facts[which].cells if which < len(domain.facts) else ()


def domain_holders(draft: Draft, but_uuid: str = "") -> dict[str, str]:
    """The domain whose XML has each PCI function."""
    domains = [domain for domain in draft.host.hypervisor.domains if domain.uuid != but_uuid]
    return {address: f"the VM '{one.name}'" for one in domains for facts in one.facts for address in facts.hostdevs}


def slice_holders(draft: Draft, but: Callable[[Slice], bool] = lambda _: False) -> dict[str, str]:
    """Who in the ledger has each PCI function: a slice's owner, or an emulated card that computes on it."""
    held = [(address, one) for address, one in draft.held_functions.items() if not but(one)]
    beneath = {card.engine.device: f"the card '{card.name}'" for card in draft.records(Card) if card.engine.device}
    return beneath | {address: f"the {describe(one.owner or key_of('slice', one.name))}" for address, one in held}


def cards_in(draft: Draft, facts: Facts) -> list[Card]:
    """What a domain should run beside: its accelerators, or if it has none, any other device of the host's."""
    names = [*facts.hostdevs, *(draft.host.topology.mdevs.get(uuid, "") for uuid in facts.mdevs)]
    cards = [card for card in map(draft.card, names) if card is not None]
    return [card for card in cards if card.listed] or cards


def unavailable_functions(draft: Draft) -> set[str]:
    withheld = (one.address for one in draft.host.topology.functions.values() if one.host_use or one.unreset)
    return {*domain_holders(draft), *slice_holders(draft), *withheld}


def free_on(draft: Draft, card: Card) -> Free:
    """On a real card, whatever others have made or hold counts too."""
    if not card.offers:
        return draft.free_on(card)
    grants = [granted.grant for granted in draft.slices_on(card)]
    seats, unavailable = {grant.seat for grant in grants}, unavailable_functions(draft)
    for offer in card.offers:
        others = [template for seat, template in offer.instances if seat not in seats]
        grants += [Grant(one.share, one.memory, offer.via, "", uses=dict(one.uses)) for one in others]
        held = unavailable.intersection(offer.vfs) - seats - set(dict(offer.instances))
        grants += [Grant(0, 0, offer.via, "", uses={"VFs": len(held)})]
    capacity = tuple({name: total for offer in card.offers for name, total in offer.capacity}.items())
    return functools.reduce(Free.less, grants, Free(WHOLE, None, capacity))


def obstacle(
    topology: Topology, card: Card, attachment: Attachment, holders: dict[str, str], beside: Collection[str]
) -> str:
    """Why a slice cannot be handed out like this, if it cannot. The functions `beside` it go to the same VM."""
    for address in filter(None, (card.address, *attachment.functions)):
        if address in holders:
            return f"{holders[address]} has {address}"
    for function in (topology.functions[address] for address in attachment.functions if address in topology.functions):
        if function.unreset:
            return function.unreset
        for other in topology.group_of(function) if attachment.kind == "pci" else ():
            if other.host_use:
                return f"it needs {other.address}, and {other.host_use}"
            if other.address not in attachment.functions and other.address not in beside:
                return (
                    f"it shares IOMMU group {function.iommu_group} with {other.address}, and a group can only be "
                    "handed over whole"
                )
        for held, holder in holders.items():
            if held == function.parent:
                return f"{holder} has its physical function, {held}"
            if held in topology.functions and topology.functions[held].parent == function.address:
                return f"{holder} has its virtual function {held}"
    return ""
