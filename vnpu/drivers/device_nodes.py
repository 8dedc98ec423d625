"""A real card's device nodes: who has them open, and handing them to containers through CDI."""

import contextlib
import json
import re
from dataclasses import field
from pathlib import Path
from typing import Any, NamedTuple

from vnpu.containers import cdi
from vnpu.containers.cdi import DriverFiles
from vnpu.drivers import driver_files, npu_smi
from vnpu.drivers.mechanism import CardRef
from vnpu.drivers.npu_smi import PhysicalId
from vnpu.linux import device_use, files, kernel, kfd, sysfs, tools
from vnpu.linux.machine import make_folder
from vnpu.types.codec import to_plain
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.frozen import frozen
from vnpu.types.host import Host
from vnpu.types.plan import Step
from vnpu.types.records import Slice
from vnpu.types.topology import HUAWEI, is_vfio
from vnpu.types.units import percent
from vnpu.wire.sockets import SPECIFICATION_FILE, STATE_FILE

DEV = Path("/dev")
LINGER = 3.0  # udev, or a QEMU that is ending, has a node open for a moment.
_ASCEND_SHARED = ("davinci_manager", "devmm_svm", "hisi_hdc", "dvpp_cmdlist", "uburma/*", "ummu/*")
_SHARED = {"nvidia": ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"), "amdgpu": ("kfd",)}


class Edits(NamedTuple):
    nodes: dict[str, str]  # Host paths by their place in the container.
    driver: DriverFiles = DriverFiles({})


def ascend_edits(own: dict[str, str]) -> Edits:
    return Edits(own | _existing(_ASCEND_SHARED), driver_files.of_ascend())


def amd_edits(own: tuple[str, ...]) -> Edits:
    return Edits(_existing(own) and _existing((*own, *_SHARED["amdgpu"])))


def ascend_id(chip: npu_smi.Chip) -> PhysicalId:
    return npu_smi.physical_id(chip, [PhysicalId(number) for number in sysfs.numbered(DEV, "davinci")])


def make_nodes(root: Path, address: str) -> None:
    """NVIDIA's are made by the first program that needs them, which in a container or a sandbox cannot."""
    if sysfs.link_name(root / "bus/pci/devices" / address / "driver") == "nvidia":
        if (minor := nvidia_minor(address)) is not None and not (DEV / f"nvidia{minor}").exists():
            nvidia_modprobe(f"-c={minor}")
        if not (DEV / "nvidia-uvm").exists():
            nvidia_modprobe("-u", "-c=0")
        if not (DEV / "nvidia-uvm").exists():
            raise NotReady("CUDA needs /dev/nvidia-uvm, which is missing. Install nvidia-modprobe, and see `dmesg`.")


def nvidia_modprobe(*arguments: str) -> None:
    if tools.find("nvidia-modprobe"):
        tools.run("nvidia-modprobe", *arguments, timeout=kernel.WRITE_TIMEOUT, check=False)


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


@frozen
class CdiTarget:
    path: Path
    folder: Path  # Where the slice's state is told.
    name: str | None  # None for a slice that a VM has.
    required: bool
    specification: dict[str, Any] = field(default_factory=dict)  # What `slice_info` tells its programs.

    @classmethod
    def of(cls, host: Host, granted: Slice) -> "CdiTarget":
        paths = host.layout.cdi_file(granted.name), host.layout.slices / granted.name
        grant = granted.grant
        about = {"share": percent(grant.share), "share_of_card": percent(grant.share), "memory": grant.memory or None}
        about |= {"video": to_plain(grant.video)}
        return cls(*paths, granted.attachment.cdi_name, granted.owner is not None, about)


class ExposeNodes(Step, action="passthrough.cdi", summary="setting its CDI file"):
    """Nodes come and go with their driver, so they are looked for when the file is written."""

    card: CardRef
    target: CdiTarget

    def edits(self) -> Edits:
        return whole_card(self.card.sysfs, str(self.card))

    def prepare(self) -> None:
        make_nodes(self.card.sysfs, str(self.card))

    def do(self) -> None:
        target = self.target
        if target.name and target.required:
            self.card.check()
            self.prepare()
        elif target.name and not self.card.change():
            with contextlib.suppress(NotReady):  # It may be meant for a VM.
                self.prepare()
        wanted = self._content()
        if wanted is None and target.name and target.required:
            raise NotReady(f"The card {self.card} has no device nodes to give a container. Load its driver.")
        if wanted is not None:
            make_folder(target.folder.parent.parent, 0o711)
            make_folder(target.folder.parent, 0o700)
            make_folder(target.folder, 0o755)
            files.replace(target.folder / SPECIFICATION_FILE, json.dumps(target.specification))
        cdi.put(target.path, wanted)

    def undo(self, _: None) -> None:
        cdi.put(self.target.path, None)
        for name in (STATE_FILE, SPECIFICATION_FILE):
            (self.target.folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # The two above it go with the last slice.
            for empty in (self.target.folder, *self.target.folder.parents[:2]):
                empty.rmdir()

    def holds(self) -> bool:
        return bool(cdi.read(self.target.path) == self._content())

    def _content(self) -> object:
        edits = self.edits() if self.target.name and not self.card.change() else Edits({})
        if not edits.nodes:
            return None
        is_nvidia = sysfs.link_name(self.card.folder() / "driver") == "nvidia"
        driver = driver_files.of_nvidia() if is_nvidia else edits.driver
        return cdi.nodes_file(str(self.target.name), self.target.folder, edits.nodes, driver)


def _existing(names: tuple[str, ...]) -> dict[str, str]:
    return {f"/dev/{node.relative_to(DEV)}": str(node) for name in names for node in sorted(DEV.glob(name))}


def _vendor_nodes(folder: Path) -> tuple[str, ...]:
    """These drivers keep nodes out of sysfs, or away from their function."""
    driver = sysfs.link_name(folder / "driver")
    if driver == "amdgpu":
        return tuple(node for partition in kfd.partitions(folder) for node in partition.nodes)
    if driver == "nvidia":
        return () if (minor := nvidia_minor(folder.name)) is None else (f"nvidia{minor}",)
    is_ascend = sysfs.number(folder / "vendor") == HUAWEI and sysfs.text(folder / "class").startswith("0x12")
    if is_ascend and driver and not is_vfio(driver) and npu_smi.is_installed():
        return tuple(f"davinci{ascend_id(chip)}" for chip in npu_smi.chips() if chip.address == folder.name)
    return ()
