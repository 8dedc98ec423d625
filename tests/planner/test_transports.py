"""Choosing a VM's transport, and what vfio-user puts into its domain."""

import json
from dataclasses import replace

import pytest
from lxml import etree

from tests.support import samples
from tests.support.imagined import SCHEMA, after, carried_out, foreign, plan, with_domain
from vnpu.libvirt import emulators
from vnpu.libvirt.domxml import edit, qemu_devices
from vnpu.planner import tidy, vm_changes
from vnpu.types.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.types.host import Emulator
from vnpu.types.settings import Settings

CARD = {"name": "npu0", "emulated": {"cpus": "3", "memory": "1G"}}
SPARE = [{"name": name, "card": "npu0", "share": 10} for name in "bcdef"]
OLD = after({"cards": [CARD], "slices": SPARE})


def with_qemu(host, default, lacks_ivshmem=False, **more):
    qemus = {path: Emulator(path, (), path == "/new", lacks_ivshmem) for path in ("/old", "/new")}
    return replace(host, hypervisor=replace(host.hypervisor, emulators=qemus | {"x86_64": qemus[default]}, **more))


OLD, NEW = with_qemu(OLD, "/old"), with_qemu(OLD, "/new")


def vm(**more):
    return {"vms": [{"name": "v", "image": "/image", "slices": [{"name": "a", "card": "npu0", "share": 10}], **more}]}


def transport_of(host, name="a"):
    return host.resources[f"slice/{name}"].record.attachment.kind


def change(host, function, *arguments):
    host = carried_out(function(host, host.hypervisor.domains[-1].name, *arguments), host)
    while tidy.leftovers(host.resources):
        host = carried_out(tidy.plan_tidy(host, host.resources), host)
    return host


def text_of(host):
    return host.hypervisor.domains[-1].xml


@pytest.mark.parametrize(
    ("host", "more", "expected"),
    [
        (OLD, {}, "ivshmem"),
        (NEW, {}, "vfio-user"),
        (NEW, {"transport": "auto"}, "vfio-user"),
        (NEW, {"transport": "ivshmem"}, "ivshmem"),
        (OLD, {"emulator": "/new"}, "vfio-user"),
        (replace(OLD, settings=Settings(emulator="/new")), {}, "vfio-user"),
        (NEW, {"agent": False}, "ivshmem"),
        (NEW, {"agent": False, "transport": "vfio-user"}, "vfio-user"),
        (NEW, {"memory": "2G", "current_memory": "1G"}, "ivshmem"),
        (with_qemu(NEW, "/new", confinement="apparmor"), {}, "ivshmem"),
    ],
)
def test_the_choice(host, more, expected):
    host = after(vm(**more), host)
    root = etree.fromstring(text_of(host))
    SCHEMA.assertValid(root)
    assert transport_of(host) == expected
    shown = root.find("memoryBacking/access[@mode='shared']") is not None, root.find("devices/shmem") is None
    assert shown == (expected == "vfio-user",) * 2
    assert not plan(vm(**more), host).changes


def test_a_vm_keeps_its_transport_when_qemu_is_upgraded_and_changes_it_only_while_off():
    host = with_qemu(after(vm(), OLD), "/new")
    assert not plan(vm(), host).changes
    assert transport_of(change(host, vm_changes.attach, "b", False), "b") == "ivshmem"
    with pytest.raises(VnpuError, match="Shut it down first"):
        plan(vm(transport="vfio-user"), with_domain(host, text_of(host), running=True))
    changed = after(vm(transport="vfio-user"), host)
    assert transport_of(change(changed, vm_changes.attach, "b", False), "b") == "vfio-user"
    back = text_of(after(vm(transport="ivshmem"), changed))
    assert "<shmem" in back and "vfio-user" not in back and "memoryBacking" not in back


def test_what_cannot_be_had_is_refused():
    with pytest.raises(NotReady, match=r"/old, which lacks vfio-user.*private-qemu"):
        plan(vm(transport="vfio-user"), OLD)
    with pytest.raises(BadInput, match="vfio-user"):
        plan(vm(transport="vfio"), NEW)
    with pytest.raises(NotReady, match="lacks vfio-user"):
        change(
            with_domain(NEW, foreign(devices="<emulator>/old</emulator>")), vm_changes.attach, "b", False, "vfio-user"
        )


def test_a_qemu_without_ivshmem_gets_vfio_user_or_is_refused():
    lacking = {"lacks_ivshmem": True, "confinement": "selinux"}
    assert transport_of(after(vm(), with_qemu(OLD, "/new", **lacking))) == "vfio-user"
    host = with_qemu(OLD, "/old", **lacking)
    with pytest.raises(NotReady, match="/old, which lacks ivshmem-doorbell"):
        plan(vm(), host)
    with pytest.raises(NotReady, match="lacks ivshmem-doorbell"):
        change(with_domain(host, foreign(devices="<emulator>/old</emulator>")), vm_changes.attach, "b", False)
    assert plan(vm(slices=[]), host).create


