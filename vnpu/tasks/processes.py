"""A task's processes, which are those of the session that its program leads.

vnpu's own daemons start sessions of their own, so one that a task happens to revive is not ended with it.
"""

import contextlib
import os
import signal
import time
from pathlib import Path

_PAUSE = 0.02
_LOOKS = 10


def members(session: int) -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and _session_of(int(name)) == session]


def has_variable(session: int, setting: str) -> bool:
    """Whether any of them was started with this NAME=VALUE. A session's number alone may have been used again."""
    for _ in range(_LOOKS):  # A process shows no environment while it is in exec.
        if any(setting.encode() in _read(pid, "environ").split(b"\0") for pid in members(session)):
            return True
        if not is_alive(session):
            break
        time.sleep(_PAUSE)
    return False


def send(session: int, number: signal.Signals) -> None:
    for pid in members(session):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            pidfd = os.pidfd_open(pid)
            try:
                if _session_of(pid) == session:  # Else the number has gone to someone else since it was listed.
                    signal.pidfd_send_signal(pidfd, number)
            finally:
                os.close(pidfd)


def is_alive(session: int) -> bool:
    states = (_read(pid, "stat").rpartition(b")")[2].split()[:1] for pid in members(session))
    return any(state not in ([], [b"Z"]) for state in states)


def kill(session: int, timeout: float) -> bool:
    """False if one is still there by then, as it may be inside a driver."""
    deadline = time.monotonic() + timeout
    while True:
        send(session, signal.SIGKILL)
        if not is_alive(session):
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE)


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""
