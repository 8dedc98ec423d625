"""The server's side of QEMU's ivshmem-doorbell protocol, for one QEMU."""

import contextlib
import mmap
import os
import socket
import struct

from vnpu.wire.channel import sealed_memory
from vnpu.wire.window import GUEST_PEER, PORT_PEER, WINDOW_SIZE, Identity, Window

_PROTOCOL_VERSION = 0
_SHARED_MEMORY = -1


class IvshmemLink:
    def __init__(self, qemu: socket.socket, identity: Identity) -> None:
        """Hand QEMU a zeroed window at once: it hangs for as long as the server is silent."""
        self.qemu = qemu
        self.doorbell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._interrupt = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        memory = sealed_memory("vnpu-window", WINDOW_SIZE)
        self.window = Window(memoryview(mmap.mmap(memory, 0)), identity)
        self.window.publish_identity()
        greeting = [
            (_PROTOCOL_VERSION, []),
            (GUEST_PEER, []),
            (_SHARED_MEMORY, [memory]),
            (PORT_PEER, [self.doorbell]),
            (GUEST_PEER, [self._interrupt]),
        ]
        with contextlib.suppress(OSError):  # A QEMU that has left is noticed as a hang-up.
            for number, descriptors in greeting:
                socket.send_fds(qemu, [struct.pack("<q", number)], descriptors)
        os.close(memory)

    def clear_doorbell(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.doorbell)

    def interrupt(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_write(self._interrupt, 1)

    def close(self) -> None:
        self.qemu.close()
        os.close(self.doorbell)
        os.close(self._interrupt)
