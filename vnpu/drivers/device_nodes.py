"""A real card's device nodes: who has them open, and handing them to containers through CDI."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vnpu.containers import cdi
from vnpu.drivers import npu_smi
from vnpu.drivers.mechanism import CardRef
from vnpu.linux import device_use, kernel, sysfs, tools
from vnpu.linux.machine import make_folder
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.host import Host
from vnpu.types.plan import Step
from vnpu.types.records import Slice
from vnpu.types.topology import HUAWEI, is_vfio
from vnpu.wire.sockets import STATE_FILE

DEV = Path("/dev")
LINGER = 3.0  # udev, or a QEMU that is ending, has a node open for a moment.
_ASCEND_SHARED = ("davinci_manager", "devmm_svm", "hisi_hdc")
_ASCEND_FILES = (
    "/usr/local/Ascend/driver/lib64/common",
    "/usr/local/Ascend/driver/lib64/driver",
    "/usr/local/Ascend/driver/version.info",
    "/etc/ascend_install.info",
)
_SHARED = {"nvidia": ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"), "amdgpu": ("kfd",)}


class Edits(NamedTuple):
    nodes: dict[str, str]  # Host paths by their place in the container.
    files: tuple[str, ...] = ()


def ascend_edits(own: dict[str, str]) -> Edits:
    files = [*_ASCEND_FILES, tools.find("npu-smi") or ""]
    return Edits(own | _existing(_ASCEND_SHARED), tuple(filter(os.path.exists, files)))


def ascend_id(chip: npu_smi.Chip) -> int:
    numbers = (node.name.removeprefix("davinci") for node in DEV.glob("davinci*"))
    return npu_smi.physical_id(chip, [int(number) for number in numbers if number.isdecimal()])


def nvidia_minor(address: str) -> int | None:
    match = re.search(r"Device Minor:\s*([0-9]+)", _nvidia_information(address))
    return int(match[1]) if match else None


def nvidia_uuid(address: str) -> str | None:
    match = re.search(r"GPU UUID:\s*(GPU-[0-9a-f-]+)$", _nvidia_information(address), re.MULTILINE)
    return match[1] if match else None


def _nvidia_information(address: str) -> str:
    return sysfs.text(device_use.PROC / f"driver/nvidia/gpus/{address}/information")


def whole_card(root: Path, address: str) -> Edits:
    """Its own nodes, and those that all cards of its driver share. None at all while no driver has made any."""
    folder = root / "bus/pci/devices" / address
    own = _existing(_vendor_nodes(folder)) | {path: path for path in device_use.nodes_of(folder)}
    driver = sysfs.link_name(folder / "driver")
    if not own or is_vfio(driver):
        return Edits({})
    if sysfs.number(folder / "vendor") == HUAWEI:
        return ascend_edits(own)
    return Edits(own | _existing(_SHARED.get(driver or "", ())))


def user_of(root: Path, address: str) -> str | None:
    folder = root / "bus/pci/devices" / address
    more = [str(DEV / name) for name in _vendor_nodes(folder)]
    is_idle = kernel.wait_until(lambda: not device_use.user_of(root, folder, more), LINGER)
    return None if is_idle else device_use.user_of(root, folder, more)


def check_unused(root: Path, address: str) -> None:
    """Unbinding a device that is in use can take the host down, or block for ever."""
    if cause := device_use.used_by_host(root).get(address) or user_of(root, address):
        raise VnpuError(f"The device {address} is in use: {cause}. End that, or choose another.")


@dataclass(frozen=True)
class CdiTarget:
    path: Path
    folder: Path  # Where the slice's state is told.
    name: str | None  # None for a slice that a VM has.
    required: bool

    @classmethod
    def of(cls, host: Host, granted: Slice) -> "CdiTarget":
        files = host.layout.cdi_file(granted.name), host.layout.slices / granted.name
        return cls(*files, granted.attachment.cdi_name, granted.owner is not None)


class ExposeNodes(Step, action="passthrough.cdi", summary="setting its CDI file"):
    """Nodes come and go with their driver, so they are looked for when the file is written."""

    card: CardRef
    target: CdiTarget

    def edits(self) -> Edits:
        return whole_card(self.card.sysfs, str(self.card))

    def do(self) -> None:
        target = self.target
        if target.name and target.required:
            self.card.check()
        wanted = self._content()
        if wanted is None and target.name and target.required:
            raise NotReady(f"The card {self.card} has no device nodes to give a container. Load its driver.")
        if wanted is not None:
            make_folder(target.folder.parent.parent, 0o711)
            make_folder(target.folder.parent, 0o700)
            make_folder(target.folder, 0o755)
        cdi.put(target.path, wanted)

    def undo(self, _: None) -> None:
        cdi.put(self.target.path, None)
        (self.target.folder / STATE_FILE).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # The two above it go with the last slice.
            for empty in (self.target.folder, *self.target.folder.parents[:2]):
                empty.rmdir()

    def holds(self) -> bool:
        return bool(cdi.read(self.target.path) == self._content())

    def _content(self) -> object:
        edits = self.edits() if self.target.name and not self.card.change() else Edits({})
        return cdi.nodes_file(str(self.target.name), self.target.folder, *edits) if edits.nodes else None


def _existing(names: tuple[str, ...]) -> dict[str, str]:
    return {f"/dev/{name}": str(DEV / name) for name in names if (DEV / name).exists()}


def _vendor_nodes(folder: Path) -> tuple[str, ...]:
    """These two drivers keep their nodes out of sysfs."""
    driver = sysfs.link_name(folder / "driver")
    if driver == "nvidia":
        return () if (minor := nvidia_minor(folder.name)) is None else (f"nvidia{minor}",)
    is_ascend = sysfs.number(folder / "vendor") == HUAWEI and sysfs.text(folder / "class").startswith("0x12")
    if is_ascend and driver and not is_vfio(driver) and tools.find("npu-smi"):
        return tuple(f"davinci{ascend_id(chip)}" for chip in npu_smi.chips() if chip.address == folder.name)
    return ()
