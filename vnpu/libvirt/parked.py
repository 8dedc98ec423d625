"""A running domain whose vNPUs are unplugged for a while. Its definition keeps them.

A mark in its live metadata says so, and travels with its saved state, its snapshot or its migration.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from vnpu.libvirt import domains
from vnpu.libvirt.steps import EditDomain
from vnpu.types.domain import DomainConfig
from vnpu.types.plan import Resource

_NAMESPACE = "urn:vnpu:parked:1"


def is_parked(domain: Any) -> bool:
    libvirt = domains.bindings()
    with contextlib.suppress(libvirt.libvirtError):
        return bool(domain.metadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, _NAMESPACE, libvirt.VIR_DOMAIN_AFFECT_LIVE))
    return False


def edit_step(resource: Resource) -> EditDomain:
    return next(step for step in resource.steps if isinstance(step, EditDomain))


def park(step: EditDomain) -> None:
    from vnpu.libvirt import plugging
    from vnpu.libvirt.domxml import edit

    with domains.using(step.uri, step.uuid, "unplug the vNPUs of") as domain:
        changes = edit.plugging(domain.XMLDesc(), _without_vnpus(step.config), plugging.vfio_user_devices(domain))
        _mark(domain, "<parked/>")  # First, so that a crash leaves no device out unnoticed.
        plugging.unplug_all(domain, changes.unplug)


def wake(step: EditDomain) -> None:
    step.do()
    with domains.using(step.uri, step.uuid, "plug the vNPUs of") as domain:
        _mark(domain, None)


def as_parked(text: str) -> str:
    """The XML from which a QEMU starts to take a parked domain's state. libvirt's has each vfio-user device still."""
    from vnpu.libvirt.domxml import qemu_devices, xml
    from vnpu.libvirt.domxml.editor import detach

    root = xml.parse(text, "domain")
    listed: Iterable[qemu_devices.QemuDevice] = qemu_devices.listed(root, qemu_devices.VFIO_USER_DRIVER).values()
    for element in (element for device in listed for element in device.elements):
        detach(element)
    return xml.to_text(root, text)


def _without_vnpus(config: DomainConfig) -> DomainConfig:
    return replace(config, devices=tuple(device for device in config.devices if not device.attachment.is_vnpu))


def _mark(domain: Any, mark: str | None) -> None:
    libvirt = domains.bindings()
    domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, mark, "parked", _NAMESPACE, libvirt.VIR_DOMAIN_AFFECT_LIVE)
