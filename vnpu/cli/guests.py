"""Commands that prepare guests, and those that a guest runs for itself."""

import sys
from pathlib import Path

import click

from vnpu.cli import common
from vnpu.cli.printing import print_details, print_rows
from vnpu.linux import daemons, vnpu_devices
from vnpu.manager import Manager, reports
from vnpu.manager.target import Target
from vnpu.types.errors import BadInput
from vnpu.wire import control, documents, notices


@click.command("guest-image")
@common.as_json
@click.pass_obj
def guest_image(target: Target, as_json: bool) -> None:
    """Build a small Debian guest and a container root, unless they are cached, and say where they are.

    vnpu guest-image --json
    """
    from vnpu.tools import images

    built = images.ensure(target.layout.cache, lambda message: click.echo(message, err=True))
    print_details({key: str(value) for key, value in built._asdict().items()}, as_json)


@click.command("private-qemu")
@click.option("--arch", type=click.Choice(["x86_64", "aarch64"]), help="The guests'.  [default: this host's]")
@click.pass_obj
def private_qemu(target: Target, arch: str | None) -> None:
    """Unpack a QEMU that has vfio-user, unless it is cached, and print its path. The system's is left alone.

    Name it as `emulator` in a VM's spec or in the host's settings. It gets no security updates.

    vnpu private-qemu
    """
    from vnpu.tools.private_qemu import ensure

    click.echo(ensure(target.layout.cache, lambda message: click.echo(message, err=True), arch))


@click.command("guest-package")
@click.argument("folder", type=click.Path(path_type=Path))
def guest_package(folder: Path) -> None:
    """Write vnpu's guest side, with an installer that needs no network, into a new folder.

    vnpu guest-package pkg && sudo pkg/install.sh /mnt/image
    """
    from vnpu.guest.guest_package import write

    if folder.exists():
        raise BadInput(f"{folder} exists already. Name a new folder.")
    write(folder)
    click.echo(f"Run {folder / 'install.sh'} as root in the guest, or here with the root of a mounted image.")


@click.command("agent-start")
@common.as_json
@click.pass_obj
def agent_start(target: Target, as_json: bool) -> None:
    """In a guest: start the agent of each vNPU. Run it at boot, and after a hot-plug.

    vnpu agent-start
    """
    vnpu_devices.enable_all(target.layout.sysfs)
    manager = Manager(target.layout, target.uri)
    manager.journal.recover()
    manager.recovery.revive(strict=True)
    print_rows(reports.cards(manager), as_json, "name", "address", "memory", "wakeup", "state")


@click.command("agent-set-up", hidden=True)
@click.pass_obj
def agent_set_up(target: Target) -> None:
    """In a guest: carry out the host's order, which is read from standard input."""
    from vnpu.manager.guest_setup import set_up

    set_up(target.manager(), documents.decode(sys.stdin.buffer.read(documents.MAX_DOCUMENT)))


@click.command("agent-pause", hidden=True)
@click.argument("cards", nargs=-1)
@click.option("--timeout", type=float, default=60.0)
@click.option("--detour", is_flag=True)
@click.option("--resume", is_flag=True)
@click.pass_obj
def agent_pause(target: Target, cards: tuple[str, ...], timeout: float, detour: bool, resume: bool) -> None:
    """In a guest: have the programs on these vNPUs step off, until those are plugged in anew or take a detour."""
    folders = [folder for folder in map(target.layout.card_folder, cards) if daemons.pid_of(folder) is not None]
    if not resume:
        notices.pause(folders, timeout)
    for folder in folders if resume or detour else ():
        control.call(folder, "resume" if resume else "detour")


@click.command("agent-channel", hidden=True)
def agent_channel() -> None:
    """In a guest without qemu-guest-agent: answer the host in its place."""
    from vnpu.guest.channel import serve

    serve()
