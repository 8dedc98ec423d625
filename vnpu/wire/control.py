"""A daemon's control socket: one line of JSON each way per connection. Open to its owner only."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vnpu.types.errors import NotReady, ProtocolError
from vnpu.wire import documents, sockets
from vnpu.wire.documents import Document, Handlers

CONTROL_SOCKET = "control.sock"
_CALL_TIMEOUT = 30.0
_REQUEST_TIMEOUT = 2.0


def call(folder: Path, op: str, timeout: float = _CALL_TIMEOUT, **fields: Any) -> Document:
    """Ask the daemon that runs in `folder`."""
    try:
        with sockets.connect(folder / CONTROL_SOCKET, timeout) as peer, peer.makefile("rb") as lines:
            peer.sendall(documents.encode({"op": op, **fields}) + b"\n", socket.MSG_NOSIGNAL)
            reply = lines.readline()
        if not reply:
            raise ConnectionResetError("it hung up")
    except OSError as error:
        raise NotReady(
            f"The daemon of '{folder.name}' does not answer ({error.strerror or error}). "
            "Any vnpu command on its machine starts it again."
        ) from error
    return documents.checked(documents.decode(reply))


def serve_one(listener: socket.socket, handlers: Handlers) -> None:
    try:
        peer, _ = listener.accept()
    except OSError:
        return
    peer.settimeout(_REQUEST_TIMEOUT)
    with peer, peer.makefile("rb") as lines:
        try:
            request = documents.decode(lines.readline(documents.MAX_DOCUMENT))
        except (OSError, ProtocolError):
            return  # The command was killed as it asked.
        reply = documents.answer(handlers, request)
        with contextlib.suppress(OSError):
            peer.sendall(documents.encode(reply) + b"\n", socket.MSG_NOSIGNAL)


def tell_one(listener: socket.socket, describe: Callable[[], Document]) -> None:
    """For a slice's info socket. It reads nothing and never waits, since any tenant may connect."""
    with contextlib.suppress(OSError), listener.accept()[0] as peer:
        answer = documents.answer({"describe": lambda _: describe()}, {"op": "describe"})
        peer.send(documents.encode(answer) + b"\n", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def ask_about(folder: Path, timeout: float, socket_name: str = sockets.INFO_SOCKET) -> Document:
    """The other end of that. Raises OSError if nobody answers."""
    with sockets.connect(folder / socket_name, timeout) as peer, peer.makefile("rb") as lines:
        reply = lines.readline(documents.MAX_DOCUMENT)
    if not reply:
        raise ConnectionResetError("it hung up")
    return documents.checked(documents.decode(reply))
