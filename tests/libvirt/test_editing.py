"""Editing other people's domains, and auditing them."""

from dataclasses import replace

import pytest
from lxml import etree

from tests.support import samples, sysfs_tree
from tests.support.imagined import (
    SCHEMA,
    after,
    built,
    carried_out,
    foreign,
    hostdev,
    pins,
    plan,
    with_domain,
    xml_of,
)
from tests.support.sysfs_tree import GIB
from vnpu.allocation.inventory import Inventory
from vnpu.libvirt.domxml import edit, facts, xml
from vnpu.planner import audit, tidy, vm_changes
from vnpu.types.domain import DomainConfig
from vnpu.types.errors import BadInput, DoesNotFit, VnpuError

SLICES = [
    {"name": "vnpu", "card": "npu0", "share": 10},
    {"name": "gpu", "card": "83:00.0"},
    {"name": "nic", "card": "90:00.1"},
]
SERVER = built(sysfs_tree.gpu_server)
HOST = after({"cards": [{"name": "npu0", "emulated": {"cpus": "15", "memory": "1G"}}], "slices": SLICES}, SERVER)
TWO_THREADS = "<cpu mode='host-model'><topology sockets='1' cores='{}' threads='2'/></cpu>"


def change(host, function, *arguments):
    """The host afterwards, and the domain's XML."""
    name = host.hypervisor.domains[-1].name
    host = carried_out(function(host, name, *arguments), host)
    while tidy.leftovers(host.resources):
        host = carried_out(tidy.plan_tidy(host, host.resources), host)
    return host, host.hypervisor.domain(name).xml


def findings(host):
    return {item.check: item.problem for item in audit.of_domain(Inventory(host), host.hypervisor.domains[-1])}


def edited(text, host=SERVER, **vm):
    return plan({"vms": [{"name": facts.read(text).name, "existing": True, **vm}]}, with_domain(host, text))


def canonical(text):
    return etree.canonicalize(text, strip_text=True, with_comments=True)


@pytest.mark.parametrize("repin", [False, True])
@samples.each("domains/*.xml")
def test_attach_then_detach_gives_back_the_original(sample, repin):
    original = sample.read_text()
    host, has_iommu = with_domain(HOST, original), "<iommu" in original
    if has_iommu:
        with pytest.raises(BadInput, match="must share one, being IOMMU group 2"):
            change(host, vm_changes.attach, "gpu", False)
    names = ["vnpu", "nic", *["gpu"] * (not has_iommu)]
    for name in names:
        host, text = change(host, vm_changes.attach, name, False)
    if repin:
        try:
            host, text = change(host, vm_changes.mend)
        except DoesNotFit as refusal:
            assert any(cause in str(refusal) for cause in ("huge pages", "nodes with CPUs", "threads", "whole number"))
    assert {"0000:90:00.1"} <= set(facts.read(text).hostdevs) and "vnpu-vnpu" in text
    assert SCHEMA.validate(etree.fromstring(text)) or not SCHEMA.validate(etree.fromstring(original)), SCHEMA.error_log
    for name in names:
        host, text = change(host, vm_changes.detach, name)
    if "vnpu:vm" in text and repin:
        host, text = change(host, vm_changes.release)
    assert canonical(text) == canonical(original)
    assert host.resources == HOST.resources


def test_untouched_lines_keep_their_bytes():
    original = "<!-- mine -->\n" + foreign(
        devices="\n    <graphics type='vnc' passwd='a&apos;b'  port=\"-1\"/> <!-- x -->"
    )
    host, text = change(with_domain(HOST, original), vm_changes.attach, "gpu", True)
    assert set(original.splitlines()) - set(text.splitlines()) == {"  <vcpu>2</vcpu>"}
    assert canonical(change(host, vm_changes.release)[1]) == canonical(original)


def test_a_device_keeps_its_address_when_another_goes():
    host = with_domain(HOST, foreign())
    for name in ("gpu", "nic"):
        host, both = change(host, vm_changes.attach, name, False)
    text = change(host, vm_changes.detach, "gpu")[1]
    assert facts.read(text).hostdevs == {"0000:90:00.1": facts.read(both).hostdevs["0000:90:00.1"]}


