"""Where VMs go, and the XML that says so."""

from dataclasses import replace

import pytest

from tests.support import samples, sysfs_tree
from tests.support.imagined import after, built, domain_of, foreign, hostdev, pins, plan, with_domain
from tests.support.sysfs_tree import GIB, Tree
from vnpu.libvirt.domxml import facts, xml
from vnpu.types.errors import BadInput, DoesNotFit
from vnpu.types.settings import Settings
from vnpu.types.spec import DeviceMatch, SliceSpec

SERVER, KUNPENG = built(sysfs_tree.gpu_server), built(sysfs_tree.kunpeng)
GPU_0, GPU_1 = {"name": "a", "card": "03:00.0"}, {"name": "b", "card": "83:00.0"}


def placed(host=SERVER, vcpus=4, policy="dedicated", properties=None, **vm):
    return facts.of(domain_of(host, vcpus=vcpus, cpu_policy=policy, properties=properties, **vm))


def pinned(found):
    return [cpu for pin in found.pins.values() for cpu in pin]


def any_cards(count):
    return [{"name": f"s{number}", "via": "passthrough"} for number in range(count)]


def cards_of(found):
    return [address for address in found.hostdevs if address.endswith(".0")]


def settled(host, **settings):
    return replace(host, settings=Settings(**settings))


def test_vcpus_and_memory_go_on_the_cards_node_with_guest_cores_on_siblings():
    found = placed(slices=[GPU_1], image="/i")
    assert (pinned(found), found.threads, found.nodeset, found.has_topoext) == ([8, 24, 9, 25], 2, (1,), True)
    assert found.emulator == found.iothreads[1] == (*range(10, 16), *range(26, 32))


def test_a_host_without_smt_gives_one_thread_and_no_topoext():
    found = placed(KUNPENG, slices=[{"name": "a", "card": "81:00.0"}])
    assert (found.arch, found.threads, found.has_topoext, pinned(found)) == ("aarch64", 1, False, [48, 49, 50, 51])


def test_shared_vcpus_are_bound_to_the_cards_node_too():
    found = placed(policy="shared", slices=[GPU_1])
    assert (found.cpuset, found.nodeset) == (SERVER.topology.node[1].cpus, (1,))


def test_nodes_without_cpus_and_offline_cpus_are_never_used():
    power9 = samples.host("power9-6x-v100")
    for card in power9.found_cards:
        found = placed(power9, 16, slices=[{"name": "a", "card": card.address}])
        assert found.nodeset == (card.numa_node,) in ((0,), (8,))
        assert (sorted(pinned(found)), found.threads) == (list(power9.topology.node[card.numa_node].cpus), 4)
    with pytest.raises(DoesNotFit, match="2 nodes with CPUs, and 3 are needed"):
        placed(power9, 3, properties={"hw:numa_nodes": 3}, memory="3G")
    assert set(pinned(placed(samples.host("haswell-offline-cpu0-node0"), 8))) == set(range(5, 20, 2))


def test_cards_on_two_nodes_give_two_cells_each_with_an_expander_bus():
    domain = domain_of(SERVER, vcpus=8, memory="8G", cpu_policy="dedicated", slices=[GPU_0, GPU_1])
    found = facts.of(domain)
    assert [(cell.vcpus, cell.memory, cell.node) for cell in found.cells] == [
        ((0, 1, 2, 3), 4 * GIB, 0),
        ((4, 5, 6, 7), 4 * GIB, 1),
    ]
    assert dict(domain.find("cpu/topology").attrib) == {"sockets": "2", "cores": "2", "threads": "2"}
    assert domain.xpath("cpu/numa/cell[@id=0]/distances/sibling/@value") == ["10", "22"]
    for address, cell in (("0000:03:00.0", "0"), ("0000:83:00.0", "1")):
        port = domain.find(f"devices/controller[@index='{found.hostdevs[address][0]}']/address")
        assert domain.findtext(f"devices/controller[@index='{xml.integer(port, 'bus')}']/target/node") == cell


def test_several_cards_are_the_closest_together_and_all_or_none():
    xeon = samples.host("xeon-8x-nec-ve")
    taken = with_domain(xeon, foreign(devices=hostdev(0x1B)))
    assert cards_of(placed(taken, slices=any_cards(4))) == [f"0000:{bus:02x}:00.0" for bus in (0x3D, 0x3F, 0x40, 0x41)]
    with pytest.raises(DoesNotFit, match=r"(?s)the VM 'theirs' has 0000:1b:00\.0.*7 can serve its 8 slices"):
        placed(taken, slices=any_cards(8))


def test_cards_span_nodes_only_when_they_must():
    assert [len(placed(KUNPENG, 8, slices=any_cards(count)).cells) for count in (4, 5)] == [1, 2]


