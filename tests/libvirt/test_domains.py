"""vnpu's XML and edits against real libvirt. Domains here are defined, or started with nothing to boot."""

import contextlib
import itertools
import os
from dataclasses import replace

import libvirt
import pytest
from lxml import etree

from tests.support import crash_matrix, examples, samples, sysfs_tree
from tests.support.imagined import built, foreign, pins, plan, with_domain, xml_of
from tests.support.machine import CARD_CPU, affinities
from vnpu.config.spec_file import load_spec
from vnpu.libvirt import domains, plugging
from vnpu.libvirt.domxml import edit, facts
from vnpu.linux.machine import default_uri
from vnpu.manager import Manager, vm_tuning
from vnpu.planner import vm_changes
from vnpu.types.domain import DomainConfig
from vnpu.types.errors import DoesNotFit, VnpuError

pytestmark = pytest.mark.vm
VM = f"vnpu test's {os.getpid()}"
SERVER = built(sysfs_tree.gpu_server)
OTHER_CPU = min(os.sched_getaffinity(0))
PASSWORD = "<graphics type='vnc' passwd='secret'><listen type='none'/></graphics>"
SECRETS = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE


@pytest.fixture(scope="module")
def host(shared_host):
    shared_host.card(a=(25, "128MiB"), b=(25, "128MiB"))
    return shared_host


@contextlib.contextmanager
def defined(text):
    domain = domains.connection(default_uri()).defineXML(text)
    domain.connect().defineXML(domain.XMLDesc(SECRETS))  # libvirt sorts the controllers that it added.
    try:
        yield domain
    finally:
        if domain.isActive():
            domain.destroy()
        domain.undefineFlags(libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM)


def slice_row(host, name="a"):
    row = host.json("slice-info", name)
    return row["owner"], row["state"], row["topology"]["attachment"]


def as_ours(text):
    """A sample under a name of the test's own, for the emulator that this machine has."""
    root = etree.fromstring(text)
    root.set("type", "qemu")
    root.find("name").text = VM
    etree.strip_elements(root, "uuid", "emulator", "loader", "nvram")
    return etree.tostring(root, encoding="unicode")


def sample_in_libvirt(stack, sample):
    try:
        return stack.enter_context(defined(as_ours(sample.read_text())))
    except libvirt.libvirtError as error:
        pytest.skip(f"this libvirt refuses the sample itself: {error}")


def assert_same(text, original):
    """Where libvirt put a new root port in a slot with another, it marked that one as multifunction."""
    assert text.replace(" multifunction='on'", "") == original.replace(" multifunction='on'", "")


@pytest.mark.parametrize("example", examples.EXAMPLES, ids=lambda path: path.stem)
def test_libvirt_defines_each_example_and_keeps_its_meaning(example):
    spec = load_spec(example)
    spec = replace(spec, vms=(replace(spec.vms[0], name=f"vnpu-test-{os.getpid()}", virt_type="qemu"),))
    text = xml_of(plan(spec, examples.host_for(example)))
    with defined(text) as domain:
        filled_in = {"window": None, "emulator_path": None}  # libvirt adds these where the XML leaves them out.
        assert replace(facts.read(domain.XMLDesc()), **filled_in) == replace(facts.read(text), **filled_in)


@samples.each("domains/*.xml")
def test_libvirt_takes_each_edit_and_gives_the_original_back(host, sample):
    with contextlib.ExitStack() as stack:
        domain = sample_in_libvirt(stack, sample)
        original, manager = domain.XMLDesc(SECRETS), Manager(host.layout, default_uri())
        stack.callback(manager.ledger.close)
        vm_tuning.attach(manager, VM, "a", repin=False, explain=False)
        assert "<shmem name='vnpu-a'>" in domain.XMLDesc()
        vm_tuning.change(manager, vm_changes.detach, VM, "a")
        assert_same(domain.XMLDesc(SECRETS), original)


