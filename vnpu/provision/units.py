"""The systemd units that keep a host as its ledger says."""

import sys
from collections.abc import Iterable
from pathlib import Path

from vnpu.host import systemd
from vnpu.model.layout import Layout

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
