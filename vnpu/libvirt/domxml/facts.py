"""Reading what bears on placement out of any domain's XML."""

import math
import re

from vnpu.libvirt.domxml import qemu_devices, xml
from vnpu.libvirt.domxml.xml import QEMU, VNPU, Element, ids, integer
from vnpu.types.domain import Facts
from vnpu.types.errors import BadInput
from vnpu.types.placement import Cell
from vnpu.types.units import MAX_CPU, MIB

OVMF_WINDOW = "opt/ovmf/X-PciMmio64Mb"
DEFAULT_WINDOW = 32 << 30  # OVMF's, and that of QEMU's q35.
_DEFAULT_HUGE_PAGE = 2 * MIB
_DEFAULT_PERIOD = 100_000


def read(text: str) -> Facts:
    return of(xml.parse(text, "domain"))


def of(root: Element) -> Facts:
    vcpu, marker = root.find("vcpu"), root.find(f"metadata/{VNPU}vm")
    count, topology = integer(vcpu, None, 1), root.find("cpu/topology")
    if not 0 < count <= MAX_CPU:
        raise BadInput(f"The domain has {count} vCPUs. Give it from 1 to {MAX_CPU}.")
    listed = [integer(element, "id") for element in root.findall("vcpus/vcpu[@enabled='yes']")]
    cells = _cells(root, count)
    memory = xml.size(root.find("memory")) or sum(cell.memory for cell in cells)
    bindings = root.findall("numatune/*")
    quota, machine = integer(root.find("cputune/quota"), None, 0), root.find("os/type")
    return Facts(
        name=root.findtext("name") or "",
        arch=None if machine is None else machine.get("arch"),
        is_emulated=root.get("type") == "qemu",
        max_vcpus=count,
        enabled=tuple(sorted(listed) or range(integer(vcpu, "current", count))),
        memory=memory,
        current_memory=xml.size(root.find("currentMemory")) or memory,
        topology=None if topology is None else math.prod(integer(topology, str(level)) for level in topology.attrib),
        cpu_sockets=integer(topology, "sockets"),
        threads=integer(topology, "threads"),
        cells=cells,
        has_cells=root.find("cpu/numa/cell") is not None,
        nodeset=tuple(sorted({node for binding in bindings for node in ids(binding, "nodeset")})),
        pins={integer(pin, "vcpu"): ids(pin, "cpuset") for pin in root.findall("cputune/vcpupin")},
        cpuset=ids(vcpu, "cpuset"),
        emulator=ids(root.find("cputune/emulatorpin"), "cpuset"),
        iothreads=_iothreads(root),
        is_auto=any(element is not None and element.get("placement") == "auto" for element in (vcpu, *bindings)),
        quota=(quota, integer(root.find("cputune/period"), None, 0) or _DEFAULT_PERIOD) if quota > 0 else None,
        hard_limit=xml.size(root.find("memtune/hard_limit")),
        hostdevs={address: _guest_slot(device) for address, device in hostdevs(root).items()},
        mdevs=tuple(mdevs(root)),
        has_iommu=root.find("devices/iommu") is not None,
        has_balloon=root.find("devices/memballoon[@model='none']") is None,
        has_topoext=root.find("cpu/feature[@name='topoext']") is not None,
        takes_features=bool(root.xpath("cpu[model or (@mode and @mode != 'custom')]")),
        window=_window(root),
        marked_cpus=None if marker is None or marker.get("owns") is None else ids(marker, "owns"),
        marked_devices=tuple(" ".join(element.get("members", "") for element in root.iter(f"{VNPU}device")).split()),
        is_marked=marker is not None,
        skeleton=None if marker is None else marker.get("skeleton"),
        emulator_path=root.findtext("devices/emulator"),
        sockets=_sockets(root),
    )


def hostdevs(root: Element) -> dict[str, Element]:
    """Each PCI function of the host that the domain holds, in any of libvirt's three ways."""
    found = {}
    for device_path, address_path in (
        ("devices/hostdev[@type='pci']", "source/address"),
        ("devices/interface[@type='hostdev']", "source/address[@type='pci']"),
        ("devices/disk[@type='nvme']", "source/address"),
    ):
        for device in root.findall(device_path):
            if (address := device.find(address_path)) is not None:
                found[xml.pci_address(address)] = device
    return found


