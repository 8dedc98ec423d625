"""One connection to a slice: a queue in a sealed memfd, with the socket as its doorbell.

The doorbell is the socket, and not an eventfd, because both ends of an eventfd share one
O_NONBLOCK flag: a tenant could clear it and block the server. A socket also reports hang-ups.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import socket
import time
from pathlib import Path

from vnpu.types.errors import NotReady, VnpuError
from vnpu.wire import documents, sockets
from vnpu.wire.ring import QUEUE_SIZE, Queue, Side

VERSION = 1
_AT_ONCE = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
_LONGEST_WAIT = 600 * 10**9
_HELLO_SIZE = 1024  # Padded, so that the first doorbell cannot be read as part of it.


def sealed_memory(name: str, size: int) -> int:
    """Zeroed memory that a peer cannot truncate, which would kill us with SIGBUS."""
    memory = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(memory, size)
    fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return memory


def queue_memory() -> int:
    return sealed_memory("vnpu-queue", QUEUE_SIZE)


def welcome(peer: socket.socket, memory: int) -> None:
    hello = documents.encode({"version": VERSION}).ljust(_HELLO_SIZE)
    peer.setblocking(False)
    with contextlib.suppress(OSError):  # A client that has left is noticed as a hang-up.
        socket.send_fds(peer, [hello], [memory])


def refuse(peer: socket.socket, error: VnpuError) -> None:
    with peer, contextlib.suppress(OSError):
        peer.send(documents.encode(documents.failure(error)).ljust(_HELLO_SIZE), _AT_ONCE)


class Channel:
    def __init__(self, peer: socket.socket, memory: int, side: Side) -> None:
        peer.setblocking(False)
        self.socket = peer
        self._last_bell = b""
        self.queue = Queue(memoryview(mmap.mmap(memory, 0)), side)

    @classmethod
    def connect(cls, path: Path, timeout: float) -> Channel:
        """Raises OSError if nobody answers, and the server's own error if it refuses."""
        with contextlib.ExitStack() as on_failure:
            peer = on_failure.enter_context(sockets.connect(path, timeout))
            hello, descriptors, _, _ = socket.recv_fds(peer, _HELLO_SIZE, 1)
            try:
                if not hello:
                    raise ConnectionResetError("the card hung up")
                version = documents.checked(documents.decode(hello)).get("version")
                if version != VERSION or not descriptors:
                    raise NotReady(f"The slice speaks protocol {version}, not {VERSION}. Update vnpu here.")
                channel = cls(peer, descriptors[0], Side.CLIENT)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            on_failure.pop_all()
            return channel

    def notify(self) -> None:
        if self.queue.take_news():
            self.ring()

    def ring(self) -> None:
        """The doorbell is the time, from which a worker that was stopped or busy learns how long a call waited."""
        # A full socket already holds a doorbell, and a closed one is found by `listen`.
        with contextlib.suppress(OSError):
            self.socket.send(time.monotonic_ns().to_bytes(8, "little"), _AT_ONCE)

    def listen(self) -> bool:
        """Clear the doorbell without waiting. False if the peer has hung up."""
        try:
            self._last_bell = self.socket.recv(4096, socket.MSG_DONTWAIT)
            return bool(self._last_bell)
        except BlockingIOError:
            return True
        except OSError:
            return False

    def rung_at(self, now: int) -> int:
        """A peer may ring with any bytes, or by another clock."""
        bell, self._last_bell = self._last_bell, b""
        said = int.from_bytes(bell[-8:], "little")
        return said if said and 0 <= now - said < _LONGEST_WAIT and not len(bell) % 8 else now

    def hang_up(self) -> None:
        """End the connection, even if another process holds a copy of this socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
