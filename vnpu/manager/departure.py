"""What a VM takes along to another host or into a clone, and letting go of one that has moved."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vnpu.libvirt import base_images, disks, domains, migration, parked, storage, vm_folder
from vnpu.libvirt.domxml import edit, facts, xml
from vnpu.libvirt.steps import EditDomain, folder_of
from vnpu.manager import journeys, lifecycle, parking, reports, vm_storage
from vnpu.manager.core import Manager
from vnpu.planner import cloning, moving
from vnpu.types import vm_files
from vnpu.types.domain import Domain, DomainConfig
from vnpu.types.errors import BadInput, VnpuError
from vnpu.types.host import Host
from vnpu.types.journeys import Traveller
from vnpu.types.plan import Plan
from vnpu.types.records import Slice, Vm, key_of
from vnpu.types.spec import DeviceMatch, SliceSpec
from vnpu.types.storage import EVERYTHING

_PROBE = f"{vm_files.SCRATCH}probe"
_SOCKETS = Path("/var/tmp")  # libvirt uses one path on both hosts, so it cannot follow this one's TMPDIR.


def traveller_of(manager: Manager, domain: Domain, is_live: bool, is_copied: bool) -> Traveller:
    """Raises unless it can move in that way."""
    resource = lifecycle.resource_of(manager, domain)
    if resource is None or not isinstance(vm := resource.record, Vm):
        raise BadInput(f"vnpu has no part in the VM '{domain.name}'. Move it with `virsh migrate`.")
    journeys.check_at_home(manager.layout, vm.uuid)
    if vm.name != domain.name:
        raise BadInput(f"The VM '{vm.name}' was renamed to '{domain.name}' in libvirt. Apply its spec with that name.")
    if is_live:
        migration.check_rights(manager.uri)
        parking.check_can_park(manager, domain, "migrated")
        parking.check_can_stream(manager, domain, "migrated")
    step, folder = parked.edit_step(resource), None if vm.spec.existing else folder_of(resource)
    with domains.using(manager.uri, vm.uuid, "read") as handle:
        if handle.hasManagedSaveImage() or handle.snapshotNum():
            raise VnpuError(
                f"The VM '{vm.name}' has a saved state or snapshots, which cannot move. Start it, or delete those."
            )
        bare = DomainConfig() if vm.spec.existing else replace(step.config, devices=())
        definition = edit.apply(domains.definition(handle), bare, step.skeleton)
    if (now := facts.read(definition)).hostdevs or now.mdevs:
        raise BadInput(f"The VM '{vm.name}' has a device of this host that is no slice. Remove that with `vnpu edit`.")
    outside = list(_files_outside(manager.uri, definition, folder))
    if is_copied and (written := [path for path, is_read_only in outside if not is_read_only]):
        raise BadInput(
            f"vnpu copies only the disks that it made in a VM's folder, and '{vm.name}' has {written[0]}. "
            "Put its disks on storage that both hosts share, and leave out --copy-storage."
        )
    if folder is not None:
        _check_disk(vm, folder, is_live, is_copied)
    spec = replace(vm.spec, slices=_slices_like(manager, vm), aliases={}, resources={})
    trip = os.urandom(6).hex()
    return Traveller(
        *(replace(vm, spec=spec), resource.origin, definition, folder, is_copied, is_live, trip),
        probe=folder and folder / _PROBE / trip,
        shared_files=tuple(str(path) for path, _ in outside),
        empty_disks=tuple(_written_disks(definition)) if is_live and is_copied else (),
        sockets=_SOCKETS / f"vnpu-migration-{trip}" if is_live else None,
    )


def clone(manager: Manager, name: str, new_name: str) -> Plan:
    domains.check_local(manager.uri)
    domain = domains.named(manager.uri, name)
    resource = lifecycle.resource_of(manager, domain)
    if resource is None or not isinstance(vm := resource.record, Vm) or vm.spec.existing:
        raise BadInput(
            f"vnpu did not create the VM '{domain.name}'. Copy it with virt-clone, then run `vnpu check --fix`."
        )
    with domains.using(manager.uri, vm.uuid, "read") as handle:
        if domain.running or handle.hasManagedSaveImage():
            raise VnpuError(
                f"The VM '{domain.name}' is running or saved, so its disk is not whole. Shut it down first."
            )
        outside = _files_outside(manager.uri, domains.definition(handle), folder_of(resource))
    for path in (path for path, is_read_only in outside if not is_read_only):
        raise BadInput(f"The VM '{domain.name}' writes to {path}, which vnpu does not copy. Use virt-clone.")
    if base_images.outside(folder_of(resource)):
        raise VnpuError(
            f"The disk of the VM '{domain.name}' rests on a file that has gone or changed. See `vnpu check`."
        )
    slices = _slices_like(manager, vm)
    return manager.change(
        lambda host: cloning.plan_clone(host, vm, new_name, slices),
        True,
        look=lambda host: manager.with_emulators(host, [vm.spec]),
    )


def luggage(manager: Manager, traveller: Traveller) -> list[Path]:
    """The files to copy. libvirt carries those that a running VM writes."""
    vm, folder = traveller.vm, traveller.folder
    firmware = [] if traveller.is_live else storage.firmware_state(manager.uri, vm.uuid)
    if folder is None:
        return firmware
    backing = disks.backing_of(folder / vm_files.DISK)
    if backing is not None and base_images.is_in_catalog(backing, folder):  # The other host has its own catalog.
        if base_images.copy_in(folder) is None:
            os.link(backing, folder / f"{vm_files.BASE}{base_images.digest_of(backing)}")
        if not traveller.is_live:
            base_images.rest_on_copy(folder)
    stay = {vm_files.DEFINITION, vm_files.FORMER_DEFINITION, *(name for name, _, _ in traveller.empty_disks)}
    own = [
        path
        for path in vm_folder.own_files(folder)
        if path.name not in stay and not path.name.startswith(vm_files.CONSOLE_LOG)
    ]
    return own * traveller.is_copied + firmware


def edit_step(manager: Manager, traveller: Traveller) -> EditDomain:
    vm = manager.record(Vm, traveller.vm.name)
    return parked.edit_step(manager.ledger.resources()[key_of("vm", vm.name)])


def let_go(manager: Manager, traveller: Traveller) -> None:
    vm = traveller.vm

    def look(host: Host) -> Host:
        return replace(host, storage=vm_storage.of([host.resources[key_of("vm", vm.name)]]))

    if any(other.uuid == vm.uuid for other in manager.records(Vm)):
        domains.stop(manager.uri, vm.uuid)
        manager.change(
            lambda host: moving.plan_departure(host, vm.name, not traveller.is_copied), look=look, is_moving=True
        )
    domains.undefine(manager.uri, vm.uuid, EVERYTHING)


def _slices_like(manager: Manager, vm: Vm) -> tuple[SliceSpec, ...]:
    return tuple(_like(manager, held) for held in manager.records(Slice) if held.owner == key_of("vm", vm.name))


def _like(manager: Manager, granted: Slice) -> SliceSpec:
    grant = granted.grant
    if grant.asked is None:
        share = round(reports.slice(manager, granted.name).specification.share_of_card * 10)
        terms = {
            "priority": grant.priority,
            "ceiling": None if granted.parent else grant.ceiling,
            "policy": grant.policy,
        }
        return SliceSpec(granted.name, share=max(share, 1), memory=grant.memory, **terms)  # type: ignore[arg-type]
    function = manager.topology.functions.get(granted.attachment.path)
    if function is not None and grant.via == "passthrough":
        kind = "type-pf" if function.max_vfs else "type-pci"
        return SliceSpec(granted.name, match=DeviceMatch(function.vendor, function.device, kind))
    wanted = replace(grant.asked, name=granted.name, card=None, via=grant.via)
    return replace(wanted, share=None, memory=None, template=grant.template) if grant.template else wanted


def _check_disk(vm: Vm, folder: Path, is_live: bool, is_copied: bool) -> None:
    if vm.spec.image and disks.current(vm.uri, vm.uuid, folder) != folder / vm_files.DISK:
        raise VnpuError(f"The disk of the VM '{vm.name}' is a snapshot's overlay. Merge it with `virsh blockcommit`.")
    backing = disks.backing_of(folder / vm_files.DISK)
    if base_images.outside(folder) or (is_live and not is_copied and backing and backing.parent != folder.resolve()):
        raise VnpuError(
            f"The disk of the VM '{vm.name}' rests on {backing}, which is this host's. Move it stopped, once."
        )


def _files_outside(uri: str, definition: str, folder: Path | None) -> Iterator[tuple[Path, bool]]:
    """Each with whether it is only read."""
    for disk in xml.parse(definition, "domain").findall("devices/disk"):
        for path in disks.named_by(uri, disk.findall("source")):
            if path.parent != folder:
                yield path, disk.find("readonly") is not None


def _written_disks(definition: str) -> Iterator[tuple[str, str, int]]:
    for disk in xml.parse(definition, "domain").findall("devices/disk[@type='file']"):
        for source, driver in zip(disk.findall("source"), disk.findall("driver"), strict=False):
            if disk.find("readonly") is None:
                path, kind = Path(source.get("file", "")), driver.get("type", "raw")
                yield path.name, kind, disks.info(path, kind)["virtual-size"]
