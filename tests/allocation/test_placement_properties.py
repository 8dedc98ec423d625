"""The planner on generated hosts, set against a brute-force search that shares no code with it."""

import itertools
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree

from tests.support.imagined import SCHEMA, carried_out, host_of, plan
from vnpu.libvirt.domxml import facts
from vnpu.types.errors import DoesNotFit
from vnpu.types.spec import SliceSpec, Spec, Tuning, VmSpec
from vnpu.types.topology import Node, PciFunction, Topology

GIB = 1 << 30


@st.composite
def hosts(draw):
    """Sparse node ids, shuffled CPU numbers, hybrid cores, and nodes with no CPUs."""
    shapes = draw(st.lists(st.lists(st.integers(1, 2), max_size=4), min_size=1, max_size=3).filter(any))
    numbers = iter(draw(st.permutations(range(sum(map(sum, shapes))))))
    cores = [[tuple(sorted(itertools.islice(numbers, width))) for width in shape] for shape in shapes]
    nodes = tuple(
        Node(3 * place, tuple(sorted(itertools.chain(*own))), draw(st.integers(2, 8)) * GIB)
        for place, own in enumerate(cores)
    )
    homes = draw(st.lists(st.sampled_from([node.id for node in nodes if node.cpus]), max_size=4))
    cards = [PciFunction(f"0000:{bus:02x}:00.0", 0x120000, numa_node=home) for bus, home in enumerate(homes, 1)]
    topology = Topology(
        "x86_64", tuple(sorted(itertools.chain(*cores))), nodes, functions={c.address: c for c in cards}
    )
    reserved = draw(st.sets(st.sampled_from(topology.cpus), max_size=min(2, len(topology.cpus) - 1)))
    return host_of(topology, reserved_cpus=tuple(reserved), strategy=draw(st.sampled_from(["pack", "spread"])))


@st.composite
def vms(draw, name="v"):
    cells = draw(st.integers(1, 2))
    tuning = Tuning(
        numa_nodes=cells,
        thread_policy=draw(st.sampled_from(["prefer", "isolate", "require"])),
        emulator_policy=draw(st.sampled_from([None, "isolate"])),
    )
    slices = tuple(SliceSpec(f"{name}{n}", via="passthrough") for n in range(draw(st.integers(0, 2))))
    size = {"vcpus": cells * draw(st.integers(1, 4)), "memory": cells * draw(st.integers(1, 3)) * GIB}
    return VmSpec(name, cpu_policy="dedicated", tuning=tuning, slices=slices, **size)


def brute_force_fits(host, vm, taken_cpus, taken_cards, taken_memory):
    topology, cells, policy = host.topology, vm.tuning.numa_nodes, vm.tuning.thread_policy

    def cell_fits(node, with_emulator):
        free = set(node.cpus) - taken_cpus
        for pins in itertools.combinations(free, vm.vcpus // cells):
            cores = [set(topology.core_of[cpu]) for cpu in pins]
            used = set().union(*cores) if policy == "isolate" else set(pins)
            isolated = used <= free and len(used) == sum(map(len, cores))
            allowed = {"prefer": True, "isolate": isolated, "require": all(len(core & free) > 1 for core in cores)}
            if allowed[policy] and (free - used or not with_emulator):
                return node.memory - taken_memory[node.id] >= vm.memory // cells
        return False

    return any(
        all(cell_fits(node, place == 0 and vm.tuning.emulator_policy) for place, node in enumerate(nodes))
        and len(vm.slices)
        <= sum(
            f.numa_node in [n.id for n in nodes] for f in topology.functions.values() if f.address not in taken_cards
        )
        for nodes in itertools.permutations(topology.nodes, cells)
    )


@settings(max_examples=max(settings().max_examples, 150))
@given(hosts(), st.tuples(vms("a"), vms("b"), vms("c")))
def test_a_vm_is_placed_exactly_when_it_fits_and_nothing_is_given_twice(host, wanted):
    topology = host.topology
    cpus, cards, memory = set(host.settings.reserved_cpus), set(), Counter()
    for vm in wanted:
        fits = brute_force_fits(host, vm, cpus, cards, memory)
        try:
            made = plan(Spec(vms=(vm,)), host)
        except DoesNotFit:
            assert not fits
            continue
        assert fits
        host = carried_out(made, host)
        text = host.hypervisor.domain(vm.name).xml
        SCHEMA.assertValid(etree.fromstring(text))
        found = facts.read(text)
        pins = [cpu for (cpu,) in found.pins.values()]
        assert len(set(pins)) == vm.vcpus == found.topology
        assert set(pins) <= set(found.marked_cpus)
        assert not cpus & set(found.marked_cpus) and not cards & set(found.hostdevs)
        assert len(found.hostdevs) == len(vm.slices)
        assert {topology.functions[address].numa_node for address in found.hostdevs} <= set(found.nodeset)
        for cell in found.cells:
            assert len(cell.vcpus) == vm.vcpus // vm.tuning.numa_nodes
            assert {topology.node_of[pins[vcpu]] for vcpu in cell.vcpus} == {cell.node}
            memory[cell.node] += cell.memory
        for first in range(0, vm.vcpus, found.threads):
            assert len({topology.core_of[cpu] for cpu in pins[first : first + found.threads]}) == 1
        cpus |= set(found.marked_cpus)
        cards |= set(found.hostdevs)
        for domain in host.hypervisor.domains:
            assert not set(domain.facts[0].emulator) & cpus - set(domain.facts[0].marked_cpus)
        assert plan(Spec(vms=(vm,)), host).changes == []
