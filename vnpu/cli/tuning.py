"""Commands that change or audit any libvirt domain, running or not."""

import sys
from collections.abc import Callable
from pathlib import Path

import click

from vnpu.cli import common
from vnpu.cli.common import parsed_by
from vnpu.cli.input_file import InputFile
from vnpu.host import text_file
from vnpu.manager import changes, placement
from vnpu.manager.target import Target
from vnpu.model.domain import Fitting
from vnpu.model.errors import BadInput, VnpuError
from vnpu.model.plan import Plan
from vnpu.model.transports import TRANSPORTS
from vnpu.model.units import MAX_CPU, format_cpus, parse_cpus, parse_share, parse_size
from vnpu.planner import vm_changes
from vnpu.planner.draft import Draft
from vnpu.render import xml

_vm = click.argument("name", metavar="VM")
_slice = click.argument("slice_name", metavar="SLICE")
# Scripts written for virsh pass these. vnpu always changes both, so that the two never disagree.
_live = click.option("--live", "--config", "--current", is_flag=True, hidden=True, expose_value=False)


def _change(target: Target, name: str, decide: Callable[[Draft], Fitting | None], dry_run: bool, as_json: bool) -> None:
    common.print_plan(placement.change(target.manager(dry_run), name, decide), as_json, dry_run)


@click.command("attach-slice")
@_vm
@_slice
@click.option("--repin", is_flag=True, help="Also move its vCPUs and memory beside the card, replacing its own pins.")
@click.option("--transport", type=click.Choice(TRANSPORTS), help="For a vNPU.  [default: the VM's own, else ivshmem]")
@common.explain
@common.dry_run
@common.as_json
@click.pass_obj
def attach(
    target: Target,
    name: str,
    slice_name: str,
    repin: bool,
    transport: str | None,
    explain: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Give a slice to any domain. The rest of its XML stays as it is.

    \b
    vnpu attach-slice win10 a --dry-run
    """
    plan = placement.attach(target.manager(dry_run), name, slice_name, repin, explain, transport)
    common.print_plan(plan, as_json, dry_run)


@click.command("detach-slice")
@_vm
@_slice
@common.dry_run
@common.as_json
@click.pass_obj
def detach(target: Target, name: str, slice_name: str, dry_run: bool, as_json: bool) -> None:
    """Take a slice from a domain, once its guest has let go. The slice is kept.

    \b
    vnpu detach-slice win10 a
    """
    _change(target, name, lambda draft: vm_changes.detach(draft, name, slice_name), dry_run, as_json)


@click.command("release")
@_vm
@common.dry_run
@common.as_json
@click.pass_obj
def release(target: Target, name: str, dry_run: bool, as_json: bool) -> None:
    """Undo all of vnpu's edits to a domain that it did not create. Its slices are kept.

    \b
    vnpu release win10
    """
    common.print_plan(placement.release(target.manager(dry_run), name), as_json, dry_run)


@click.command("vcpupin")
@_vm
@click.argument("vcpu", required=False, type=click.IntRange(0, MAX_CPU))
@click.argument("cpus", metavar="[CPULIST]", required=False, callback=parsed_by(parse_cpus))
@_live
@common.dry_run
@common.as_json
@click.pass_obj
def vcpupin(
    target: Target, name: str, vcpu: int | None, cpus: tuple[int, ...] | None, dry_run: bool, as_json: bool
) -> None:
    """Show where vCPUs run, or pin one to CPUs that nobody else owns.

    \b
    vnpu vcpupin infer 0 12
    """
    if vcpu is not None and cpus is not None:
        _change(target, name, lambda draft: vm_changes.pin(draft, name, vcpu, cpus), dry_run, as_json)
        return
    pins = placement.pins(target.manager(), name)
    if vcpu is not None and vcpu not in pins:
        raise BadInput(f"The VM '{name}' has vCPUs {format_cpus(pins)}, and no vCPU {vcpu}.")
    rows = [{"vcpu": number, "cpus": list(pin)} for number, pin in pins.items() if vcpu in (None, number)]
    common.print_rows(rows, as_json, "vcpu", "cpus")


@click.command("setvcpus")
@_vm
@click.argument("count", type=click.IntRange(1, MAX_CPU))
@_live
@common.dry_run
@common.as_json
@click.pass_obj
def setvcpus(target: Target, name: str, count: int, dry_run: bool, as_json: bool) -> None:
    """Add or remove vCPUs. Where the others are pinned, new ones get pins beside them.

    \b
    vnpu setvcpus infer 8
    """
    _change(target, name, lambda draft: vm_changes.set_vcpus(draft, name, count), dry_run, as_json)


@click.command("setmem")
@_vm
@click.argument("size", callback=parsed_by(lambda size: parse_size(f"{size}KiB" if str(size).isdecimal() else size)))
@_live
@common.dry_run
@common.as_json
@click.pass_obj
def setmem(target: Target, name: str, size: int, dry_run: bool, as_json: bool) -> None:
    """Set the balloon, so that the guest keeps this much of its memory. A bare number is KiB, as in virsh.

    \b
    vnpu setmem infer 1GiB
    """
    _change(target, name, lambda draft: vm_changes.set_memory(draft, name, size), dry_run, as_json)


@click.command("setcpushare")
@_vm
@click.argument("share", metavar="PERCENT", callback=parsed_by(parse_share))
@_live
@common.dry_run
@common.as_json
@click.pass_obj
def setcpushare(target: Target, name: str, share: int, dry_run: bool, as_json: bool) -> None:
    """Cap each vCPU at a part of a CPU's time. 100 lifts the cap.

    \b
    vnpu setcpushare infer 50
    """
    _change(target, name, lambda draft: vm_changes.set_share(draft, name, share), dry_run, as_json)


@click.command("check")
@click.argument("name", metavar="[VM]", required=False)
@click.option("--file", type=InputFile(), help="Audit this domain XML instead, without libvirt.")
@click.option("--fix", is_flag=True, help="Mend pins, memory binding and the PCI window. `release` undoes it.")
@common.explain
@common.dry_run
@common.as_json
@click.pass_obj
def check(
    target: Target, name: str | None, file: Path | None, fix: bool, explain: bool, dry_run: bool, as_json: bool
) -> None:
    """Audit any domain against the host. Exits 1 if anything is left to mend.

    \b
    vnpu check win10 --fix --dry-run
    """
    if (name is None) == (file is None) or (fix and file):
        raise BadInput("Name a VM, or give --file without --fix. To mend a file, use `vnpu domxml --base`.")
    manager = target.manager(dry_run)
    if file is not None:
        findings = placement.check_file(manager, text_file.read(file, xml.MAX_BYTES))
    else:
        findings = placement.check(manager, str(name))
    report = changes.report(Plan())
    if fix and any(finding.mendable for finding in findings):
        plan = placement.mend(manager, str(name), explain)
        report = changes.report(plan) | {"changed": True}
        if not as_json:
            common.print_plan(plan, False, dry_run)
        findings = findings if dry_run else placement.check(manager, str(name))
    if as_json:
        common.print_json(report | {"findings": [one._asdict() | {"mendable": one.mendable} for one in findings]})
    else:
        click.echo(
            "\n".join(common.cell("", f"{one.check}: {one.problem} {one.fix}") for one in findings) or "No findings"
        )
    sys.exit(VnpuError.exit_status if findings else 0)