def mdevs(root: Element) -> dict[str, Element]:
    devices = root.findall("devices/hostdev[@type='mdev']")
    return {address.get("uuid", ""): device for device in devices for address in device.findall("source/address")}


def port_address(root: Element, member: str) -> str:
    """Where the guest sees the root port of a host function or mdev. The device's own bus number is the firmware's."""

    def controller_of(device: Element) -> Element:
        bus = integer(device.find("address"), "bus", 0)
        return root.findall(f"devices/controller[@type='pci'][@index='{bus}']")[0]

    port = controller_of((hostdevs(root) | mdevs(root))[member])
    bus, address = integer(controller_of(port).find("target"), "busNr", 0), port.find("address")
    return f"0000:{bus:02x}:{integer(address, 'slot'):02x}.{integer(address, 'function')}"


def is_efi(root: Element) -> bool:
    loader = root.find("os/loader")
    by_loader = loader is not None and (loader.get("type") == "pflash" or "OVMF" in (loader.text or "").upper())
    return by_loader or root.find("os[@firmware='efi']") is not None


def window_argument(root: Element) -> Element | None:
    return next((a for a in root.findall(f"{QEMU}commandline/{QEMU}arg") if OVMF_WINDOW in a.get("value", "")), None)


def _sockets(root: Element) -> tuple[str, ...]:
    unlisted = qemu_devices.listed(root, qemu_devices.VFIO_USER_DRIVER).values()
    paths = [element.get("path", "") for element in root.findall("devices/shmem/server")]
    return tuple(sorted([*paths, *(device.properties.get("socket", {}).get("path", "") for device in unlisted)]))


def _window(root: Element) -> int | None:
    machine = root.find("os/type")
    if not is_efi(root) or (machine is not None and machine.get("arch", "x86_64") != "x86_64"):
        return None
    argument = window_argument(root)
    stated = re.search(r"string=([0-9]+)", "" if argument is None else argument.get("value", ""))
    return int(stated[1]) * MIB if stated else DEFAULT_WINDOW


def _cells(root: Element, count: int) -> tuple[Cell, ...]:
    shapes = {
        integer(cell, "id", place): (ids(cell, "cpus"), xml.size(cell, "memory") or 0)
        for place, cell in enumerate(root.findall("cpu/numa/cell"))
    } or {0: (tuple(range(count)), xml.size(root.find("memory")) or 0)}
    bound = {integer(element, "cellid"): ids(element, "nodeset") for element in root.findall("numatune/memnode")}
    cells = []
    for cell, (vcpus, memory) in sorted(shapes.items()):
        nodes = bound.get(cell) or ids(root.find("numatune/memory"), "nodeset")
        cells.append(Cell(vcpus, memory, nodes[0] if len(nodes) == 1 else None, _page_size(root, cell)))
    return tuple(cells)


def _page_size(root: Element, cell: int) -> int | None:
    pages = root.findall("memoryBacking/hugepages/page")
    if not pages:
        return None if root.find("memoryBacking/hugepages") is None else _DEFAULT_HUGE_PAGE
    config = [page for page in pages if cell in ids(page, "nodeset")] or [p for p in pages if not p.get("nodeset")]
    size = xml.size(config[0], "size") if config else None
    return size if size and size > 4096 else None


def _iothreads(root: Element) -> dict[int, tuple[int, ...]]:
    threads = {integer(element, "id") for element in root.findall("iothreadids/iothread")}
    wanted = min(integer(root.find("iothreads"), None, 0), MAX_CPU)
    # libvirt fills the count up with the lowest ids that are not named.
    threads.update(
        [n for n in range(1, wanted + len(threads) + 1) if n not in threads][: max(wanted - len(threads), 0)]
    )
    pins = {integer(pin, "iothread"): ids(pin, "cpuset") for pin in root.findall("cputune/iothreadpin")}
    return {thread: pins.get(thread, ()) for thread in sorted(threads)}


def _guest_slot(device: Element) -> tuple[int, int] | None:
    address = device.find("address[@type='pci']")
    return None if address is None else (integer(address, "bus", 0), integer(address, "slot", 0))
