"""A card's daemons as systemd services, so that they outlive whoever made them and come back by themselves.

Where systemd does not run they are plain daemons, which the next vnpu command starts again.
"""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from vnpu.linux import daemons, machine, systemd
from vnpu.logs import writing
from vnpu.types.errors import NotReady

_USERS = ("libvirtd.service", "virtqemud.service", "libvirt-guests.service", "podman-restart.service")
_UNIT = """\
# vnpu writes and removes this file. To change it, use `systemctl edit`.
[Unit]
Description=vnpu's {role} {name}
RequiresMountsFor={paths}
Before={users}

[Service]
Type=notify
Environment={environment}
ExecStart={start}
{revive}
Restart={restart}
TimeoutStartSec=300
SyslogIdentifier=vnpu-{role}
Delegate=memory
KillMode=mixed
"""


class Service(NamedTuple):
    role: str
    module: str
    restart: str = "always"
    starts_at_boot: bool = False
    needs_ledger: bool = False  # It stores nothing, so after each start it is told again what to serve.


CARD = Service("card", "vnpu.card.supervisor", starts_at_boot=True, needs_ledger=True)
PORT = Service("port", "vnpu.card.port")
# It ends by itself when its device is unplugged.
AGENT = Service("agent", "vnpu.guest.agent", restart="on-failure", needs_ledger=True)


def unit_name(service: Service, folder: Path) -> str:
    return f"vnpu-{service.role}-{folder.name}-{folder.parent.parent.name}.service"


def ensure(service: Service, folder: Path, *arguments: str) -> None:
    """Return once the daemon is running and ready."""
    if not systemd.is_running():
        daemons.ensure(folder, service.module, *arguments)
    elif not daemons.is_ready(folder):
        name, boot = unit_name(service, folder), "multi-user.target" if machine.is_root() else "default.target"
        # libvirt's socket can start it before that target's units have been ordered.
        wanted_by = (boot, *_USERS[:2] * machine.is_root()) if service.starts_at_boot else ()
        (folder / daemons.LOG).write_bytes(b"")
        if not systemd.start(name, unit_text(service, folder, *arguments), wanted_by):
            reason = daemons.last_words(folder) or f"see `{systemd.journal_command(name)}`."
            raise NotReady(f"The daemon of '{folder.name}' did not start: {reason}")


def stop(service: Service, folder: Path) -> None:
    systemd.remove(unit_name(service, folder))
    daemons.stop(folder)


def remove(service: Service, folder: Path) -> None:
    stop(service, folder)
    shutil.rmtree(folder, ignore_errors=True)


def unit_text(service: Service, folder: Path, *arguments: str) -> str:
    state = writing.serving.get()
    assert state is not None
    inherited = writing.daemon_environment()
    environment = {key: inherited[key] for key in ("PATH", "VNPU_DEBUG", writing.STATE_VARIABLE) if key in inherited}
    environment[daemons.UNIT_VARIABLE] = unit_name(service, folder)
    revive = systemd.command_line([*daemons.python_command("vnpu.manager.revival"), state])
    return _UNIT.format(
        role=service.role,
        name=folder.name,
        paths=systemd.words((state, sys.prefix, daemons.PACKAGE_FOLDER)),
        users=" ".join(_USERS),
        environment=systemd.words(f"{key}={value}" for key, value in environment.items()),
        start=systemd.command_line([*daemons.python_command(service.module), folder, *arguments]),
        revive=f"ExecStartPost=-{revive}" * service.needs_ledger,
        restart=service.restart,
    )
