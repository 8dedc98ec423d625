"""The firmware of the VMs that vnpu creates, and that of a stored VM staying as it is."""

from dataclasses import replace

import pytest
from lxml import etree

from tests.support.imagined import HOST, after, domain_of, plan
from vnpu.planner import firmware
from vnpu.types.errors import NotReady
from vnpu.types.host import Emulator

ARM = {"arch": "aarch64", "kernel": "/kernel"}
SECURE_BOOT_OFF = "os/firmware/feature[@name='secure-boot'][@enabled='no']"


def with_libvirt(version, host=HOST, default="/old", **more):
    qemus = {"/old": Emulator("/old", (8, 2, 9)), "/new": Emulator("/new", (9, 0, 0))}
    probes = {"emulators": qemus | {"aarch64": qemus[default]}}
    return replace(host, hypervisor=replace(host.hypervisor, version=version, **probes | more))


def vm(**more):
    return {"vms": [{"name": "v", **more}]}


def test_an_arm_vm_that_libvirt_could_not_start_is_refused_with_the_way_out():
    host = with_libvirt((9, 1, 0))
    newer_default = with_libvirt((9, 1, 0), default="/new")
    for where, more in ((host, {"emulator": "/new"}), (newer_default, {})):
        with pytest.raises(NotReady, match=r"cannot ask of /new\. Set `firmware: efi`"):
            plan(vm(**ARM, **more), where)
    with pytest.raises(NotReady, match="firmware: efi"):
        plan(vm(**ARM, emulator="/new"), after(vm(**ARM), host))
    assert "firmware: efi" in plan(vm(**ARM, emulator="/new"), with_libvirt((9, 1, 0), is_preview=True)).warnings[0]
    assert domain_of(host, **ARM, emulator="/new", firmware="efi").find("features/acpi") is not None


@pytest.mark.parametrize(("libvirt", "emulator"), [((9, 1, 0), "/old"), ((9, 2, 0), "/new"), (None, "/new")])
def test_elsewhere_an_arm_kernel_boots_without_firmware(libvirt, emulator):
    domain = domain_of(with_libvirt(libvirt), **ARM, emulator=emulator)
    assert domain.find("features/acpi") is None and domain.find("os").get("firmware") is None


@pytest.mark.parametrize(
    ("more", "is_off"),
    [
        (ARM | {"firmware": "efi"}, True),
        ({"arch": "aarch64", "image": "/image", "agent": True}, True),
        ({"firmware": "efi", "image": "/image", "agent": True}, True),
        ({"firmware": "efi", "image": "/image"}, False),
        ({"kernel": "/kernel", "image": "/image", "agent": True}, False),
    ],
)
def test_secure_boot_is_off_where_it_would_stop_the_kernel_or_the_agent(more, is_off):
    assert (domain_of(HOST, **more).find(SECURE_BOOT_OFF) is not None) == is_off
    assert not plan(vm(**more), after(vm(**more))).changes


@pytest.mark.parametrize("more", [{}, {"firmware": "efi"}])
def test_a_vm_from_before_these_rules_stays_as_it_is(monkeypatch, more):
    spec = vm(**ARM, emulator="/new", **more)
    with monkeypatch.context() as earlier:
        earlier.setattr(firmware, "settle", lambda draft, spec, old: spec)
        host = after(spec, with_libvirt((9, 0, 0)))
    assert etree.fromstring(host.hypervisor.domains[0].xml).find(SECURE_BOOT_OFF) is None
    assert not plan(spec, host).changes
