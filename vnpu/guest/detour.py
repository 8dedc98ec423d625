"""The guest's end of a detour, which its agent drives as it does the PCI device."""

import contextlib
import mmap
import os
import select
from pathlib import Path

from vnpu.types import transports
from vnpu.types.errors import ProtocolError
from vnpu.wire import detour
from vnpu.wire.ring import Side
from vnpu.wire.window import WINDOW_SIZE

_PIECE = 1 << 15  # Linux takes no more in one write.
_WRITE_TIMEOUT = 20.0


def open_port(sysfs: Path, slice_name: str) -> int | None:
    for name in (sysfs / "class/virtio-ports").glob("*/name"):
        with contextlib.suppress(OSError):
            if name.read_text().strip() == detour.port_name(slice_name):
                return os.open(Path("/dev", name.parent.name), os.O_RDWR | os.O_NONBLOCK)
    return None


class SerialPort:
    """It stays open while the VM changes hosts, and each host greets on it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.heard, self.has_ended = descriptor, bytearray(), False

    def hear(self) -> None:
        try:
            while data := os.read(self.descriptor, _PIECE):
                self.heard += data
        except BlockingIOError:
            return
        except OSError:
            pass  # It has been unplugged.
        self.has_ended = True

    def send(self, data: bytearray) -> None:
        try:
            while data:
                if not select.select([], [self.descriptor], [], _WRITE_TIMEOUT)[1]:
                    raise TimeoutError
                with contextlib.suppress(BlockingIOError):
                    del data[: os.write(self.descriptor, data[:_PIECE])]
        except OSError:
            self.has_ended = True

    def greeted(self, timeout: float) -> "Detour | None":
        nonce = detour.take_greeting(self.heard)
        while nonce is None and not self.has_ended and select.select([self.descriptor], [], [], timeout)[0]:
            self.hear()
            nonce = detour.take_greeting(self.heard)
        return None if nonce is None else Detour(self, nonce)


class Detour:
    """To one host. Nothing of it is left when the VM has gone on to the next."""

    transport, recall, dma, interrupts_seen = transports.DETOUR, None, None, 0

    def __init__(self, port: SerialPort, nonce: bytes) -> None:
        self.window = memoryview(mmap.mmap(-1, WINDOW_SIZE, mmap.MAP_PRIVATE))
        self.interrupt: int | None = port.descriptor
        self._port, self._mirror, self._is_broken = port, detour.Mirror(self.window, Side.CLIENT, nonce), False

    def is_present(self) -> bool:
        return not self._is_broken and not self._port.has_ended

    def ring_doorbell(self) -> None:
        if self.is_present():
            self._port.send(self._mirror.changes())

    def clear_interrupt(self) -> None:
        self._port.hear()
        try:
            if not self._is_broken:
                self._mirror.take(self._port.heard)
        except ProtocolError:
            self._is_broken = True

    def close(self) -> None:
        self._is_broken = True