def test_a_vm_without_cards_keeps_off_their_nodes_and_spans_only_if_no_node_could_hold_it():
    assert placed(KUNPENG).nodeset == (1,)
    assert placed(KUNPENG, 40).nodeset in ((0, 1), (2, 3))


def test_what_others_have_pinned_or_own_stays_free():
    host = settled(with_domain(SERVER, foreign(body=pins(8, "9-10"))), reserved_cpus=(11, 27))
    host = after({"cards": [{"name": "npu0", "emulated": {"cpus": "12,28", "memory": "1G"}}]}, host)
    found = placed(host, 6, slices=[GPU_1])
    assert (pinned(found), found.emulator) == ([13, 29, 14, 30, 15, 31], (24, 25, 26))
    with pytest.raises(DoesNotFit) as refusal:
        placed(host, 10, slices=[GPU_1])
    assert "node 0: its card pci_0000_83_00_0 is on node 1" in str(refusal.value)
    assert "node 1: it has 9 free CPUs, and 10 dedicated vCPUs need 10 (the VM 'theirs' has 8-10;" in str(refusal.value)


def test_a_domain_that_only_floats_over_a_node_takes_nothing():
    assert placed(with_domain(SERVER, foreign(vcpus="<vcpu cpuset='8-15,24-31'>2</vcpu>")), 16, slices=[GPU_1])


def test_a_later_claim_moves_whatever_floats():
    host = after({"vms": [{"name": "floats", "slices": [GPU_1]}]}, SERVER)
    made = plan(
        {"vms": [{"name": "v", "vcpus": 14, "cpu_policy": "dedicated", "slices": [{"name": "c", "card": "84:00.0"}]}]},
        host,
    )
    assert [(item.key, item.record.placement.cells[0].pool) for item in made.update] == [("vm/floats", (15, 31))]


@pytest.mark.parametrize(
    ("vcpus", "policy", "cpus", "owned"),
    [
        (3, "prefer", [8, 24, 9], (8, 9, 24)),
        (2, "require", [8, 24], (8, 24)),
        (2, "isolate", [8, 9], (8, 9, 24, 25)),
    ],
)
def test_thread_policies(vcpus, policy, cpus, owned):
    found = placed(vcpus=vcpus, properties={"hw:cpu_thread_policy": policy}, slices=[GPU_1])
    assert (pinned(found), found.marked_cpus) == (cpus, owned)


def test_requiring_siblings_fails_without_smt():
    with pytest.raises(DoesNotFit, match="0 free CPUs that have a free sibling"):
        placed(KUNPENG, properties={"hw:cpu_thread_policy": "require"})


def test_emulator_policies():
    isolated = placed(properties={"hw:emulator_threads_policy": "isolate"}, slices=[GPU_1])
    assert len(isolated.emulator) == 1
    assert set(isolated.marked_cpus) == {*pinned(isolated), *isolated.emulator} != set(pinned(isolated))
    host = settled(SERVER, shared_cpus=(0, 16))
    assert placed(host, properties={"hw:emulator_threads_policy": "share"}, slices=[GPU_1]).emulator == (0, 16)
    with pytest.raises(DoesNotFit, match="none for the emulator"):
        placed(vcpus=16, properties={"hw:emulator_threads_policy": "isolate"})


@pytest.mark.parametrize("mask", ["2-3", "^0-1", "0-3,^0,^1"])
def test_mixed_pins_only_the_masked_vcpus(mask):
    found = placed(policy="mixed", properties={"hw:cpu_dedicated_mask": mask}, slices=[GPU_1])
    assert (found.pins[2], found.pins[3], found.pins[0]) == ((8,), (24,), (*range(9, 16), *range(25, 32)))


def test_a_count_of_nodes_gives_equal_cells_even_at_the_cost_of_siblings():
    found = placed(vcpus=6, properties={"hw:numa_nodes": 2}, memory="1026M")
    assert ([(len(cell.vcpus), cell.memory >> 20) for cell in found.cells], found.threads) == ([(3, 513)] * 2, 1)


def test_uneven_cells_go_where_each_fits():
    cells = {"hw:numa_cpus.0": "0-9,^1", "hw:numa_cpus.1": "1", "hw:numa_mem.0": 3072, "hw:numa_mem.1": 1024}
    host = settled(SERVER, reserved_cpus=tuple(range(8)))
    found = placed(host, 10, properties={"hw:numa_nodes": 2, **cells}, memory="4G")
    assert [(cell.node, cell.memory, len(cell.vcpus)) for cell in found.cells] == [(1, 3 * GIB, 9), (0, GIB, 1)]
    assert found.topology == 10


