"""The planner and the XML, on an imagined host."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from tests.support.imagined import HOST, after, plan, xml_of
from tests.support.machine import CHECKOUT, card_spec
from vnpu.host.spec_file import load_spec
from vnpu.model.errors import BadInput, DoesNotFit, VnpuError
from vnpu.model.host import Domain
from vnpu.model.spec import CardSpec, ContainerSpec, Image, SliceSpec, Spec, VmSpec
from vnpu.model.units import MIB

EXAMPLES = sorted((CHECKOUT / "domains").glob("*.yaml"))
CARD = CardSpec("npu0", (3,), 1024 * MIB)
A = SliceSpec("a", "npu0", share=500)
VM = VmSpec("v", image="/i", slices=(A,))


def inner(name, share, parent="a"):
    return ContainerSpec(name, Image("name", "app"), SliceSpec(name, parent=parent, share=share))


def running(host):
    vm = host.resources["vm/v"].record
    return replace(host, hypervisor=replace(host.hypervisor, domains=(Domain("v", vm.uuid, "running"),)))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_examples_give_their_xml_and_converge(example):
    spec = load_spec(example)
    assert xml_of(plan(spec)) == example.with_suffix(".xml").read_text()
    assert plan(spec, after(spec), prune=True).changes == []


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_xml_passes_libvirts_schema(example, arch):
    schema = etree.RelaxNG(file="/usr/share/libvirt/schemas/domain.rng")
    schema.assertValid(etree.fromstring(xml_of(plan(load_spec(example), replace(HOST, arch=arch)))))


def test_domxml_needs_no_daemon_and_writes_nothing(host):
    vm = {"name": "v", "vcpus": 3, "slices": [{"name": "a", "card": "npu0", "share": 10}]}
    spec = host.spec({"cards": [card_spec()], "vms": [vm]})
    domain = etree.fromstring(host.run("-c", "qemu+unix:///system?socket=/no/such", "domxml", spec).stdout)
    assert (domain.findtext("vcpu"), domain.find("devices/shmem/model").get("type")) == ("3", "ivshmem-doorbell")
    assert not host.layout.state.exists()


def test_shared_vcpus_float_over_what_nobody_owns_and_may_outnumber_it():
    vms = (VmSpec("floating", vcpus=8), VmSpec("pinned", vcpus=1, cpu_policy="dedicated"))
    host = after(Spec(cards=(CARD,), vms=vms))
    assert [host.resources[f"vm/{vm.name}"].record.cpus for vm in vms] == [(0, 1), (2,)]


def test_with_no_cpu_left_shared_vcpus_overlap_the_card_with_a_warning():
    made = plan(Spec(cards=(replace(CARD, cpus=HOST.cpus),), vms=(VmSpec("v"),)))
    assert made.create[1].record.cpus == HOST.cpus
    assert "overlaps" in made.warnings[0]


def test_a_later_card_warns_and_applying_again_moves_the_vm():
    host = after(Spec(vms=(VmSpec("v"),)))
    assert "Apply its spec again" in plan(Spec(cards=(CARD,)), host).warnings[0]
    assert plan(Spec(vms=(VmSpec("v"),)), after(Spec(cards=(CARD,)), host)).update[0].record.cpus == (0, 1, 2)


@pytest.mark.parametrize(
    ("vm", "error", "said"),
    [
        (VmSpec("v", vcpus=4, cpu_policy="dedicated"), DoesNotFit, "3 are free"),
        (VmSpec("v", memory=1 << 40), DoesNotFit, "host has 16GiB"),
        (replace(VM, containers=(inner("p", 600), inner("q", 500))), DoesNotFit, "slice 'a' has 40% and 205MiB free"),
        (replace(VM, containers=(inner("p", 100, "other"),)), BadInput, "one of the VM's slices: a"),
        (replace(VM, containers=(inner("p", 100), inner("p", 100))), BadInput, "same name"),
        (replace(VM, slices=(A, A)), BadInput, "twice"),
        (replace(VM, slices=(replace(A, via="sriov"),)), BadInput, "has no sriov"),
        (replace(VM, slices=(replace(A, via="passthrough"),)), BadInput, "whole card"),
    ],
)
def test_refusals(vm, error, said):
    with pytest.raises(error, match=said):
        plan(Spec(cards=(CARD,), vms=(vm,)))


def test_a_whole_card_is_not_given_beside_a_slice():
    host = after(Spec(cards=(CARD,), slices=(SliceSpec("small", "npu0", share=1),)))
    with pytest.raises(DoesNotFit, match=r"99\.9%"):
        plan(Spec(vms=(replace(VM, slices=(SliceSpec("all", "npu0", via="passthrough"),)),)), host)


def test_someone_elses_domain_is_refused():
    host = replace(HOST, hypervisor=replace(HOST.hypervisor, domains=(Domain("v", "theirs", "shut off"),)))
    with pytest.raises(BadInput, match="did not create"):
        plan(Spec(vms=(VmSpec("v"),)), host)


def test_a_running_vm_is_never_restarted():
    host = running(after(Spec(cards=(CARD,), vms=(VM,))))
    assert "next start" in plan(Spec(vms=(replace(VM, vcpus=2),)), host).warnings[0]
    with pytest.raises(VnpuError, match="vnpu shutdown v"):
        plan(Spec(vms=(replace(VM, slices=(A, replace(A, name="b"))),)), host)
    with pytest.raises(VnpuError, match="discard the disk"):
        plan(Spec(vms=(replace(VM, image="/other"),)), host)


def test_a_vm_loses_a_slice_only_by_pruning():
    host = after(Spec("mine", cards=(CARD,), vms=(VM,)))
    smaller = Spec("mine", cards=(CARD,), vms=(replace(VM, slices=()),))
    assert plan(smaller, host).changes == []
    assert [(verb, one.key) for verb, one in plan(smaller, host, prune=True).changes] == [
        ("update", "vm/v"),
        ("delete", "slice/a"),
    ]


def test_without_a_card_named_the_first_with_room_is_taken():
    host = after(Spec(cards=(CARD, CardSpec("npu1", (2,), 1024 * MIB)), slices=(A,)))
    assert plan(Spec(slices=(SliceSpec("b", share=600),)), host).create[0].record.card == "npu1"
    with pytest.raises(DoesNotFit, match="'npu0' has 50% and 512MiB free; 'npu1' has 40%"):
        plan(Spec(slices=(SliceSpec("b", share=600), SliceSpec("c", share=600))), host)


@given(st.lists(st.tuples(st.integers(1, 1000), st.integers(1, 1024)), max_size=8))
def test_a_slice_is_granted_exactly_when_it_fits(requests):
    host, share_left, memory_left = after(Spec(cards=(CARD,))), 1000, 1024
    for index, (share, memory) in enumerate(requests):
        spec = Spec(slices=(SliceSpec(f"s{index}", "npu0", share=share, memory=memory * MIB),))
        if share <= share_left and memory <= memory_left:
            host, share_left, memory_left = after(spec, host), share_left - share, memory_left - memory
        else:
            with pytest.raises(DoesNotFit):
                plan(spec, host)
