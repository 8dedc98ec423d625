"""Keeping a domain's AppArmor profile in step with its definition. SELinux goes by labels, and needs no such step."""

from collections.abc import Iterable
from pathlib import Path

from vnpu.host import apparmor, machine
from vnpu.model.domain import Device
from vnpu.model.transports import TRANSPORTS, VFIO_USER
from vnpu.render import xml
from vnpu.runtimes import domains


def admit(uri: str, uuid: str, devices: Iterable[Device], emulator: str | None, is_running: bool) -> None:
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
        sockets = [one.attachment.path for one in devices if one.attachment.kind in kinds]
        apparmor.grant(uuid, sockets, private, is_running)
