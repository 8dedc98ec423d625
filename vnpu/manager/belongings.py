"""Looking at what VMs and containers have written, and keeping their disks off the user's files."""

import logging
from collections.abc import Iterable
from pathlib import Path

from vnpu.model.belongings import Belongings
from vnpu.model.catalog import DiskImage
from vnpu.model.errors import VnpuError
from vnpu.model.plan import Resource, State
from vnpu.model.records import Container, Storage, Vm
from vnpu.planner.ownership import vm_of
from vnpu.runtimes import base_images, disks, domains, podman

log = logging.getLogger(__name__)


def folder_of(resource: Resource) -> Path | None:
    """Of a VM that vnpu made, or of its storage."""
    vm = vm_of(resource)
    return Path(resource.steps[0].args["folder"]) if vm and not vm.spec.existing else None


def of(resources: Iterable[Resource]) -> dict[str, Belongings]:
    """It raises if libvirt cannot be reached, so that a delete is refused now and not quarantined in a moment."""
    found = {}
    for resource in resources:
        record, vm, folder = resource.record, vm_of(resource), folder_of(resource)
        if vm is not None:
            domains.connection(vm.uri)
        if vm is not None and folder is not None:
            from vnpu.runtimes import storage

            nvram = resource.steps[0].args.get("nvram")
            found[resource.key] = storage.belongings(vm.uri, vm.uuid, folder, nvram, isinstance(record, Storage))
        elif vm is None and isinstance(record, Container | Storage):
            volumes = resource.steps[0].args.get("volumes", {})
            if isinstance(record, Container) and record.podman_name in podman.listing():
                volumes = volumes | podman.anonymous_volumes(record.podman_name)
            found[resource.key] = Belongings(volumes=volumes)
    return found


def check_images_unused(uri: str, resources: Iterable[Resource], going: Iterable[Resource]) -> None:
    """The ledger knows of vnpu's own VMs. A clone of one rests on the same image."""
    images = [one.record for one in going if isinstance(one.record, DiskImage)]
    rested_on = {vm.spec.image for vm in map(vm_of, resources) if vm}
    for image in (one for one in images if one.path not in rested_on):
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
                from vnpu.runtimes import storage

                storage.secure_base(vm.uri, vm.uuid, folder, image)
        except (VnpuError, OSError) as error:
            log.warning("The disk of the VM '%s' still rests on %s: %s", vm.name, image, error)


def base_trouble(resource: Resource) -> str | None:
    folder = folder_of(resource)
    if folder is None or not isinstance(resource.record, Vm) or not (trouble := base_images.trouble(folder)):
        return None
    return f"{trouble} Name the original, at another path, as the spec's `image`, and apply that."
