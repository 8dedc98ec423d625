"""Keeping a domain's AppArmor profile in step with its definition. SELinux goes by labels, and needs no such step."""

from collections.abc import Iterable
from pathlib import Path

from vnpu.libvirt import domains
from vnpu.libvirt.domxml import xml
from vnpu.linux import apparmor, machine
from vnpu.types.domain import Device
from vnpu.types.transports import TRANSPORTS, VFIO_USER


def admit(
    uri: str, uuid: str, devices: Iterable[Device], emulator: str | None, is_running: bool, also: Iterable[str] = ()
) -> None:
    """`also` are other sockets than those of its devices."""
    if not apparmor.is_on():
        return
    is_private = emulator is not None and Path(emulator).parent.parent == machine.find_layout().cache
    private = Path(emulator) if emulator and is_private else None
    if private:
        apparmor.let_libvirt_run(private)
    capabilities = xml.parse(domains.connection(uri).getCapabilities(), "capabilities")
    if capabilities.find("host/secmodel[model='apparmor']") is not None:
        # libvirt grants an ivshmem socket at a start, which is enough for those who cannot add rules.
        kinds = TRANSPORTS if machine.is_root() else (VFIO_USER,)
        sockets = [device.attachment.path for device in devices if device.attachment.kind in kinds]
        apparmor.grant(uuid, [*sockets, *also], private, is_running)
