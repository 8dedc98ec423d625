"""A machine's CPUs, memory and PCI functions, however they were read."""

import re
from dataclasses import field
from functools import cached_property
from typing import NamedTuple

from vnpu.types.frozen import frozen

LOCAL_DISTANCE, REMOTE_DISTANCE = 10, 20  # ACPI's figures, for firmware that gives none.

_DISPLAY, _3D_CONTROLLER, _BRIDGE, _CO_PROCESSOR, _ACCELERATOR, _AUDIO = 0x03, 0x0302, 0x06, 0x0B40, 0x12, 0x0403
# Matrox, ASPEED, Cirrus, QEMU (three ids), VMware and Microsoft make displays only for BMCs and hypervisors.
_CONSOLE_VENDORS = (0x102B, 0x1A03, 0x1013, 0x1234, 0x1B36, 0x1AF4, 0x15AD, 0x1414)
_OTHER_BRIDGE = 0x0680
HUAWEI, NVIDIA = 0x19E5, 0x10DE
_HUAWEI_BMC = (HUAWEI, 0x1711)
_INTEL_ON_CHIP = (0x8086, "0000:00:02.0")


class PagePool(NamedTuple):
    size: int
    total: int
    free: int | None = None


@frozen
class Node:
    id: int
    cpus: tuple[int, ...]  # Online ones. A GPU's memory can be a node with none.
    memory: int | None = None
    distances: dict[int, int] = field(default_factory=dict)
    huge_pages: tuple[PagePool, ...] = ()


class Cache(NamedTuple):
    level: int
    size: int | None
    cpus: tuple[int, ...]


@frozen
class PciFunction:
    address: str
    class_code: int | None = None
    vendor: int | None = None
    device: int | None = None
    driver: str | None = None
    numa_node: int | None = None
    iommu_group: int | None = None
    path: tuple[str, ...] = ()  # Its root complex, then each bridge down to it.
    bars64: tuple[int, ...] = ()  # The sizes of its 64-bit memory BARs.
    boot_vga: bool | None = None
    parent: str | None = None  # A VF's physical function.
    max_vfs: int = 0
    vf_device: int | None = None  # Its VFs' device id, and their 64-bit BARs.
    vf_bars64: tuple[int, ...] = ()
    has_mdev: bool = False
    host_use: str | None = None  # Why the host cannot do without it.
    unreset: str | None = None  # Why it still holds a former tenant's state.

    @property
    def identity(self) -> str:
        return identity_of(self.vendor, self.device, self.path)

    @property
    def is_ascend(self) -> bool:
        return self.vendor == HUAWEI and self._is(_ACCELERATOR)

    @property
    def slot(self) -> str:
        return self.address.partition(".")[0]

    @property
    def is_bridge(self) -> bool:
        """An "other bridge", such as an NVSwitch, is an endpoint to PCI."""
        return self._is(_BRIDGE) and not self._is(_OTHER_BRIDGE)

    @property
    def is_nvswitch(self) -> bool:
        return self.vendor == NVIDIA and self._is(_OTHER_BRIDGE)

    @property
    def is_audio(self) -> bool:
        return self._is(_AUDIO)

    @property
    def is_console(self) -> bool:
        """Not every kernel shows `boot_vga`, and libvirt never does, so the vendor also counts."""
        if not self._is(_DISPLAY) or self._is(_3D_CONTROLLER):
            return False
        if self.vendor in _CONSOLE_VENDORS or (self.vendor, self.device) == _HUAWEI_BMC:
            return True
        return (self.vendor, self.address) == _INTEL_ON_CHIP if self.boot_vga is None else self.boot_vga

    @property
    def is_accelerator(self) -> bool:
        if self.class_code is None:  # Old libvirt gives no class.
            return self.has_mdev
        return self._is(_ACCELERATOR) or self._is(_CO_PROCESSOR) or (self._is(_DISPLAY) and not self.is_console)

    def _is(self, prefix: int) -> bool:
        return self.class_code is not None and self.class_code >> (16 if prefix <= 0xFF else 8) == prefix


