"""A running domain whose vNPUs are unplugged for a while. Its definition keeps them.

A mark in its live metadata says so, and travels with its saved state, its snapshot or its migration.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vnpu.libvirt import domains
from vnpu.libvirt.guest_agent import Guest
from vnpu.libvirt.steps import EditDomain
from vnpu.linux import kernel
from vnpu.types.domain import Device
from vnpu.types.errors import VnpuError
from vnpu.types.plan import Resource

if TYPE_CHECKING:
    from vnpu.libvirt.domxml.devices import Unit

PAUSING, LEAVING, OUT = "pausing", "leaving", "unplugged"
_NAMESPACE = "urn:vnpu:parked:1"
_LEAVE_TIMEOUT = 10  # Behind a PCIe port a guest takes five seconds.


def stage_of(domain: Any) -> str | None:
    """None unless it is parked."""
    libvirt = domains.bindings()
    with contextlib.suppress(libvirt.libvirtError):
        mark = domain.metadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, _NAMESPACE, libvirt.VIR_DOMAIN_AFFECT_LIVE)
        return next(stage for stage in (PAUSING, LEAVING, OUT) if stage in mark)
    return None


def edit_step(resource: Resource) -> EditDomain:
    return next(step for step in resource.steps if isinstance(step, EditDomain))


def vnpus_of(step: EditDomain) -> list[Device]:
    return [device for device in step.config.devices if device.attachment.is_vnpu]


def begin(step: EditDomain, with_detours: bool) -> None:
    """Before the programs are paused, so that a crash leaves none waiting unnoticed."""
    from vnpu.libvirt import detours

    with domains.using(step.uri, step.uuid, "plug detours into") as domain:
        _mark(domain, PAUSING)
        detours.plug(domain, vnpus_of(step) if with_detours else ())


def park(step: EditDomain) -> None:
    from vnpu.libvirt import plugging

    with domains.using(step.uri, step.uuid, "unplug the vNPUs of") as domain:
        _mark(domain, LEAVING)
        plugging.unplug_all(domain, _plugged_vnpus(domain, step))
        _mark(domain, OUT)


def wake(step: EditDomain) -> None:
    """From any stage."""
    from vnpu.libvirt import detours

    with domains.using(step.uri, step.uuid, "plug the vNPUs of") as domain:
        if (stage := stage_of(domain)) == LEAVING:  # The guest may be about to let go.
            kernel.wait_until(lambda: not _plugged_vnpus(domain, step), _LEAVE_TIMEOUT, pause=0.5)
        if stage in (PAUSING, LEAVING):
            resume_programs(step.uri, step.uuid, [device.slice for device in vnpus_of(step)])
            _mark(domain, OUT)
        step.do()
        detours.unplug(domain)
        _mark(domain, None)


def resume_programs(uri: str, uuid: str, slices: Iterable[str]) -> None:
    with contextlib.suppress(VnpuError):  # They also go on by themselves, in a while.
        Guest(uri, uuid).vnpu("agent-pause", "--resume", *slices)


def as_parked(text: str) -> str:
    """The XML from which a QEMU starts to take a parked domain's state. libvirt's has each vfio-user device still."""
    from vnpu.libvirt.domxml import qemu_devices, xml
    from vnpu.libvirt.domxml.editor import detach

    root = xml.parse(text, "domain")
    listed: Iterable[qemu_devices.QemuDevice] = qemu_devices.listed(root, qemu_devices.VFIO_USER_DRIVER).values()
    for element in (element for device in listed for element in device.elements):
        detach(element)
    return xml.to_text(root, text)


def _plugged_vnpus(domain: Any, step: EditDomain) -> "dict[Unit, str]":
    from vnpu.libvirt import plugging
    from vnpu.libvirt.domxml import edit

    others = tuple(device for device in step.config.devices if not device.attachment.is_vnpu)
    without = replace(step.config, devices=others)
    return edit.plugging(domain.XMLDesc(), without, plugging.vfio_user_devices(domain)).unplug


def _mark(domain: Any, stage: str | None) -> None:
    libvirt, mark = domains.bindings(), stage and f"<parked stage='{stage}'/>"
    domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, mark, "parked", _NAMESPACE, libvirt.VIR_DOMAIN_AFFECT_LIVE)
