"""Commands that move VMs to other hosts."""

from collections.abc import Callable
from typing import Any

import click

from vnpu.cli import common
from vnpu.cli.printing import Done, print_rows
from vnpu.fleet import migration
from vnpu.manager.core import Manager
from vnpu.manager.target import Target
from vnpu.types.errors import VnpuError


def how(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--copy-storage", is_flag=True, help="Copy its disks, if the hosts do not share them."),
        click.option("--stop", "way", flag_value="stopped", help="Shut a running VM down, and start it there."),
        click.option("--live", "way", flag_value="live", help="Move a running VM while it runs."),
    ):
        command = option(command)
    return command


@common.changing("migrate", slow=True)
@click.argument("name", metavar="VM")
@click.argument("destination", metavar="URI")
@how
def migrate(manager: Manager, name: str, destination: str, way: migration.Way | None, copy_storage: bool) -> Done:
    """Move a VM to another host, which gives it slices like those that it has.

    vnpu migrate infer qemu+ssh://beta/system --live --copy-storage
    """
    migration.migrate(manager, name, destination, way, copy_storage)
    return Done("move", "Moved", [f"VM '{name}' to {destination}"])


@click.command("host-drain")
@click.argument("destinations", metavar="URI...", nargs=-1, required=True)
@how
@common.dry_run
@common.as_json
@click.pass_obj
def drain(
    target: Target,
    destinations: tuple[str, ...],
    way: migration.Way | None,
    copy_storage: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Move every VM to the first of these hosts that takes it, live unless --stop, and say why any other stays.

    vnpu host-drain qemu+ssh://beta/system qemu+ssh://gamma/system --copy-storage
    """
    common.show_progress()
    rows = migration.drain(target.manager(dry_run), destinations, way or "live", copy_storage)
    print_rows(rows, as_json, "name", "destination", "reason")
    if stayed := sum(row.destination is None for row in rows):
        raise VnpuError(f"{stayed} of {len(rows)} VMs stay on this host.")
