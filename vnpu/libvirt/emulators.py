"""Asking a QEMU what it can do. libvirt does not say which transports it has."""

import functools
import os
import re

from vnpu.linux import tools
from vnpu.linux.threads import as_they_end
from vnpu.types.errors import VnpuError
from vnpu.types.host import Emulator

FIRST_WITH_VFIO_USER = (10, 1, 1)
_RED_HAT = "/usr/libexec/qemu-kvm"
_TIMEOUT = 30
_ASKS = "-version", "-device help"  # Side by side, since QEMU is slow to load.


def default_for(arch: str) -> str | None:
    """The one that libvirt takes for a domain that names none."""
    found = tools.find(f"qemu-system-{arch}")
    return str(found) if found else _RED_HAT if arch == os.uname().machine and os.path.exists(_RED_HAT) else None


@functools.cache
def probe(path: str) -> Emulator:
    asks = {ask: functools.partial(tools.run, path, *ask.split(), timeout=_TIMEOUT) for ask in _ASKS}
    try:
        answers = {ask: outcome().stdout for ask, outcome in as_they_end(asks)}
        version, listing = map(answers.__getitem__, _ASKS)
    except (VnpuError, OSError):
        return Emulator(path)
    found, devices = re.search(r"version (\d+)\.(\d+)\.(\d+)", version), re.findall(r'name "(.+?)"', listing)
    numbers = tuple(map(int, found.groups())) if found else ()
    has_vfio_user = numbers >= FIRST_WITH_VFIO_USER and "vfio-user-pci" in devices
    return Emulator(path, numbers, has_vfio_user, bool(devices) and "ivshmem-doorbell" not in devices)
