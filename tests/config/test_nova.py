"""Nova's aliases and flavor properties mean what they mean there."""

import pytest
from lxml import etree

from tests.support.rig import CARD, NVIDIA_TYPES, nvidia_mdev
from vnpu.types.errors import BadInput, DoesNotFit

SECOND = "0000:02:00.0"


def domain(rig, properties, **vm):
    spec = rig.spec(vms=[{"name": "vm", "vcpus": 4, "memory": "1GiB", "properties": properties} | vm])
    return etree.fromstring(rig.run("domxml", spec).encode())


def dedicated(root):
    return [int(pin.get("vcpu")) for pin in root.findall("cputune/vcpupin") if pin.get("cpuset").isdecimal()]


@pytest.mark.parametrize(
    "second", [{"vendor_id": "10de", "product_id": "20f1"}, {"resource_class": "CUSTOM_PCI_10DE_20F1"}]
)
def test_entries_of_one_alias_match_either_device(rig, second):
    rig.kernel.add(CARD, ids="10de:20b5"), rig.kernel.add(SECOND, ids="10de:20f1")
    rig.kernel.add("0000:03:00.0", ids="10de:2330")
    entries = [
        {"name": "a100", "vendor_id": "10de", "product_id": "20b5", "capability_type": "pci", "live_migratable": "no"},
        {"name": "a100"} | second,
    ]
    rig.settings(aliases=entries)
    assert sorted(domain(rig, {"pci_passthrough:alias": "a100:2"}).xpath("//hostdev/source/address/@bus")) == [
        "0x01",
        "0x02",
    ]
    with pytest.raises(DoesNotFit):
        domain(rig, {"pci_passthrough:alias": "a100:3"})
    rig.settings(aliases=[entries[0], entries[1] | {"device_type": "type-VF"}])
    with pytest.raises(BadInput, match="differ in device_type"):
        domain(rig, {})


@pytest.mark.parametrize(
    ("properties", "pinned"),
    [
        ({"resources:PCPU": 4, "resources:VCPU": 0}, [0, 1, 2, 3]),
        ({"resources:VCPU": 4}, []),
        ({"resources:PCPU": 2, "resources:VCPU": 2}, [2, 3]),
        ({"resources:PCPU": 2, "resources:VCPU": 2, "hw:numa_nodes": 2}, [1, 3]),
    ],
)
def test_counts_of_cpus_choose_the_policy(rig, properties, pinned):
    assert dedicated(domain(rig, properties)) == pinned


@pytest.mark.parametrize(
    ("properties", "said"),
    [({"resources:PCPU": 3}, "add up to 3"), ({"resources:PCPU": 4, "hw:cpu_policy": "shared"}, "either")],
)
def test_counts_that_nova_refuses_are_refused(rig, properties, said):
    with pytest.raises(BadInput, match=said):
        domain(rig, properties)


@pytest.mark.parametrize(("policy", "cards"), [("none", 1), ("isolate", 2)])
def test_numbered_groups_are_counted_and_can_be_kept_apart(rig, policy, cards):
    nvidia_mdev(rig)
    rig.kernel.add(SECOND, "nvidia", ids="10de:1eb8", kind=0x030200)
    rig.kernel.offer_mdevs(SECOND, NVIDIA_TYPES, {"memory": 16})
    rig.settings(resources={"VGPU": {"template": "T4-4Q"}})
    properties = {"resources1:VGPU": 1, "resources_b:VGPU": 1, "group_policy": policy}
    rig.run("apply", rig.spec(vms=[{"name": rig.domain().name(), "existing": True, "properties": properties}]))
    held = [row["card"] for row in rig.json("slice-list")]
    assert (len(held), len(set(held))) == (2, cards)
    rig.run("flavor-create", "f", *(f"--property={key}={value}" for key, value in properties.items()))
    assert rig.json("flavor-show", "f")["without_effect"] == []


def shape(root):
    return tuple(int(root.find("cpu/topology").get(level)) for level in ("sockets", "cores", "threads"))


@pytest.mark.parametrize(
    ("properties", "seen"),
    [
        ({}, (1, 8, 1)),
        ({"hw:cpu_sockets": 2, "hw:cpu_cores": 2, "hw:cpu_threads": 2}, (2, 2, 2)),
        ({"hw:cpu_sockets": 2}, (2, 4, 1)),
        ({"hw:cpu_threads": 4}, (2, 1, 4)),
        ({"hw:cpu_max_sockets": 3}, (2, 4, 1)),
        ({"hw:cpu_max_sockets": 1, "hw:cpu_max_cores": 4}, (1, 4, 2)),
        ({"hw:cpu_sockets": 3, "hw:cpu_cores": 2}, (4, 2, 1)),
        ({"hw:cpu_cores": 2, "hw:numa_nodes": 2}, (4, 2, 1)),
        ({"hw:cpu_sockets": 2, "hw:cpu_threads": 4, "hw:cpu_policy": "dedicated"}, (2, 2, 2)),
        ({"hw:cpu_threads": 1, "hw:cpu_max_sockets": 1, "hw:cpu_policy": "dedicated"}, (1, 8, 1)),
    ],
)
def test_the_guest_has_the_nearest_shape_within_the_limits(rig, properties, seen):
    assert shape(domain(rig, properties, vcpus=8)) == seen


def test_a_running_vm_gets_other_sockets_at_its_next_start_and_says_so(rig):
    for sockets in (2, 4):
        vm = {"name": "vm", "vcpus": 8, "memory": "1GiB", "properties": {"hw:cpu_sockets": sockets}}
        warnings = rig.json("apply", rig.spec(vms=[vm]))["warnings"]
        assert any("next start" in warning for warning in warnings) == (sockets == 4)
    seen = [shape(etree.fromstring(rig.run("dumpxml", "vm", *which).encode())) for which in ((), ("--inactive",))]
    assert seen == [(2, 4, 1), (4, 2, 1)]


@pytest.mark.parametrize(
    "properties", [{"hw:cpu_threads": 2}, {"resources:VCPU": 4}, {"trait:HW_CPU_HYPERTHREADING": "required"}]
)
def test_a_property_that_says_nothing_of_nodes_binds_no_memory(rig, properties):
    assert domain(rig, properties).find("numatune") is None
    assert domain(rig, properties | {"hw:numa_nodes": 1}).find("numatune") is not None


def test_a_shape_or_a_host_that_cannot_be_had_is_refused(rig):
    with pytest.raises(BadInput, match="Raise one"):
        domain(rig, {"hw:cpu_max_sockets": 1, "hw:cpu_max_cores": 3, "hw:cpu_max_threads": 1})
    with pytest.raises(BadInput, match="keeps its own sockets"):
        domain(rig, {"hw:cpu_sockets": 2}, name=rig.domain().name(), existing=True)
    with pytest.raises(DoesNotFit, match="several threads"):
        domain(rig, {"trait:HW_CPU_HYPERTHREADING": "forbidden"})
