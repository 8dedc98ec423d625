"""The vNPU's driver, in user space. Behind an IOMMU vfio-pci gives it the interrupt and DMA; else it polls."""

import contextlib
import fcntl
import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple

from vnpu.guest.dma import DmaSpace
from vnpu.linux import tools, vnpu_devices
from vnpu.types import transports
from vnpu.types.errors import NotReady
from vnpu.wire import pci
from vnpu.wire.ordering import fence

# From <linux/vfio.h>.
_SET_IOMMU, _GROUP_SET_CONTAINER, _GROUP_GET_DEVICE_FD = 0x3B66, 0x3B68, 0x3B6A
_DEVICE_GET_REGION_INFO, _DEVICE_SET_IRQS = 0x3B6C, 0x3B6E
_TYPE1V2_IOMMU, _REQUEST_INDEX = 3, 4
_TRIGGER_EVENTFD = 1 << 2 | 1 << 5
_REGION_INFO, _IRQ_SET = struct.Struct("IIIIQQ"), struct.Struct("IIIIIi")
_INTERRUPT_ADDRESS = 0xFEE00000


class _Vfio(NamedTuple):
    interrupt: int | None
    recall: int  # Readable when the kernel wants the device back, to unplug it.
    dma: DmaSpace
    descriptors: tuple[int, ...]


class Device:
    def __init__(self, folder: Path, registers: mmap.mmap, window: mmap.mmap, vfio: _Vfio | None = None) -> None:
        self._registers = memoryview(registers).cast("I")
        self.window = memoryview(window)
        self.transport = vnpu_devices.transport_of(folder)
        self.interrupt = vfio.interrupt if vfio else None
        self.recall = vfio.recall if vfio else None
        self.dma = vfio.dma if vfio else None
        self.interrupts_seen = 0
        self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._descriptors = [self._folder, *(vfio.descriptors if vfio else ())]

    def close(self) -> None:
        """The kernel gets the device back once its mappings are dropped too."""
        while self._descriptors:
            os.close(self._descriptors.pop())

    def is_present(self) -> bool:
        """Asked of the folder that was opened, since another device may have its address by now."""
        return os.access("vendor", os.F_OK, dir_fd=self._folder)

    def ring_doorbell(self) -> None:
        fence()
        self._registers[pci.DOORBELL_OFFSET // self._registers.itemsize] = 0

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
    if vnpu_devices.DEVICE_MEMORY_IS_STRICT or not (folder / "iommu_group").exists():
        return False  # vfio-pci maps a BAR only as device memory.
    if not os.path.exists("/sys/module/vfio_iommu_type1") or not os.path.exists("/sys/module/vfio_pci"):
        tools.run("modprobe", "--all", "vfio-pci", "vfio_iommu_type1", check=False)
    alone = len(list((folder / "iommu_group/devices").iterdir())) == 1
    return alone and os.path.exists("/sys/bus/pci/drivers/vfio-pci")


def _open_with_sysfs(folder: Path) -> Device:
    def mapped(path: Path) -> mmap.mmap:
        with path.open("r+b") as resource:
            return mmap.mmap(resource.fileno(), 0)

    return Device(folder, mapped(folder / f"resource{pci.REGISTER_BAR}"), mapped(vnpu_devices.window_file(folder)))


def _open_with_vfio(folder: Path) -> Device:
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

    def event(index: int) -> int:
        descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        fcntl.ioctl(device, _DEVICE_SET_IRQS, _IRQ_SET.pack(_IRQ_SET.size, _TRIGGER_EVENTFD, index, 0, 1, descriptor))
        return descriptor

    command_at = region(pci.CONFIG_REGION)[1] + pci.COMMAND
    # An interrupt, too, is a write by the device.
    os.pwrite(device, bytes([os.pread(device, 1, command_at)[0] | pci.MEMORY_ENABLED | pci.BUS_MASTER]), command_at)
    is_ivshmem = vnpu_devices.transport_of(folder) == transports.IVSHMEM
    if is_ivshmem:
        # Under KVM, QEMU routes the vector as MSI-X is enabled, which Linux does before it fills the table.
        # An IOMMU refuses the address 0 that is there until then, and QEMU never tries again.
        with contextlib.suppress(OSError), mapped(pci.MSIX_BAR) as table, memoryview(table).cast("I") as entry:
            entry[0] = _INTERRUPT_ADDRESS
    interrupt = None
    with contextlib.suppress(OSError):  # A kernel may have MSI off.
        interrupt = event(pci.MSIX_INDEX if is_ivshmem else pci.MSI_INDEX)
    recall = event(_REQUEST_INDEX)
    vfio = _Vfio(interrupt, recall, DmaSpace(container), (container, group, device, recall, *filter(None, [interrupt])))
    return Device(folder, mapped(pci.REGISTER_BAR), mapped(pci.WINDOW_BAR), vfio)