def test_without_s2fwb_only_an_emulated_vm_gets_a_vnpu():
    host = with_qemu(OLD, "/old", lacks_s2fwb=True)
    with pytest.raises(NotReady, match="FEAT_S2FWB"):
        plan(vm(virt_type="kvm"), host)
    with pytest.raises(NotReady, match="FEAT_S2FWB"):
        change(after(vm(virt_type="kvm", slices=[]), host), vm_changes.attach, "b", False)
    assert transport_of(after(vm(virt_type="qemu"), host)) == "ivshmem"


@samples.each("domains/*.xml")
def test_attach_then_detach_gives_back_the_original(sample):
    original = sample.read_text()
    host = with_domain(NEW, original)
    for name, transport in (("b", "vfio-user"), ("c", "ivshmem"), ("d", "vfio-user")):
        host = change(host, vm_changes.attach, name, False, transport)
    root = etree.fromstring(text_of(host))
    places = [(item.properties["bus"], item.properties["addr"]) for item in qemu_devices.listed(root).values()]
    assert len(set(places)) == len(places) >= 2
    assert SCHEMA.validate(root) or not SCHEMA.validate(etree.fromstring(original)), SCHEMA.error_log
    for name in "bcd":
        host = change(host, vm_changes.detach, name)
    assert etree.canonicalize(text_of(host), strip_text=True) == etree.canonicalize(original, strip_text=True)


def test_a_running_guest_gets_only_ports_that_are_really_free():
    host = after(vm(), NEW)
    live, configs = text_of(host), []
    for name in "bcdef":
        host = change(host, vm_changes.attach, name, False)
        configs.append(host.resources["vm/v"].steps[2].config)
    own = qemu_devices.listed(etree.fromstring(live))["vnpu-a"].properties

    def ports(config, plugged):
        return [json.loads(item)["bus"] for item in edit.plugging(live, config, plugged).plug.values()]

    # Its own ports first. Of libvirt's, libvirt would take the lower first.
    assert ports(configs[3], [own]) == ["vnpu.port2", "vnpu.port3", "pci.8", "pci.7"]
    assert ports(configs[0], []) == [own["bus"], "vnpu.port2"]
    with pytest.raises(DoesNotFit, match="no free PCIe root port"):
        ports(configs[4], [own])


def test_ports_that_libvirt_does_not_know_lie_in_slots_that_it_knows_to_be_taken():
    slices = [{"name": f"s{number}", "card": "npu0", "share": 1} for number in range(8)]
    root = etree.fromstring(text_of(after(vm(slices=slices), NEW)))
    ports = [item.properties["addr"] for item in qemu_devices.listed(root, qemu_devices.PORT_DRIVER).values()]
    assert ports == [*(f"0xa.0x{function}" for function in range(1, 8)), "0xb.0x1", "0xb.0x2", "0xb.0x3"]
    assert root.xpath("devices/controller[@model='dmi-to-pci-bridge']/address/@slot") == ["0x0a", "0x0b"]


def test_a_domain_with_ports_in_slots_of_their_own_keeps_them():
    """As the first release wrote them."""
    host = after(vm(spare_ports=0), NEW)
    root = etree.fromstring(text_of(host).replace("0xa.0x1", "0xa"))
    root.find("devices").remove(root.find("devices/controller[@model='dmi-to-pci-bridge']"))
    host = change(with_domain(host, etree.tostring(root, encoding="unicode")), vm_changes.attach, "b", False)
    ports = qemu_devices.listed(etree.fromstring(text_of(host)), qemu_devices.PORT_DRIVER)
    assert [port.properties["addr"] for port in ports.values()] == ["0xa", "0xb.0x1"]


@pytest.mark.parametrize(
    ("version", "device", "expected"),
    [("10.1.1", "vfio-user-pci", True), ("10.1.0", "vfio-user-pci", False), ("11.0.0", "vfio-pci", False)],
)
def test_the_probe_needs_both_the_version_and_the_device(tmp_path, version, device, expected):
    (tmp_path / "qemu").write_text(
        f"#!/bin/sh\necho 'QEMU emulator version {version}'; echo 'name \"{device}\", bus PCI'\n"
    )
    (tmp_path / "qemu").chmod(0o755)
    assert emulators.probe(str(tmp_path / "qemu")).has_vfio_user == expected
    assert emulators.probe(str(tmp_path / "qemu")).lacks_ivshmem
    assert not emulators.probe(str(tmp_path / "absent")).has_vfio_user
    assert not emulators.probe(str(tmp_path / "absent")).lacks_ivshmem
