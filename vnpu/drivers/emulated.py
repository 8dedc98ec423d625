"""The emulated card, on the host."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vnpu.drivers import device_nodes
from vnpu.drivers.served import ServedDriver, make_daemon_folder
from vnpu.linux import cgroups, daemons, sandbox, services
from vnpu.linux.machine import make_folder
from vnpu.types import transports
from vnpu.types.codec import to_plain
from vnpu.types.driver import Reading
from vnpu.types.engines import CardSettings
from vnpu.types.errors import BadInput, NotReady
from vnpu.types.frozen import frozen
from vnpu.types.host import Host
from vnpu.types.layout import Layout
from vnpu.types.plan import Step
from vnpu.types.records import Attachment, Card, Grant, Slice, is_vm
from vnpu.types.topology import Topology
from vnpu.wire import control

_LONGEST_SOCKET_PATH = 107
_ENGINE_TIMEOUT = 120.0  # A GPU's libraries take long to load.
_DRIVER_FACTS = ("/sys/bus", "/sys/class", "/sys/dev", "/sys/devices", "/sys/module", "/opt/rocm")


class StartCard(Step, action="emulated.card", summary="starting"):
    folder: Path
    slices: Path
    sysfs: Path
    settings: CardSettings

    def do(self) -> None:
        settings = self.settings
        if settings.sandbox:
            sandbox.check()
        if address := settings.engine.device:  # Nodes come and go with their driver, so they are looked for each time.
            device_nodes.make_nodes(self.sysfs, address)
            nodes, driver = device_nodes.whole_card(self.sysfs, address)
            if not nodes:
                raise NotReady(f"The card {address} has no device nodes for an engine to use. Load its driver.")
            environment = {"CUDA_VISIBLE_DEVICES": uuid} if (uuid := device_nodes.nvidia_uuid(address)) else {}
            settings = replace(
                settings, device_nodes=nodes, device_files=(*driver.mounts, *_DRIVER_FACTS), environment=environment
            )
        services.ensure(services.CARD, make_daemon_folder(self.folder), str(self.slices), settings.cgroup_prefix)
        control.call(self.folder, "configure", _ENGINE_TIMEOUT, **to_plain(settings))

    def undo(self, _: None) -> None:
        services.remove(services.CARD, self.folder)
        cgroups.remove_all(self.settings.cgroup_prefix)
        with contextlib.suppress(OSError):  # These go with the last card.
            self.folder.parent.rmdir()
            for rest in (*self.folder.parent.parent.iterdir(), self.folder.parent.parent):
                rest.rmdir()


@frozen
class PortSettings:
    card_folder: Path
    slices: Path
    qemu_user: int
    memory: int
    domain: str | None  # The UUID of the one that it serves.
    transport: str = transports.IVSHMEM
    pci_id: str = transports.DEFAULT_PCI_ID


class StartPort(Step, action="emulated.port", summary="setting its port for QEMU"):
    """A slice has this step with a VM or without, so that attaching it is an update."""

    folder: Path
    port: PortSettings | None = None

    def do(self) -> None:
        port, sockets = self.port, transports.SOCKETS.items()
        if port is None or any((self.folder / name).exists() for other, name in sockets if other != port.transport):
            self.undo(None)
        if port is not None:
            make_folder(self.folder, 0o711)
            (self.folder / transports.OWNER_FILE).write_text(port.domain or "")
            arguments = (port.qemu_user, port.card_folder, port.slices, port.memory, port.transport, port.pci_id)
            services.ensure(services.PORT, self.folder, *map(str, arguments))

    def undo(self, _: None) -> None:
        services.remove(services.PORT, self.folder)


class EmulatedDriver(ServedDriver):
    enforced_by = "vnpu"
    can_hold_programs = True

    def discover(self, layout: Layout, topology: Topology) -> list[Card]:
        return []

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        if not is_vm(owner):
            return super().attachment(host, card, grant, name, owner)
        path = host.layout.port_folder(name) / transports.SOCKETS[transports.IVSHMEM]
        if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
            raise BadInput(f"{path} is too long for QEMU. Use a shorter slice name or XDG_RUNTIME_DIR.")
        return Attachment(transports.IVSHMEM, str(path))

    def card_steps(self, layout: Layout, card: Card) -> tuple[Step, ...]:
        prefix = f"vnpu-{layout.id}-{card.name}+"
        settings = CardSettings(prefix, card.cpus, str(card.policy), card.max_instances, card.sandbox, card.engine)
        settings = replace(settings, hold_programs=card.hold_programs)
        return (StartCard(layout.card_folder(card.name), layout.slices, layout.sysfs, settings),)

    def slice_steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        layout, port = host.layout, None
        if granted.attachment.is_vnpu:
            user = host.hypervisor.qemu_user[0]
            port = PortSettings(
                layout.card_folder(granted.card), layout.slices, user, granted.grant.memory, granted.domain
            )
            if granted.attachment.kind != transports.IVSHMEM:
                port = replace(port, transport=granted.attachment.kind, pci_id=host.settings.pci_id)
        return (*super().slice_steps(host, card, granted), StartPort(layout.port_folder(granted.name), port))

    def read(self, layout: Layout, card: Card, slices: Sequence[Slice]) -> Reading:
        reading, engine = super().read(layout, card, slices), card.engine
        about = {"name": engine.name, "provider": engine.provider.name, "device": engine.device, "path": engine.path}
        more = {"options": engine.options, "preemption_levels": list(engine.levels), "memory_cap": engine.caps_memory}
        own: dict[str, object] = {"sandbox": card.sandbox, "hold_programs": card.hold_programs}
        own |= {"engine": about | more, "preemption_level": engine.level}
        return replace(reading, details=own | reading.details)

    def _attached(self, layout: Layout, granted: Slice) -> bool:
        if granted.attachment.is_vnpu:
            return daemons.pid_of(layout.port_folder(granted.name)) is not None
        return super()._attached(layout, granted)
