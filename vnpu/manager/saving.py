"""Saving VMs, waking them, and their snapshots. libvirt does it, while `parking` keeps their vNPUs out of the way."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lxml import etree

from vnpu.libvirt import disks, domains, parked
from vnpu.libvirt.domxml import xml
from vnpu.libvirt.domxml.editor import append
from vnpu.manager import lifecycle, parking
from vnpu.manager.core import Manager
from vnpu.types.domain import Domain
from vnpu.types.errors import BadInput, NotFound, VnpuError
from vnpu.types.frozen import frozen

_CLOSING = 1.0  # Seconds by which QEMU's last write to a disk may follow the save.


@frozen
class SnapshotReport:
    name: str
    created: str
    state: str
    parent: str | None
    description: str | None
    is_current: bool


def save(manager: Manager, name: str, path: Path | None) -> None:
    """Without a path, libvirt keeps the state, and the next start resumes from it."""
    domain = lifecycle.running(manager, name)
    if path is not None and path.exists():
        raise BadInput(f"{path} exists already. Remove it, or name another.")
    parking.check_can_stream(manager, domain, "saved")
    with parking.vnpus_unplugged(manager, domain, "saved"), domains.using(manager.uri, domain.uuid, "save") as handle:
        if manager.dry_run:
            return
        libvirt = domains.bindings()
        live = handle.XMLDesc(libvirt.VIR_DOMAIN_XML_SECURE | libvirt.VIR_DOMAIN_XML_MIGRATABLE)
        text = None if (own := parked.as_parked(live)) == live else own
        if path is not None:
            handle.saveFlags(str(path.absolute()), text, 0)
            return
        handle.managedSave(0)
        if text is not None:
            handle.managedSaveDefineXML(text, 0)


def wake(manager: Manager, path: Path, force: bool = False) -> str:
    """Returns the VM's name."""
    domains.check_local(manager.uri)
    with domains.explained(f"read the saved VM in {path}"):
        root = xml.parse(domains.connection(manager.uri).saveImageGetXMLDesc(str(path.absolute()), 0), "domain")
    name, uuid = root.findtext("name") or "", root.findtext("uuid") or ""
    if domains.is_active(manager.uri, uuid):
        raise VnpuError(f"The VM '{name}' is running. Destroy it first, if its state is to be that of {path}.")
    written = [disk for disk in root.findall("devices/disk") if disk.find("readonly") is None and not force]
    for disk in disks.named_by(manager.uri, [source for own in written for source in own.findall("source")]):
        with contextlib.suppress(OSError):  # libvirt says so, if it cannot open the disk either.
            if disk.is_file() and disk.stat().st_mtime > path.stat().st_mtime + _CLOSING:
                raise VnpuError(
                    f"{disk} has changed since the VM '{name}' was saved, and waking it would corrupt that disk. "
                    "Use `vnpu start`. If you have put the disk back as it was, add --force."
                )
    if not manager.dry_run:
        lifecycle.restore_slices(manager, uuid)
        with domains.explained(f"wake '{name}'"):
            domains.connection(manager.uri).restore(str(path.absolute()))
        manager.recover()
    return name


def create_snapshot(manager: Manager, name: str, title: str | None, description: str | None, disk_only: bool) -> str:
    """Of a running VM, it has the memory too, unless `disk_only`. Returns its name."""
    domains.check_local(manager.uri)
    domain, root = domains.named(manager.uri, name), etree.Element("domainsnapshot")
    title = title or datetime.now(UTC).strftime("%Y%m%d-%H%M%S")
    if not f"{title}{description or ''}".replace("\n", "").isprintable():
        raise BadInput("A snapshot's name and description must be printable. Remove the control codes.")
    if title in (snapshot.name for snapshot in snapshots(manager, name)):
        raise BadInput(f"The VM '{domain.name}' has a snapshot '{title}' already. Choose another name.")
    for tag, text in (("name", title), ("description", description)):
        if text:
            append(root, tag, text)
    with contextlib.ExitStack() as cleanup:
        if domain.running and not disk_only:
            cleanup.enter_context(parking.vnpus_unplugged(manager, domain, "given a snapshot of its memory"))
        handle, libvirt = cleanup.enter_context(domains.using(manager.uri, domain.uuid, "snapshot")), domains.bindings()
        flags = libvirt.VIR_DOMAIN_SNAPSHOT_CREATE_ATOMIC | libvirt.VIR_DOMAIN_SNAPSHOT_CREATE_DISK_ONLY * disk_only
        if not manager.dry_run:
            made = handle.snapshotCreateXML(etree.tostring(root, encoding="unicode"), flags)
            _leave_vnpus_out(handle, made)
    return title


def revert(manager: Manager, name: str, title: str) -> None:
    """The VM has the slices that it has now, whichever it had then."""
    with _snapshot(manager, name, title, "revert") as (domain, handle, snapshot):
        if manager.dry_run:
            return
        lifecycle.restore_slices(manager, domain.uuid)
        domains.stop(manager.uri, domain.uuid)  # Its devices differ, so libvirt could not go on in the same QEMU.
        handle.revertToSnapshot(snapshot, 0)
    if resource := lifecycle.resource_of(manager, domain):
        parked.edit_step(resource).do()
    manager.recover()


def delete_snapshot(manager: Manager, name: str, title: str) -> None:
    with _snapshot(manager, name, title, "delete the snapshot of") as (_, _, snapshot):
        if not manager.dry_run:
            snapshot.delete(0)


def snapshots(manager: Manager, name: str) -> list[SnapshotReport]:
    def report(snapshot: Any) -> SnapshotReport:
        root = xml.parse(snapshot.getXMLDesc(), "domainsnapshot")
        created = datetime.fromtimestamp(int(root.findtext("creationTime") or 0), UTC).isoformat()
        title, state, *more = map(root.findtext, ("name", "state", "parent/name", "description"))
        return SnapshotReport(title or "", created, state or "", more[0], more[1], bool(snapshot.isCurrent()))

    with domains.using(manager.uri, domains.named(manager.uri, name).uuid, "list the snapshots of") as handle:
        return sorted(map(report, handle.listAllSnapshots()), key=lambda row: (row.created, row.name))


def _leave_vnpus_out(handle: Any, snapshot: Any) -> None:
    libvirt = domains.bindings()
    root = xml.parse(snapshot.getXMLDesc(libvirt.VIR_DOMAIN_SNAPSHOT_XML_SECURE), "domainsnapshot")
    if parked.stage_of(handle) and (then := root.find("domain")) is not None:
        text = etree.tostring(then, encoding="unicode", with_tail=False)
        if (own := parked.as_parked(text)) != text:
            root.replace(then, xml.parse(own, "domain"))
            flags = libvirt.VIR_DOMAIN_SNAPSHOT_CREATE_REDEFINE | libvirt.VIR_DOMAIN_SNAPSHOT_CREATE_CURRENT
            handle.snapshotCreateXML(etree.tostring(root, encoding="unicode"), flags)


@contextlib.contextmanager
def _snapshot(manager: Manager, name: str, title: str, to: str) -> Iterator[tuple[Domain, Any, Any]]:
    domains.check_local(manager.uri)
    domain = domains.named(manager.uri, name)
    with domains.using(manager.uri, domain.uuid, to) as handle:
        if title not in handle.snapshotListNames():
            raise NotFound(f"The VM '{domain.name}' has no snapshot '{title}'. See `vnpu snapshot-list {name}`.")
        yield domain, handle, handle.snapshotLookupByName(title)
