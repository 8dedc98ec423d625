"""The configuration space of a PCI Express endpoint with two BARs and one MSI vector."""

import struct

from vnpu.wire import pci
from vnpu.wire.window import PAGE_SIZE, WINDOW_SIZE

SIZE = 4096
_REVISION = 1
_VENDOR_AT, _POWER_AT, _MSI_AT, _EXPRESS_AT = pci.SIGNATURE_OFFSET - 4, 0x48, 0x50, 0x60
_RESET_AT, _RESET_BIT = _EXPRESS_AT + 9, 0x80  # Bit 15 of Device Control.


def _fields(vendor: int, device: int) -> list[tuple[int, str, int, int]]:
    """Each one's offset, format, value after a reset, and writable bits."""
    return [
        (0x00, "I", device << 16 | vendor, 0),
        (pci.COMMAND, "H", 0, 0x0546),
        (0x06, "H", 0x0010, 0),  # It has capabilities.
        (0x08, "I", pci.CLASS << 8 | _REVISION, 0),
        (0x0C, "B", 0, 0xFF),  # Cache line size.
        (0x10, "I", 0, (1 << 32) - PAGE_SIZE),
        (0x18, "Q", 0b1100, (1 << 64) - WINDOW_SIZE),  # 64 bits, prefetchable.
        (0x2C, "I", device << 16 | vendor, 0),
        (0x34, "B", _VENDOR_AT, 0),
        (0x3C, "B", 0, 0xFF),  # An interrupt line, though it has no pin.
        (_VENDOR_AT, "I", 8 << 16 | _POWER_AT << 8 | 0x09, 0),
        (pci.SIGNATURE_OFFSET, "I", int.from_bytes(pci.SIGNATURE, "little"), 0),
        (_POWER_AT, "I", 3 << 16 | _MSI_AT << 8 | 0x01, 0),
        (_POWER_AT + 4, "H", 0x0008, 0x0003),  # Leaving D3 is no reset.
        (_MSI_AT, "I", 0x0080 << 16 | _EXPRESS_AT << 8 | 0x05, 1 << 16),  # 64-bit addresses.
        (_MSI_AT + 4, "Q", 0, (1 << 64) - 4),
        (_MSI_AT + 12, "H", 0, 0xFFFF),
        (_EXPRESS_AT, "I", 2 << 16 | 0x10, 0),  # Version 2, an endpoint.
        (_EXPRESS_AT + 4, "I", 1 << 28 | 1 << 15, 0),  # Function-level reset; role-based errors.
        (_EXPRESS_AT + 8, "H", 0x2810, 0x78FF),
        (_EXPRESS_AT + 12, "I", 0x11, 0),  # The link: one lane at 2.5 GT/s, as any port takes.
        (_EXPRESS_AT + 16, "I", 0x11 << 16, 0x00C3),
    ]


class ConfigSpace:
    def __init__(self, vendor: int, device: int) -> None:
        self._initial, self._writable = bytearray(SIZE), bytearray(SIZE)
        for offset, kind, value, writable in _fields(vendor, device):
            struct.pack_into(f"<{kind}", self._initial, offset, value)
            struct.pack_into(f"<{kind}", self._writable, offset, writable)
        self.data = bytearray(self._initial)

    @property
    def is_bus_master(self) -> bool:
        return bool(self.data[pci.COMMAND] & pci.BUS_MASTER)

    def reset(self) -> None:
        self.data[:] = self._initial

    def write(self, offset: int, data: bytes) -> bool:
        """True if it asks for a function-level reset."""
        for at, byte in enumerate(data, offset):
            self.data[at] = self.data[at] & ~self._writable[at] | byte & self._writable[at]
        return offset <= _RESET_AT < offset + len(data) and bool(data[_RESET_AT - offset] & _RESET_BIT)