@samples.each("domains/*.xml")
def test_libvirt_takes_each_domain_once_it_is_placed_beside_a_large_card(sample):
    with contextlib.ExitStack() as stack:
        original = sample_in_libvirt(stack, sample).XMLDesc()
        vm = {"name": VM, "existing": True, "pins": "replace", "slices": [{"name": "a", "card": "90:00.0"}]}
        vm["slices"] += [{"name": "b", "card": "83:00.0"}] * ("<iommu" not in original)
        host = with_domain(SERVER, original)
        try:
            edited = xml_of(plan({"vms": [vm | {"cpu_policy": "dedicated"}]}, host))
        except DoesNotFit:  # It has more cells or huge pages than this host.
            edited = xml_of(plan({"vms": [vm]}, host))
        stored = domains.connection(default_uri()).defineXML(edited).XMLDesc()
        assert facts.read(stored).hostdevs == facts.read(edited).hostdevs
        undone = domains.connection(default_uri()).defineXML(edit.apply(stored, DomainConfig())).XMLDesc()
        assert_same(undone, original)


@pytest.mark.parametrize("machine", ["pc", "q35"])
def test_an_existing_domain_is_edited_and_given_back_whole(host, machine):
    with defined(foreign(VM, devices=PASSWORD, machine=machine, memory=128)) as domain:
        original = domain.XMLDesc(SECRETS)
        wanted = {"name": "c", "card": "npu0", "share": 10}
        spec = host.spec({"vms": [{"name": VM, "existing": True, "memory": "256M", "slices": [wanted]}]})
        diff = host.run("apply", spec, "--dry-run").stdout
        assert "+    <shmem name='vnpu-c'>" in diff and "secret" not in diff and domain.XMLDesc(SECRETS) == original
        host.run("apply", spec)
        host.run("attach-slice", VM, "a")
        assert not host.json("apply", spec)["changed"]
        assert "passwd='secret'" in domain.XMLDesc(SECRETS) and domain.maxMemory() == 256 << 10
        assert b"secret" not in (host.layout.state / "ledger.sqlite").read_bytes()
        domain.create()
        assert not any(CARD_CPU in cpus for cpus in affinities(VM))
        domain.destroy()
        host.run("delete", spec)
        assert domain.XMLDesc(SECRETS) == original
    assert (host.names("slice-list"), slice_row(host)) == (["a", "b"], (None, "available", "socket"))


@pytest.mark.parametrize("verb", ["attach-slice", "detach-slice"])
def test_kill_9_around_every_step_of_an_edit(host, verb):
    with defined(foreign(VM)) as domain:
        original, seen = domain.XMLDesc(), []
        for point in itertools.count():
            if verb == "detach-slice":
                host.run("attach-slice", VM, "a")
            if not crash_matrix.crashed(host, point, verb, VM, "a"):
                break
            seen.append(slice_row(host) == (f"vm/{VM}", "available", "ivshmem"))
            if seen[-1]:
                assert "<shmem" in domain.XMLDesc()
                host.run("detach-slice", VM, "a")
            assert (domain.XMLDesc(), slice_row(host)) == (original, (None, "available", "socket"))
        assert seen == sorted(seen, reverse=verb == "detach-slice") and len(set(seen)) == 2
        host.run("detach-slice", VM, "a", status=0 if verb == "attach-slice" else 3)


def test_a_live_attach_without_a_free_port_leaves_nothing(host):
    ports = "<controller type='pci' index='1' model='pcie-root-port'><target hotplug='off'/></controller>"
    with defined(foreign(VM, devices=f"{ports}<memballoon model='none'/>", memory=64)) as domain:
        original = domain.XMLDesc(SECRETS)
        domain.create()
        assert "no free PCIe root port" in host.run("attach-slice", VM, "a", status=4).stderr
        assert (domain.XMLDesc(SECRETS), slice_row(host)) == (original, (None, "available", "socket"))


