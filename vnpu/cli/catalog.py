"""Commands about flavors, images and keypairs, as in OpenStack."""

import logging
from pathlib import Path
from typing import Any

import click

from vnpu.cli import common
from vnpu.config import cloud_files
from vnpu.config.input_file import InputFile
from vnpu.fleet.publish import keep_published
from vnpu.manager import catalog
from vnpu.manager.core import Manager
from vnpu.types.catalog import DiskImage, Flavor, Keypair, parse_title
from vnpu.types.errors import BadInput
from vnpu.types.plan import Plan
from vnpu.types.records import key_of
from vnpu.types.units import MIB

log = logging.getLogger(__name__)
_MOST_KEY_BYTES = 1 << 16
_new_title = click.argument("name", callback=common.parsed_by(parse_title))
_file_there = click.Path(path_type=Path, readable=False)


def _properties(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    parts = [pair.partition("=") for pair in pairs]
    for key, equals, value in parts:
        if not (key and equals and (key + value).isprintable()):
            raise BadInput(f"{key + equals + value!r} is not a property. Write it like hw:cpu_policy=dedicated.")
    return {key: value for key, _, value in parts}


_property = click.option(
    "--property", "properties", multiple=True, metavar="KEY=VALUE", callback=_properties, help="Nova's, or vnpu:*."
)
_description = click.option("--description", metavar="TEXT", help="What it is for.")


@common.changing("flavor-create")
@_new_title
@click.option("--vcpus", type=click.IntRange(1, 4096), default=1, show_default=True, help="How many vCPUs.")
@click.option("--ram", type=click.IntRange(1, 1 << 30), default=256, show_default=True, metavar="MIB", help="Memory.")
@click.option("--disk", type=click.IntRange(0, 1 << 20), default=0, metavar="GIB", help="Or else the image's size.")
@_property
@_description
def flavor_create(manager: Manager, /, ram: int, disk: int, **fields: Any) -> Plan:
    """Name a size of server.

    vnpu flavor-create npu.small --vcpus 2 --ram 2048 --disk 10 --property vnpu:share=25
    vnpu flavor-create a100 --vcpus 8 --ram 32768 --property pci_passthrough:alias=a100:1
    """
    return catalog.add_flavors(manager, [Flavor(memory=ram * MIB, disk=disk << 30, **fields)])


@common.changing("flavor-import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=common.FileArgument())
def flavor_import(manager: Manager, files: tuple[InputFile, ...]) -> Plan:
    """Add flavors that `openstack flavor show -f json` has printed: all of them, or none.

    vnpu flavor-import g1.large.json
    """
    flavors = {}
    for flavor, not_made in map(cloud_files.flavor, files):
        if flavor.name in flavors:
            raise BadInput(f"Two of the files hold the flavor '{flavor.name}'. Leave one out.")
        flavors[flavor.name] = flavor
        for key in not_made:
            log.warning("The flavor '%s' asks for %s, and vnpu makes only a root disk.", flavor.name, key)
    return catalog.add_flavors(manager, flavors.values())


@common.reporting("flavor-list", "name", "vcpus", "memory", "disk", "properties")
def flavor_list(manager: Manager) -> object:
    """List the flavors.

    vnpu flavor-list
    """
    return list(map(catalog.flavor_report, manager.records(Flavor)))


@common.reporting("flavor-show")
@click.argument("name", metavar="FLAVOR")
def flavor_show(manager: Manager, name: str) -> object:
    """Show a flavor, and which of its properties have no effect here.

    vnpu flavor-show npu.small
    """
    return catalog.flavor_report(manager.record(Flavor, name))


@common.changing("flavor-set")
@click.argument("name", metavar="FLAVOR")
@_property
@click.option("--unset", multiple=True, metavar="KEY", help="Remove this property.")
@_description
def flavor_set(
    manager: Manager, name: str, properties: dict[str, str], unset: tuple[str, ...], description: str | None
) -> Plan:
    """Change a flavor's properties. Its servers stay as they are until they are resized.

    vnpu flavor-set npu.small --property vnpu:template=half --unset vnpu:share
    """
    return catalog.change_flavor(manager, name, properties, unset, description)


@common.changing("flavor-delete")
@click.argument("names", metavar="FLAVOR...", nargs=-1, required=True)
def flavor_delete(manager: Manager, names: tuple[str, ...]) -> Plan:
    """Remove flavors. Their servers stay as they are.

    vnpu flavor-delete npu.small
    """
    return manager.delete(key_of("flavor", name) for name in names)


@common.changing("image-create", slow=True)
@_new_title
@click.option("--file", type=_file_there, required=True, help="A disk image on the host: qcow2, raw, and the like.")
@click.option("--kernel", type=_file_there, help="Boot this, for a disk that has no boot loader.")
@click.option("--initrd", type=_file_there, help="The kernel's initrd.")
@click.option("--cmdline", default="", metavar="TEXT", help="The kernel's command line.")
@click.option("--firmware", type=click.Choice(["bios", "efi"]), help="What the disk boots with.")
def image_create(manager: Manager, /, **image: Any) -> Plan:
    """Copy a disk image into vnpu's store, where servers' disks rest on it.

    vnpu image-create debian --file debian-12-genericcloud-amd64.qcow2
    """
    plan = catalog.add_image(manager, **image)
    keep_published(manager)
    return plan


@common.reporting("image-list", "name", "disk", "firmware", "used_by")
def image_list(manager: Manager) -> object:
    """List the images.

    vnpu image-list
    """
    return [catalog.image_report(manager, image) for image in manager.records(DiskImage)]


@common.reporting("image-show")
@click.argument("name", metavar="IMAGE")
def image_show(manager: Manager, name: str) -> object:
    """Show an image, and the VMs that rest on it.

    vnpu image-show debian
    """
    return catalog.image_report(manager, manager.record(DiskImage, name))


@common.changing("image-delete")
@click.argument("names", metavar="IMAGE...", nargs=-1, required=True)
def image_delete(manager: Manager, names: tuple[str, ...]) -> Plan:
    """Remove vnpu's copies of images that no VM rests on.

    vnpu image-delete debian
    """
    plan = manager.delete(key_of("image", name) for name in names)
    keep_published(manager)
    return plan


@common.changing("keypair-create")
@_new_title
@click.option("--public-key", type=common.FileArgument(), required=True, help="From ssh-keygen: the .pub file.")
def keypair_create(manager: Manager, name: str, public_key: InputFile) -> Plan:
    """Name an SSH public key, for logging in to servers.

    vnpu keypair-create mine --public-key ~/.ssh/id_ed25519.pub
    """
    return catalog.add_keypair(manager, name, public_key.text(_MOST_KEY_BYTES))


@common.reporting("keypair-list", "name", "fingerprint")
def keypair_list(manager: Manager) -> object:
    """List the keypairs.

    vnpu keypair-list
    """
    return manager.records(Keypair)


@common.reporting("keypair-show")
@click.argument("name", metavar="KEYPAIR")
def keypair_show(manager: Manager, name: str) -> object:
    """Show a keypair's public key.

    vnpu keypair-show mine
    """
    return manager.record(Keypair, name)


@common.changing("keypair-delete")
@click.argument("names", metavar="KEYPAIR...", nargs=-1, required=True)
def keypair_delete(manager: Manager, names: tuple[str, ...]) -> Plan:
    """Remove keypairs. Servers that were given one go on accepting it.

    vnpu keypair-delete mine
    """
    return manager.delete(key_of("keypair", name) for name in names)
