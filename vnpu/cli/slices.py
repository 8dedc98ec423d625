"""Commands about slices."""

import dataclasses
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from vnpu.cli import common
from vnpu.cli.common import parsed_by
from vnpu.manager import lifecycle, reports
from vnpu.manager.target import Target
from vnpu.model import signals
from vnpu.model.errors import BadInput
from vnpu.model.records import key_of
from vnpu.model.spec import PRIORITIES, VIAS, Nic, SliceSpec, Spec
from vnpu.model.transports import TRANSPORTS, VFIO_USER
from vnpu.model.units import parse_address, parse_mac, parse_share, parse_share_or_zero, parse_size

_SHARE = click.option(
    "--share", metavar="PERCENT", callback=parsed_by(parse_share_or_zero), help="Its part of the time."
)
_POLICY = common.policy_option("Among the slices that are cut from it, if not the one that it is under:")
_PRIORITY_HELP = "A high one preempts its siblings, as far as its share goes."
_CEILING_HELP = "It follows its load between its share and this."


@click.command("slice-create")
@common.new_name
@click.option("--card", metavar="CARD", help="The card to cut it from.  [default: by the host's strategy]")
@click.option("--from", "parent", metavar="SLICE", help="Cut it from a slice instead.")
@_SHARE
@click.option("--memory", metavar="SIZE", callback=parsed_by(parse_size), help="[default: as its share]")
@click.option("--priority", type=click.Choice(PRIORITIES), default="normal", help=_PRIORITY_HELP)
@click.option("--ceiling", metavar="PERCENT", callback=parsed_by(parse_share), help=_CEILING_HELP)
@_POLICY
@click.option("--template", metavar="NAME", help="A size from template-list, instead of a share.")
@click.option("--via", type=click.Choice(VIAS), help="How a real card is cut.  [default: by the card]")
@click.option("--mac", metavar="ADDRESS", callback=parsed_by(parse_mac), help="Of a NIC's VF.")
@click.option("--vlan", type=click.IntRange(0, 4094), help="Of a NIC's VF.")
@click.option("--spoof-check/--no-spoof-check", default=None, help="Whether a NIC's VF must send from its own MAC.")
@click.option("--trust/--no-trust", default=None, help="Whether a NIC's VF may change its MAC or be promiscuous.")
@common.explain
@common.dry_run
@common.as_json
@click.pass_obj
def create(target: Target, /, explain: bool, dry_run: bool, as_json: bool, **wanted: Any) -> None:
    """Cut a slice.

    \b
    vnpu slice-create a --card npu0 --share 25 --memory 1GiB
    vnpu slice-create b --template quarter
    """
    if wanted["card"] and wanted["parent"]:
        raise BadInput("A slice is cut from a --card or --from another slice. Keep one of the two.")
    if wanted["share"] is None and not (wanted["template"] or wanted["via"]):
        raise BadInput("Say how much: give --share or --template, or for a real card --via.")
    nic = Nic(**{field.name: wanted.pop(field.name) for field in dataclasses.fields(Nic)})
    wanted |= {"nic": None if nic == Nic() else nic, "card": parse_address(wanted["card"] or "") or wanted["card"]}
    plan = target.manager(dry_run).apply(Spec(slices=(SliceSpec(**wanted),)), only_new=True, explain=explain)
    common.print_plan(plan, as_json, dry_run)


@click.command("slice-resize")
@click.argument("name", metavar="SLICE")
@_SHARE
@click.option("--memory", metavar="SIZE", callback=parsed_by(parse_size), help="At least what it is using.")
@click.option("--priority", type=click.Choice(PRIORITIES), help=_PRIORITY_HELP)
@click.option("--ceiling", metavar="PERCENT|none", help=_CEILING_HELP)
@_POLICY
@common.dry_run
@common.as_json
@click.pass_obj
def resize(target: Target, /, name: str, dry_run: bool, as_json: bool, **settings: Any) -> None:
    """Change a vNPU's slice while it works. What is left out stays as it is.

    \b
    vnpu slice-resize a --share 50
    """
    given = common.given(settings)
    if not given:
        raise BadInput("There is nothing to change. Give --share, --memory, --priority, --ceiling or --policy.")
    if "ceiling" in given:
        given["ceiling"] = None if given["ceiling"] == "none" else parse_share(given["ceiling"])
    plan = target.manager(dry_run).resize_slice(name, lambda spec: dataclasses.replace(spec, **given))
    common.print_plan(plan, as_json, dry_run)


@click.command("slice-delete")
@click.argument("names", metavar="SLICE...", nargs=-1, required=True)
@common.dry_run
@common.as_json
@click.pass_obj
def delete(target: Target, names: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Give slices back to their cards: all of them, or none.

    \b
    vnpu slice-delete a b
    """
    common.print_plan(target.manager(dry_run).delete(key_of("slice", name) for name in names), as_json, dry_run)


@click.command("slice-list")
@common.as_json
@click.pass_obj
def list_slices(target: Target, as_json: bool) -> None:
    """List the slices.

    \b
    vnpu slice-list --json
    """
    columns = ("name", "card", "parent", "share", "memory", "priority", "state", "owner")
    common.print_rows(reports.slices(target.manager()), as_json, *columns)


@click.command("slice-info")
@click.argument("name", metavar="SLICE")
@click.option(
    "--measure", is_flag=True, help="First load it for 8 seconds, to find its FLOPS, bandwidth and precisions."
)
@common.as_json
@click.pass_obj
def info(target: Target, name: str, measure: bool, as_json: bool) -> None:
    """Show a slice's specification, topology, state, use and CDI name.

    \b
    vnpu slice-info a
    vnpu slice-info a --measure
    """
    from vnpu.monitor import capability

    manager = target.manager()
    row = reports.one(reports.slices(manager), "slice", name)
    measured = (capability.measure if measure else capability.remembered)(manager, row)
    hint = "not yet; add --measure" if row["usage"]["sessions"] is not None and not as_json else None
    common.print_details(row | {"measured": measured or hint}, as_json)


@click.command("slice-serve")
@click.argument("name", metavar="SLICE")
@click.argument("socket", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--transport", type=click.Choice(TRANSPORTS), default=VFIO_USER, show_default=True, help="To QEMU.")
@click.pass_obj
def serve(target: Target, name: str, socket: Path, transport: str) -> None:
    """Offer a slice as a PCI device to a QEMU that libvirt does not manage, until interrupted.

    \b
    vnpu slice-serve a /tmp/a.sock
    """
    with signals.until_interrupted():
        lifecycle.serve_slice(target.manager(), name, socket, transport, lambda: click.echo(f"Serving at {socket}"))


@click.command("exec")
@click.argument("name", metavar="SLICE")
@click.argument("command", nargs=-1, required=True)
@click.pass_obj
def execute(target: Target, name: str, command: tuple[str, ...]) -> None:
    """Run a program on a slice, passing on its streams and exit status.

    Its `import onnxruntime` runs on the slice too. With several slices, as in a,b, its calls are spread over them.

    \b
    vnpu exec a -- python3 infer.py
    """
    manager = target.manager(recover=False)
    manager.recover(ask_libvirt=False)  # A libvirt that hangs must not hold a program up.
    environment = lifecycle.workload_environment(manager, name.split(","))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and the program would inherit that.
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        click.echo(f"error: Cannot run '{command[0]}': {error.strerror}. Check its name and PATH.", err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