def test_a_guest_that_does_not_let_go_keeps_its_slice(host, monkeypatch):
    monkeypatch.setattr(plugging, "UNPLUG_TIMEOUT", 1)
    with defined(foreign(VM, body="<features><acpi/></features>", machine="pc", memory=64)) as domain:
        domain.create()
        host.run("attach-slice", VM, "a")
        manager = Manager(host.layout, default_uri())
        with contextlib.closing(manager.ledger), pytest.raises(VnpuError, match="has not let go of vnpu-a"):
            vm_tuning.change(manager, vm_changes.detach, VM, "a")
        assert slice_row(host) == (f"vm/{VM}", "available", "ivshmem")
        assert all("<shmem" in domain.XMLDesc(flags) for flags in (0, SECRETS))
        domain.destroy()
        host.run("detach-slice", VM, "a")


def test_check_mends_a_running_domain_and_release_undoes_it(host):
    with defined(foreign(VM, vcpus=1, body=pins(CARD_CPU), memory=64)) as domain:
        original = domain.XMLDesc(SECRETS)
        domain.create()
        assert f"pinned to CPU {CARD_CPU}, which the card 'npu0' has" in host.run("check", VM, status=1).stdout
        assert host.json("check", VM, "--fix")["findings"] == []
        assert not any(CARD_CPU in cpus for cpus in affinities(VM))
        host.run("release", VM)
        assert domain.XMLDesc(SECRETS) == original and {CARD_CPU} in affinities(VM)


def test_virshs_commands_work_on_someone_elses_domain(host):
    with defined(foreign(VM, vcpus="<vcpu current='1'>2</vcpu>", memory=64)) as domain:
        domain.create()
        assert "belongs to the card" in host.run("vcpupin", VM, 0, CARD_CPU, status=4).stderr
        host.run("setvcpus", VM, 2, "--live")
        host.run("vcpupin", VM, 1, OTHER_CPU)
        assert host.json("vcpupin", VM, 1) == [{"vcpu": 1, "cpus": [OTHER_CPU]}] and {OTHER_CPU} in affinities(VM)
        for text in (domain.XMLDesc(), domain.XMLDesc(SECRETS)):
            assert (facts.read(text).enabled, facts.read(text).pins, facts.read(text).is_marked) == (
                (0, 1),
                {1: (OTHER_CPU,)},
                False,
            )
        spec = host.spec({"vms": [{"name": "v", "vcpus": len(os.sched_getaffinity(0)) - 1, "cpu_policy": "dedicated"}]})
        assert f"the VM '{VM}' has {OTHER_CPU}" in host.run("domxml", spec, status=4).stderr


def test_edits_by_hand_to_vnpus_own_vm_survive(host):
    name = f"vnpu-test-{os.getpid()}"
    spec = host.spec({"vms": [{"name": name, "memory": "64M", "start": False}]})
    host.run("apply", spec)
    domain = domains.connection(default_uri()).lookupByName(name)
    domain.connect().defineXML(domain.XMLDesc().replace("</devices>", f"{PASSWORD}</devices>"))
    host.run("attach-slice", name, "b")
    host.run("apply", host.spec({"vms": [{"name": name, "memory": "128M", "vcpus": 2, "start": False}]}))
    assert "passwd='secret'" in domain.XMLDesc(SECRETS) and domain.maxMemory() == 128 << 10
    host.run("delete", spec)
    assert slice_row(host, "b") == (None, "available", "socket")


def test_a_remote_host_is_read_through_libvirt_and_never_changed(host):
    tunnel = host.folder / "tunnel"
    tunnel.write_text(f"#!/bin/sh\nexec virt-ssh-helper {default_uri()}\n")
    tunnel.chmod(0o755)
    remote = "-c", default_uri().replace("qemu://", "qemu+ext://elsewhere") + f"?command={tunnel}"
    there, here = host.json(*remote, "nodeinfo"), host.json("nodeinfo")
    assert [there[key] for key in ("cpus", "cores", "arch")] == [here[key] for key in ("cpus", "cores", "arch")]
    assert [card["name"] for card in there["cards"]] == [card["name"] for card in here["cards"] if card["address"]]
    assert "another host" in host.run(*remote, "slice-create", "x", "--share", 1, status=2).stderr
