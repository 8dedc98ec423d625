"""Commands that take a spec file."""

import logging

import click

from vnpu.cli import common
from vnpu.config.input_file import InputFile
from vnpu.config.spec_file import load_spec
from vnpu.manager import changes
from vnpu.manager.core import Manager
from vnpu.manager.target import Target
from vnpu.types.errors import BadInput
from vnpu.types.plan import Plan
from vnpu.types.storage import NOTHING, Discard

log = logging.getLogger(__name__)
_spec_file = click.argument("spec", type=common.FileArgument())


@common.changing("apply", slow=True)
@_spec_file
@click.option("--prune", is_flag=True, help="Also remove what this spec made and no longer names. Its data is kept.")
@common.discard_options
@click.option("--adopt", is_flag=True, help="Take over what another spec or a command made under the same names.")
@common.explain
def apply(manager: Manager, spec: InputFile, prune: bool, discard: Discard, adopt: bool, explain: bool) -> Plan:
    """Make the host match a spec: all of it, or none.

    vnpu apply infer.yaml
    """
    if discard != NOTHING and not prune:
        raise BadInput("Only --prune removes anything. Add it, or leave out the flags that go with it.")
    return manager.apply(load_spec(spec), prune, explain=explain, discard=discard, adopt=adopt)


@common.changing("delete", slow=True)
@_spec_file
@common.discard_options
def delete(manager: Manager, spec: InputFile, discard: Discard) -> Plan:
    """Remove what a spec names and made. Disks and volumes are kept, for its next `apply`.

    vnpu delete infer.yaml --dry-run
    """
    return manager.delete_spec(load_spec(spec), discard)


@click.command("domxml")
@_spec_file
@click.option("--base", type=common.FileArgument(), metavar="FILE", help="Edit this domain XML, keeping the rest.")
@common.explain
@click.option("--dry-run", "--diff", "diff", is_flag=True, help="Print only what the edit changes.")
@click.pass_obj
def domxml(target: Target, spec: InputFile, base: InputFile | None, explain: bool, diff: bool) -> None:
    """Print the domain XML of a spec's one VM. Changes nothing, and needs no daemon.

    vnpu domxml infer.yaml --base win10.xml --explain
    """
    from vnpu.libvirt.domxml import xml
    from vnpu.manager import preview

    text = xml.text_of(base) if base else None
    plan = preview.domain_xml(target.manager(dry_run=True), load_spec(spec), text, explain)
    for warning in plan.warnings:
        log.warning("%s", warning)
    for line in plan.explanation:
        click.echo(line, err=True)
    click.echo(changes.diff_of(plan.previews[-1]) if diff else plan.previews[-1].after.removesuffix("\n"))