@pytest.mark.parametrize(
    ("size", "memory", "node", "page"),
    [
        ("1GB", "4G", 1, GIB),
        (2048, "2G", 0, 2 << 20),
        ("large", "4G", 1, GIB),
        ("any", "64G", 1, None),
        ("small", "1G", 1, None),
    ],
)
def test_page_sizes(size, memory, node, page):
    (cell,) = placed(policy="shared", properties={"hw:mem_page_size": size}, memory=memory).cells
    assert (cell.node, cell.page_size) == (node, page)


def test_huge_pages_are_counted_for_each_node_and_size():
    vm = {"memory": "24G", "properties": {"hw:mem_page_size": "1GB"}}
    with pytest.raises(DoesNotFit, match="node 0: it has 0 free huge pages of 1GiB, and 24 are needed"):
        placed(slices=[GPU_0], **vm)
    with pytest.raises(DoesNotFit, match="node 1: it has 8 free huge pages of 1GiB"):
        placed(after({"vms": [{"name": "first", **vm}]}, SERVER), **vm)


@pytest.mark.parametrize(
    ("policy", "beside", "unknown", "same_socket", "other_socket"),
    [("required", 1, 0, 0, 0), ("legacy", 1, 1, 0, 0), ("socket", 1, 0, 1, 0), ("preferred", 1, 1, 1, 1)],
)
def test_pci_affinity_policies(policy, beside, unknown, same_socket, other_socket):
    def fits(card_node):
        def make(root):
            Tree(root, nodes=4, cores=2, threads=1, sockets=2).device("0000:01:00.0", card_node)

        try:
            host = built(make, reserved_cpus=tuple(range(2, 8)))
            return placed(host, 2, properties={"hw:pci_numa_affinity_policy": policy}, slices=any_cards(1)).nodeset == (
                0,
            )
        except DoesNotFit:
            return False

    assert [fits(node) for node in (0, -1, 1, 2)] == [beside, unknown, same_socket, other_socket]


def test_aliases_and_resources_become_slices():
    nic = DeviceMatch(0x15B3, 0x101D)
    aliases = {"gpu": DeviceMatch(0x10DE, 0x2230), "pf": replace(nic, device_type="type-pf"), "nic": nic}
    host = settled(SERVER, aliases=aliases, resources={"VGPU": SliceSpec("", share=250)})
    assert cards_of(placed(host, properties={"pci_passthrough:alias": "gpu:2, pf:1"})) == [
        "0000:83:00.0",
        "0000:84:00.0",
        "0000:90:00.0",
    ]
    assert len(cards_of(placed(host, properties={"resources:CUSTOM_PCI_10DE_2230": 1}))) == 1
    with pytest.raises(DoesNotFit):
        placed(host, properties={"pci_passthrough:alias": "nic:1"})
    card = {"name": "npu0", "emulated": {"cpus": "15", "memory": "1G"}}
    made = plan({"cards": [card], "vms": [{"name": "v", "properties": {"resources:VGPU": 2}}]}, host)
    assert [(item.record.name, item.record.grant.share) for item in made.create if item.record.kind == "slice"] == [
        ("v-vgpu-0", 250),
        ("v-vgpu-1", 250),
    ]


@pytest.mark.parametrize(
    ("policy", "properties", "said"),
    [
        ("shared", {"hw:cpu_thread_policy": "isolate"}, "needs dedicated vCPUs"),
        ("shared", {"hw:emulator_threads_policy": "isolate"}, "needs dedicated vCPUs"),
        ("mixed", {}, "go together"),
        ("mixed", {"hw:cpu_dedicated_mask": "0-3"}, "but not all"),
        ("shared", {"hw:cpu_policy": "dedicated"}, "disagree"),
        ("shared", {"hw:numa_nodes": 3}, "do not divide evenly"),
        ("shared", {"hw:numa_nodes": 2, "hw:numa_cpus.0": "0-3"}, "for every node"),
        ("shared", {"hw:numa_nodes": 1, "hw:numa_cpus.0": "0-2", "hw:numa_mem.0": 1024}, "each of its vCPUs 0-3 once"),
        ("shared", {"hw:numa_nodes": 1, "hw:numa_cpus.0": "0-3", "hw:numa_mem.0": 512}, "adds up to 512 MB"),
        ("shared", {"hw:numa_cpus.1": "0"}, "hw:numa_cpus.0 is missing"),
        ("shared", {"hw:mem_page_size": "3MB"}, "not a page size"),
        ("shared", {"hw:numa_node": 1}, "Did you mean 'hw:numa_nodes'"),
        ("shared", {"pci_passthrough:alias": "gpu"}, "NAME:COUNT"),
        ("shared", {"pci_passthrough:alias": "gpu:1"}, "no PCI alias 'gpu'"),
        ("shared", {"resources:VGPU": 1}, "what one VGPU is"),
    ],
)
def test_properties_that_nova_refuses_are_refused(policy, properties, said):
    with pytest.raises(BadInput, match=said):
        placed(policy=policy, properties=properties)


