"""libvirt's live migration, through Unix sockets that SSH joins to the other host's. Nothing crosses in the clear."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from vnpu.libvirt import bounded, confinement, detours, domains, parked, plugging
from vnpu.libvirt.domxml import devices, edit, facts, xml
from vnpu.libvirt.domxml.editor import detach
from vnpu.libvirt.steps import EditDomain
from vnpu.linux import kernel, machine, tools
from vnpu.types.domain import Device, DomainConfig
from vnpu.types.errors import DoesNotFit, NotReady, VnpuError

LIBVIRT, MEMORY, DISKS = "libvirt", "memory", "disks"  # The sockets.
_OF_THE_HOST = "metadata", "vcpu", "cputune", "numatune"
_STOP_TIMEOUT = 60
_UNNAMED_BLOCKER = "VFIO device doesn't support migration"


def check_shape(step: EditDomain, there: DomainConfig) -> None:
    """A guest cannot be shown other cores or nodes while it runs."""
    with domains.using(step.uri, step.uuid, "read") as domain:
        before, after = facts.read(domain.XMLDesc()), facts.read(_planned(step, domain.XMLDesc(), there))
    if not replace(before, nodeset=()).can_become(after):
        raise DoesNotFit(f"The other host would give '{before.name}' other threads or NUMA nodes. Move it stopped.")


def check_rights(uri: str) -> None:
    if not machine.is_root() and domains.observe(uri).qemu_user[0] != os.geteuid():
        raise NotReady("A live migration hands sockets to QEMU's user, which takes root. Use sudo, and log in as root.")


def let_qemu_use(step: EditDomain, sockets: Path | None) -> None:
    """libvirt leaves that to its caller. None takes it back."""
    with domains.using(step.uri, step.uuid, "read") as domain:
        emulator, is_running = facts.read(domain.XMLDesc()).emulator_path, bool(domain.isActive())
    paths = [str(sockets / name) for name in (MEMORY, DISKS)] if sockets else []
    confinement.admit(step.uri, step.uuid, step.config.devices, emulator, is_running, paths)
    if sockets and domains.observe(step.uri).confinement == "selinux":
        tools.run("chcon", "--recursive", "--type", "svirt_image_t", sockets)


def migrate(step: EditDomain, there: DomainConfig, sockets: Path, is_copied: bool) -> Any:
    """Returns the domain there. That is left paused, so that it never runs on both hosts, whatever is cut."""
    libvirt, scope = domains.bindings(), "session" if "/session" in step.uri else "system"
    flags = libvirt.VIR_MIGRATE_LIVE | libvirt.VIR_MIGRATE_PAUSED | libvirt.VIR_MIGRATE_AUTO_CONVERGE
    flags |= libvirt.VIR_MIGRATE_ABORT_ON_ERROR | libvirt.VIR_MIGRATE_NON_SHARED_INC * is_copied
    with domains.using(step.uri, step.uuid, "migrate") as domain:
        destination = bounded.call(libvirt.open, f"qemu+unix:///{scope}?socket={sockets / LIBVIRT}")
        live = domain.XMLDesc(libvirt.VIR_DOMAIN_XML_SECURE | libvirt.VIR_DOMAIN_XML_MIGRATABLE)
        parameters = {libvirt.VIR_MIGRATE_PARAM_URI: f"unix://{sockets / MEMORY}"}
        parameters[libvirt.VIR_MIGRATE_PARAM_DEST_XML] = as_there(step, parked.as_parked(live), there)
        if is_copied:
            parameters[libvirt.VIR_MIGRATE_PARAM_DISKS_URI] = f"unix://{sockets / DISKS}"
        return domain.migrate3(destination, parameters, flags)


def has_arrived(uri: str, uuid: str) -> bool:
    """A QEMU whose source has died is paused too, for as long as it waits for the rest."""
    libvirt, domain = domains.bindings(), domains.find(uri, uuid)
    with domains.explained("read the VM's state"):
        return domain is not None and domain.state() == [libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_USER]


def stop(uri: str, uuid: str) -> None:
    """Any migration that a dead command has left under way."""
    with contextlib.suppress(VnpuError), domains.using(uri, uuid, "stop migrating") as domain:
        domain.abortJob()
        kernel.wait_until(lambda: domain.jobInfo()[0] == domains.bindings().VIR_DOMAIN_JOB_NONE, _STOP_TIMEOUT, 0.2)


def unsaveable(step: EditDomain) -> list[Device]:
    """Its real devices for which QEMU has found no VFIO migration. Before 8.1, it does not say which that is."""
    real = [device for device in step.config.devices if not device.attachment.is_vnpu]
    with domains.using(step.uri, step.uuid, "read") as domain:
        reasons = plugging.monitor(domain, "query-migrate").get("blocked-reasons", ()) if real else ()
    named = [
        device for device in real if any(own in reason for own in devices.members_of(device) for reason in reasons)
    ]
    return named or real * (_UNNAMED_BLOCKER in reasons)


def as_there(step: EditDomain, live: str, there: DomainConfig) -> str:
    """Only what the guest cannot see changes: its pins, and which of the host's devices stand behind its own."""
    root, planned = xml.parse(live, "domain"), xml.parse(_planned(step, live, there), "domain")
    for tag in _OF_THE_HOST:
        for element in root.findall(tag):
            detach(element)
        root.extend(planned.findall(tag))
    devices.exchange(root, step.config.devices, planned, there.devices)
    detours.lead_to(root, there.devices)
    for below in root.findall("devices/disk/backingStore"):  # libvirt reads it from the files there.
        detach(below)
    return xml.to_text(root, live)


def _planned(step: EditDomain, live: str, there: DomainConfig) -> str:
    real = tuple(device for device in there.devices if not device.attachment.is_vnpu)
    return edit.apply(live, replace(there, devices=real, spare_ports=0), step.skeleton)