def test_what_the_user_changes_afterwards_is_kept():
    text = xml_of(edited(foreign(), cpu_policy="dedicated", slices=[SLICES[1]]))
    disk = "<rng model='virtio'><address type='pci' bus='0x01' slot='0'/></rng></devices>"
    theirs = text.replace("<vcpupin vcpu='0' cpuset='8'/>", "<vcpupin vcpu='0' cpuset='3'/>").replace(
        "</devices>", disk
    )
    undone = edit.apply(theirs, DomainConfig())
    assert (facts.read(undone).pins, facts.read(undone).hostdevs) == ({0: (3,)}, {})
    assert "index='1' model='pcie-root-port'" in undone


def test_the_users_pins_stay_unless_they_are_to_be_replaced():
    base = foreign(body=pins(1, 2))
    kept = edited(base, cpu_policy="dedicated", slices=[SLICES[1]])
    assert facts.read(xml_of(kept)).pins == {0: (1,), 1: (2,)}
    assert ["pins: replace" in kept.warnings[0], "is on node 1" in kept.warnings[1]] == [True, True]
    replaced = xml_of(edited(base, cpu_policy="dedicated", pins="replace", slices=[SLICES[1]]))
    assert facts.read(replaced).pins == {0: (8,), 1: (24,)}
    assert canonical(edit.apply(replaced, DomainConfig())) == canonical(base)


def test_a_card_is_chosen_beside_the_users_pins():
    text = xml_of(edited(foreign(body=pins(8, 9)), slices=[{"name": "a", "via": "passthrough"}]))
    assert "0000:83:00.0" in facts.read(text).hostdevs


def test_current_and_maximum_vcpus_are_not_mixed_up():
    base = samples.path("domains/libvirt-cpu-hotplug-startup.xml").read_text()
    found = facts.read(xml_of(edited(base, cpu_policy="dedicated")))
    assert (found.topology, found.max_vcpus, found.enabled, len(found.marked_cpus)) == (6, 6, (0, 4, 5), 3)
    grown = facts.read(xml_of(edited(base, vcpus=8, memory="2G")))
    assert (grown.topology, grown.max_vcpus, len(grown.enabled), grown.current_memory) == (8, 8, 8, 2 * GIB)


def test_a_larger_window_is_kept_and_a_smaller_one_grows():
    def window_after(megabytes):
        argument = f"<q:arg value='-fw_cfg'/><q:arg value='name=opt/ovmf/X-PciMmio64Mb,string={megabytes}'/>"
        base = foreign(body=f"<q:commandline xmlns:q='{xml.QEMU[1:-1]}'>{argument}</q:commandline>")
        text = xml_of(edited(base.replace("<os>", "<os firmware='efi'>"), slices=[SLICES[1]]))
        assert f"string={megabytes}'" in edit.apply(text, DomainConfig())
        return (
            facts.read(text).window,
            text.count("-fw_cfg"),
            xml.parse(text, "domain").find("cpu/maxphysaddr").get("bits"),
        )

    assert [window_after(size) for size in (65536, 4194304)] == [(128 * GIB, 1, "40"), (4096 * GIB, 1, "43")]


def test_a_running_guest_needs_a_free_port_that_allows_hot_plug():
    port = "<controller type='pci' index='1' model='pcie-root-port'><target hotplug='{}'/></controller>"
    with pytest.raises(DoesNotFit, match="no free PCIe root port that allows hot-plug"):
        change(with_domain(HOST, foreign(devices=port.format("off")), running=True), vm_changes.attach, "nic", False)
    running = with_domain(HOST, foreign(devices=port.format("on")), running=True)
    assert facts.read(change(running, vm_changes.attach, "nic", False)[1]).hostdevs == {"0000:90:00.1": (1, 0)}
    with pytest.raises(VnpuError, match="share a slot"):
        change(running, vm_changes.attach, "gpu", False)


