"""Commands about flavors, images and keypairs, as in OpenStack."""

import logging
from pathlib import Path
from typing import Any

import click

from vnpu.cli import common
from vnpu.cli.input_file import InputFile
from vnpu.fleet.publish import keep_published
from vnpu.host import cloud_files, text_file
from vnpu.manager import catalog
from vnpu.manager.target import Target
from vnpu.model.catalog import DiskImage, Flavor, Keypair, parse_title
from vnpu.model.errors import BadInput
from vnpu.model.records import key_of
from vnpu.model.units import MIB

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


def _with_properties_as_text(rows: list[common.Row]) -> list[common.Row]:
    return [row | {"properties": [f"{key}={value}" for key, value in row["properties"].items()]} for row in rows]


def _delete(target: Target, kind: str, names: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    manager = target.manager(dry_run)
    common.print_plan(manager.delete(key_of(kind, name) for name in names), as_json, dry_run)
    if kind == DiskImage.kind:
        keep_published(manager)


@click.command("flavor-create")
@_new_title
@click.option("--vcpus", type=click.IntRange(1, 4096), default=1, show_default=True, help="How many vCPUs.")
@click.option("--ram", type=click.IntRange(1, 1 << 30), default=256, show_default=True, metavar="MIB", help="Memory.")
@click.option("--disk", type=click.IntRange(0, 1 << 20), default=0, metavar="GIB", help="Or else the image's size.")
@_property
@_description
@common.dry_run
@common.as_json
@click.pass_obj
def flavor_create(target: Target, /, ram: int, disk: int, dry_run: bool, as_json: bool, **fields: Any) -> None:
    """Name a size of server.

    \b
    vnpu flavor-create npu.small --vcpus 2 --ram 2048 --disk 10 --property vnpu:share=25
    vnpu flavor-create a100 --vcpus 8 --ram 32768 --property pci_passthrough:alias=a100:1
    """
    flavor = Flavor(memory=ram * MIB, disk=disk << 30, **fields)
    common.print_plan(catalog.add_flavors(target.manager(dry_run), [flavor]), as_json, dry_run)


@click.command("flavor-import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=InputFile())
@common.dry_run
@common.as_json
@click.pass_obj
def flavor_import(target: Target, files: tuple[Path, ...], dry_run: bool, as_json: bool) -> None:
    """Add flavors that `openstack flavor show -f json` has printed: all of them, or none.

    \b
    vnpu flavor-import g1.large.json
    """
    flavors = {}
    for flavor, not_made in map(cloud_files.flavor, files):
        if flavor.name in flavors:
            raise BadInput(f"Two of the files hold the flavor '{flavor.name}'. Leave one out.")
        flavors[flavor.name] = flavor
        for key in not_made:
            log.warning("The flavor '%s' asks for %s, and vnpu makes only a root disk.", flavor.name, key)
    common.print_plan(catalog.add_flavors(target.manager(dry_run), flavors.values()), as_json, dry_run)


@click.command("flavor-list")
@common.as_json
@click.pass_obj
def flavor_list(target: Target, as_json: bool) -> None:
    """List the flavors.

    \b
    vnpu flavor-list
    """
    rows = [catalog.flavor_row(flavor) for flavor in target.manager().records(Flavor)]
    columns = "name", "vcpus", "memory", "disk", "properties"
    common.print_rows(rows if as_json else _with_properties_as_text(rows), as_json, *columns)


@click.command("flavor-show")
@click.argument("name", metavar="FLAVOR")
@common.as_json
@click.pass_obj
def flavor_show(target: Target, name: str, as_json: bool) -> None:
    """Show a flavor, and which of its properties have no effect here.

    \b
    vnpu flavor-show npu.small
    """
    row = catalog.flavor_row(target.manager().record(Flavor, name))
    common.print_details(row if as_json else _with_properties_as_text([row])[0], as_json)


@click.command("flavor-set")
@click.argument("name", metavar="FLAVOR")
@_property
@click.option("--unset", multiple=True, metavar="KEY", help="Remove this property.")
@_description
@common.dry_run
@common.as_json
@click.pass_obj
def flavor_set(
    target: Target,
    name: str,
    properties: dict[str, str],
    unset: tuple[str, ...],
    description: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Change a flavor's properties. Its servers stay as they are until they are resized.

    \b
    vnpu flavor-set npu.small --property vnpu:template=half --unset vnpu:share
    """
    plan = catalog.change_flavor(target.manager(dry_run), name, properties, unset, description)
    common.print_plan(plan, as_json, dry_run)


@click.command("flavor-delete")
@click.argument("names", metavar="FLAVOR...", nargs=-1, required=True)
@common.dry_run
@common.as_json
@click.pass_obj
def flavor_delete(target: Target, names: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove flavors. Their servers stay as they are.

    \b
    vnpu flavor-delete npu.small
    """
    _delete(target, Flavor.kind, names, dry_run, as_json)


@click.command("image-create")
@_new_title
@click.option("--file", type=_file_there, required=True, help="A disk image on the host: qcow2, raw, and the like.")
@click.option("--kernel", type=_file_there, help="Boot this, for a disk that has no boot loader.")
@click.option("--initrd", type=_file_there, help="The kernel's initrd.")
@click.option("--cmdline", default="", metavar="TEXT", help="The kernel's command line.")
@click.option("--firmware", type=click.Choice(["bios", "efi"]), help="What the disk boots with.")
@common.dry_run
@common.as_json
@click.pass_obj
def image_create(target: Target, /, dry_run: bool, as_json: bool, **image: Any) -> None:
    """Copy a disk image into vnpu's store, where servers' disks rest on it.

    \b
    vnpu image-create debian --file debian-12-genericcloud-amd64.qcow2
    """
    common.show_progress()
    manager = target.manager(dry_run)
    common.print_plan(catalog.add_image(manager, **image), as_json, dry_run)
    keep_published(manager)


@click.command("image-list")
@common.as_json
@click.pass_obj
def image_list(target: Target, as_json: bool) -> None:
    """List the images.

    \b
    vnpu image-list
    """
    manager = target.manager()
    rows = [catalog.image_row(manager, image) for image in manager.records(DiskImage)]
    common.print_rows(rows, as_json, "name", "disk", "firmware", "used_by")


@click.command("image-show")
@click.argument("name", metavar="IMAGE")
@common.as_json
@click.pass_obj
def image_show(target: Target, name: str, as_json: bool) -> None:
    """Show an image, and the VMs that rest on it.

    \b
    vnpu image-show debian
    """
    manager = target.manager()
    common.print_details(catalog.image_row(manager, manager.record(DiskImage, name)), as_json)


@click.command("image-delete")
@click.argument("names", metavar="IMAGE...", nargs=-1, required=True)
@common.dry_run
@common.as_json
@click.pass_obj
def image_delete(target: Target, names: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove vnpu's copies of images that no VM rests on.

    \b
    vnpu image-delete debian
    """
    _delete(target, DiskImage.kind, names, dry_run, as_json)


@click.command("keypair-create")
@_new_title
@click.option("--public-key", type=InputFile(), required=True, help="From ssh-keygen: the .pub file.")
@common.dry_run
@common.as_json
@click.pass_obj
def keypair_create(target: Target, name: str, public_key: Path, dry_run: bool, as_json: bool) -> None:
    """Name an SSH public key, for logging in to servers.

    \b
    vnpu keypair-create mine --public-key ~/.ssh/id_ed25519.pub
    """
    text = text_file.read(public_key, _MOST_KEY_BYTES)
    common.print_plan(catalog.add_keypair(target.manager(dry_run), name, text), as_json, dry_run)


@click.command("keypair-list")
@common.as_json
@click.pass_obj
def keypair_list(target: Target, as_json: bool) -> None:
    """List the keypairs.

    \b
    vnpu keypair-list
    """
    rows = [catalog.keypair_row(keypair) for keypair in target.manager().records(Keypair)]
    common.print_rows(rows, as_json, "name", "fingerprint")


@click.command("keypair-show")
@click.argument("name", metavar="KEYPAIR")
@common.as_json
@click.pass_obj
def keypair_show(target: Target, name: str, as_json: bool) -> None:
    """Show a keypair's public key.

    \b
    vnpu keypair-show mine
    """
    common.print_details(catalog.keypair_row(target.manager().record(Keypair, name)), as_json)


@click.command("keypair-delete")
@click.argument("names", metavar="KEYPAIR...", nargs=-1, required=True)
@common.dry_run
@common.as_json
@click.pass_obj
def keypair_delete(target: Target, names: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove keypairs. Servers that were given one go on accepting it.

    \b
    vnpu keypair-delete mine
    """
    _delete(target, Keypair.kind, names, dry_run, as_json)
