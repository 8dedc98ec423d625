"""Commands about containers, on this machine or in its guests."""

import os

import click

from vnpu.cli import common
from vnpu.cli.printing import Done
from vnpu.cli.vms import pass_on
from vnpu.containers import podman
from vnpu.libvirt.guest_agent import Guest
from vnpu.manager import lifecycle, vm_reports
from vnpu.manager.core import Manager
from vnpu.manager.target import Target
from vnpu.types.errors import BadInput

_in_vm = click.option("--vm", metavar="VM", help="Look in this VM's guest.")


@common.reporting("container-list", "name", "vm", "slice", "state", "exit_code")
@_in_vm
@common.guest_timeout()
def list_containers(manager: Manager, vm: str | None, timeout: float) -> object:
    """List the containers here and in running VMs.

    vnpu container-list --vm infer
    """
    return vm_reports.containers(manager, vm, timeout)


@click.command("container-logs")
@click.argument("name", metavar="CONTAINER")
@_in_vm
@click.option("-f", "--follow", is_flag=True, help="Keep printing until it ends. Not into a guest.")
@click.option("--tail", type=click.IntRange(0), metavar="LINES", help="Only the last lines.")
@click.pass_obj
def logs(target: Target, name: str, vm: str | None, follow: bool, tail: int | None) -> None:
    """Print a container's output.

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

    vnpu container-wait batch
    """
    place = lifecycle.locate_container(target.manager(), name, vm)
    if isinstance(place, Guest):
        pass_on(place.vnpu("container-wait", "--", name, timeout=None))
    else:
        click.echo(podman.wait(place.podman_name))


@common.changing("container-start")
@click.argument("name", metavar="CONTAINER")
@_in_vm
def start(manager: Manager, name: str, vm: str | None) -> Done:
    """Start a container that has ended.

    vnpu container-start web
    """
    place = lifecycle.locate_container(manager, name, vm)
    if isinstance(place, Guest):
        place.vnpu("container-start", *["--dry-run"] * manager.dry_run, "--", name)
    elif not manager.dry_run:
        lifecycle.start_container(manager, place.name)
    return Done("start", "Started", [f"container '{name}'"])


@common.changing("container-stop")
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
def stop(manager: Manager, name: str, vm: str | None, grace: int) -> Done:
    """Stop a container. It keeps its slice and its output.

    vnpu container-stop web --time 30
    """
    place = lifecycle.locate_container(manager, name, vm)
    if isinstance(place, Guest):
        place.vnpu("container-stop", f"--time={grace}", *["--dry-run"] * manager.dry_run, "--", name)
    elif not manager.dry_run:
        podman.stop(place.podman_name, grace)
    return Done("stop", "Stopped", [f"container '{name}'"])
