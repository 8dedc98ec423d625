"""Commands about VMs, as in virsh."""

import os
import sys

import click

from vnpu.cli import common
from vnpu.cli.printing import Done, cell, print_json, print_rows
from vnpu.libvirt import domains
from vnpu.libvirt.guest_agent import Finished
from vnpu.linux import tools
from vnpu.manager import changes, consoles, lifecycle, vm_reports
from vnpu.manager.core import Manager
from vnpu.manager.target import Target
from vnpu.types.errors import BadInput
from vnpu.types.plan import Plan
from vnpu.types.reports import Change, Outcome
from vnpu.types.storage import Discard
from vnpu.types.units import parse_name

_vm = click.argument("name", metavar="VM")
_GUEST_COLUMNS = {
    "cards": ("address", "memory", "free_share", "transport", "wakeup", "state"),
    "slices": ("card", "parent", "share", "memory", "state", "owner"),
    "containers": ("slice", "state", "exit_code"),
}


@common.reporting("list", "name", "state", "managed", "slices")
@click.option("--all", "everything", is_flag=True, help="Also those that are shut off.")
def list_vms(manager: Manager, everything: bool) -> object:
    """List the running VMs.

    vnpu list --all
    """
    return [vm for vm in vm_reports.vms(manager) if everything or vm.state != "shut off"]


@common.reporting("dominfo")
@_vm
def dominfo(manager: Manager, name: str) -> object:
    """Show a VM's state, size, slices and addresses.

    vnpu dominfo infer
    """
    return vm_reports.details(manager, name)


@click.command("domstate")
@_vm
@common.as_json
@click.pass_obj
def domstate(target: Target, name: str, as_json: bool) -> None:
    """Print a VM's state.

    vnpu domstate infer
    """
    state = domains.named(target.manager().uri, name).state
    print_json({"state": state}) if as_json else click.echo(state)


@common.reporting("domblklist", "target", "device", "source")
@_vm
@click.option("--inactive", is_flag=True, help="As they will be at its next start.")
def domblklist(manager: Manager, name: str, inactive: bool) -> object:
    """List a VM's disks.

    vnpu domblklist infer
    """
    return vm_reports.disks(manager, name, inactive)


@common.reporting("domifaddr", "name", "mac", "protocol", "address")
@_vm
@click.option("--source", type=click.Choice(["lease", "arp", "agent"]), help="Whom to ask.  [default: lease, then arp]")
def domifaddr(manager: Manager, name: str, source: str | None) -> object:
    """List a running VM's network addresses.

    vnpu domifaddr infer
    """
    return vm_reports.interfaces(manager, name, source)


@click.command("edit")
@_vm
@click.pass_obj
def edit(target: Target, name: str) -> None:
    """Edit a VM's domain XML, through virsh. `check` then tells whether it still agrees with its spec.

    vnpu edit infer
    """
    uuid = domains.named(target.manager().uri, name).uuid
    os.execv(tools.require("virsh"), ["virsh", "--connect", target.uri, "edit", uuid])


@common.changing("start", slow=True)
@_vm
def start(manager: Manager, name: str) -> Done:
    """Start a VM, and the containers that its spec names.

    vnpu start infer
    """
    return Done("start", "Started", [f"VM '{name}'"] * lifecycle.start_vm(manager, name))


@common.changing("reboot", slow=True)
@_vm
def reboot(manager: Manager, name: str) -> Done:
    """Ask a VM's guest to reboot. If its spec names containers, wait for it and start them again.

    vnpu reboot infer
    """
    lifecycle.reboot_vm(manager, name)
    return Done("reboot", "Rebooted", [f"VM '{name}'"])


@common.changing("shutdown")
@_vm
def shutdown(manager: Manager, name: str) -> Done:
    """Ask a VM's guest to shut down, without waiting. It keeps its slices.

    vnpu shutdown infer
    """
    lifecycle.shut_down_vm(manager, name)
    return Done("shut down", "Shutting down", [f"VM '{name}'"])


@common.changing("destroy")
@_vm
def destroy(manager: Manager, name: str) -> Done:
    """Cut a VM's power. It keeps its disk and its slices.

    vnpu destroy infer
    """
    lifecycle.destroy_vm(manager, name)
    return Done("destroy", "Destroyed", [f"VM '{name}'"])


@common.changing("reset", slow=True)
@_vm
def reset(manager: Manager, name: str) -> Done:
    """Press a VM's reset button. What its guest has not written to disk is lost.

    vnpu reset infer
    """
    lifecycle.reset_vm(manager, name)
    return Done("reset", "Reset", [f"VM '{name}'"])