def test_a_low_hard_limit_is_reported():
    made = edited(samples.path("domains/libvirt-memtune.xml").read_text(), slices=[SLICES[1]])
    assert "hard_limit is 500MiB, and VFIO locks 1.2GiB" in " ".join(made.warnings)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('<!DOCTYPE d [<!ENTITY x SYSTEM "file:///etc/hostname">]><domain><name>&x;</name></domain>', "DOCTYPE"),
        ("<domain><name>a</domain>", "not well formed"),
        ("<network/>", "a <domain> was expected"),
        ("<domain>\n<vcpu>many</vcpu></domain>", "<vcpu> on line 2"),
        ("<domain><vcpu>99999999999</vcpu></domain>", "from 1 to 8191"),
        ("<domain>" + "<a>" * 5000, "not well formed"),
    ],
    ids=range(6),
)
def test_bad_xml_is_explained(text, said):
    with pytest.raises(BadInput, match=said):
        facts.read(text)


def test_domxml_edits_a_file_however_it_was_saved(host):
    base = '<?xml version="1.0" encoding="UTF-16"?>\n' + foreign(vcpus=3, devices="<graphics type='vnc' passwd='é'/>")
    (host.folder / "base.xml").write_bytes(base.replace("\n", "\r\n").encode("utf-16"))
    command = "domxml", host.spec({"vms": [{"name": "any", "memory": "2G"}]}), "--base", host.folder / "base.xml"
    text = host.run(*command).stdout
    assert (facts.read(text).max_vcpus, facts.read(text).memory, "passwd='é'" in text) == (3, 2 * GIB, True)
    assert "\n-  <memory unit='MiB'>1024</memory>\n" in host.run(*command, "--dry-run").stdout


def test_new_vcpus_get_pins_beside_the_others_and_give_them_back():
    vm = {
        "name": "v",
        "vcpus": 2,
        "max_vcpus": 16,
        "cpu_policy": "dedicated",
        "slices": [SLICES[1] | {"name": "g", "card": "84:00.0"}],
    }
    host, text = change(after({"vms": [vm]}, HOST), vm_changes.set_vcpus, 3)
    assert (facts.read(text).enabled, facts.read(text).marked_cpus) == ((0, 1, 2), (8, 9, 24, 25))
    with pytest.raises(DoesNotFit, match="do not fit on node 1"):
        change(host, vm_changes.set_vcpus, 16)
    with pytest.raises(BadInput, match="16 vCPUs at most"):
        change(host, vm_changes.set_vcpus, 17)
    assert facts.read(change(host, vm_changes.set_vcpus, 1)[1]).marked_cpus == (8, 24)


def test_someone_elses_pinned_domain_gets_pins_for_new_vcpus_and_no_mark():
    base = foreign(vcpus="<vcpu current='1'>4</vcpu>", body=pins(10) + TWO_THREADS.format(2))
    found = facts.read(change(with_domain(HOST, base), vm_changes.set_vcpus, 4)[1])
    assert (found.pins, found.is_marked) == ({0: (10,), 1: (26,), 2: (8,), 3: (24,)}, False)


