"""A real card's device nodes: who has them open, and handing them to containers through CDI."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vnpu.drivers.mechanism import change_of_card, check_card, on_card
from vnpu.host import cdi_files, device_use, kernel, npu_smi, sysfs, tools
from vnpu.host.machine import make_folder
from vnpu.model.errors import NotReady, VnpuError
from vnpu.model.host import Host
from vnpu.model.plan import Action, Args, Step
from vnpu.model.records import Card, Slice
from vnpu.model.topology import HUAWEI, is_vfio
from vnpu.render import cdi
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
    return (
        ascend_edits(own)
        if sysfs.number(folder / "vendor") == HUAWEI
        else Edits(own | _existing(_SHARED.get(driver or "", ())))
    )


def user_of(root: Path, address: str) -> str | None:
    folder = root / "bus/pci/devices" / address
    more = [str(DEV / name) for name in _vendor_nodes(folder)]
    is_idle = kernel.wait_until(lambda: not device_use.user_of(root, folder, more), LINGER)
    return None if is_idle else device_use.user_of(root, folder, more)


def check_unused(root: Path, address: str) -> None:
    """Unbinding a device that is in use can take the host down, or block for ever."""
    if cause := device_use.lifelines(root).get(address) or user_of(root, address):
        raise VnpuError(f"The device {address} is in use: {cause}. End that, or choose another.")


def step(action: str, host: Host, card: Card, granted: Slice, **more: object) -> Step:
    files = {"path": str(host.layout.cdi_file(granted.name)), "folder": str(host.layout.slices / granted.name)}
    wanted = {"cdi_name": granted.attachment.cdi_name, "required": granted.owner is not None}
    return Step(action, on_card(host, card) | files | wanted | more)


def cdi_action(edits_of: Callable[[Args], Edits]) -> Action:
    """Nodes come and go with their driver, so they are looked for when the file is written."""

    def content(args: Args) -> object:
        edits = edits_of(args) if args["cdi_name"] and not change_of_card(args) else Edits({})
        return cdi.nodes_file(args["cdi_name"], Path(args["folder"]), *edits) if edits.nodes else None

    def write(args: Args) -> None:
        if args["cdi_name"] and args["required"]:
            check_card(args)
        wanted = content(args)
        if wanted is None and args["cdi_name"] and args["required"]:
            raise NotReady(f"The card {args['card']} has no device nodes to give a container. Load its driver.")
        if wanted is not None:
            make_folder(Path(args["folder"]).parent.parent, 0o711)
            make_folder(Path(args["folder"]).parent, 0o700)
            make_folder(Path(args["folder"]), 0o755)
        cdi_files.put(Path(args["path"]), wanted)

    def remove(args: Args, _: None) -> None:
        cdi_files.put(Path(args["path"]), None)
        folder = Path(args["folder"])
        (folder / STATE_FILE).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # The two above it go with the last slice.
            for empty in (folder, folder.parent, folder.parent.parent):
                empty.rmdir()

    return Action(
        "setting its CDI file", write, remove, holds=lambda args: cdi_files.read(Path(args["path"])) == content(args)
    )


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
