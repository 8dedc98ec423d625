"""Commands about slices."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from vnpu.cli import common
from vnpu.cli.printing import print_details
from vnpu.config import spec_values
from vnpu.config.value import Value
from vnpu.linux import program_groups, signals
from vnpu.manager import lifecycle, reports, workloads
from vnpu.manager.core import Manager
from vnpu.manager.target import Target
from vnpu.types.codec import to_plain
from vnpu.types.plan import Plan
from vnpu.types.records import key_of
from vnpu.types.spec import PRIORITIES, VIAS, Spec
from vnpu.types.transports import TRANSPORTS, VFIO_USER

_SHARE = click.option("--share", metavar="PERCENT", help="Its part of the time.")
_POLICY = common.policy_option("Among the slices that are cut from it, if not the one that it is under:")
_PRIORITY_HELP = "A high one preempts its siblings, as far as its share goes."
_CEILING_HELP = "It follows its load between its share and this."


@common.changing("slice-create")
@common.new_name
@click.option("--card", metavar="CARD", help="The card to cut it from.  [default: by the host's strategy]")
@click.option("--from", metavar="SLICE", help="Cut it from a slice instead.")
@_SHARE
@click.option("--memory", metavar="SIZE", help="[default: as its share]")
@click.option("--priority", type=click.Choice(PRIORITIES), default="normal", help=_PRIORITY_HELP)
@click.option("--ceiling", metavar="PERCENT", help=_CEILING_HELP)
@_POLICY
@click.option("--template", metavar="NAME", help="A size from template-list, instead of a share.")
@click.option("--via", type=click.Choice(VIAS), help="How a real card is cut.  [default: by the card]")
@click.option("--decoders", metavar="N", help="The video decoders that it needs, on a real card.")
@click.option("--encoders", metavar="N", help="The video encoders that it needs.")
@click.option("--bitstream", metavar="FILE", help="Load this into its region of an FPGA.")
@click.option("--mac", metavar="ADDRESS", help="Of a NIC's VF.")
@click.option("--vlan", metavar="N", help="Of a NIC's VF.")
@click.option("--spoof-check/--no-spoof-check", default=None, help="Whether a NIC's VF must send from its own MAC.")
@click.option("--trust/--no-trust", default=None, help="Whether a NIC's VF may change its MAC or be promiscuous.")
@common.explain
def create(manager: Manager, /, explain: bool, **given: Any) -> Plan:
    """Cut a slice.

    vnpu slice-create a --card npu0 --share 25 --memory 1GiB
    vnpu slice-create b --template quarter
    """
    return manager.apply(Spec(slices=(spec_values.slice_spec(Value.of(given)),)), only_new=True, explain=explain)


@common.changing("slice-move")
@click.argument("name", metavar="SLICE")
@click.option("--card", required=True, help="The emulated card to move it to.")
def move(manager: Manager, name: str, card: str) -> Plan:
    """Move a slice to another card. Its programs see one slow call.

    vnpu slice-move a --card npu1
    """
    from vnpu.manager import parking

    return parking.move_slice(manager, name, card)


@common.changing("slice-resize")
@click.argument("name", metavar="SLICE")
@_SHARE
@click.option("--memory", metavar="SIZE", help="At least what it is using.")
@click.option("--priority", type=click.Choice(PRIORITIES), help=_PRIORITY_HELP)
@click.option("--ceiling", metavar="PERCENT|none", help=_CEILING_HELP)
@_POLICY
def resize(manager: Manager, /, name: str, **given: Any) -> Plan:
    """Change a vNPU's slice while it works. What is left out stays as it is.

    vnpu slice-resize a --share 50
    """
    return manager.resize_slice(name, spec_values.slice_change(Value.of(given)))


@common.changing("slice-delete")
@click.argument("names", metavar="SLICE...", nargs=-1, required=True)
def delete(manager: Manager, names: tuple[str, ...]) -> Plan:
    """Give slices back to their cards: all of them, or none.

    vnpu slice-delete a b
    """
    return manager.delete(key_of("slice", name) for name in names)


@common.reporting("slice-list", "name", "card", "parent", "share", "memory", "priority", "state", "owner")
def list_slices(manager: Manager) -> object:
    """List the slices.

    vnpu slice-list --json
    """
    return reports.slices(manager)


@click.command("slice-info")
@click.argument("name", metavar="SLICE")
@click.option(
    "--measure", is_flag=True, help="First load it for 8 seconds, to find its FLOPS, bandwidth and precisions."
)
@common.as_json
@click.pass_obj
def info(target: Target, name: str, measure: bool, as_json: bool) -> None:
    """Show a slice's specification, topology, state, use and CDI name.

    vnpu slice-info a
    vnpu slice-info a --measure
    """
    from vnpu.monitor import capability

    manager = target.manager()
    granted = reports.slice(manager, name)
    measured = (capability.measure if measure else capability.remembered)(manager, granted)
    can_measure = granted.usage.sessions is not None and granted.topology.attachment != "shim"
    hint = "not yet; add --measure" if can_measure and not as_json else None
    print_details(to_plain(granted) | {"measured": measured or hint}, as_json)


@click.command("slice-serve")
@click.argument("name", metavar="SLICE")
@click.argument("socket", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--transport", type=click.Choice(TRANSPORTS), default=VFIO_USER, show_default=True, help="To QEMU.")
@click.pass_obj
def serve(target: Target, name: str, socket: Path, transport: str) -> None:
    """Offer a slice as a PCI device to a QEMU that libvirt does not manage, until interrupted.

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

    It and its children are held to the slice's share and memory. On an emulated card, its `import onnxruntime` runs
    on the slice, and with several slices, as in a,b, its calls are spread over them.

    vnpu exec a -- python3 infer.py
    """
    manager = target.manager(recover=False)
    manager.recover(ask_libvirt=False)  # A libvirt that hangs must not hold a program up.
    environment = workloads.environment(manager, names := name.split(","))
    program_groups.enter(workloads.folder_of(manager, names[0]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and the program would inherit that.
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        click.echo(f"error: Cannot run '{command[0]}': {error.strerror}. Check its name and PATH.", err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
