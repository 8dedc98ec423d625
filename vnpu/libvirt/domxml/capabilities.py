"""Reading a machine's topology from libvirt's capabilities and node devices, as for a remote host."""

from collections.abc import Iterable

from vnpu.libvirt.domxml import xml
from vnpu.libvirt.domxml.xml import Element, integer
from vnpu.types.errors import NotReady
from vnpu.types.topology import Cache, Node, PagePool, PciFunction, Topology, pcie_path, settle_node

_PCI_BRIDGE = 0x060400


def read_topology(capabilities: str, node_devices: Iterable[str] = ()) -> Topology:
    root = xml.parse(capabilities, "capabilities")
    cells = root.findall("host/topology/cells/cell")
    # libvirt gives no socket for a CPU that is offline. Its oldest releases give none at all.
    listed = [cpu for cell in cells for cpu in cell.findall("cpus/cpu")]
    online = {integer(cpu, "id"): cpu for cpu in [cpu for cpu in listed if cpu.get("socket_id")] or listed}
    if not online:
        raise NotReady("libvirt's capabilities show no CPUs. Run vnpu on that host, where it can read sysfs.")
    cores = sorted({tuple(s for s in xml.ids(cpu, "siblings") or (own,) if s in online) for own, cpu in online.items()})
    sockets: dict[int, tuple[int, ...]] = {}
    for own, cpu in sorted(online.items()):
        sockets[integer(cpu, "socket_id", 0)] = (*sockets.get(integer(cpu, "socket_id", 0), ()), own)
    nodes = tuple(sorted((_node(cell, set(online)) for cell in cells), key=lambda node: node.id))
    banks = [
        Cache(integer(b, "level"), xml.size(b, "size"), xml.ids(b, "cpus")) for b in root.findall("host/cache/bank")
    ]
    devices = [xml.parse(device, "device") for device in node_devices]
    found = (_function(device, nodes) for device in devices)
    return Topology(
        arch=root.findtext("host/cpu/arch") or "unknown",
        cores=tuple(cores),
        nodes=nodes,
        sockets=dict(sorted(sockets.items())),
        caches=tuple(bank for bank in banks if bank.cpus and bank.cpus not in cores),
        functions={f.address: f for f in sorted(filter(None, found), key=lambda f: (len(f.address), f.address))},
        is_amd=root.findtext("host/cpu/vendor") in ("AMD", "Hygon"),
        mdevs=dict(filter(None, map(_mdev, devices))),
    )


def _node(cell: Element, online: set[int]) -> Node:
    pools = sorted((xml.size(pages, "size") or 0, integer(pages)) for pages in cell.findall("pages"))
    return Node(
        integer(cell, "id"),
        tuple(sorted(online.intersection(integer(cpu, "id") for cpu in cell.findall("cpus/cpu")))),
        xml.size(cell.find("memory")),
        {integer(other, "id"): integer(other, "value") for other in cell.findall("distances/sibling")},
        tuple(PagePool(*pool) for pool in pools[1:]),  # The smallest is the ordinary page.
    )


def _mdev(device: Element) -> tuple[str, str] | None:
    """Old libvirt gives the UUID only in the name, and newer ones append the parent's address to that."""
    if device.find("capability[@type='mdev']") is None:
        return None
    from_name = "-".join((device.findtext("name") or "").split("_")[1:6])
    return device.findtext("capability/uuid") or from_name, device.findtext("parent") or ""


def _function(device: Element, nodes: tuple[Node, ...]) -> PciFunction | None:
    pci = device.find("capability[@type='pci']")
    if pci is None:
        return None
    domain, bus, slot, function = (integer(pci.find(part), None, 0) for part in ("domain", "bus", "slot", "function"))
    parent = pci.find("capability[@type='phys_function']/address")
    is_bridge = pci.find("capability[@type='pci-bridge']") is not None
    return PciFunction(
        address=f"{domain:04x}:{bus:02x}:{slot:02x}.{function:x}",
        class_code=_PCI_BRIDGE if is_bridge else integer(pci.find("class")),
        vendor=integer(pci.find("vendor"), "id"),
        device=integer(pci.find("product"), "id"),
        driver=device.findtext("driver/name"),
        numa_node=settle_node(integer(pci.find("numa"), "node"), frozenset(), nodes),
        iommu_group=integer(pci.find("iommuGroup"), "number"),
        path=pcie_path(device.findtext("path") or ""),
        parent=None if parent is None else xml.pci_address(parent),
        max_vfs=integer(pci.find("capability[@type='virt_functions']"), "maxCount", 0)
        or len(pci.findall("capability[@type='virt_functions']/address")),
        has_mdev=pci.find("capability[@type='mdev_types']") is not None,
    )
