"""The port's end of a detour: the same function as on the PCI bus, behind one of QEMU's serial ports."""

import contextlib
import socket

from vnpu.card.port.function import Function
from vnpu.card.port.guest_session import Backing
from vnpu.types.errors import ProtocolError
from vnpu.wire import detour
from vnpu.wire.ring import RING_SIZE, Side
from vnpu.wire.window import Identity


class DetourLink:
    def __init__(self, qemu: socket.socket, identity: Identity, backing: Backing) -> None:
        self.function = Function(identity, backing)
        self._qemu, self._loop = qemu, backing.loop
        nonce, greeting = detour.greeting()
        self._mirror = detour.Mirror(memoryview(self.function.bar), Side.CARD, nonce)
        self._heard, self._unsent, self._has_news = bytearray(), bytearray(greeting), False

    def hear(self) -> bool:
        """Also called when there is room to send. False once it is over."""
        try:
            self._send()
            with contextlib.suppress(BlockingIOError):
                if not (data := self._qemu.recv(RING_SIZE)):
                    return False
                self._heard += data
                self._mirror.take(self._heard)
        except (OSError, ProtocolError):
            return False
        return True

    def interrupt(self) -> None:
        self._has_news = True
        with contextlib.suppress(OSError):  # A QEMU that has left is noticed as a hang-up.
            self._send()

    def close(self) -> None:
        self.function.close()

    def _send(self) -> None:
        """News waits until the last has gone, so that a guest which does not read cannot fill the port's memory."""
        with contextlib.suppress(BlockingIOError):
            while self._unsent or self._has_news:
                if not self._unsent:
                    self._unsent, self._has_news = self._mirror.changes(), False
                del self._unsent[: self._qemu.send(self._unsent, socket.MSG_NOSIGNAL)]
        self._loop.await_room(self._qemu, bool(self._unsent))
