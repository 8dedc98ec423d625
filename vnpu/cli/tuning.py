"""Commands that change or audit any libvirt domain, running or not."""

import sys

import click

from vnpu.cli import common
from vnpu.cli.common import parsed_by
from vnpu.cli.printing import cell, print_change, print_rows
from vnpu.config.input_file import InputFile
from vnpu.libvirt.domxml import xml
from vnpu.manager import vm_tuning
from vnpu.manager.core import Manager
from vnpu.manager.target import Target
from vnpu.planner import vm_changes
from vnpu.types.errors import BadInput, VnpuError
from vnpu.types.plan import Plan
from vnpu.types.transports import TRANSPORTS
from vnpu.types.units import MAX_CPU, format_cpus, parse_cpus, parse_share, parse_size

_vm = click.argument("name", metavar="VM")
_slice = click.argument("slice_name", metavar="SLICE")
# Scripts written for virsh pass these. vnpu always changes both, so that the two never disagree.
_live = click.option("--live", "--config", "--current", is_flag=True, hidden=True, expose_value=False)


@common.changing("attach-slice")
@_vm
@_slice
@click.option("--repin", is_flag=True, help="Also move its vCPUs and memory beside the card, replacing its own pins.")
@click.option("--transport", type=click.Choice(TRANSPORTS), help="For a vNPU.  [default: the VM's own, else ivshmem]")
@common.explain
def attach(manager: Manager, name: str, slice_name: str, repin: bool, transport: str | None, explain: bool) -> Plan:
    """Give a slice to any domain. The rest of its XML stays as it is.

    vnpu attach-slice win10 a --dry-run
    """
    return vm_tuning.attach(manager, name, slice_name, repin, transport, explain)


@common.changing("detach-slice")
@_vm
@_slice
def detach(manager: Manager, name: str, slice_name: str) -> Plan:
    """Take a slice from a domain, once its guest has let go. The slice is kept.

    vnpu detach-slice win10 a
    """
    return vm_tuning.change(manager, vm_changes.detach, name, slice_name)


@common.changing("release")
@_vm
def release(manager: Manager, name: str) -> Plan:
    """Undo all of vnpu's edits to a domain that it did not create. Its slices are kept.

    vnpu release win10
    """
    return vm_tuning.change(manager, vm_changes.release, name)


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

    vnpu vcpupin infer 0 12
    """
    if vcpu is not None and cpus is not None:
        print_change(vm_tuning.change(target.manager(dry_run), vm_changes.pin, name, vcpu, cpus), as_json, dry_run)
        return
    pins = vm_tuning.pins(target.manager(), name)
    if vcpu is not None and vcpu not in pins:
        raise BadInput(f"The VM '{name}' has vCPUs {format_cpus(pins)}, and no vCPU {vcpu}.")
    rows = [{"vcpu": number, "cpus": list(pin)} for number, pin in pins.items() if vcpu in (None, number)]
    print_rows(rows, as_json, "vcpu", "cpus")


@common.changing("setvcpus")
@_vm
@click.argument("count", type=click.IntRange(1, MAX_CPU))
@_live
def setvcpus(manager: Manager, name: str, count: int) -> Plan:
    """Add or remove vCPUs. Where the others are pinned, new ones get pins beside them.

    vnpu setvcpus infer 8
    """
    return vm_tuning.change(manager, vm_changes.set_vcpus, name, count)


@common.changing("setmem")
@_vm
@click.argument("size", callback=parsed_by(lambda size: parse_size(f"{size}KiB" if str(size).isdecimal() else size)))
@_live
def setmem(manager: Manager, name: str, size: int) -> Plan:
    """Set the balloon, so that the guest keeps this much of its memory. A bare number is KiB, as in virsh.

    vnpu setmem infer 1GiB
    """
    return vm_tuning.change(manager, vm_changes.set_memory, name, size)


@common.changing("setcpushare")
@_vm
@click.argument("share", metavar="PERCENT", callback=parsed_by(parse_share))
@_live
def setcpushare(manager: Manager, name: str, share: int) -> Plan:
    """Cap each vCPU at a part of a CPU's time. 100 lifts the cap.

    vnpu setcpushare infer 50
    """
    return vm_tuning.change(manager, vm_changes.set_share, name, share)


@click.command("check")
@click.argument("name", metavar="[VM]", required=False)
@click.option("--file", type=common.FileArgument(), help="Audit this domain XML instead, without libvirt.")
@click.option("--fix", is_flag=True, help="Mend pins, memory binding and the PCI window. `release` undoes it.")
@common.explain
@common.dry_run
@common.as_json
@click.pass_obj
def check(
    target: Target, name: str | None, file: InputFile | None, fix: bool, explain: bool, dry_run: bool, as_json: bool
) -> None:
    """Audit any domain against the host. Exits 1 if anything is left to mend.

    vnpu check win10 --fix --dry-run
    """
    if (name is None) == (file is None) or (fix and file):
        raise BadInput("Name a VM, or give --file without --fix. To mend a file, use `vnpu domxml --base`.")
    manager = target.manager(dry_run)
    audit = (
        vm_tuning.check_file(manager, xml.text_of(file)) if file else vm_tuning.check(manager, str(name), fix, explain)
    )
    if as_json or audit.changed:
        print_change(audit, as_json, dry_run)
    if not as_json:
        lines = [cell("", f"{finding.check}: {finding.problem} {finding.fix}") for finding in audit.findings]
        click.echo("\n".join(lines) or "No findings")
    sys.exit(VnpuError.exit_status if audit.findings else 0)
