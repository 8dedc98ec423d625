"""The systemd units that keep a host as its ledger says."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from vnpu.linux import systemd, tools
from vnpu.manager.target import Target
from vnpu.types.errors import NotReady
from vnpu.types.layout import Layout

FOLDER = Path("/etc/systemd/system")
_RESTORE = """\
[Unit]
Description=Bring back vnpu's cards and slices
RequiresMountsFor={state}
After=systemd-modules-load.service systemd-udev-trigger.service nvidia-vgpud.service nvidia-vgpu-mgr.service
Before=libvirtd.service virtqemud.service libvirt-guests.service podman-restart.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={vnpu} restore --wait 60
# It starts the task pool, which must outlive it even if it fails.
KillMode=process

[Install]
WantedBy=multi-user.target libvirtd.service virtqemud.service
"""
_WATCH = """\
[Unit]
Description=Follow vnpu's cards, and tell owners of failures
After=vnpu-restore.service

[Service]
ExecStart={vnpu} watch
Restart=on-failure
RestartSec=10
SuccessExitStatus=130
KillMode=process

[Install]
WantedBy=multi-user.target
"""


def texts(layout: Layout, options: Iterable[str] = ()) -> dict[str, str]:
    """By file name. They run this very installation, on this state folder, with these further options."""
    command = [sys.executable, "-m", "vnpu", *(() if layout.is_default else ("--state-dir", str(layout.state)))]
    values = {"vnpu": systemd.command_line([*command, *options]), "state": systemd.words([layout.state])}
    suffix = "" if layout.is_default else f"-{layout.id}"
    units = {"restore": _RESTORE, "watch": _WATCH.replace("vnpu-restore", f"vnpu-restore{suffix}")}
    return {f"vnpu-{name}{suffix}.service": text.format(**values) for name, text in units.items()}


def install(target: Target, folder: Path | None, dry_run: bool) -> list[Path]:
    """Returns the files that differed. With a `folder`, they are only written."""
    if folder is None and not (os.geteuid() == 0 and os.path.isdir("/run/systemd/system")):
        raise NotReady("This takes root and systemd. Otherwise run `vnpu restore` at boot, before libvirt starts.")
    wanted = {(folder or FOLDER) / name: text for name, text in texts(target.layout, target.options).items()}
    stale = [path for path, text in wanted.items() if not path.exists() or path.read_text() != text]
    for path in [] if dry_run else stale:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(wanted[path])
    if folder is None and not dry_run:
        restore, watch = (path.name for path in wanted)
        tools.run("systemctl", "enable", "--now", restore, watch)
        if stale:  # One that was running has its old options.
            tools.run("systemctl", "daemon-reload")
            tools.run("systemctl", "try-restart", watch)
    return stale
