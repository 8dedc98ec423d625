"""Looking at what VMs and containers have written, and keeping their disks off the user's files."""

import logging
from collections.abc import Iterable
from pathlib import Path

from vnpu.containers import podman
from vnpu.containers.steps import kept_volumes
from vnpu.libvirt import base_images, disks, domains, steps
from vnpu.libvirt.steps import KeepFiles
from vnpu.planner.ownership import vm_of
from vnpu.types.catalog import DiskImage
from vnpu.types.errors import VnpuError
from vnpu.types.frozen import frozen
from vnpu.types.plan import Resource, State
from vnpu.types.records import Container, Storage, Vm
from vnpu.types.storage import StorageInfo

log = logging.getLogger(__name__)


def folder_of(resource: Resource) -> Path | None:
    """None for anything but a VM that vnpu made, or its storage."""
    vm = vm_of(resource)
    return steps.folder_of(resource) if vm and not vm.spec.existing else None


def of(resources: Iterable[Resource]) -> dict[str, StorageInfo]:
    """It raises if libvirt cannot be reached, so that a delete is refused now and not quarantined in a moment."""
    found = {}
    for resource in resources:
        record, vm, folder = resource.record, vm_of(resource), folder_of(resource)
        if vm is not None:
            domains.connection(vm.uri)
        if vm is not None and folder is not None:
            from vnpu.libvirt import storage

            kept = resource.step(KeepFiles)
            found[resource.key] = storage.inspect(vm.uri, vm.uuid, folder, kept.nvram if kept else None, bool(kept))
        elif vm is None and isinstance(record, Container | Storage):
            volumes = kept_volumes(resource)
            if isinstance(record, Container) and record.podman_name in podman.listing():
                volumes = volumes | podman.anonymous_volumes(record.podman_name)
            found[resource.key] = StorageInfo(volumes=volumes)
    return found


@frozen
class StorageReport:
    name: str
    spec: str | None
    files: tuple[str, ...]
    volumes: tuple[str, ...]


def report(resources: Iterable[Resource]) -> list[StorageReport]:
    kept = [resource for resource in resources if isinstance(resource.record, Storage)]
    pairs = zip(kept, of(kept).values(), strict=True)
    return [
        StorageReport(resource.record.name, resource.origin, (*has.files, *has.spared), (*has.volumes.values(),))
        for resource, has in pairs
    ]


def check_images_unused(uri: str, resources: Iterable[Resource], going: Iterable[Resource]) -> None:
    """The ledger knows of vnpu's own VMs. A clone of one rests on the same image."""
    images = [resource.record for resource in going if isinstance(resource.record, DiskImage)]
    rested_on = {vm.spec.image for vm in map(vm_of, resources) if vm}
    for image in (image for image in images if image.path not in rested_on):
        if Path(image.path).resolve() in disks.needed_by_others(uri):
            raise VnpuError(f"A domain that vnpu did not make rests on the image '{image.name}', so it stays.")


def secure_bases(resources: Iterable[Resource]) -> None:
    """The first release left disks resting on the user's own files."""
    for resource in resources:
        vm, folder = vm_of(resource), folder_of(resource) if resource.state == State.READY else None
        if vm is None or folder is None or (image := base_images.outside(folder)) is None:
            continue
        try:
            if domains.is_running(vm.uri) and not base_images.trouble(folder):
                from vnpu.libvirt import storage

                storage.secure_base(vm.uri, vm.uuid, folder, image)
        except (VnpuError, OSError) as error:
            log.warning("The disk of the VM '%s' still rests on %s: %s", vm.name, image, error)


def base_trouble(resource: Resource) -> str | None:
    folder = folder_of(resource)
    if folder is None or not isinstance(resource.record, Vm) or not (trouble := base_images.trouble(folder)):
        return None
    return f"{trouble} Name the original, at another path, as the spec's `image`, and apply that."
