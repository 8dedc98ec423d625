"""Finding vNPUs on a guest's PCI bus."""

import contextlib
import mmap
import os
from pathlib import Path
from typing import NamedTuple

from vnpu.linux import sysfs
from vnpu.types import transports
from vnpu.types.errors import BadInput
from vnpu.types.units import parse_name
from vnpu.wire import pci
from vnpu.wire.window import PAGE_SIZE, WINDOW_SIZE, Identity

# There a BAR that is mapped in the usual way faults on unaligned access, as every memcpy makes.
DEVICE_MEMORY_IS_STRICT = os.uname().machine == "aarch64"
_IDENTITIES = Path("/run/vnpu/identities")


class VnpuDevice(NamedTuple):
    folder: Path
    identity: Identity
    numa_node: int | None


def find(sysfs: Path) -> list[VnpuDevice]:
    """Only reads, and only root can. Any other ivshmem device or accelerator is left alone."""
    devices = []
    for folder in sorted((sysfs / "bus/pci/devices").glob("*")):
        with contextlib.suppress(OSError, ValueError, BadInput):
            identity = read_identity(folder)
            if identity is not None:
                parse_name(identity.name)
                node = int((folder / "numa_node").read_text()) if (folder / "numa_node").exists() else -1
                devices.append(VnpuDevice(folder, identity, node if node >= 0 else None))
    return devices


def enable_all(sysfs: Path) -> None:
    """Do for a hot-plugged device what the firmware does for those that are there at boot."""
    for folder in sorted((sysfs / "bus/pci/devices").glob("*")):
        with contextlib.suppress(OSError, ValueError):
            if transport_of(folder) and not (folder / "resource2").exists():
                _widen_port(sysfs, folder.resolve())
            if _could_be_one(folder) and not (folder / "config").read_bytes()[pci.COMMAND] & pci.MEMORY_ENABLED:
                (folder / "enable").write_text("1")


def _widen_port(sysfs: Path, device: Path) -> None:
    """An empty root port has a 2 MiB window, and the kernel sizes a window only when it first finds the port."""
    if (device.parent / "remove").exists() and list(device.parent.glob("????:??:??.?")) == [device]:
        (device.parent / "remove").write_text("1")
        (sysfs / "bus/pci/rescan").write_text("1")


def transport_of(folder: Path) -> str | None:
    def number(name: str) -> int:
        return int((folder / name).read_text(), 16)

    if (number("vendor"), number("device")) == pci.IVSHMEM_ID:
        return transports.IVSHMEM
    if number("class") != pci.CLASS:
        return None
    with (folder / "config").open("rb", buffering=0) as config:
        signature = os.pread(config.fileno(), len(pci.SIGNATURE), pci.SIGNATURE_OFFSET)
    return transports.VFIO_USER if signature == pci.SIGNATURE else None


def window_file(folder: Path) -> Path:
    return folder / f"resource{pci.WINDOW_BAR}{'_wc' if DEVICE_MEMORY_IS_STRICT else ''}"


def _could_be_one(folder: Path) -> bool:
    return transport_of(folder) is not None and (folder / "resource2").stat().st_size >= WINDOW_SIZE


def read_identity(folder: Path) -> Identity | None:
    if not _could_be_one(folder):
        return None
    with (
        contextlib.suppress(OSError),
        window_file(folder).open("rb") as bar,
        mmap.mmap(bar.fileno(), PAGE_SIZE, prot=mmap.PROT_READ) as page,
    ):
        identity = Identity.unpack(page[:])
        if identity is not None or sysfs.link_name(folder / "driver") != "vfio-pci":
            return identity
    return Identity.unpack((_IDENTITIES / folder.name).read_bytes())


def remember(folder: Path, identity: Identity) -> None:
    """Under vfio-pci a BAR cannot be mapped while an agent holds the device, and is powered down while none does."""
    _IDENTITIES.mkdir(0o700, parents=True, exist_ok=True)
    (_IDENTITIES / folder.name).write_bytes(identity.pack())


def known_policy(card_folder: Path) -> str | None:
    """The policy that a vNPU's slices were under when its agent last asked the host."""
    try:
        return (card_folder / "policy").read_text() or None
    except OSError:
        return None


def remember_policy(card_folder: Path, policy: str) -> None:
    if policy != known_policy(card_folder):
        (card_folder / "policy").write_text(policy)
