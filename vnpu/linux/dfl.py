"""The kernel's interface to FPGAs that describe themselves by a Device Feature List.

A card has one management engine (FME), and a port for each region that can be reconfigured.
"""

import ctypes
import struct
from pathlib import Path
from typing import NamedTuple

from vnpu.linux import kernel, sysfs

# From linux/fpga-dfl.h.
_PORT_RESET, _PORT_PR, _PORT_RELEASE = 0xB640, 0xB680, 0x4004B681
_PR_REQUEST = struct.Struct("=IIIIQ")  # argsz, flags, port, size, address


class Region(NamedTuple):
    id: int
    interface: str  # Which bitstreams fit it.
    port: str | None  # Its node's name. None while the port is given to a VF.
    afu: str | None  # The id of the logic that it holds.


def fme_of(function: Path) -> Path | None:
    return next(function.glob("fpga_region/region*/dfl-fme.*"), None)


def regions(function: Path) -> list[Region]:
    fme = fme_of(function)
    # All of a card's regions have their manager's interface.
    interface = next(map(sysfs.text, fme.glob("dfl-fme-region.*/fpga_region/region*/compat_id")), None) if fme else None
    if fme is None or interface is None:
        return []
    ports = {sysfs.number(port / "id"): port for port in fme.parent.glob("dfl-port.*")}
    found = [(number, ports.get(number)) for number in range(sysfs.number(fme / "ports_num") or 0)]
    return [
        Region(number, interface, port.name if port else None, sysfs.text(port / "afu_id") if port else None)
        for number, port in found
    ]


def reconfigure(fme: Path, port: int, bits: bytes) -> None:
    buffer = ctypes.create_string_buffer(bits, len(bits))
    kernel.ioctl(fme, _PORT_PR, _PR_REQUEST.pack(_PR_REQUEST.size, 0, port, len(bits), ctypes.addressof(buffer)))


def reset(port: Path) -> None:
    kernel.ioctl(port, _PORT_RESET, 0)


def release(fme: Path, port: int) -> None:
    kernel.ioctl(fme, _PORT_RELEASE, struct.pack("=i", port))


def take_back_ports(root: Path, function: Path) -> None:
    """By binding the whole card anew. Linux 6.1 gives no driver to a port that its PORT_ASSIGN brings back."""
    if (function / "driver").exists():
        kernel.write(function / "driver/unbind", function.name)
    kernel.write(root / "bus/pci/drivers/dfl-pci/bind", function.name)
    kernel.settle(root)
