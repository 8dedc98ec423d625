"""Flavors, images and keypairs. The keys of these rows are public JSON fields."""

import logging
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from vnpu import planner
from vnpu.drivers import DRIVERS
from vnpu.host import cloud_files, nova_properties, yaml_tree
from vnpu.manager.core import Manager
from vnpu.manager.reports import Row
from vnpu.model import vm_files
from vnpu.model.catalog import DiskImage, Flavor, Keypair
from vnpu.model.errors import BadInput, NotFound
from vnpu.model.host import Host
from vnpu.model.plan import Plan, Resource, Step
from vnpu.planner.draft import Draft
from vnpu.planner.ownership import vm_of
from vnpu.runtimes import image_store

log = logging.getLogger(__name__)


def vm_fields(flavor: Flavor) -> dict[str, Any]:
    """The fields of a VmSpec that it sets, but for the disk."""
    effective = {key: value for key, value in flavor.properties.items() if nova_properties.has_effect(key)}
    fields = nova_properties.vm_fields(yaml_tree.of(effective, f"The flavor '{flavor.name}'"))
    return {"vcpus": flavor.vcpus, "memory": flavor.memory, "cpu_policy": "shared"} | fields


def add_flavors(manager: Manager, flavors: Collection[Flavor]) -> Plan:
    for flavor in flavors:
        _check(flavor)
    entries = [Resource(flavor, ()) for flavor in flavors]
    return manager.change(lambda host: planner.plan_entries(host, DRIVERS, entries))


def change_flavor(
    manager: Manager, name: str, put: dict[str, str], unset: Collection[str], description: str | None
) -> Plan:
    """Servers keep what it was when they were made or last resized."""

    def decide(host: Host) -> Plan:
        draft = Draft(host, DRIVERS)
        old = draft.require(Flavor, name)
        for key in set(unset).difference(old.properties):
            raise NotFound(f"The flavor '{name}' has no property '{key}'. See `vnpu flavor-show {name}`.")
        properties = {key: value for key, value in old.properties.items() if key not in unset} | put
        new = replace(old, properties=properties, description=old.description if description is None else description)
        _check(new)
        draft.put(Resource(new, ()))
        return draft.plan()

    return manager.change(decide)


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
    args = {"folder": str(folder), "format": disk_format, "source": str(source)}
    sources = {role: str(path.resolve()) for role, path in boot_files.items()}

    def decide(host: Host) -> Plan:
        step = Step("image.store", args | {"boot_files": sources, "group": host.hypervisor.qemu_user[1]})
        return planner.plan_entries(host, DRIVERS, [Resource(image, (step,))])

    return manager.change(decide, ask_libvirt=True)  # Only libvirt knows which user will read it.


def add_keypair(manager: Manager, name: str, text: str) -> Plan:
    entry = Resource(Keypair(name, *cloud_files.public_key(text)), ())
    return manager.change(lambda host: planner.plan_entries(host, DRIVERS, [entry]))


def flavor_row(flavor: Flavor) -> Row:
    sizes = {"vcpus": flavor.vcpus, "memory": flavor.memory, "disk": flavor.disk or None}
    properties = {"properties": flavor.properties, "without_effect": _without_effect(flavor)}
    return {"name": flavor.name, **sizes, **properties, "description": flavor.description}


def image_row(manager: Manager, image: DiskImage) -> Row:
    boot = {"kernel": image.kernel, "initrd": image.initrd, "cmdline": image.cmdline or None}
    users = [vm.name for vm in map(vm_of, manager.ledger.resources().values()) if vm and vm.spec.image == image.path]
    return {"name": image.name, "disk": image.size, "path": image.path, **boot} | {
        "firmware": image.firmware,
        "used_by": users,
    }


def keypair_row(keypair: Keypair) -> Row:
    return {"name": keypair.name, "fingerprint": keypair.fingerprint, "public_key": keypair.public_key}
