"""Commands about VMs, as in virsh."""

import sys

import click

from vnpu.cli import common
from vnpu.manager import lifecycle, reports
from vnpu.manager.target import Target
from vnpu.runtimes import domains
from vnpu.runtimes.guest import Finished


@click.command("list")
@click.option("--all", "everything", is_flag=True, help="Also those that are shut off.")
@common.as_json
@click.pass_obj
def list_vms(target: Target, everything: bool, as_json: bool) -> None:
    """List the running VMs."""
    rows = [row for row in reports.vms(target.manager()) if everything or row["state"] != "shut off"]
    common.print_rows(rows, as_json, "name", "state", "managed", "slices")


@click.command("start")
@click.argument("name")
@common.dry_run
@common.as_json
@click.pass_obj
def start(target: Target, name: str, dry_run: bool, as_json: bool) -> None:
    """Start a VM, and the containers that its spec names."""
    common.show_progress()
    lifecycle.start_vm(target.manager(dry_run), name)
    common.print_outcome("start", f"VM '{name}'", as_json, dry_run)


@click.command("shutdown")
@click.argument("name")
@common.dry_run
@common.as_json
@click.pass_obj
def shutdown(target: Target, name: str, dry_run: bool, as_json: bool) -> None:
    """Ask a VM's guest to shut down, without waiting. It keeps its slices."""
    lifecycle.shut_down_vm(target.manager(dry_run), name)
    common.print_outcome("shut down", f"VM '{name}'", as_json, dry_run)


@click.command("destroy")
@click.argument("name")
@common.dry_run
@common.as_json
@click.pass_obj
def destroy(target: Target, name: str, dry_run: bool, as_json: bool) -> None:
    """Cut a VM's power. It keeps its disk and its slices."""
    lifecycle.destroy_vm(target.manager(dry_run), name)
    common.print_outcome("destroy", f"VM '{name}'", as_json, dry_run)


@click.command("dumpxml")
@click.argument("name")
@click.option("--inactive", is_flag=True, help="As it will be at its next start.")
@click.pass_obj
def dumpxml(target: Target, name: str, inactive: bool) -> None:
    """Print a VM's domain XML, as libvirt has it."""
    target.manager()
    click.echo(domains.xml_of(target.uri, domains.named(target.uri, name).uuid, inactive), nl=False)


@click.command("guest-exec")
@click.argument("name", metavar="VM")
@click.argument("command", nargs=-1, required=True)
@click.option("--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Stop waiting after this long.")
@click.pass_obj
def guest_exec(target: Target, name: str, command: tuple[str, ...], timeout: float | None) -> None:
    """Run a program as root in a guest, then pass on its output and exit status.

    \b
    vnpu guest-exec infer -- vnpu card-list
    """
    pass_on(lifecycle.guest_of(target.manager(), name).run(command, timeout=timeout))


def pass_on(finished: Finished) -> None:
    click.echo(finished.stdout, nl=False)
    click.echo(finished.stderr, nl=False, err=True)
    if finished.truncated:
        click.echo("warning: The guest agent cut the output short.", err=True)
    sys.exit(finished.status)
