"""Commands about containers, on this machine or in its guests."""

import os

import click

from vnpu.cli import common
from vnpu.cli.vms import pass_on
from vnpu.manager import lifecycle, reports
from vnpu.manager.target import Target
from vnpu.model.errors import BadInput
from vnpu.runtimes import podman
from vnpu.runtimes.guest import Guest

_in_vm = click.option("--vm", metavar="VM", help="Look in this VM's guest.")


@click.command("container-list")
@_in_vm
@common.guest_timeout
@common.as_json
@click.pass_obj
def list_containers(target: Target, vm: str | None, timeout: float, as_json: bool) -> None:
    """List the containers here and in running VMs.

    \b
    vnpu container-list --vm infer
    """
    rows = reports.containers(target.manager(), vm, timeout)
    common.print_rows(rows, as_json, "name", "vm", "slice", "state", "exit_code")


@click.command("container-logs")
@click.argument("name", metavar="CONTAINER")
@_in_vm
@click.option("-f", "--follow", is_flag=True, help="Keep printing until it ends. Not into a guest.")
@click.option("--tail", type=click.IntRange(0), metavar="LINES", help="Only the last lines.")
@click.pass_obj
def logs(target: Target, name: str, vm: str | None, follow: bool, tail: int | None) -> None:
    """Print a container's output.

    \b
    vnpu container-logs web --tail 20
    """
    place = lifecycle.locate_container(target.manager(), name, vm)
    if not isinstance(place, Guest):
        command = podman.logs_command(place.podman_name, follow, tail)
        os.execv(command[0], command)
    if follow:
        raise BadInput("The guest agent channel cannot stream. Leave out --follow, or run this in the guest.")
    pass_on(place.vnpu("container-logs", *([] if tail is None else [f"--tail={tail}"]), "--", name))


@click.command("container-wait")
@click.argument("name", metavar="CONTAINER")
@_in_vm
@click.pass_obj
def wait(target: Target, name: str, vm: str | None) -> None:
    """Wait for a container to end, and print its exit status.

    \b
    vnpu container-wait batch
    """
    place = lifecycle.locate_container(target.manager(), name, vm)
    if isinstance(place, Guest):
        pass_on(place.vnpu("container-wait", "--", name, timeout=None))
    else:
        click.echo(podman.wait(place.podman_name))


@click.command("container-start")
@click.argument("name", metavar="CONTAINER")
@_in_vm
@common.dry_run
@common.as_json
@click.pass_obj
def start(target: Target, name: str, vm: str | None, dry_run: bool, as_json: bool) -> None:
    """Start a container that has ended.

    \b
    vnpu container-start web
    """
    place = lifecycle.locate_container(target.manager(dry_run), name, vm)
    if isinstance(place, Guest):
        place.vnpu("container-start", *["--dry-run"] * dry_run, "--", name)
    elif not dry_run:
        lifecycle.start_container(target.manager(), place.name)
    common.print_outcome("start", f"container '{name}'", as_json, dry_run)


@click.command("container-stop")
@click.argument("name", metavar="CONTAINER")
@_in_vm
@click.option(
    "--time",
    "grace",
    type=click.IntRange(0, 120),
    default=10,
    show_default=True,
    help="Seconds before SIGKILL.",
)
@common.dry_run
@common.as_json
@click.pass_obj
def stop(target: Target, name: str, vm: str | None, grace: int, dry_run: bool, as_json: bool) -> None:
    """Stop a container. It keeps its slice and its output.

    \b
    vnpu container-stop web --time 30
    """
    place = lifecycle.locate_container(target.manager(dry_run), name, vm)
    if isinstance(place, Guest):
        place.vnpu("container-stop", f"--time={grace}", *["--dry-run"] * dry_run, "--", name)
    elif not dry_run:
        podman.stop(place.podman_name, grace)
    common.print_outcome("stop", f"container '{name}'", as_json, dry_run)
