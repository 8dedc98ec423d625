"""Choosing a VM's transport, and what vfio-user puts into its domain."""

import json
from dataclasses import replace

import pytest
from lxml import etree

from tests.support import samples
from tests.support.imagined import SCHEMA, after, carried_out, foreign, plan, with_domain
from vnpu import planner
from vnpu.drivers import DRIVERS
from vnpu.host import emulators
from vnpu.model.codec import from_plain
from vnpu.model.domain import Fitting
from vnpu.model.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.model.settings import Settings
from vnpu.planner import tidy, vm_changes
from vnpu.planner.draft import Draft
from vnpu.render import edit, qemu_devices

CARD = {"name": "npu0", "emulated": {"cpus": "3", "memory": "1G"}}
SPARE = [{"name": name, "card": "npu0", "share": 10} for name in ("b", "c", "d", "e")]
OLD = after({"cards": [CARD], "slices": SPARE})


def with_qemu(host, default, **more):
    probes = {"default_emulator": lambda _: default, "has_vfio_user": lambda path: path == "/new"}
    return replace(host, hypervisor=replace(host.hypervisor, **probes, **more))


OLD, NEW = with_qemu(OLD, "/old"), with_qemu(OLD, "/new")


def vm(**more):
    return {"vms": [{"name": "v", "image": "/image", "slices": [{"name": "a", "card": "npu0", "share": 10}], **more}]}


def transport_of(host, name="a"):
    return host.resources[f"slice/{name}"].record.attachment.kind


def change(host, function, *arguments):
    draft = Draft(host, DRIVERS)
    function(draft, host.hypervisor.domains[-1].name, *arguments)
    host = carried_out(planner.finish(draft), host)
    while tidy.leftovers(host.resources):
        host = carried_out(tidy.plan_tidy(host, DRIVERS, host.resources), host)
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
    assert text_of(after(vm(transport="ivshmem"), changed)) == text_of(host)


def test_what_cannot_be_had_is_refused():
    with pytest.raises(NotReady, match=r"/old, which lacks vfio-user.*private-qemu"):
        plan(vm(transport="vfio-user"), OLD)
    with pytest.raises(BadInput, match="vfio-user"):
        plan(vm(transport="vfio"), NEW)
    with pytest.raises(NotReady, match="lacks vfio-user"):
        change(
            with_domain(NEW, foreign(devices="<emulator>/old</emulator>")), vm_changes.attach, "b", False, "vfio-user"
        )
    assert "apparmor" in plan(vm(transport="vfio-user"), with_qemu(NEW, "/new", confinement="apparmor")).warnings[0]


@samples.each("domains/*.xml")
def test_attach_then_detach_gives_back_the_original(sample):
    original = sample.read_text()
    host = with_domain(replace(NEW, hypervisor=replace(NEW.hypervisor, has_vfio_user=lambda _: True)), original)
    for name, transport in (("b", "vfio-user"), ("c", "ivshmem"), ("d", "vfio-user")):
        host = change(host, vm_changes.attach, name, False, transport)
    root = etree.fromstring(text_of(host))
    places = [(one.properties["bus"], one.properties["addr"]) for one in qemu_devices.listed(root).values()]
    assert len(set(places)) == len(places) >= 2
    assert SCHEMA.validate(root) or not SCHEMA.validate(etree.fromstring(original)), SCHEMA.error_log
    for name in "bcd":
        host = change(host, vm_changes.detach, name)
    assert etree.canonicalize(text_of(host), strip_text=True) == etree.canonicalize(original, strip_text=True)


def test_a_running_guest_gets_only_ports_that_are_really_free():
    host = after(vm(), NEW)
    live, fittings = text_of(host), []
    for name in "bcd":
        host = change(host, vm_changes.attach, name, False)
        fittings.append(from_plain(Fitting, host.resources["vm/v"].steps[2].args["fitting"]))
    own = qemu_devices.listed(etree.fromstring(live))["vnpu-a"].properties

    def ports(fitting, plugged):
        return [json.loads(one)["bus"] for one in edit.plugging(live, fitting, plugged).plug.values()]

    assert ports(fittings[1], [own]) == ["pci.7", "pci.6"]  # libvirt would take the lower first.
    assert ports(fittings[0], []) == [own["bus"], "pci.7"]
    with pytest.raises(DoesNotFit, match="no free PCIe root port"):
        ports(fittings[2], [own])


@pytest.mark.parametrize(
    ("version", "device", "expected"),
    [("10.1.1", "vfio-user-pci", True), ("10.1.0", "vfio-user-pci", False), ("11.0.0", "vfio-pci", False)],
)
def test_the_probe_needs_both_the_version_and_the_device(tmp_path, version, device, expected):
    (tmp_path / "qemu").write_text(
        f"#!/bin/sh\necho 'QEMU emulator version {version}'; echo 'name \"{device}\", bus PCI'\n"
    )
    (tmp_path / "qemu").chmod(0o755)
    assert emulators.has_vfio_user(str(tmp_path / "qemu")) == expected
    assert not emulators.has_vfio_user(str(tmp_path / "absent"))
