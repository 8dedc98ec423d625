"""Commands about VMs, as in virsh."""

import os
import sys

import click

from vnpu.cli import common
from vnpu.manager import changes, consoles, lifecycle, reports
from vnpu.manager.target import Target
from vnpu.model.belongings import Discard
from vnpu.model.errors import BadInput
from vnpu.runtimes import domains
from vnpu.runtimes.guest import Finished

_vm = click.argument("name", metavar="VM")
_GUEST_COLUMNS = {
    "cards": ("address", "memory", "free_share", "transport", "wakeup", "state"),
    "slices": ("card", "parent", "share", "memory", "state", "owner"),
    "containers": ("slice", "state", "exit_code"),
}


@click.command("list")
@click.option("--all", "everything", is_flag=True, help="Also those that are shut off.")
@common.as_json
@click.pass_obj
def list_vms(target: Target, everything: bool, as_json: bool) -> None:
    """List the running VMs.

    \b
    vnpu list --all
    """
    rows = [row for row in reports.vms(target.manager()) if everything or row["state"] != "shut off"]
    common.print_rows(rows, as_json, "name", "state", "managed", "slices")


@click.command("dominfo")
@_vm
@common.as_json
@click.pass_obj
def dominfo(target: Target, name: str, as_json: bool) -> None:
    """Show a VM's state, size, slices and addresses.

    \b
    vnpu dominfo infer
    """
    common.print_details(reports.vm_info(target.manager(), name), as_json)


@click.command("start")
@_vm
@common.dry_run
@common.as_json
@click.pass_obj
def start(target: Target, name: str, dry_run: bool, as_json: bool) -> None:
    """Start a VM, and the containers that its spec names.

    \b
    vnpu start infer
    """
    common.show_progress()
    if lifecycle.start_vm(target.manager(dry_run), name):
        common.print_outcome("start", f"VM '{name}'", as_json, dry_run)
    elif as_json:
        common.print_json({"changed": False})
    else:
        click.echo(f"VM '{name}' is running already")


@click.command("reboot")
@_vm
@common.dry_run
@common.as_json
@click.pass_obj
def reboot(target: Target, name: str, dry_run: bool, as_json: bool) -> None:
    """Ask a VM's guest to reboot. If its spec names containers, wait for it and start them again.

    \b
    vnpu reboot infer
    """
    common.show_progress()
    lifecycle.reboot_vm(target.manager(dry_run), name)
    common.print_outcome("reboot", f"VM '{name}'", as_json, dry_run)


@click.command("shutdown")
@_vm
@common.dry_run
@common.as_json
@click.pass_obj
def shutdown(target: Target, name: str, dry_run: bool, as_json: bool) -> None:
    """Ask a VM's guest to shut down, without waiting. It keeps its slices.

    \b
    vnpu shutdown infer
    """
    lifecycle.shut_down_vm(target.manager(dry_run), name)
    common.print_outcome("shut down", f"VM '{name}'", as_json, dry_run)


@click.command("destroy")
@_vm
@common.dry_run
@common.as_json
@click.pass_obj
def destroy(target: Target, name: str, dry_run: bool, as_json: bool) -> None:
    """Cut a VM's power. It keeps its disk and its slices.

    \b
    vnpu destroy infer
    """
    lifecycle.destroy_vm(target.manager(dry_run), name)
    common.print_outcome("destroy", f"VM '{name}'", as_json, dry_run)


@click.command("autostart")
@_vm
@click.option("--disable", is_flag=True, help="No longer start it with the host.")
@common.dry_run
@common.as_json
@click.pass_obj
def autostart(target: Target, name: str, disable: bool, dry_run: bool, as_json: bool) -> None:
    """Have libvirt start a VM when the host boots.

    Its slices must be back by then, which `install-units` sees to.

    \b
    vnpu autostart infer
    """
    changed = lifecycle.set_autostart(target.manager(dry_run), name, not disable)
    if as_json:
        common.print_json({"changed": changed})
    else:
        said = f"VM '{name}' {'would' if dry_run else 'will'} {'not ' * disable}start with the host"
        click.echo(said if changed else "Nothing to change")


@click.command("undefine")
@_vm
@common.discard_options
@common.dry_run
@common.as_json
@click.pass_obj
def undefine(target: Target, name: str, discard: Discard, dry_run: bool, as_json: bool) -> None:
    """Remove a VM that is shut off, and free its slices and CPUs. Its disk and attached slices are kept.

    \b
    vnpu undefine infer --remove-all-storage
    """
    report = changes.report(lifecycle.undefine_vm(target.manager(dry_run), name, discard))
    if as_json:
        common.print_json(report | {"changed": True})
    else:
        done = f"{'Would undefine' if dry_run else 'Undefined'} VM '{name}'"
        click.echo("\n".join([done, *common.storage_lines(report, dry_run)]))


@click.command("console")
@_vm
@click.option("--force", is_flag=True, help="Take it over from whoever has it open.")
@click.pass_obj
def console(target: Target, name: str, force: bool) -> None:
    """Connect to a VM's serial console, through virsh. Ctrl-] leaves it.

    \b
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

    \b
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

    \b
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

    \b
    vnpu guest-exec infer -- vnpu card-list
    """
    pass_on(lifecycle.guest_of(target.manager(), name).run(command, timeout=timeout))


@click.command("guest-info")
@_vm
@common.guest_timeout
@common.as_json
@click.pass_obj
def guest_info(target: Target, name: str, timeout: float, as_json: bool) -> None:
    """Ask a guest for its vNPUs, slices, containers and health.

    \b
    vnpu guest-info infer --timeout 10
    """
    report = reports.guest_info(target.manager(), name, timeout)
    if as_json:
        common.print_json(report)
        return
    click.echo("\n".join(common.cell("", line) for line in (f"Health: {report['health']}", *report["problems"])))
    for kind, columns in _GUEST_COLUMNS.items():
        if report[kind]:
            click.echo(f"\n{kind.title()}:")
            common.print_rows(report[kind], False, "name", *columns)


def pass_on(finished: Finished) -> None:
    click.echo(finished.stdout, nl=False)
    click.echo(finished.stderr, nl=False, err=True)
    if finished.truncated:
        click.echo("warning: The guest agent cut the output short.", err=True)
    sys.exit(finished.status)
