"""Commands that take a spec file."""

from pathlib import Path

import click

from vnpu import planner
from vnpu.cli import common
from vnpu.cli.common import Target
from vnpu.host.spec_file import load_spec
from vnpu.manager import Manager

_spec_file = click.argument("spec", type=click.Path(path_type=Path))


@click.command("apply")
@_spec_file
@click.option("--prune", is_flag=True, help="Also remove what this spec made and no longer names.")
@common.dry_run
@common.as_json
@click.pass_obj
def apply(target: Target, spec: Path, prune: bool, dry_run: bool, as_json: bool) -> None:
    """Make the host match a spec: all of it, or none.

    \b
    vnpu apply infer.yaml
    """
    wanted = load_spec(spec)
    common.show_progress()
    common.print_plan(target.manager(dry_run).apply(wanted, prune), as_json, dry_run)


@click.command("delete")
@_spec_file
@common.dry_run
@common.as_json
@click.pass_obj
def delete(target: Target, spec: Path, dry_run: bool, as_json: bool) -> None:
    """Remove what a spec names, with its VMs' disks. Their images are kept."""
    keys = planner.keys_named(load_spec(spec))
    common.show_progress()
    common.print_plan(target.manager(dry_run).delete(keys, missing_ok=True), as_json, dry_run)


@click.command("domxml")
@_spec_file
@click.pass_obj
def domxml(target: Target, spec: Path) -> None:
    """Print the domain XML of a spec's one VM. Changes nothing, and needs no daemon."""
    click.echo(Manager(target.layout, target.uri, dry_run=True).domain_xml(load_spec(spec)), nl=False)
