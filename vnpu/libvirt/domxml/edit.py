"""Putting a placement and slices into a domain, and taking them out again.

vnpu marks a domain in its <metadata>: with its slices, the devices that it added, the CPUs that it
owns, and, in someone else's domain, how to undo every other change.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from lxml import etree

from vnpu.libvirt.domxml import devices, qemu_devices, skeleton_update, tuning, xml
from vnpu.libvirt.domxml.devices import Unit
from vnpu.libvirt.domxml.editor import Editor, append, detach
from vnpu.libvirt.domxml.pci_bus import PciBus
from vnpu.libvirt.domxml.qemu_devices import Properties
from vnpu.libvirt.domxml.xml import VNPU, Element
from vnpu.types.domain import Device, DomainConfig
from vnpu.types.transports import VFIO_USER
from vnpu.types.units import format_cpus


class Plugging(NamedTuple):
    """What a running domain must lose and gain, each as its `devices.description`."""

    unplug: dict[Unit, str]
    plug: dict[Unit, str]


def apply(text: str | None, config: DomainConfig, skeleton: str | None = None, formerly: str = "") -> str:
    """Replace whatever vnpu put into the domain with `config`. An empty one gives back the original.

    A domain that vnpu creates begins as its `skeleton`. `formerly` are its parts, where its mark lacks them.
    """
    is_new, text = text is None, text or skeleton
    assert text is not None
    editor = Editor(xml.parse(text, "domain"))
    if skeleton and not is_new:
        is_same = _attribute(editor.root, "skeleton") == digest_of(skeleton)
        parts = skeleton_update.parts_of(skeleton) if is_same else _attribute(editor.root, "parts") or formerly
        skeleton_update.reshape(editor, skeleton, parts)
    had = devices.marked_in(editor.root)
    units = devices.wanted(editor.root, config.devices, had)
    for _, element in _unwanted(editor.root, had, units):
        detach(element)
    qemu_devices.drop_empty_ports(editor.root)
    _undo(editor)
    tuning.tune(editor, config, ours=bool(skeleton))
    for unit, device in _lacking(editor.root, had, units):
        devices.add(editor, unit, device, live=False)
    has_vfio_user = any(unit.kind == VFIO_USER for unit in units)
    if has_vfio_user:
        qemu_devices.share_memory(editor)
    cells = len(config.placement.cells) if config.placement else 1
    for cell in (range(cells) if cells > 1 else [None]) if config.spare_ports else ():
        PciBus(editor).keep_spare(config.spare_ports, cell, also_unlisted=has_vfio_user)
    _mark(editor, config, list(units), skeleton)
    return xml.to_text(editor.root, text)


def digest_of(skeleton: str) -> str:
    return hashlib.sha256(skeleton.encode()).hexdigest()[:16]


def knows_its_parts(text: str) -> bool:
    return _attribute(xml.parse(text, "domain"), "parts") is not None


def without_settings(text: str) -> str:
    """Someone else's domain with its own pins and sizes back, and with its slices still in it."""
    editor = Editor(xml.parse(text, "domain"))
    _undo(editor)
    return xml.to_text(editor.root, text)


def without_slices(text: str) -> str:
    """Its mark stays, without them."""
    root = xml.parse(text, "domain")
    for _, element in _unwanted(root, devices.marked_in(root), {}):
        detach(element)
    qemu_devices.drop_empty_ports(root)
    for element in (own for tag in ("slice", "device") for own in root.findall(f"metadata/{VNPU}vm/{VNPU}{tag}")):
        detach(element)
    return xml.to_text(root, text)


def disowned(text: str) -> str:
    """In a domain that vnpu created, there are no earlier pins to go back to."""
    editor = Editor(xml.parse(text, "domain"))
    if _attribute(editor.root, "skeleton"):
        editor.remove("cputune/vcpupin", "cputune/emulatorpin", "cputune/iothreadpin", "numatune")
        for vcpu in editor.root.findall("vcpu"):
            editor.set(vcpu, "cpuset", None)
    return apply(xml.to_text(editor.root, text), DomainConfig())


def parts_in(root: Element) -> str:
    return _attribute(root, "parts") or ""