@pytest.mark.parametrize("ours", [True, False])
def test_pins_shares_and_balloons(ours):
    host = after({"vms": [{"name": "v", "vcpus": 2}]}, HOST) if ours else with_domain(HOST, foreign())
    with pytest.raises(DoesNotFit, match="CPU 15 belongs to the card 'npu0'"):
        change(host, vm_changes.pin, 0, (15,))
    with pytest.raises(BadInput, match="1GiB at most"):
        change(host, vm_changes.set_memory, 2 * GIB)
    host, _ = change(host, vm_changes.pin, 1, (4,))
    host, _ = change(host, vm_changes.set_share, 5)
    host, text = change(host, vm_changes.set_memory, GIB // 2)
    found = facts.read(text)
    assert (found.pins[1], found.quota, found.current_memory) == ((4,), (1000, 200000), GIB // 2)
    assert facts.read(change(host, vm_changes.set_share, 1000)[1]).quota is None


def test_a_balloon_is_refused_where_it_frees_nothing():
    with pytest.raises(BadInput, match="real device or huge pages"):
        change(with_domain(SERVER, foreign(devices=hostdev(0x90))), vm_changes.set_memory, GIB // 2)


GPU = hostdev(0x84) + hostdev(0x84, 1)
NODE_1 = "<numatune><memory nodeset='1'/></numatune>"


@pytest.mark.parametrize(
    ("check", "domain", "said", "mendable"),
    [
        ("far-vcpus", foreign(body=pins(1, 2), devices=GPU), "on node 1, and its vCPUs run on node 0", True),
        ("far-vcpus", foreign(body=pins(1, 2), devices=hostdev(0x90)), "0000:90:00.0 is on node 1", True),
        ("far-memory", foreign(body=pins(1, 2) + NODE_1), "its memory comes from node 1", True),
        ("far-memory", foreign(body=pins(1, 2)), "is not bound", True),
        ("split-siblings", foreign(body=pins(1, 2) + TWO_THREADS.format(1)), "CPUs 1-2, which are not siblings", True),
        ("split-siblings", foreign(body=pins(31, 14)), "shares cores with the card 'npu0'", True),
        ("topoext", foreign(body=pins(1, 17) + TWO_THREADS.format(1)), "sees no threads", True),
        ("overlapping-pins", foreign(body=pins(15, 14)), "CPU 15, which the card 'npu0' has", True),
        ("overlapping-pins", foreign(body=pins(3, 3)), "vCPUs 0-1 are all pinned to CPU 3", True),
        ("offline-cpus", foreign(body=pins(3, 99)), "not online: 99", True),
        ("unpinned", foreign(), "can run on CPU 15", True),
        ("pci-window", foreign(devices=GPU).replace("<os>", "<os firmware='efi'>"), "its cards need 128GiB", True),
        (
            "huge-pages",
            foreign(body="<memoryBacking><hugepages/></memoryBacking>" + NODE_1),
            "512 huge pages of 2MiB on node 1, and 0",
            False,
        ),
        ("iommu-group", foreign(devices=hostdev(0x84)), "lacks 0000:84:00.1", False),
        ("guest-iommu", foreign(devices=GPU + "<iommu model='intel'/>"), "IOMMU group 3", False),
        ("split-card", foreign(devices=GPU), "not in one slot", False),
        ("missing-device", foreign(devices=hostdev(0x55)), "no device 0000:55:00.0", False),
        ("topology", foreign(body=TWO_THREADS.format(3)), "makes 6 vCPUs", False),
    ],
    ids=lambda value: value if isinstance(value, str) and "<" not in value and " " not in value else "",
)
def test_check_finds_and_mends(check, domain, said, mendable):
    host = with_domain(HOST, domain)
    (found,) = (item for item in audit.of_domain(Inventory(host), host.hypervisor.domains[-1]) if item.check == check)
    assert said in found.problem and found.mendable == mendable
    if mendable:
        host, _ = change(host, vm_changes.mend)
        assert set(findings(host)) <= {"split-card"}
        assert canonical(change(host, vm_changes.release)[1]) == canonical(domain)


def test_vnpus_own_vm_is_clean_until_a_neighbour_can_run_on_its_cpus():
    vm = {
        "name": "v",
        "vcpus": 4,
        "cpu_policy": "dedicated",
        "firmware": "efi",
        "slices": [{"name": "g", "card": "84:00.0"}],
    }
    assert findings(after({"vms": [vm]}, HOST)) == {}
    crowded = after({"vms": [vm]}, with_domain(HOST, foreign()))
    assert findings(crowded) == {
        "unpinned-neighbour": "The VM 'theirs' is not pinned, and can run on its CPU 8-9,24-25."
    }


def test_a_transient_domain_or_another_ledgers_is_refused():
    host = with_domain(HOST, foreign(), running=True)
    transient = replace(host.hypervisor, domains=(replace(host.hypervisor.domains[0], is_transient=True),))
    with pytest.raises(BadInput, match="transient"):
        change(replace(host, hypervisor=transient), vm_changes.attach, "vnpu", False)
    with pytest.raises(BadInput, match="another vnpu state folder"):
        edited(xml_of(edited(foreign(), slices=[SLICES[1]])))
