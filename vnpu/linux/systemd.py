"""Services of the system's manager, or for an ordinary user of that user's own."""

import logging
import os
import pwd
import socket
from collections.abc import Iterable
from pathlib import Path

from vnpu.linux import files, machine, tools

log = logging.getLogger(__name__)
_TIMEOUT = 600  # Longer than any unit's own limits, which give the better error.
_LINGERING = Path("/var/lib/systemd/linger")


def is_running() -> bool:
    """A user has a manager only while logged in or lingering."""
    return (_runtime_folder() / "systemd/private").is_socket()


def words(arguments: Iterable[object]) -> str:
    """As a unit file takes them, with nothing expanded but a command's `$`."""
    escapes = {ord("%"): "%%", ord('"'): '\\"', ord("\\"): "\\\\"} | {code: f"\\x{code:02x}" for code in range(32)}
    return " ".join(f'"{str(argument).translate(escapes)}"' for argument in arguments)


def command_line(arguments: Iterable[object]) -> str:
    """Through env, since SELinux keeps systemd itself from following a link in a home folder."""
    return words(["/usr/bin/env", *arguments]).replace("$", "$$")


def unit_file(name: str, lasting: bool) -> Path:
    """One that is not `lasting` goes at a reboot."""
    if not lasting:
        return _runtime_folder() / "systemd" / ("system" if machine.is_root() else "user") / name
    if machine.is_root():
        return Path("/etc/systemd/system", name)
    return Path(pwd.getpwuid(os.geteuid()).pw_dir, ".config/systemd/user", name)


def start(name: str, text: str, wanted_by: Iterable[str] = ()) -> bool:
    """Install a unit, and say whether it started. With `wanted_by`, it also starts at each boot."""
    path = unit_file(name, lasting=bool(wanted_by))
    if not path.exists() or path.read_bytes() != os.fsencode(text):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, text)  # systemd takes the empty file that a power cut leaves for a masked unit.
        _systemctl("daemon-reload")
    for target in wanted_by:
        machine.link(path.with_name(f"{target}.wants") / name, path.resolve())
    _linger()
    _systemctl("reset-failed", name)  # Else one that was killed often is refused for a while.
    if not (started := _systemctl("start", name)):
        _systemctl("stop", name)
    return started


def remove(name: str) -> None:
    found = [path for path in (unit_file(name, True), unit_file(name, False)) if path.exists()]
    if found and is_running():
        _systemctl("stop", name)
        _systemctl("reset-failed", name)
    for path in found:
        for file in (*path.parent.glob(f"*.wants/{name}"), path):
            file.unlink(missing_ok=True)
    if found and is_running():
        _systemctl("daemon-reload")


def limit_slice(name: str, memory: int) -> None:
    """Start a slice unit, which needs no file."""
    _systemctl("start", name)
    _systemctl("set-property", "--runtime", name, f"MemoryMax={memory}", "MemorySwapMax=0")


def forget_slice(name: str, is_empty: bool) -> None:
    """Stopping one would end what runs in it."""
    if is_empty:
        _systemctl("stop", name)
    _systemctl("revert", name)


def enter_scope(slice_unit: str) -> None:
    """Move this process into a scope of its own, soon after this returns."""
    pid, manager = str(os.getpid()), ("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
    unit = f"vnpu-program-{pid}-{os.urandom(4).hex()}.scope"
    settings = ("PIDs", "au", "1", pid, "Slice", "s", slice_unit, "CollectMode", "s", "inactive-or-failed")
    call = ("call", *manager, f"{manager[0]}.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", "3")
    scope, bus = ("--system", {}) if machine.is_root() else ("--user", {"XDG_RUNTIME_DIR": str(_runtime_folder())})
    tools.run("busctl", scope, *call, *settings, "0", timeout=_TIMEOUT, environment=bus)


def report_ready() -> None:
    address = os.environ.pop("NOTIFY_SOCKET")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.sendto(b"READY=1", address.replace("@", "\0", 1) if address.startswith("@") else address)


def journal_command(name: str) -> str:
    return f"journalctl --{'' if machine.is_root() else 'user-'}unit {name}"


def outlives_logins() -> bool:
    return machine.is_root() or (_LINGERING / pwd.getpwuid(os.geteuid()).pw_name).exists()


def _linger() -> None:
    """Without it, a user's services end with the last login, and do not start at boot."""
    if outlives_logins():
        return
    if tools.find("loginctl"):
        tools.run("loginctl", "--no-ask-password", "enable-linger", str(os.geteuid()), timeout=_TIMEOUT, check=False)
    if outlives_logins():
        log.warning("Your services now go on after you log out, as cards must. `loginctl disable-linger` undoes that.")
    else:
        log.warning("Your cards will stop when you log out. Run `sudo loginctl enable-linger $USER`.")


def _runtime_folder() -> Path:
    return Path("/run") if machine.is_root() else machine.user_runtime_folder()


def _systemctl(*arguments: str) -> bool:
    manager = [] if machine.is_root() else [f"XDG_RUNTIME_DIR={_runtime_folder()}"]
    scope = "--system" if machine.is_root() else "--user"
    done = tools.run("env", *manager, "systemctl", scope, *arguments, timeout=_TIMEOUT, check=False)
    if done.returncode != 0:
        log.debug("systemctl %s: %s", arguments[0], tools.last_lines(done.stderr))
    return done.returncode == 0
