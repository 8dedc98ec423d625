"""Commands that take a spec file."""

import logging
from pathlib import Path

import click

from vnpu.cli import common
from vnpu.cli.input_file import InputFile
from vnpu.host import text_file
from vnpu.host.spec_file import load_spec
from vnpu.manager import changes
from vnpu.manager.target import Target
from vnpu.model.belongings import NOTHING, Discard
from vnpu.model.errors import BadInput

log = logging.getLogger(__name__)
_spec_file = click.argument("spec", type=InputFile())


@click.command("apply")
@_spec_file
@click.option("--prune", is_flag=True, help="Also remove what this spec made and no longer names. Its data is kept.")
@common.discard_options
@click.option("--adopt", is_flag=True, help="Take over what another spec or a command made under the same names.")
@common.explain
@common.dry_run
@common.as_json
@click.pass_obj
def apply(
    target: Target, spec: Path, prune: bool, discard: Discard, adopt: bool, explain: bool, dry_run: bool, as_json: bool
) -> None:
    """Make the host match a spec: all of it, or none.

    \b
    vnpu apply infer.yaml
    """
    if discard != NOTHING and not prune:
        raise BadInput("Only --prune removes anything. Add it, or leave out the flags that go with it.")
    wanted = load_spec(spec)
    common.show_progress()
    plan = target.manager(dry_run).apply(wanted, prune, explain=explain, discard=discard, adopt=adopt)
    common.print_plan(plan, as_json, dry_run)


@click.command("delete")
@_spec_file
@common.discard_options
@common.dry_run
@common.as_json
@click.pass_obj
def delete(target: Target, spec: Path, discard: Discard, dry_run: bool, as_json: bool) -> None:
    """Remove what a spec names and made. Disks and volumes are kept, for its next `apply`.

    \b
    vnpu delete infer.yaml --dry-run
    """
    wanted = load_spec(spec)
    common.show_progress()
    common.print_plan(target.manager(dry_run).delete_spec(wanted, discard), as_json, dry_run)


@click.command("domxml")
@_spec_file
@click.option("--base", type=InputFile(), metavar="FILE", help="Edit this domain XML, keeping the rest.")
@common.explain
@click.option("--dry-run", "--diff", "diff", is_flag=True, help="Print only what the edit changes.")
@click.pass_obj
def domxml(target: Target, spec: Path, base: Path | None, explain: bool, diff: bool) -> None:
    """Print the domain XML of a spec's one VM. Changes nothing, and needs no daemon.

    \b
    vnpu domxml infer.yaml --base win10.xml --explain
    """
    from vnpu.manager import preview
    from vnpu.render import xml

    text = text_file.read(base, xml.MAX_BYTES) if base else None
    plan = preview.domain_xml(target.manager(dry_run=True), load_spec(spec), text, explain)
    for warning in plan.warnings:
        log.warning("%s", warning)
    for line in plan.explanation:
        click.echo(line, err=True)
    click.echo(changes.diff_of(plan.previews[-1]) if diff else plan.previews[-1].after.removesuffix("\n"))
