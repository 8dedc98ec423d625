"""Who has the host's CPUs and memory: the settings, emulated cards, and VMs, whoever made them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from vnpu.allocation.inventory import Inventory
from vnpu.types.domain import Domain, Facts
from vnpu.types.errors import DoesNotFit
from vnpu.types.placement import Cell
from vnpu.types.records import Card, Record, Vm, describe, key_of
from vnpu.types.topology import Node, Topology
from vnpu.types.units import format_cpus, format_size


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

    def __init__(self, inventory: Inventory, key: str = "", uuid: str = "") -> None:
        self._host, self._key = inventory.host, key
        self._cards = [card for card in inventory.records(Card) if key_of("card", card.name) != key]
        self._vms = [vm for vm in inventory.records(Vm) if key_of("vm", vm.name) != key]
        self._placed = {vm.uuid for vm in self._vms if vm.placement}
        self._domains = [domain for domain in self._host.hypervisor.domains if domain.uuid != uuid]
        self._own_domain = self._host.hypervisor.domain(uuid)
        self.dedicated = {cpu: owner for owner, cpus in self._cpu_claims() for cpu in cpus}
        self.owners = dict.fromkeys(self._host.settings.shared_cpus, "shared vCPUs (shared_cpus)") | self.dedicated
        self._memory, self._in_use = self._memory_claims()

    def free_cpus(self, among: Iterable[int]) -> list[int]:
        """Those that could be dedicated."""
        return [cpu for cpu in among if cpu not in self.owners]

    def pool(self, among: Iterable[int]) -> list[int]:
        """Those that shared vCPUs may run on."""
        shared = self._host.settings.shared_cpus
        return [cpu for cpu in among if cpu not in self.dedicated and (cpu in shared or not shared)]

    def free_vcpus(self, ratio: int) -> int:
        """How many more shared vCPUs fit, at so many for each CPU."""
        used = sum(map(shared_vcpus, self._vms))
        for now in (domain.facts[-1] for domain in self._domains if domain.uuid not in self._placed):
            used += max(len(now.enabled) - len(cpus_owned_by(now, self._host.topology)), 0)
        return max(len(self.pool(self._host.topology.cpus)) * ratio - used, 0)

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
            free = max(self._usable(node) - claimed, 0)
            return None if node.memory is None else min(free, free if self.host_memory is None else self.host_memory)
        for pool in node.huge_pages:
            if pool.size == page_size:
                # Pages in use that no running domain accounts for are someone else's, such as DPDK's.
                used = 0 if pool.free is None else (pool.total - pool.free) * pool.size
                return max(pool.total * pool.size - claimed - max(used - self._in_use[node.id, page_size], 0), 0)
        return 0

    @cached_property
    def host_memory(self) -> int | None:
        """The ordinary memory that is free on the host as a whole. A card or VM can always keep what it has."""
        topology = self._host.topology
        if topology.memory is None:
            return None
        usable = sum(self._usable(node) for node in topology.nodes if node.cpus) * self._host.settings.memory_ratio
        claimed = sum(memory for (_, page_size), memory in self._memory.items() if page_size is None)
        old, own = self._host.resources.get(self._key), _cells(self._own_domain, 0) if self._own_domain else ()
        held = max(host_memory_of(old.record) if old else 0, _ordinary(own))
        return max(int(usable) - claimed - sum(map(host_memory_of, self._cards)), held)

    def check_memory(self, needed: int) -> None:
        if self.host_memory is not None and needed > self.host_memory:
            raise DoesNotFit(
                f"The {describe(self._key)} asks for {format_size(needed)}, and the host has "
                f"{format_size(self.host_memory)} that no card or VM claims. Ask for less, or raise `memory_ratio` in "
                "the settings to overcommit."
            )

    def _usable(self, node: Node) -> int:
        huge = sum(pool.size * pool.total for pool in node.huge_pages)
        return max((node.memory or 0) - self._host.settings.reserved_memory - huge, 0)

    def _cpu_claims(self) -> Iterator[tuple[str, Iterable[int]]]:
        yield "the host (reserved_cpus)", self._host.settings.reserved_cpus
        for domain in self._domains:
            # One that the ledger has placed may still be running on the CPUs that it had before.
            for facts in domain.facts[1:] if domain.uuid in self._placed else domain.facts:
                yield f"the VM '{domain.name}'", cpus_owned_by(facts, self._host.topology)
        for vm in self._vms:
            yield f"the VM '{vm.name}'", vm.placement.owned if vm.placement else ()
        for card in self._cards:
            yield f"the card '{card.name}'", card.cpus

    def _memory_claims(self) -> tuple[Counter[tuple[int | None, int | None]], ...]:
        claimed, in_use = Counter[tuple[int | None, int | None]](), Counter[tuple[int | None, int | None]]()
        cells = [cell for vm in self._vms if vm.placement for cell in vm.placement.cells]
        for domain in (domain for domain in self._domains if domain.uuid not in self._placed):
            # Hosts collect domains that never run. While one is off, only memory of a particular kind is kept for it.
            cells += [cell for cell in _cells(domain, 0) if domain.running or cell.node is not None or cell.page_size]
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


def _ordinary(cells: Iterable[Cell]) -> int:
    return sum(cell.memory for cell in cells if not cell.page_size)


def host_memory_of(record: Record) -> int:
    """The ordinary memory that it claims. A card on a device has that device's."""
    if isinstance(record, Card):
        return 0 if record.device or record.platform else record.memory
    return _ordinary(record.placement.cells) if isinstance(record, Vm) and record.placement else 0


def shared_vcpus(vm: Vm) -> int:
    pins = vm.placement.pins if vm.placement else ()
    return max((vm.spec.vcpus or len(pins)) - sum(map(bool, pins)), 0) if pins else 0
