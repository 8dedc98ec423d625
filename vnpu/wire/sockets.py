"""Unix sockets whose path may be longer than the 107 bytes that an address holds."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

SLICE_SOCKET = "slice.sock"
INFO_SOCKET = "info.sock"  # Beside it. Whoever connects is sent one JSON object about the slice.
NOTICE_SOCKET = "notice.sock"  # Beside it, where programs hear that they must pause.
CARDS_FILE = "cards"  # Beside it: the name of its card. While it moves, that of the former comes first.
GATE_SOCKET = "gate.sock"  # Beside it, where a shim finds a real device's slice.
PROGRAMS_SOCKET = "programs.sock"  # Beside it, on a CPU card. Whoever connects is told of the slice's cgroup.
STATE_FILE = "state"  # Beside it too, where `vnpu watch` tells its owner of a failure.
SPECIFICATION_FILE = "specification.json"  # Of a real card's slice, which has no socket to ask.
# Where a guest's agent, and CDI in a container, put a folder for each slice that may be used.
DEVICES_FOLDER = Path("/run/vnpu/devices")


def cards_of(slice_folder: Path) -> list[str]:
    try:
        return (slice_folder / CARDS_FILE).read_text().split()
    except FileNotFoundError:
        return []


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    if len(os.fsencode(path)) < 108:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def listen(path: Path, mode: int) -> socket.socket:
    """Listen without blocking, in place of any socket that a dead server left.

    The two change places in one step: a waiting client that found none would take its slice for deleted.
    """
    new = path.with_name(f".vnpu-{path.name}")
    new.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with _address(new) as address:
        listener.bind(address)
    new.chmod(mode)
    listener.listen(128)
    new.replace(path)
    listener.setblocking(False)
    return listener


def connect(path: Path, timeout: float) -> socket.socket:
    peer = socket.socket(socket.AF_UNIX)
    peer.settimeout(timeout)
    try:
        with _address(path) as address:
            peer.connect(address)
    except OSError:
        peer.close()
        raise
    return peer
