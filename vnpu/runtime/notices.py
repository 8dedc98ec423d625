"""The program's side of vnpu.wire.notices: a thread for each slice that it uses."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

from vnpu.wire import sockets

_watched: dict[Path, socket.socket] = {}
_TIMEOUT = 60.0
_SILENCE = 2.0  # A pause is asked for again and again. After this long without a word, it has been given up.


class Session(Protocol):
    def step_off(self, is_wanted: Callable[[], bool]) -> None: ...


def watch(slice_socket: Path, sessions_on: Callable[[Path], Iterable[Session]]) -> None:
    """Call it after each connect, since the slice's daemon may be a new one."""
    with contextlib.suppress(OSError, RuntimeError):  # Without it, the slice cannot be moved while this program runs.
        if (old := _watched.get(slice_socket)) is not None and _is_open(old):
            return
        _watched[slice_socket] = notices = sockets.connect(slice_socket.with_name(sockets.NOTICE_SOCKET), _TIMEOUT)
        notices.settimeout(None)
        threading.Thread(
            target=_listen, args=(notices, lambda: sessions_on(slice_socket)), name="vnpu", daemon=True
        ).start()


def _is_open(notices: socket.socket) -> bool:
    try:
        notices.send(b"", socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


def _listen(notices: socket.socket, sessions: Callable[[], Iterable[Session]]) -> None:
    """Each session has a thread, so that none goes on calling while another's long call ends."""
    threads: dict[int, threading.Thread] = {}
    asked_at = 0.0

    def is_wanted() -> bool:
        return time.monotonic() < asked_at + _SILENCE

    def ask_all() -> None:
        for session in sessions():
            if id(session) not in threads or not threads[id(session)].is_alive():
                threads[id(session)] = threading.Thread(target=session.step_off, args=[is_wanted], daemon=True)
                threads[id(session)].start()

    with contextlib.suppress(OSError, RuntimeError), notices:
        while notices.recv(4096):
            asked_at = time.monotonic()
            ask_all()


def _leave_to_parent() -> None:
    while _watched:
        _watched.popitem()[1].close()


os.register_at_fork(after_in_child=_leave_to_parent)
