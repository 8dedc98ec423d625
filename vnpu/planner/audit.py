"""Judging any domain against the host."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from vnpu.allocation import claims, devices
from vnpu.allocation.claims import Claims
from vnpu.allocation.inventory import Inventory
from vnpu.libvirt.domxml.tuning import window_for
from vnpu.types.domain import Domain, Facts
from vnpu.types.records import Slice, Vm, key_of
from vnpu.types.reports import Finding
from vnpu.types.units import ceil_div, format_cpus, format_size

STALE = "stale-slice"
FATAL = ("guest-iommu",)
_VFIO_MARGIN = 1 << 30  # What libvirt adds to a VFIO guest's locked memory, for its devices' own.


def of_domain(inventory: Inventory, domain: Domain) -> list[Finding]:
    """As it is defined, and the pins that it runs with where those differ."""
    name = next((vm.name for vm in inventory.records(Vm) if vm.uuid == domain.uuid), "")
    audits = [_Audit(inventory, name, domain.uuid, facts) for facts in domain.facts]
    findings = [*audits[0].cpus(), *audits[0].memory(), *audits[0].devices(), *audits[0].neighbours()]
    live = [finding for audit in audits[1:] for finding in audit.cpus() if finding not in findings]
    findings += stale_slices(inventory, domain)
    return [*findings, *(replace(finding, problem=f"As it runs now: {finding.problem}") for finding in live)]


def stale_slices(inventory: Inventory, domain: Domain) -> list[Finding]:
    """A copy of a domain, or one that was defined again from an old file, names slices that are not its own."""
    owner = next((key_of("vm", vm.name) for vm in inventory.records(Vm) if vm.uuid == domain.uuid), None)
    now, slices = domain.facts[0], {granted.name: granted for granted in inventory.records(Slice)}
    ports = [PurePath(path).parent for path in now.sockets]
    names = {port.name for port in ports if port == inventory.host.layout.port_folder(port.name)}
    held = {*now.hostdevs, *now.mdevs}
    names |= {
        name for name, granted in slices.items() if held & {granted.attachment.path, *granted.attachment.functions}
    }
    fix = "`vnpu check --fix` takes it out." if now.is_marked else "Remove that device with `virsh edit`."
    return [
        Finding(STALE, f"It has the device of the slice '{name}', which is not its own.", fix, now.is_marked)
        for name in sorted(names)
        if owner is None or name not in slices or slices[name].owner != owner
    ]


def of_edit(inventory: Inventory, vm: Vm, now: Facts) -> list[Finding]:
    """What the user should hear of when vnpu gives a domain a slice."""
    audit = _Audit(inventory, vm.name, vm.uuid, now)
    if not inventory.slices_of(key_of("vm", vm.name)):
        return []
    findings = [*audit.devices(), *(audit.cpus() if vm.placement is None else ())]
    return [finding for finding in findings if finding.check in ("guest-iommu", "memlock", "far-vcpus")]


class _Audit:
    def __init__(self, inventory: Inventory, name: str, uuid: str, facts: Facts) -> None:
        self._inventory, self._uuid, self._facts, self._topology = inventory, uuid, facts, inventory.host.topology
        self._claims = Claims(inventory, key_of("vm", name), uuid)
        self._pins = {vcpu: facts.cpus_of(vcpu) or self._topology.cpus for vcpu in facts.enabled}
        self._nodes = self._topology.nodes_of(frozenset().union(*self._pins.values()))
        self._owned = claims.cpus_owned_by(facts, self._topology)
        self._functions = [
            self._topology.functions[hostdev] for hostdev in facts.hostdevs if hostdev in self._topology.functions
        ]
        cards = [inventory.card(granted.card) for granted in inventory.slices_of(key_of("vm", name))]
        cards += devices.cards_in(inventory, facts)
        self._cards = {c.address or c.name: c.numa_node for c in cards if c and c.numa_node is not None}

    def cpus(self) -> Iterator[Finding]:
        facts, topology = self._facts, self._topology
        others = [pin or facts.cpuset or topology.cpus for pin in (facts.emulator, *facts.iothreads.values())]
        threads = [*self._pins.values(), *others]
        reach = set().union(*threads)
        if offline := reach.difference(topology.cpus):
            yield Finding("offline-cpus", f"It is pinned to CPUs that are not online: {format_cpus(offline)}.")
        for card, node in self._cards.items():
            strays = self._nodes - set(self._cards.values()) if len(facts.cells) == 1 else frozenset()
            if node not in self._nodes or strays:
                where = format_cpus(self._nodes) or "none"
                yield Finding("far-vcpus", f"Its card {card} is on node {node}, and its vCPUs run on node {where}.")
        for owner, cpus in self._claims.by_owner(sorted(reach)).items():
            if pinned := self._owned.intersection(cpus):
                yield Finding("overlapping-pins", f"It is pinned to CPU {format_cpus(pinned)}, which {owner} has.")
            if cpus[0] in self._claims.dedicated and (floating := set(cpus) - self._owned):
                yield Finding("unpinned", f"It can run on CPU {format_cpus(floating)}, which {owner} has.")
        sharers = defaultdict(list)
        for vcpu, pin in self._pins.items():
            sharers[pin].append(vcpu)
        for pin, vcpus in sharers.items():
            if len(pin) == 1 and len(vcpus) > 1 and pin[0] in self._owned:
                yield Finding("overlapping-pins", f"Its vCPUs {format_cpus(vcpus)} are all pinned to CPU {pin[0]}.")
        yield from self._siblings()

    def _siblings(self) -> Iterator[Finding]:
        threads, core_of = self._facts.threads or 1, self._topology.core_of
        for first in range(0, self._facts.max_vcpus, threads) if threads > 1 else ():
            cpus = {cpu for vcpu in range(first, first + threads) for cpu in self._facts.pins.get(vcpu, ())}
            if cpus <= self._owned and len({core_of[cpu] for cpu in cpus if cpu in core_of}) > 1:
                yield Finding(
                    "split-siblings",
                    f"Its vCPUs {first}-{first + threads - 1} are one core to the guest, and run on CPUs "
                    f"{format_cpus(cpus)}, which are not siblings.",
                )
        siblings = {sibling for cpu in self._owned for sibling in core_of.get(cpu, ())} - self._owned
        for owner, theirs in self._claims.by_owner(sorted(siblings)).items():
            yield Finding("split-siblings", f"It shares cores with {owner}, which has CPU {format_cpus(theirs)}.")
        lacks_topoext = self._facts.takes_features and not self._facts.has_topoext
        if threads > 1 and self._topology.is_amd and self._facts.pins and lacks_topoext:
            yield Finding("topoext", "It lacks the CPU feature topoext, so on AMD its guest sees no threads.")

    def memory(self) -> Iterator[Finding]:
        facts, topology = self._facts, self._topology
        if facts.topology not in (None, facts.max_vcpus):
            problem = f"Its topology makes {facts.topology} vCPUs, and its maximum is {facts.max_vcpus}."
            yield unmendable("topology", problem, "Make them equal with `virsh edit`.")
        homes = {node.id for node in topology.nodes if node.cpus}
        is_bound_within = self._nodes >= set(facts.nodeset or homes)
        if self._nodes and self._nodes != homes and not facts.is_auto and not is_bound_within:
            bound = f"comes from node {format_cpus(facts.nodeset)}" if facts.nodeset else "is not bound to it"
            yield Finding("far-memory", f"Its vCPUs run on node {format_cpus(self._nodes)}, and its memory {bound}.")
        yield from self._huge_pages()

    def _huge_pages(self) -> Iterator[Finding]:
        facts, topology = self._facts, self._topology
        needs: dict[tuple[tuple[int, ...], int], int] = defaultdict(int)
        for cell in facts.cells:
            if cell.page_size:
                nodes = (cell.node,) if cell.node is not None else facts.nodeset or tuple(topology.node)
                needs[nodes, cell.page_size] += cell.memory
        for (nodes, size), memory in needs.items():
            free = sum(self._claims.free_memory(topology.node[n], size) or 0 for n in nodes if n in topology.node)
            if free < memory:
                yield unmendable(
                    "huge-pages",
                    f"It needs {ceil_div(memory, size)} huge pages of {format_size(size)} on node "
                    f"{format_cpus(nodes)}, and {free // size} are free.",
                    f"Raise /sys/devices/system/node/node{nodes[0]}/hugepages/hugepages-{size >> 10}kB/nr_hugepages.",
                )

    def devices(self) -> Iterator[Finding]:
        facts, others = self._facts, devices.domain_holders(self._inventory, self._uuid)
        for address in facts.hostdevs:
            if address not in self._topology.functions:
                yield unmendable("missing-device", f"The host has no device {address}.", "Remove it with `virsh edit`.")
            elif address in others:
                yield unmendable(
                    "shared-device", f"{address} is also in {others[address]}.", "Only one can run at a time."
                )
        groups = {f.iommu_group: self._topology.group_of(f) for f in self._functions if f.iommu_group is not None}
        for group, members in groups.items():
            if missing := [member.address for member in members if member.address not in facts.hostdevs]:
                problem = f"It has part of IOMMU group {group}, and lacks {', '.join(missing)}."
                yield unmendable("iommu-group", problem, "Give it those too, or move the card to another slot.")
            elif facts.has_iommu and len(members) > 1:
                yield unmendable(
                    "guest-iommu",
                    f"Its <iommu> gives each device an address space, and {' and '.join(m.address for m in members)} "
                    f"must share one, being IOMMU group {group}.",
                    "Remove the guest's IOMMU, or choose a card that has a group to itself.",
                )
        yield from self._split_cards()
        yield from self._limits()

    def _split_cards(self) -> Iterator[Finding]:
        facts = self._facts
        slots: dict[str, dict[str, object]] = defaultdict(dict)
        for function in self._functions:
            card = function.address if function.parent else function.slot
            slots[card][function.address] = facts.hostdevs[function.address]
        for places in slots.values():
            if len(places) > 1 and (len(set(places.values())) > 1 or None in places.values()):
                problem = f"{' and '.join(places)} are one card, and are not in one slot of the guest."
                yield unmendable(
                    "split-card", problem, "Give them one bus and slot, with multifunction='on' on function 0."
                )

    def _limits(self) -> Iterator[Finding]:
        facts, count = self._facts, len(self._facts.hostdevs) + len(self._facts.mdevs)
        # Behind a guest IOMMU, each device pins all of the guest's memory for itself.
        locked = facts.memory * (count if facts.has_iommu else 1) + _VFIO_MARGIN
        if count and facts.hard_limit is not None and facts.hard_limit < locked:
            problem = (
                f"Its memtune hard_limit is {format_size(facts.hard_limit)}, and VFIO locks {format_size(locked)}."
            )
            yield unmendable("memlock", problem, "Raise the limit with `virsh memtune`, or remove it.")
        window = window_for(tuple(bar for function in self._functions for bar in function.bars64))
        if facts.window is not None and facts.window < window:
            sizes = format_size(facts.window), format_size(window)
            yield Finding("pci-window", f"Its firmware's 64-bit window is {sizes[0]}, and its cards need {sizes[1]}.")

    def neighbours(self) -> Iterator[Finding]:
        for other in self._inventory.host.hypervisor.domains:
            if other.uuid != self._uuid and other.facts:
                now = other.facts[-1]
                reach = {cpu for vcpu in now.enabled for cpu in now.cpus_of(vcpu) or self._topology.cpus}
                if cpus := (reach - claims.cpus_owned_by(now, self._topology)) & self._owned:
                    problem = f"The VM '{other.name}' is not pinned, and can run on its CPU {format_cpus(cpus)}."
                    yield unmendable("unpinned-neighbour", problem, f"Run `vnpu check --fix '{other.name}'`.")


def unmendable(check: str, problem: str, fix: str) -> Finding:
    return Finding(check, problem, fix, mendable=False)
