"""Asking a QEMU what it can do. libvirt does not say which transports it has."""

import contextlib
import functools
import os
import re

from vnpu.host import tools
from vnpu.model.errors import VnpuError

FIRST_WITH_VFIO_USER = (10, 1, 1)
_RED_HAT = "/usr/libexec/qemu-kvm"
_TIMEOUT = 30


def default_for(arch: str) -> str | None:
    """The one that libvirt takes for a domain that names none."""
    found = tools.find(f"qemu-system-{arch}")
    return str(found) if found else _RED_HAT if arch == os.uname().machine and os.path.exists(_RED_HAT) else None


@functools.cache
def version_of(emulator: str) -> tuple[int, ...]:
    """Empty, and so below any version, if it does not say."""
    with contextlib.suppress(VnpuError, OSError):
        if found := re.search(r"version (\d+)\.(\d+)\.(\d+)", tools.run(emulator, "-version", timeout=_TIMEOUT).stdout):
            return tuple(map(int, found.groups()))
    return ()


def has_vfio_user(emulator: str) -> bool:
    return version_of(emulator) >= FIRST_WITH_VFIO_USER and "vfio-user-pci" in _devices_of(emulator)


def lacks_ivshmem(emulator: str) -> bool:
    """Red Hat's does. False also if it does not say."""
    return bool(_devices_of(emulator)) and "ivshmem-doorbell" not in _devices_of(emulator)


@functools.cache
def _devices_of(emulator: str) -> frozenset[str]:
    with contextlib.suppress(VnpuError, OSError):
        return frozenset(re.findall(r'name "(.+?)"', tools.run(emulator, "-device", "help", timeout=_TIMEOUT).stdout))
    return frozenset()