def retune(text: str, config: DomainConfig) -> str:
    """Change settings on the user's behalf, as virsh would: they are the user's own from then on."""
    editor = Editor(xml.parse(text, "domain"))
    tuning.tune(editor, config, ours=False)
    return xml.to_text(editor.root, text)


def plugging(live_text: str, config: DomainConfig, plugged: Sequence[Properties] | None = None) -> Plugging:
    """The XML shows the vfio-user devices that QEMU began with. `plugged` are those that it has, if that is known."""
    editor = Editor(xml.parse(live_text, "domain"))
    had = devices.marked_in(editor.root)
    units, changes = devices.wanted(editor.root, config.devices, had), Plugging({}, {})
    for name, stated in qemu_devices.listed(editor.root, qemu_devices.VFIO_USER_DRIVER).items():
        for element in stated.elements if plugged is not None or Unit(VFIO_USER, (name,)) not in had else ():
            detach(element)
    for properties in plugged or ():
        qemu_devices.add(editor, properties)
    for unit, element in _unwanted(editor.root, had, units):
        changes.unplug[unit] = devices.description(unit, [element])
        detach(element)
    for unit, device in _lacking(editor.root, had, units):
        changes.plug[unit] = devices.description(unit, devices.add(editor, unit, device, live=True))
    for unit in (*changes.unplug, *changes.plug):
        devices.check_hot_pluggable(editor.root, unit)
    return changes


def live_mark(text: str, live_text: str, has_its_pins: bool) -> str | None:
    """The mark for a running domain, without its namespace, as libvirt's setMetadata takes it."""
    marker = _marker(xml.parse(text, "domain"))
    if marker is None:
        return None
    mark = etree.Element("vm")
    owns = marker.get("owns") if has_its_pins else _attribute(xml.parse(live_text, "domain"), "owns")
    if owns is not None:
        mark.set("owns", owns)
    for child in marker:
        etree.SubElement(mark, etree.QName(child).localname, {str(key): str(value) for key, value in child.items()})
    return etree.tostring(mark, encoding="unicode")


def _unwanted(root: Element, had: list[Unit], units: dict[Unit, Device]) -> list[tuple[Unit, Element]]:
    return [(unit, element) for unit in had if unit not in units for element in devices.elements_of(root, unit)]


def _lacking(root: Element, had: list[Unit], units: dict[Unit, Device]) -> list[tuple[Unit, Device]]:
    return [(unit, device) for unit, device in units.items() if unit not in had or not devices.elements_of(root, unit)]


def _marker(root: Element) -> Element | None:
    return root.find(f"metadata/{VNPU}vm")


def _attribute(root: Element, name: str) -> str | None:
    marker = _marker(root)
    return None if marker is None else marker.get(name)


def _undo(editor: Editor) -> None:
    marker = _marker(editor.root)
    if marker is None:
        return
    bus = PciBus(editor)
    entries = [{str(name): str(value) for name, value in element.items()} for element in marker.findall(f"{VNPU}undo")]
    editor.undo(entries, lambda added: bus.is_in_use(added) if added.tag == "controller" else len(added) > 0)
    marker.attrib.pop("owns", "")


def _mark(editor: Editor, config: DomainConfig, units: list[Unit], skeleton: str | None) -> None:
    old, metadata = _marker(editor.root), editor.root.find("metadata")
    if old is not None:
        detach(old)
    log = [] if skeleton else editor.log
    if not (skeleton or log or config.devices or config.placement):
        if old is not None and metadata is not None and len(metadata) == 0:
            detach(metadata)
        return
    marker = append(append(editor.root, "metadata") if metadata is None else metadata, f"{VNPU}vm")
    if skeleton:
        marker.set("skeleton", digest_of(skeleton))
        marker.set("parts", skeleton_update.parts_of(skeleton))
    if config.placement is not None:
        marker.set("owns", format_cpus(config.placement.owned))
    for device in config.devices:
        append(marker, f"{VNPU}slice", name=device.slice, card=device.card)
    for unit in units:
        append(marker, f"{VNPU}device", kind=unit.kind, members=" ".join(unit.members))
    for entry in log:
        append(marker, f"{VNPU}undo", **entry)
