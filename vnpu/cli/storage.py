"""Commands about what removed VMs and containers have left."""

import click

from vnpu.cli import common
from vnpu.manager import belongings
from vnpu.manager.target import Target
from vnpu.model.records import Storage, key_of


@click.command("storage-list")
@common.as_json
@click.pass_obj
def list_storage(target: Target, as_json: bool) -> None:
    """List the disks and volumes that were kept when their VMs and containers were removed.

    \b
    vnpu storage-list
    """
    kept = [one for one in target.manager().ledger.resources().values() if isinstance(one.record, Storage)]
    found = belongings.of(kept)
    rows = [
        {"name": one.record.name, "spec": one.origin}
        | {"files": [*found[one.key].files, *found[one.key].spared], "volumes": list(found[one.key].volumes.values())}
        for one in kept
    ]
    common.print_rows(rows, as_json, "name", "spec", "files", "volumes")


@click.command("storage-delete")
@click.argument("names", metavar="STORAGE...", nargs=-1, required=True)
@common.dry_run
@common.as_json
@click.pass_obj
def delete(target: Target, names: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove kept storage for good, apart from files that vnpu did not make or that another domain needs.

    \b
    vnpu storage-delete vm/infer --dry-run
    """
    common.print_plan(target.manager(dry_run).delete(key_of("storage", name) for name in names), as_json, dry_run)
