"""The emulated card, on the host."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from vnpu.drivers import device_nodes
from vnpu.drivers.served import ServedDriver, make_daemon_folder
from vnpu.host import cgroups, daemons, sandbox, services
from vnpu.host.machine import make_folder
from vnpu.model import transports
from vnpu.model.codec import to_plain
from vnpu.model.errors import BadInput, NotReady
from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.plan import Action, Args, Step
from vnpu.model.records import Attachment, Card, Grant, Slice, is_vm
from vnpu.model.topology import Topology
from vnpu.wire import control

_SETTINGS = ("cpus", "policy", "max_instances", "sandbox", "engine")
_LONGEST_SOCKET_PATH = 107
_ENGINE_TIMEOUT = 120.0  # A GPU's libraries take long to load.
_DRIVER_FACTS = ("/sys/bus", "/sys/class", "/sys/dev", "/sys/devices", "/sys/module", "/opt/rocm")


def _start_card(args: Args) -> None:
    if args["settings"]["sandbox"]:
        sandbox.check()
    address = args["settings"].get("engine", {}).get("device")
    access = _device_access(Path(args["sysfs"]), address) if address else {}
    folder = make_daemon_folder(args)
    services.ensure(services.CARD, folder, args["slices"], args["cgroup_prefix"])
    control.call(folder, "configure", _ENGINE_TIMEOUT, **args["settings"], **access)


def _device_access(root: Path, address: str) -> Args:
    """Nodes come and go with their driver, so they are looked for at each start."""
    nodes, files = device_nodes.whole_card(root, address)
    if not nodes:
        raise NotReady(f"The card {address} has no device nodes for an engine to use. Load its driver.")
    uuid = device_nodes.nvidia_uuid(address)
    return {
        "device_nodes": nodes,
        "device_files": [*files, *_DRIVER_FACTS],
        "environment": {"CUDA_VISIBLE_DEVICES": uuid} if uuid else {},
    }


def _stop_card(args: Args, _: None) -> None:
    folder = Path(args["folder"])
    services.remove(services.CARD, folder)
    cgroups.remove_all(args["cgroup_prefix"])
    with contextlib.suppress(OSError):  # These go with the last card.
        folder.parent.rmdir()
        for rest in (*folder.parent.parent.iterdir(), folder.parent.parent):
            rest.rmdir()


def _start_port(args: Args) -> None:
    folder = Path(args["folder"])
    if "qemu_user" not in args:  # No VM has the slice.
        services.remove(services.PORT, folder)
        return
    transport, pci_id = args.get("transport", transports.IVSHMEM), args.get("pci_id", transports.DEFAULT_PCI_ID)
    if any((folder / name).exists() for other, name in transports.SOCKETS.items() if other != transport):
        services.remove(services.PORT, folder)
    make_folder(folder, 0o711)
    (folder / transports.OWNER_FILE).write_text(args.get("domain") or "")
    arguments = (args["qemu_user"], args["card_folder"], args["slices"], args["memory"], transport, pci_id)
    services.ensure(services.PORT, folder, *map(str, arguments))


class EmulatedDriver(ServedDriver):
    enforced_by = "vnpu"
    actions: Mapping[str, Action] = {
        **ServedDriver.actions,
        "emulated.card": Action("starting", _start_card, _stop_card),
        "emulated.port": Action(
            "setting its port for QEMU",
            _start_port,
            lambda args, _: services.remove(services.PORT, Path(args["folder"])),
        ),
    }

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
        args: Args = {
            "folder": str(layout.card_folder(card.name)),
            "slices": str(layout.slices),
            "cgroup_prefix": f"vnpu-{layout.id}-{card.name}+",
            "sysfs": str(layout.sysfs),
            "settings": {key: to_plain(getattr(card, key)) for key in _SETTINGS},
        }
        del args["settings"]["engine"]["memory_cap"]  # Only the planner has a use for it.
        return (Step("emulated.card", args),)

    def slice_steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        # The same actions with a VM or without, so that attaching one is an update.
        steps, folder = super().slice_steps(host, card, granted), {"folder": str(host.layout.port_folder(granted.name))}
        if not granted.attachment.is_vnpu:
            return (*steps, Step("emulated.port", folder))
        port = {
            **folder,
            "card_folder": str(host.layout.card_folder(granted.card)),
            "slices": str(host.layout.slices),
            "qemu_user": host.hypervisor.qemu_user[0],
            "memory": granted.grant.memory,
            "domain": granted.domain,
        }
        if granted.attachment.kind != transports.IVSHMEM:
            port |= {"transport": granted.attachment.kind, "pci_id": host.settings.pci_id}
        return (*steps, Step("emulated.port", port))

    def _attached(self, layout: Layout, granted: Slice) -> bool:
        if granted.attachment.is_vnpu:
            return daemons.pid_of(layout.port_folder(granted.name)) is not None
        return super()._attached(layout, granted)
