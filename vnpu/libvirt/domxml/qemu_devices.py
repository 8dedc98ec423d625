"""Devices that vnpu puts on QEMU's command line, since libvirt has no element for vfio-user."""

import contextlib
import itertools
import json
from typing import Any, NamedTuple

from vnpu.libvirt.domxml.editor import Editor, append, detach
from vnpu.libvirt.domxml.xml import QEMU, Element, integer

VFIO_USER_DRIVER, PORT_DRIVER = "vfio-user-pci", "pcie-root-port"
Properties = dict[str, Any]


class QemuDevice(NamedTuple):
    properties: Properties
    elements: list[Element]  # "-device", and its value.


def listed(root: Element, driver: str | None = None) -> dict[str, QemuDevice]:
    """By id. The user's own arguments are passed over."""
    found, arguments = {}, root.findall(f"{QEMU}commandline/{QEMU}arg")
    for flag, value in itertools.pairwise(arguments):
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            properties = json.loads(value.get("value", "")) if flag.get("value") == "-device" else {}
            if properties["id"].startswith("vnpu") and driver in (None, properties["driver"]):
                found[properties["id"]] = QemuDevice(properties, [flag, value])
    return found


def add(editor: Editor, properties: Properties) -> None:
    for value in ("-device", json.dumps(properties, separators=(",", ":"))):
        append(editor.section(f"{QEMU}commandline"), f"{QEMU}arg", value=value)


def vfio_user(name: str, socket: str, bus: str, slot: int) -> Properties:
    place = {"bus": bus, "addr": hex(slot)}
    return {"driver": VFIO_USER_DRIVER, "id": name, "socket": {"type": "unix", "path": socket}, **place}


def drop_empty_ports(root: Element) -> None:
    used = {device.properties.get("bus") for device in listed(root).values()}
    for name, port in listed(root, PORT_DRIVER).items():
        for element in () if name in used else port.elements:
            detach(element)


def bus_name(root: Element, index: int, is_express: bool) -> str:
    """QEMU's name for a controller's bus."""
    for controller in root.findall("devices/controller[@type='pci'][alias]"):
        alias = controller.findall("alias")[0].get("name", "")
        if index and integer(controller, "index") == index and alias.startswith("ua-"):
            return alias
    return "pcie.0" if is_express and not index else f"pci.{index}"


def share_memory(editor: Editor) -> None:
    """The port reaches the guest's RAM only if that is a file which QEMU maps shared."""
    backing = editor.section("memoryBacking")
    if backing.find("source[@type='file']") is None:
        editor.put(backing, "source", type="memfd")
    editor.put(backing, "access", mode="shared")
