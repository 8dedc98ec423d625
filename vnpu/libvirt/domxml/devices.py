"""The devices through which a domain holds its slices."""

from collections.abc import Iterable
from typing import NamedTuple

from lxml import etree

from vnpu.libvirt.domxml import facts, qemu_devices
from vnpu.libvirt.domxml.editor import Editor, append
from vnpu.libvirt.domxml.pci_bus import PciBus, append_address
from vnpu.libvirt.domxml.xml import VNPU, Element
from vnpu.types.domain import Device
from vnpu.types.errors import BadInput, VnpuError
from vnpu.types.transports import VFIO_USER


class Unit(NamedTuple):
    """What fills one slot of the guest: a vNPU, an mdev, or the functions of one card."""

    kind: str
    members: tuple[str, ...]


def marked_in(root: Element) -> list[Unit]:
    found = root.findall(f"metadata/{VNPU}vm/{VNPU}device")
    return [Unit(element.get("kind", ""), tuple(element.get("members", "").split())) for element in found]


def members_of(device: Device) -> tuple[str, ...]:
    return device.attachment.functions if device.attachment.kind == "pci" else (device.slot,)


def exchange(root: Element, old: Iterable[Device], other_root: Element, new: Iterable[Device]) -> None:
    """Put each real slice's device of another domain behind the one that the guest has for that slice."""
    elements, others = (facts.hostdevs(own) | facts.mdevs(own) for own in (root, other_root))
    members = {device.slice: members_of(device) for device in old}
    for device in new:
        for was, now in zip(members[device.slice], members_of(device), strict=False):
            if was in elements:
                elements[was].replace(elements[was].findall("source")[0], others[now].findall("source")[0])


def wanted(root: Element, devices: Iterable[Device], ours: Iterable[Unit]) -> dict[Unit, Device]:
    """A function that the user put into the domain is theirs, and is neither added nor removed."""
    theirs = set(facts.hostdevs(root)) - {member for unit in ours for member in unit.members}
    slots: dict[str, tuple[Device, set[str]]] = {}
    for device in devices:
        slots.setdefault(device.slot, (device, set()))[1].update(set(members_of(device)) - theirs)
    return {
        Unit(device.attachment.kind, tuple(sorted(members))): device for device, members in slots.values() if members
    }


def elements_of(root: Element, unit: Unit) -> list[Element]:
    if unit.kind == "pci":
        return [device for address, device in facts.hostdevs(root).items() if address in unit.members]
    if unit.kind == "mdev":
        return [device for uuid, device in facts.mdevs(root).items() if uuid in unit.members]
    if unit.kind == VFIO_USER:
        found = qemu_devices.listed(root).get(unit.members[0])
        return found.elements if found else []
    return [device for device in root.findall("devices/shmem") if device.get("name") in unit.members]


def description(unit: Unit, elements: list[Element]) -> str:
    """What plugs it into a running domain: XML for libvirt, or for vfio-user JSON for QEMU."""
    if unit.kind == VFIO_USER:
        return elements[-1].get("value", "")
    return etree.tostring(elements[0], encoding="unicode", with_tail=False)


def check_hot_pluggable(root: Element, unit: Unit) -> None:
    if len(unit.members) > 1:
        raise VnpuError(
            f"{' and '.join(unit.members)} share a slot, which libvirt cannot plug or unplug while the VM "
            f"'{root.findtext('name')}' runs. Shut it down first."
        )


def add(editor: Editor, unit: Unit, device: Device, live: bool) -> list[Element]:
    if elements_of(editor.root, unit):
        raise BadInput(f"The domain has a device named '{unit.members[0]}' already. Give the slice another name.")
    if unit.kind == VFIO_USER:
        place_of_it = PciBus(editor).place_unlisted(device.cell, live)
        qemu_devices.add(editor, qemu_devices.vfio_user(unit.members[0], device.attachment.path, *place_of_it))
        return elements_of(editor.root, unit)
    bus, slot = PciBus(editor).place(device.cell, live)
    parent = editor.section("devices")
    if unit.kind != "pci":
        append_address((_mdev if unit.kind == "mdev" else _ivshmem)(parent, unit.members[0], device), bus, slot)
        return elements_of(editor.root, unit)
    for place, address in enumerate(unit.members):
        # Drivers look for their other functions by number. A guest scans only slots that have a function 0.
        function = int(address[-1]) if place else 0
        append_address(_hostdev(parent, address, device), bus, slot, function, len(unit.members) > 1 and not place)
    return elements_of(editor.root, unit)


def _ivshmem(parent: Element, name: str, device: Device) -> Element:
    element = append(parent, "shmem", name=name)
    append(element, "model", type="ivshmem-doorbell")
    append(element, "server", path=device.attachment.path)
    append(element, "msi", vectors=1, ioeventfd="off")
    return element


def _mdev(parent: Element, uuid: str, _: Device) -> Element:
    element = append(parent, "hostdev", mode="subsystem", type="mdev", managed="no", model="vfio-pci")
    append(append(element, "source"), "address", uuid=uuid)
    return element


def _hostdev(parent: Element, address: str, device: Device) -> Element:
    # Never raw QEMU arguments: libvirt raises the locked-memory limit only for devices that it knows of.
    element = append(parent, "hostdev", mode="subsystem", type="pci", managed="yes" if device.managed else "no")
    append(element, "driver", name="vfio")
    parts = dict(zip(("domain", "bus", "slot", "function"), address.replace(".", ":").split(":"), strict=True))
    append(append(element, "source"), "address", **{name: f"0x{value}" for name, value in parts.items()})
    return element