@common.changing("clone", slow=True)
@_vm
@click.argument("new_name", metavar="NAME", callback=common.parsed_by(parse_name))
def clone(manager: Manager, name: str, new_name: str) -> Plan:
    """Copy a VM that is shut off. The copy gets slices of its own.

    vnpu clone infer infer-2
    """
    from vnpu.manager import departure

    return departure.clone(manager, name, new_name)


@common.changing("domrename")
@_vm
@click.argument("new_name", metavar="NAME", callback=common.parsed_by(parse_name))
def domrename(manager: Manager, name: str, new_name: str) -> Done:
    """Rename a VM that is shut off. It keeps its disks and slices. Change its name in its spec too.

    vnpu domrename infer serve
    """
    lifecycle.rename_vm(manager, name, new_name)
    return Done("rename", "Renamed", [f"VM '{name}' to '{new_name}'"])


@common.changing("autostart")
@_vm
@click.option("--disable", is_flag=True, help="No longer start it with the host.")
def autostart(manager: Manager, name: str, disable: bool) -> Done:
    """Have libvirt start a VM when the host boots.

    Its slices must be back by then, which `install-units` sees to.

    vnpu autostart infer
    """
    changed = lifecycle.set_autostart(manager, name, not disable)
    return Done("set", "Set", [f"VM '{name}' {'not ' * disable}to start with the host"] * changed)


@common.changing("undefine")
@_vm
@common.discard_options
def undefine(manager: Manager, name: str, discard: Discard) -> Outcome:
    """Remove a VM that is shut off, and free its slices and CPUs. Its disk and attached slices are kept.

    vnpu undefine infer --remove-all-storage
    """
    outcome = changes.report(lifecycle.undefine_vm(manager, name, discard))
    return outcome if outcome.changed else Outcome(True, (Change("delete", "vm", name),))


@click.command("console")
@_vm
@click.option("--force", is_flag=True, help="Take it over from whoever has it open.")
@click.pass_obj
def console(target: Target, name: str, force: bool) -> None:
    """Connect to a VM's serial console, through virsh. Ctrl-] leaves it.

    vnpu console infer
    """
    command = consoles.command(target.uri, name, force)
    if not sys.stdin.isatty():
        raise BadInput(f"A console needs a terminal. To read what it has printed, run `vnpu console-log {name}`.")
    os.execv(command[0], command)


@click.command("console-log")
@_vm
@click.option("--tail", "--lines", type=click.IntRange(0), metavar="LINES", help="Only the last lines.")
@click.pass_obj
def console_log(target: Target, name: str, tail: int | None) -> None:
    """Print what a VM has written to its serial console since it was started, without control codes.

    vnpu console-log infer --tail 20
    """
    lines = consoles.log_lines(target.uri, name)
    click.echo("".join(f"{line}\n" for line in lines[0 if tail is None else max(len(lines) - tail, 0) :]), nl=False)


@click.command("dumpxml")
@_vm
@click.option("--inactive", is_flag=True, help="As it will be at its next start.")
@click.pass_obj
def dumpxml(target: Target, name: str, inactive: bool) -> None:
    """Print a VM's domain XML, as libvirt has it.

    vnpu dumpxml infer --inactive
    """
    target.manager()
    click.echo(domains.xml_of(target.uri, domains.named(target.uri, name).uuid, inactive), nl=False)


@click.command("guest-exec")
@_vm
@click.argument("command", nargs=-1, required=True)
@click.option("--timeout", type=common.Number(0), metavar="SECONDS", help="Stop waiting after this long.")
@click.pass_obj
def guest_exec(target: Target, name: str, command: tuple[str, ...], timeout: float | None) -> None:
    """Run a program as root in a guest, then pass on its output and exit status.

    vnpu guest-exec infer -- vnpu card-list
    """
    pass_on(lifecycle.guest_of(target.manager(), name).run(command, timeout=timeout))


@click.command("guest-info")
@_vm
@common.guest_timeout(questions=3)
@common.as_json
@click.pass_obj
def guest_info(target: Target, name: str, timeout: float, as_json: bool) -> None:
    """Ask a guest for its vNPUs, slices, containers and health.

    vnpu guest-info infer --timeout 10
    """
    report = vm_reports.guest(target.manager(), name, timeout)
    if as_json:
        print_json(report)
        return
    click.echo("\n".join(cell("", line) for line in (f"Health: {report.health}", *report.problems)))
    for kind, columns in _GUEST_COLUMNS.items():
        if getattr(report, kind):
            click.echo(f"\n{kind.title()}:")
            print_rows(getattr(report, kind), False, "name", *columns)


def pass_on(finished: Finished) -> None:
    click.echo(finished.stdout, nl=False)
    click.echo(finished.stderr, nl=False, err=True)
    if finished.truncated:
        click.echo("warning: The guest agent cut the output short.", err=True)
    sys.exit(finished.status)