@frozen
class Topology:
    arch: str
    cores: tuple[tuple[int, ...], ...]  # Each core's online threads.
    nodes: tuple[Node, ...]
    sockets: dict[int, tuple[int, ...]] = field(default_factory=dict)
    caches: tuple[Cache, ...] = ()  # Only those that several cores share.
    functions: dict[str, PciFunction] = field(default_factory=dict)
    is_amd: bool = False
    has_numa: bool = True  # A kernel without NUMA is shown as one node, and cannot bind memory.
    mdevs: dict[str, str] = field(default_factory=dict)  # By UUID, each one's parent, named as a card is.

    @cached_property
    def cpus(self) -> tuple[int, ...]:
        return tuple(sorted(cpu for core in self.cores for cpu in core))

    @cached_property
    def core_of(self) -> dict[int, tuple[int, ...]]:
        return {cpu: core for core in self.cores for cpu in core}

    @cached_property
    def node_of(self) -> dict[int, int]:
        return {cpu: node.id for node in self.nodes for cpu in node.cpus}

    @cached_property
    def node(self) -> dict[int, Node]:
        return {node.id: node for node in self.nodes}

    @cached_property
    def last_cache_of(self) -> dict[int, int]:
        """For each CPU, the first CPU of its outermost shared cache."""
        return {cpu: cache.cpus[0] for cache in sorted(self.caches, key=lambda c: c.level) for cpu in cache.cpus}

    @property
    def memory(self) -> int | None:
        sizes = [node.memory for node in self.nodes if node.cpus]
        return None if None in sizes else sum(filter(None, sizes))

    def nodes_of(self, cpus: tuple[int, ...] | frozenset[int]) -> frozenset[int]:
        return frozenset(self.node_of[cpu] for cpu in cpus if cpu in self.node_of)

    def sockets_of(self, node: int) -> frozenset[int]:
        cpus = set(self.node[node].cpus)
        return frozenset(socket for socket, members in self.sockets.items() if cpus.intersection(members))

    def distance(self, start: int, other: int) -> int:
        return self.node[start].distances.get(other, LOCAL_DISTANCE if start == other else REMOTE_DISTANCE)

    def group_of(self, function: PciFunction) -> list[PciFunction]:
        """The endpoints that VFIO can only hand over together with it, itself among them."""
        if function.iommu_group is None:
            return [function]
        return [f for f in self.functions.values() if f.iommu_group == function.iommu_group and not f.is_bridge]

    def companions_of(self, function: PciFunction) -> list[PciFunction]:
        """The functions of its own card that go wherever it goes, itself among them.

        A slot is not a card: an APU's holds the host's USB controllers too, under another vendor's id.
        """
        group = self.group_of(function)
        if function.parent is not None:
            return [function]

        def goes_along(other: PciFunction) -> bool:
            if other in group:
                return other.vendor == function.vendor or other.is_audio
            return other.vendor == function.vendor and other.is_audio and function.is_accelerator

        in_slot = [other for other in self.functions.values() if other.slot == function.slot]
        return [other for other in in_slot if not other.parent and goes_along(other)]


def settle_node(stated: int | None, local_cpus: frozenset[int], nodes: tuple[Node, ...]) -> int | None:
    """A device's node, or None. The kernel says -1 where firmware is silent, and 0 would be a guess."""
    if any(node.id == stated and node.cpus for node in nodes):
        return stated
    homes = [node.id for node in nodes if node.cpus]
    near = [node.id for node in nodes if local_cpus.intersection(node.cpus)]
    return homes[0] if len(homes) == 1 else near[0] if len(near) == 1 else None


def pcie_path(sysfs_path: str) -> tuple[str, ...]:
    """The root complex and bridges above a device, from a path such as devices/pci0000:00/0000:00:03.0/0000:04:00.0."""
    return tuple(part for part in sysfs_path.split("/")[:-1] if re.fullmatch(r"(pci)?[0-9a-f]{4,}:[0-9a-f:.]+", part))


def identity_of(vendor: int | None, device: int | None, path: tuple[str, ...]) -> str:
    return f"{vendor or 0:04x}:{device or 0:04x}" + (f" behind {'/'.join(path)}" if path else "")


def is_vfio(driver: str | None) -> bool:
    """vfio-pci, or a vendor's variant of it, such as nvgrace_gpu_vfio_pci."""
    return driver is not None and driver.replace("-", "_").endswith("vfio_pci")
