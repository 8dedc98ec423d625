"""The server's side of QEMU's ivshmem-doorbell protocol, for one QEMU."""

import contextlib
import os
import socket
import struct

from vnpu.card.port.function import Function
from vnpu.card.port.guest_session import Backing
from vnpu.wire.window import Identity

_PROTOCOL_VERSION = 0
_SHARED_MEMORY = -1
_PORT_PEER, _GUEST_PEER = 0, 1  # The doorbell's value, 0, names the port.


def turn_away(qemu: socket.socket) -> None:
    """QEMU reads for ever from a server that only hangs up. A version that it does not know ends it."""
    with contextlib.suppress(OSError):
        qemu.send(struct.pack("<q", -1), socket.MSG_NOSIGNAL)


class IvshmemLink:
    def __init__(self, qemu: socket.socket, identity: Identity, backing: Backing) -> None:
        """Hand QEMU a zeroed window at once: it hangs for as long as the server is silent."""
        self.function = Function(identity, backing)
        self._loop = backing.loop
        self._doorbell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._interrupt = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._loop.watch(self._doorbell, self._clear_doorbell)
        greeting = [(_PROTOCOL_VERSION, []), (_GUEST_PEER, []), (_SHARED_MEMORY, [self.function.descriptor])]
        greeting += [(_PORT_PEER, [self._doorbell]), (_GUEST_PEER, [self._interrupt])]
        with contextlib.suppress(OSError):  # A QEMU that has left is noticed as a hang-up.
            for number, descriptors in greeting:
                socket.send_fds(qemu, [struct.pack("<q", number)], descriptors)

    def hear(self) -> bool:
        return False  # QEMU sends nothing, so readable means gone.

    def interrupt(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_write(self._interrupt, 1)

    def close(self) -> None:
        self.function.close()
        self._loop.forget(self._doorbell)
        os.close(self._doorbell)
        os.close(self._interrupt)

    def _clear_doorbell(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._doorbell)