@pytest.mark.parametrize(("strategy", "node"), [("pack", 1), ("spread", 0)])
def test_pack_or_spread(strategy, node):
    host = settled(SERVER, strategy=strategy, reserved_cpus=(8,))
    made = plan({"vms": [{"name": "v", "cpu_policy": "dedicated"}]}, host)
    assert made.create[0].record.placement.nodes == (node,)
    assert made.explanation[0] == f"The VM 'v' goes on node {node}:"
    assert (
        f"node {1 - node}: lost on free CPUs ({strategy}), with {15 + node} against {16 - node}" in made.explanation[1]
    )


def test_a_users_rule_scores_and_refuses(host):
    sysfs_tree.gpu_server(host.folder / "sys")
    (host.folder / "settings.yaml").write_text("rule: rule.py:judge")
    (host.folder / "rule.py").write_text(
        "def judge(candidate):\n"
        "    return 'it is on loan' if 'pci_0000_84_00_0' in candidate.cards else max(candidate.nodes, default=-1)\n"
    )
    options = "--sysfs-root", host.folder / "sys", "--settings", host.folder / "settings.yaml", "domxml", "--explain"
    done = host.run(*options, host.spec({"vms": [{"name": "v", "slices": any_cards(1)}]}))
    assert cards_of(facts.read(done.stdout)) == ["0000:83:00.0"]
    assert "node 0 with pci_0000_03_00_0: lost on your rule's score, with 0 against 1" in done.stderr
    refused = host.run(*options, host.spec({"vms": [{"name": "v", "slices": any_cards(4)}]}), status=4)
    assert "your rule says: it is on loan" in refused.stderr
    (host.folder / "rule.py").write_text("def judge(candidate): 1 / 0")
    assert "ZeroDivisionError" in host.run(*options, host.folder / "spec.yaml", status=2).stderr


def test_functions_of_one_card_share_a_slot_and_keep_their_numbers():
    ports = [{"name": f"p{function}", "card": f"90:00.{function}"} for function in (1, 0)]
    domain = domain_of(SERVER, slices=[GPU_1, {"name": "audio", "card": "83:00.1"}, *ports])
    places = [device.find("address") for device in domain.findall("devices/hostdev")]
    assert [(place.get("function"), place.get("multifunction")) for place in places] == [
        ("0x0", "on"),
        ("0x1", None),
    ] * 2
    buses = [place.get("bus") for place in places]
    assert buses[0] == buses[1] != buses[2] == buses[3]
    assert domain.find("devices/iommu") is None


def test_cards_that_differ_only_in_their_pci_domain_are_told_apart():
    def make(root):
        tree = Tree(root, nodes=1)
        for group, domain in enumerate(("0000", "0001", "10000")):
            tree.device(f"{domain}:89:00.0", 0, group=group)

    assert list(placed(built(make), slices=any_cards(3)).hostdevs) == ["0000:89:00.0", "0001:89:00.0", "10000:89:00.0"]


def test_a_stranger_in_the_iommu_group_or_the_console_is_refused_by_name():
    def make(root):
        sysfs_tree.gpu_server(root).device("0000:05:00.0", 0, "144d:a808", 0x010802, group=0)

    with pytest.raises(DoesNotFit, match=r"shares IOMMU group 0 with 0000:05:00\.0"):
        placed(built(make), slices=[GPU_0])
    assert "0000:05:00.0" in placed(built(make), slices=[GPU_0, {"name": "disk", "card": "05:00.0"}]).hostdevs
    with pytest.raises(BadInput, match="the host's console"):
        placed(slices=[{"name": "a", "card": "07:00.0"}])


@pytest.mark.parametrize(
    ("virt_type", "bits"), [("kvm", {"mode": "passthrough"}), ("qemu", {"mode": "emulate", "bits": "40"})]
)
def test_the_64_bit_window_covers_the_bars(virt_type, bits):
    domain = domain_of(SERVER, firmware="efi", virt_type=virt_type, slices=any_cards(4))
    assert facts.of(domain).window == xml.size(domain.find("devices/controller/pcihole64")) == 512 * GIB
    assert dict(domain.find("cpu/maxphysaddr").attrib) == bits


def test_the_topology_makes_the_maximum_and_only_enabled_vcpus_own_cpus():
    found = placed(max_vcpus=8, slices=[GPU_1], cpu_share=50)
    assert (found.topology, found.enabled, found.marked_cpus, found.quota) == (
        8,
        (0, 1, 2, 3),
        (8, 9, 24, 25),
        (50000, 100000),
    )


def test_text_stays_text():
    text = "<b>&amp;</b> $(id) '\"\n]]> é"
    assert domain_of(SERVER, description=text).findtext("description") == text
