"""Plugging devices into a running domain, and out. libvirt does it, or for vfio-user QEMU's monitor."""

import functools
import json
from typing import Any

from vnpu.libvirt import bounded, domains
from vnpu.libvirt.domxml import devices, qemu_devices, xml
from vnpu.libvirt.domxml.devices import Unit
from vnpu.linux import kernel
from vnpu.linux.threads import as_they_end
from vnpu.types.errors import VnpuError
from vnpu.types.transports import VFIO_USER

UNPLUG_TIMEOUT = 60
_NAMED_DEVICES = "/machine/peripheral"


def vfio_user_devices(domain: Any) -> list[qemu_devices.Properties]:
    """Those that vnpu plugged. The monitor is left alone where there can be none, since using it taints a domain."""
    if not any(unit.kind == VFIO_USER for unit in devices.marked_in(xml.parse(domain.XMLDesc(), "domain"))):
        return []
    found = []
    for name in _vfio_user_names(domain):
        bus, address = (
            monitor(domain, "qom-get", path=f"{_NAMED_DEVICES}/{name}", property=literal)
            for literal in ("parent_bus", "addr")
        )
        found.append(qemu_devices.vfio_user(name, "", bus.rpartition("/")[2], address >> 3))
    return found


def plug(domain: Any, unit: Unit, device: str) -> None:
    if unit.kind == VFIO_USER:
        monitor(domain, "device_add", **json.loads(device))
    else:
        domain.attachDeviceFlags(device, domains.bindings().VIR_DOMAIN_AFFECT_LIVE)


def unplug_all(domain: Any, devices: dict[Unit, str]) -> None:
    """Side by side, since a guest takes five seconds over each."""
    for _, outcome in as_they_end(
        {unit: functools.partial(unplug, domain, unit, own) for unit, own in devices.items()}
    ):
        outcome()


def unplug(domain: Any, unit: Unit, device: str) -> None:
    """QEMU only asks the guest, and returns whether or not it has let go."""
    libvirt = domains.bindings()
    refusals = []

    def is_gone() -> bool:
        if not domain.isActive():
            return True
        if unit.kind == VFIO_USER:
            return unit.members[0] not in _vfio_user_names(domain)
        return not devices.elements_of(xml.parse(domain.XMLDesc(), "domain"), unit)

    def ask() -> bool:
        try:
            if is_gone():
                return True
            if unit.kind == VFIO_USER:
                monitor(domain, "device_del", id=unit.members[0])
            else:
                domain.detachDeviceFlags(device, libvirt.VIR_DOMAIN_AFFECT_LIVE)
        except (libvirt.libvirtError, VnpuError) as error:
            refusals.append(f" ({error})")  # A guest is busy for some seconds after a plug or an earlier request.
        return is_gone()

    if not kernel.wait_until(ask, UNPLUG_TIMEOUT, pause=1):
        raise VnpuError(
            f"The guest of '{domain.name()}' has not let go of {unit.members[0]} in {UNPLUG_TIMEOUT} s"
            f"{''.join(refusals[-1:])}, so it keeps the slice. Stop what uses it there, or shut the VM down, and "
            "try again."
        )


def _vfio_user_names(domain: Any) -> list[str]:
    kind = f"child<{qemu_devices.VFIO_USER_DRIVER}>"
    children = monitor(domain, "qom-list", path=_NAMED_DEVICES)
    return [child["name"] for child in children if child["type"] == kind and child["name"].startswith("vnpu-")]


def monitor(domain: Any, command: str, /, **arguments: object) -> Any:
    import libvirt_qemu

    request = json.dumps({"execute": command, "arguments": arguments})
    reply = json.loads(bounded.call(libvirt_qemu.qemuMonitorCommand, domain, request, 0))
    if "error" in reply:
        raise VnpuError(f"QEMU refused {command} in '{domain.name()}': {reply['error'].get('desc')}")
    return reply["return"]
