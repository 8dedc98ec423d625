"""The serial ports over which a guest reaches its slices while their vNPUs are unplugged for a live migration."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lxml import etree

from vnpu.libvirt import domains
from vnpu.libvirt.domxml import xml
from vnpu.libvirt.domxml.editor import append
from vnpu.libvirt.domxml.xml import Element
from vnpu.linux import kernel
from vnpu.types.domain import Device
from vnpu.types.transports import DETOUR_SOCKET
from vnpu.wire.detour import port_name

_LEAVE_TIMEOUT = 30


def plug(domain: Any, devices: Iterable[Device]) -> None:
    for device in devices:
        channel = etree.Element("channel", type="unix")
        append(channel, "source", mode="connect", path=_socket_of(device))
        append(channel, "target", type="virtio", name=port_name(device.slice))
        domain.attachDeviceFlags(_text(channel), domains.bindings().VIR_DOMAIN_AFFECT_LIVE)


def unplug(domain: Any) -> None:
    """Once the guest's agents have left them for their devices."""

    def plugged() -> list[Element]:
        return _found(xml.parse(domain.XMLDesc(), "domain"))

    def are_left() -> bool:
        return all(channel.find("target[@state='connected']") is None for channel in plugged())

    kernel.wait_until(are_left, _LEAVE_TIMEOUT, pause=0.2)
    for channel in plugged():
        domain.detachDeviceFlags(_text(channel), domains.bindings().VIR_DOMAIN_AFFECT_LIVE)


def lead_to(root: Element, devices: Iterable[Device]) -> None:
    """Those of another host."""
    for device in devices:
        for channel in _found(root):
            if _name_of(channel) == port_name(device.slice):
                channel.findall("source")[0].set("path", _socket_of(device))


def _found(root: Element) -> list[Element]:
    return [channel for channel in root.findall("devices/channel") if _name_of(channel).startswith(port_name(""))]


def _name_of(channel: Element) -> str:
    return "".join(target.get("name", "") for target in channel.findall("target"))


def _socket_of(device: Device) -> str:
    return str(Path(device.attachment.path).with_name(DETOUR_SOCKET))


def _text(channel: Element) -> str:
    return etree.tostring(channel, encoding="unicode", with_tail=False)
