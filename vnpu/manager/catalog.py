"""Flavors, images and keypairs."""

import logging
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from vnpu import planner
from vnpu.config import cloud_files, nova_properties
from vnpu.config.value import Value
from vnpu.libvirt import image_store
from vnpu.libvirt.image_store import StoreImage
from vnpu.manager.core import Manager
from vnpu.planner.ownership import vm_of
from vnpu.types import vm_files
from vnpu.types.catalog import DiskImage, Flavor, Keypair
from vnpu.types.errors import BadInput, NotFound
from vnpu.types.frozen import frozen
from vnpu.types.host import Host
from vnpu.types.plan import Plan, Resource

log = logging.getLogger(__name__)


@frozen
class FlavorReport:
    name: str
    vcpus: int
    memory: int
    disk: int | None
    properties: dict[str, str]
    without_effect: list[str]
    description: str | None


@frozen
class ImageReport:
    name: str
    disk: int
    path: str
    kernel: str | None
    initrd: str | None
    cmdline: str | None
    firmware: str | None
    used_by: list[str]


def flavor_report(flavor: Flavor) -> FlavorReport:
    sizes = flavor.vcpus, flavor.memory, flavor.disk or None
    return FlavorReport(flavor.name, *sizes, flavor.properties, _without_effect(flavor), flavor.description)


def image_report(manager: Manager, image: DiskImage) -> ImageReport:
    users = [vm.name for vm in map(vm_of, manager.ledger.resources().values()) if vm and vm.spec.image == image.path]
    boot = image.kernel, image.initrd, image.cmdline or None, image.firmware
    return ImageReport(image.name, image.size, image.path, *boot, users)


def vm_fields(flavor: Flavor) -> dict[str, Any]:
    """The fields of a VmSpec that it sets, but for the disk."""
    effective = {key: value for key, value in flavor.properties.items() if nova_properties.has_effect(key)}
    fields = nova_properties.vm_fields(Value.of(effective, f"The flavor '{flavor.name}'"))
    return {"vcpus": flavor.vcpus, "memory": flavor.memory, "cpu_policy": "shared"} | fields


def add_flavors(manager: Manager, flavors: Collection[Flavor]) -> Plan:
    for flavor in flavors:
        _check(flavor)
    entries = [Resource(flavor, ()) for flavor in flavors]
    return manager.change(lambda host: planner.plan_entries(host, entries))


def change_flavor(
    manager: Manager, name: str, put: dict[str, str], unset: Collection[str], description: str | None
) -> Plan:
    """Servers keep what it was when they were made or last resized."""

    def changed(old: Flavor) -> Flavor:
        for key in set(unset).difference(old.properties):
            raise NotFound(f"The flavor '{name}' has no property '{key}'. See `vnpu flavor-show {name}`.")
        properties = {key: value for key, value in old.properties.items() if key not in unset} | put
        new = replace(old, properties=properties, description=old.description if description is None else description)
        _check(new)
        return new

    return manager.change(lambda host: planner.plan_flavor_change(host, name, changed))


def _check(flavor: Flavor) -> None:
    vm_fields(flavor)
    if idle := _without_effect(flavor):
        log.warning(
            "These properties of the flavor '%s' are kept, but have no effect: %s", flavor.name, ", ".join(idle)
        )


def _without_effect(flavor: Flavor) -> list[str]:
    return [key for key in flavor.properties if not nova_properties.has_effect(key)]


def add_image(
    manager: Manager,
    name: str,
    file: Path,
    kernel: Path | None,
    initrd: Path | None,
    cmdline: str,
    firmware: str | None,
) -> Plan:
    if (initrd or cmdline) and not kernel:
        raise BadInput("--initrd and --cmdline go with --kernel. Add it, or remove them.")
    if not cmdline.isprintable():
        raise BadInput("--cmdline must be one line of printable text.")
    boot_files = {role: path for role, path in ((vm_files.KERNEL, kernel), (vm_files.INITRD, initrd)) if path}
    for path in (file, *boot_files.values()):
        if not (path.is_file() and os.access(path, os.R_OK)):
            raise BadInput(f"{path} is not a readable file on {os.uname().nodename}. Copy it there, or name another.")
    source, folder = file.resolve(), manager.layout.image_folder(name)
    disk_format, size = image_store.inspect(source)
    copies = {role: str(folder / role) for role in boot_files}
    image = DiskImage(name, str(folder / image_store.IMAGE), size, cmdline=cmdline, firmware=firmware, **copies)
    sources = {role: path.resolve() for role, path in boot_files.items()}

    def decide(host: Host) -> Plan:
        step = StoreImage(folder, disk_format, source, sources, host.hypervisor.qemu_user[1])
        return planner.plan_entries(host, [Resource(image, (step,))])

    return manager.change(decide, ask_libvirt=True)  # Only libvirt knows which user will read it.


def add_keypair(manager: Manager, name: str, text: str) -> Plan:
    entry = Resource(Keypair(name, *cloud_files.public_key(text)), ())
    return manager.change(lambda host: planner.plan_entries(host, [entry]))
