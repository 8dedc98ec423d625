"""The vNPU's driver, in user space. Behind an IOMMU vfio-pci gives it the interrupt; else it polls."""

import contextlib
import fcntl
import mmap
import os
import struct
from pathlib import Path

from vnpu.host import tools
from vnpu.model.errors import NotReady
from vnpu.wire.window import PORT_PEER

_DOORBELL_REGISTER = 3  # The fourth 32-bit word of BAR 0.
_REGISTER_BAR, _WINDOW_BAR = 0, 2

# From <linux/vfio.h>.
_SET_IOMMU, _GROUP_SET_CONTAINER, _GROUP_GET_DEVICE_FD = 0x3B66, 0x3B68, 0x3B6A
_DEVICE_GET_REGION_INFO, _DEVICE_SET_IRQS = 0x3B6C, 0x3B6E
_TYPE1V2_IOMMU, _CONFIG_REGION, _MSIX_INDEX, _REQUEST_INDEX = 3, 7, 2, 4
_TRIGGER_EVENTFD = 1 << 2 | 1 << 5
_REGION_INFO, _IRQ_SET = struct.Struct("IIIIQQ"), struct.Struct("IIIIIi")
_PCI_COMMAND, _MEMORY_AND_BUS_MASTER = 4, 0b110  # An MSI-X interrupt is a write by the device.


class Device:
    def __init__(
        self, folder: Path, registers: mmap.mmap, window: mmap.mmap, interrupt: int | None, recall: int | None
    ) -> None:
        self._registers = memoryview(registers).cast("I")
        self.window = memoryview(window)
        self.interrupt = interrupt
        self.recall = recall  # Readable when the kernel wants the device back, to unplug it.
        self.interrupts_seen = 0
        self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)

    def is_present(self) -> bool:
        """Asked of the folder that was opened, since another device may have its address by now."""
        return os.access("vendor", os.F_OK, dir_fd=self._folder)

    def ring_doorbell(self) -> None:
        self._registers[_DOORBELL_REGISTER] = PORT_PEER << 16

    def clear_interrupt(self) -> None:
        assert self.interrupt is not None
        with contextlib.suppress(BlockingIOError):
            self.interrupts_seen += os.eventfd_read(self.interrupt)


def open_device(folder: Path) -> Device:
    try:
        return _open_with_vfio(folder) if _vfio_is_usable(folder) else _open_with_sysfs(folder)
    except OSError as error:
        raise NotReady(f"Cannot drive the vNPU at {folder.name}: {error}. Run vnpu as root.") from error


def _vfio_is_usable(folder: Path) -> bool:
    if not (folder / "iommu_group").exists():
        return False
    if not os.path.exists("/sys/module/vfio_iommu_type1") or not os.path.exists("/sys/module/vfio_pci"):
        tools.run("modprobe", "--all", "vfio-pci", "vfio_iommu_type1", check=False)
    alone = len(list((folder / "iommu_group/devices").iterdir())) == 1
    return alone and os.path.exists("/sys/bus/pci/drivers/vfio-pci")


def _open_with_sysfs(folder: Path) -> Device:
    def mapped(bar: int) -> mmap.mmap:
        with (folder / f"resource{bar}").open("r+b") as resource:
            return mmap.mmap(resource.fileno(), 0)

    return Device(folder, mapped(_REGISTER_BAR), mapped(_WINDOW_BAR), None, None)


def _open_with_vfio(folder: Path) -> Device:
    """The descriptors stay open for the life of the agent."""
    if not (folder / "driver").exists():
        (folder / "driver_override").write_text("vfio-pci")
        Path("/sys/bus/pci/drivers/vfio-pci/bind").write_text(folder.name)
    container = os.open("/dev/vfio/vfio", os.O_RDWR)
    group = os.open(f"/dev/vfio/{(folder / 'iommu_group').resolve().name}", os.O_RDWR)
    fcntl.ioctl(group, _GROUP_SET_CONTAINER, struct.pack("i", container))
    fcntl.ioctl(container, _SET_IOMMU, _TYPE1V2_IOMMU)
    device = fcntl.ioctl(group, _GROUP_GET_DEVICE_FD, bytearray(folder.name.encode() + b"\0"))

    def region(index: int) -> tuple[int, int]:
        info = fcntl.ioctl(device, _DEVICE_GET_REGION_INFO, _REGION_INFO.pack(_REGION_INFO.size, 0, index, 0, 0, 0))
        size, offset = _REGION_INFO.unpack(info)[4:]
        return size, offset

    def mapped(bar: int) -> mmap.mmap:
        size, offset = region(bar)
        return mmap.mmap(device, size, offset=offset)

    command_at = region(_CONFIG_REGION)[1] + _PCI_COMMAND
    os.pwrite(device, bytes([os.pread(device, 1, command_at)[0] | _MEMORY_AND_BUS_MASTER]), command_at)
    events = {index: os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK) for index in (_MSIX_INDEX, _REQUEST_INDEX)}
    for index, event in events.items():
        fcntl.ioctl(device, _DEVICE_SET_IRQS, _IRQ_SET.pack(_IRQ_SET.size, _TRIGGER_EVENTFD, index, 0, 1, event))
    return Device(folder, mapped(_REGISTER_BAR), mapped(_WINDOW_BAR), events[_MSIX_INDEX], events[_REQUEST_INDEX])
