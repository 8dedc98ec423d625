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
from collections.abc import Sequence
from pathlib import Path

from vnpu.types.errors import NotReady, VnpuError
from vnpu.wire import documents, sockets
from vnpu.wire.ring import QUEUE_SIZE, Queue, Side

VERSION = 1
_DONT_WAIT, _AT_ONCE = int(socket.MSG_DONTWAIT), int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_HELLO_SIZE = 1024  # Padded, so that the first doorbell cannot be read as part of it.


def sealed_memory(name: str, size: int) -> int:
    """Zeroed memory that a peer cannot truncate, which would kill us with SIGBUS."""
    memory = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(memory, size)
    fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return memory


def queue_memory() -> int:
    return sealed_memory("vnpu-queue", QUEUE_SIZE)


def welcome(peer: socket.socket, memory: int, near: bool = False, detour: bool = False) -> None:
    """`near` says that the worker itself has the other end, and so can be passed descriptors.

    `detour` says that the VM is migrating, so that this connection may end at any time though the slice is well.
    """
    hello = documents.encode({"version": VERSION, "near": near, "detour": detour}).ljust(_HELLO_SIZE)
    peer.setblocking(False)
    with contextlib.suppress(OSError):  # A client that has left is noticed as a hang-up.
        socket.send_fds(peer, [hello], [memory])


def refuse(peer: socket.socket, error: VnpuError) -> None:
    with peer, contextlib.suppress(OSError):
        peer.send(documents.encode(documents.failure(error)).ljust(_HELLO_SIZE), _AT_ONCE)


class Channel:
    def __init__(self, peer: socket.socket, memory: int, side: Side) -> None:
        peer.setblocking(False)
        self.socket, self.is_near, self.is_detour = peer, False, False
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
                facts = documents.checked(documents.decode(hello))
                version = facts.get("version")
                if version != VERSION or not descriptors:
                    raise NotReady(f"The slice speaks protocol {version}, not {VERSION}. Update vnpu here.")
                channel = cls(peer, descriptors[0], Side.CLIENT)
                channel.is_near, channel.is_detour = bool(facts.get("near")), bool(facts.get("detour"))
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            on_failure.pop_all()
            return channel

    def notify(self) -> None:
        if self.queue.take_news():
            self.ring()

    def ring(self) -> bool:
        """False if the peer has hung up.

        The doorbell is the time, from which a worker that was stopped or busy learns how long a call waited.
        """
        try:
            self.socket.send(time.monotonic_ns().to_bytes(8, "little"), _AT_ONCE)
        except BlockingIOError:
            pass  # A full socket already holds a doorbell.
        except OSError:
            return False
        self.queue.take_news()  # So that `notify` does not ring for the same again.
        return True

    def listen(self) -> bool:
        """Clear the doorbell without waiting. False if the peer has hung up."""
        try:
            return bool(self.socket.recv(4096, _DONT_WAIT))
        except BlockingIOError:
            return True
        except OSError:
            return False

    def pass_on(self, descriptors: Sequence[int]) -> None:
        """With a doorbell. Only a worker on this host takes them."""
        with contextlib.suppress(OSError):  # The request that needs them is then refused.
            socket.send_fds(self.socket, [time.monotonic_ns().to_bytes(8, "little")], descriptors, _AT_ONCE)

    def hang_up(self) -> None:
        """End the connection, even if another process holds a copy of this socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
