"""The planner and the XML, on an imagined host."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from tests.support import examples
from tests.support.examples import EXAMPLES
from tests.support.imagined import HOST, SCHEMA, after, foreign, plan, with_domain, xml_of
from tests.support.machine import card_spec
from vnpu.config.spec_file import load_spec
from vnpu.types.errors import BadInput, DoesNotFit, VnpuError
from vnpu.types.spec import CardSpec, ContainerSpec, Image, SliceSpec, Spec, VmSpec
from vnpu.types.units import MIB

CARD = CardSpec("npu0", (3,), 1024 * MIB)
A = SliceSpec("a", "npu0", share=500)
VM = VmSpec("v", image="/i", slices=(A,))


def inner(name, share, parent="a"):
    return ContainerSpec(name, Image("name", "app"), SliceSpec(name, parent=parent, share=share))


def running(host):
    return with_domain(host, host.hypervisor.domain("v").xml, running=True)


def floats_over(resource):
    return resource.record.placement.cells[0].pool


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_examples_give_their_xml_and_converge(example):
    spec, host = load_spec(example), examples.host_for(example)
    assert xml_of(plan(spec, host)) == example.with_suffix(".xml").read_text()
    assert plan(spec, after(spec, host), prune=True).changes == []


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_xml_passes_libvirts_schema(example, arch):
    spec = load_spec(example)
    spec = replace(spec, vms=(replace(spec.vms[0], arch=arch, max_vcpus=None),))
    SCHEMA.assertValid(etree.fromstring(xml_of(plan(spec, examples.host_for(example)))))


def test_domxml_needs_no_daemon_and_writes_nothing(host):
    vm = {"name": "v", "vcpus": 3, "slices": [{"name": "a", "card": "npu0", "share": 10}]}
    spec = host.spec({"cards": [card_spec()], "vms": [vm]})
    domain = etree.fromstring(host.run("-c", "qemu+unix:///system?socket=/no/such", "domxml", spec).stdout)
    assert (domain.findtext("vcpu"), domain.find("devices/shmem/model").get("type")) == ("3", "ivshmem-doorbell")
    assert not host.layout.state.exists()


def test_shared_vcpus_float_over_what_nobody_owns_and_may_outnumber_it():
    vms = (VmSpec("floating", vcpus=8), VmSpec("pinned", vcpus=1, cpu_policy="dedicated"))
    host = after(Spec(cards=(CARD,), vms=vms))
    assert (floats_over(host.resources["vm/floating"]), host.resources["vm/pinned"].record.placement.owned) == (
        (0, 2),
        {1},
    )


def test_with_no_cpu_left_shared_vcpus_overlap_the_card_with_a_warning():
    made = plan(Spec(cards=(replace(CARD, cpus=HOST.topology.cpus),), vms=(VmSpec("v"),)))
    assert floats_over(made.create[1]) == HOST.topology.cpus
    assert "overlaps" in made.warnings[0]


def test_a_later_card_moves_the_vm_or_without_libvirt_warns():
    host = after(Spec(vms=(VmSpec("v"),)))
    assert floats_over(plan(Spec(cards=(CARD,)), host).update[0]) == (0, 1, 2)
    unasked = replace(host, hypervisor=HOST.hypervisor)
    assert "Apply its spec again" in plan(Spec(cards=(CARD,)), unasked).warnings[0]
    assert floats_over(plan(Spec(vms=(VmSpec("v"),)), after(Spec(cards=(CARD,)), unasked)).update[0]) == (0, 1, 2)


@pytest.mark.parametrize(
    ("vm", "error", "said"),
    [
        (VmSpec("v", vcpus=4, cpu_policy="dedicated"), DoesNotFit, "it has 3 free CPUs"),
        (VmSpec("v", memory=1 << 40), DoesNotFit, "host has 15GiB"),
        (replace(VM, containers=(inner("p", 600), inner("q", 500))), DoesNotFit, "slice 'a' has 40% and 205MiB free"),
        (replace(VM, containers=(inner("p", 100, "other"),)), BadInput, "one of the VM's slices: a"),
        (replace(VM, containers=(inner("p", 100), inner("p", 100))), BadInput, "twice"),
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
    host = with_domain(HOST, foreign("v"))
    with pytest.raises(BadInput, match="did not create"):
        plan(Spec(vms=(VmSpec("v"),)), host)


def test_a_running_vm_is_never_restarted():
    host = running(after(Spec(cards=(CARD,), vms=(VM,))))
    assert "next start" in plan(Spec(vms=(replace(VM, vcpus=2),)), host).warnings[0]
    with pytest.raises(VnpuError, match="vnpu shutdown v"):
        plan(Spec(vms=(replace(VM, containers=(inner("p", 100),)),)), host)
    with pytest.raises(VnpuError, match="keeps its disk"):
        plan(Spec(vms=(replace(VM, image=None),)), host)


def test_a_vm_loses_a_slice_only_by_pruning():
    host = after(Spec("mine", cards=(CARD,), vms=(VM,)))
    smaller = Spec("mine", cards=(CARD,), vms=(replace(VM, slices=()),))
    assert plan(smaller, host).changes == []
    assert [(verb, item.key) for verb, item in plan(smaller, host, prune=True).changes] == [
        ("update", "vm/v"),
        ("delete", "slice/a"),
    ]


def test_without_a_card_named_one_with_room_is_taken():
    host = after(Spec(cards=(CARD, CardSpec("npu1", (2,), 1024 * MIB)), slices=(A,)))
    assert plan(Spec(slices=(SliceSpec("b", share=600),)), host).create[0].record.card == "npu1"
    with pytest.raises(DoesNotFit, match=r"(?s)npu0: it has 50% and 512MiB free.*npu1: it has 40%"):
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
