"""Reading hosts: real captures, libvirt's descriptions, and made-up trees."""

import json

import pytest
from lxml import etree

from tests.support import samples, sysfs_tree
from tests.support.imagined import built, domain_of
from vnpu.libvirt.domxml import capabilities
from vnpu.linux.machine import find_layout
from vnpu.linux.sysfs import read_topology
from vnpu.manager import hardware_claim
from vnpu.types.errors import BadInput


@samples.each("hosts/*.tar.gz")
def test_a_real_host_reads_as_expected(host, sample):
    name = sample.name.removesuffix(".tar.gz")
    expected = json.loads(sample.with_name("expected.json").read_text())[name]
    found = host.json("--sysfs-root", samples.sysfs(name), "nodeinfo")
    assert (found["cpus"], found["cores"]) == (expected["online_cpus"], expected["smt_sibling_groups"])
    assert {number: node["cpus"] for number, node in found["nodes"].items()} == expected["numa_nodes"]
    assert {number: node["memory"] >> 10 for number, node in found["nodes"].items()} == expected["node_memtotal_kib"]
    assert [card["address"] for card in found["cards"]] == list(expected["accelerators"])
    for card, stated in zip(found["cards"], expected["accelerators"].values(), strict=True):
        assert [card["numa_node"]] == stated.get("numa_nodes_from_local_cpus", [max(stated["numa_node"] or 0, 0)])
        assert card["host_driver"] == stated["driver"]
    functions = samples.host(name).topology.functions
    assert len(functions) == expected["pci_function_count"]
    assert {f.address: str(f.iommu_group) for f in functions.values() if f.iommu_group is not None} == expected[
        "iommu_groups"
    ]
    assert {f.address: f.max_vfs for f in functions.values() if f.max_vfs} == {
        address: count for address, count in expected["sriov_totalvfs"].items() if count
    }


def test_details_of_the_real_hosts():
    xeon, kunpeng = (samples.host(name).topology for name in ("xeon-8x-nec-ve", "kunpeng920-128c-4n"))
    card = xeon.functions["0000:1b:00.0"]
    assert (card.bars64, len(card.path), card.path[0]) == ((64 << 30,), 4, "pci0000:17")
    assert [(cache.level, len(cache.cpus)) for cache in xeon.caches] == [(3, 16), (3, 16)]
    assert (kunpeng.arch, len(kunpeng.sockets), kunpeng.distance(0, 0)) == ("aarch64", 2, 10)
    assert kunpeng.distance(0, 1) < kunpeng.distance(0, 3)
    assert samples.host("haswell-offline-cpu0-node0").topology.distance(1, 1) == 10


def test_a_five_digit_pci_domain_is_its_own():
    functions = samples.host("vm-5digit-pci-domain").topology.functions
    assert {"10000:00:00.0", "0000:00:00.0"} <= set(functions)


@samples.each("capabilities/*.xml")
def test_libvirts_capabilities_read(sample):
    topology, root = capabilities.read_topology(sample.read_text()), etree.parse(sample)
    cells = {int(cell.get("id")): cell.findall("cpus/cpu") for cell in root.findall("host/topology/cells/cell")}
    assert {node.id: set(node.cpus) for node in topology.nodes} == {
        number: {int(cpu.get("id")) for cpu in cpus} for number, cpus in cells.items()
    }
    assert sorted(cpu for core in topology.cores for cpu in core) == sorted(topology.node_of)
    assert all(len(topology.nodes_of(core)) == 1 for core in topology.cores)


def test_libvirts_node_devices_read():
    devices = [path.read_text() for path in sorted(samples.path("nodedev").glob("*.xml"))]
    functions = capabilities.read_topology(samples.path("capabilities/intel-e5649.xml").read_text(), devices).functions
    tesla = functions["0000:06:00.0"]
    assert (tesla.is_accelerator, tesla.numa_node, tesla.iommu_group, len(tesla.path)) == (True, 0, 33, 4)
    assert functions["0000:05:10.7"].parent == "0000:05:00.1"
    assert functions["0000:00:1c.0"].is_bridge


def test_nodeinfo_draws_the_tree_with_what_is_claimed(host):
    sysfs_tree.gpu_server(host.folder / "sys")
    (host.folder / "settings.yaml").write_text("reserved_cpus: 0,16")
    options = "--sysfs-root", host.folder / "sys", "--settings", host.folder / "settings.yaml"
    host.run(*options, "slice-create", "gpu", "--card", "83:00.0", "--share", "100")
    drawn = host.run(*options, "nodeinfo").stdout
    for line in (
        "node 0: CPUs 0-7,16-23 (14 free), 128GiB (126GiB unclaimed)",
        "distances: 22 to 0, 10 to 1",
        "siblings: [0,16] [1,17]",
        "L3 of 32MiB: [8-15,24-31]",
        "huge pages of 1GiB: 32 (32 free)",
        "CPUs 0,16: claimed by the host",
        "card 0000:83:00.0: 10de:2230, IOMMU group 2, held by the slice 'gpu'",
        "card 0000:84:00.0: 10de:2230, IOMMU group 3, 100% free",
    ):
        assert line in drawn
    assert "0000:07:00.0" not in drawn
    host.run(*options, "slice-delete", "gpu")
    hardware_claim.pointer_of(find_layout(host.layout.state, host.folder / "sys")).unlink()


def test_an_unknown_node_is_the_only_node_or_stays_unknown():
    for nodes, expected in ((1, 0), (2, None)):
        host = built(lambda root, nodes=nodes: sysfs_tree.Tree(root, nodes).device("0000:01:00.0", -1))
        assert host.found_cards[0].numa_node == expected
        domain = domain_of(host, cpu_policy="dedicated", slices=[{"name": "a", "card": "01:00.0"}])
        assert domain.find("numatune/memory").get("nodeset") == "0"


def test_a_kernel_without_numa_is_one_node_and_binds_nothing(tmp_path):
    (tmp_path / "devices/system/cpu").mkdir(parents=True)
    with pytest.raises(BadInput, match="shows no CPUs"):
        read_topology(tmp_path)
    host = built(lambda root: sysfs_tree.Tree(root, nodes=0, sockets=1).write("devices/system/cpu", online="0-1"))
    assert [node.cpus for node in host.topology.nodes] == [(0, 1)]
    assert domain_of(host, cpu_policy="dedicated").find("numatune") is None
