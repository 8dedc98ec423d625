"""A real device that programs share through a shim."""

import glob
import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vnpu.containers import cdi, shim_files
from vnpu.drivers import device_nodes, driver_files
from vnpu.drivers.emulated import StartCard
from vnpu.drivers.mechanism import by_cdi
from vnpu.drivers.served import ServedDriver, ServeSlice, make_daemon_folder
from vnpu.linux import daemons, machine, sysfs, tools
from vnpu.sched.allowances import Node
from vnpu.types.driver import Reading
from vnpu.types.engines import CardSettings
from vnpu.types.errors import BadInput, NotFound, NotReady
from vnpu.types.host import Host
from vnpu.types.layout import Layout
from vnpu.types.plan import Step
from vnpu.types.platforms import PLATFORMS, PlatformDevice
from vnpu.types.records import Attachment, Card, Grant, Slice, is_vm
from vnpu.types.spec import SliceSpec
from vnpu.types.topology import Topology

_PROBE_TIMEOUT = 120.0
_ADDRESS = re.compile(r"[0-9a-f]*([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def libraries_of(name: str) -> dict[str, str]:
    """Where the dynamic linker would find them, or else where their vendor installs them."""
    platform = PLATFORMS[name]
    known = tools.cached_libraries()
    own = shim_files.without_ours(os.environ.get("LD_LIBRARY_PATH", ""))
    found = {}
    for library in platform.libraries:
        cached = [path for soname, path in known if soname == library]
        usual = [path for folder in platform.folders for path in sorted(glob.glob(f"{folder}/{library}"))]
        paths = [*(os.path.abspath(f"{folder}/{library}") for folder in own), *cached, *usual]
        if path := next(filter(os.path.exists, paths), None):
            found[library] = path
    return found


def probe(device: PlatformDevice) -> PlatformDevice:
    """With what its driver says of it."""
    platform, libraries = PLATFORMS[device.platform], libraries_of(device.platform)
    if not libraries:
        raise NotReady(f"{platform.libraries[0]} is not installed, so there is no {device}. Install its driver.")
    shim = shim_files.built_shim(device.platform)
    numbering = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "OPENCL_LAYERS": str(shim)}  # The first is as in nvidia-smi.
    library = next(iter(libraries.values()))
    unset = [f"--unset={name}" for name in ("LD_PRELOAD", platform.visible_devices) if name]
    command = [*daemons.python_command("vnpu.drivers.platform_probe"), str(shim), str(device.index)]
    done = tools.run("env", *unset, *command, library, timeout=_PROBE_TIMEOUT, check=False, environment=numbering)
    cause = tools.last_lines(done.stderr)
    if done.returncode != 0:
        raise NotReady(f"The driver of {device} does not start: {cause or 'it crashed'}. Check its installation.")
    said = json.loads(done.stdout.splitlines()[-1])
    if said["count"] < 0:
        raise NotReady(f"The driver of {device} gives its error {-said['count']}. Check it with its vendor's tools.")
    if device.index >= said["count"]:
        choice = f"Choose 0 to {said['count'] - 1}." if said["count"] else cause or "Check that its driver is loaded."
        raise NotFound(f"There is no {device}: the platform has {said['count']} devices here. {choice}")
    address = _ADDRESS.fullmatch(said["address"].lower())
    facts = {key: said[key] for key in ("model", "memory", "selector")}
    return replace(device, address=address and address[1], libraries=libraries, **facts)


class LinkShim(Step, action="shimmed.libraries", summary="setting its shim"):
    folder: Path  # The card's.
    device: PlatformDevice

    def do(self) -> None:
        make_daemon_folder(self.folder)
        for name, source in shim_files.libraries(self.device).items():
            machine.link(self.folder / shim_files.FOLDER_NAME / name, Path(source))

    def undo(self, _: None) -> None:
        shutil.rmtree(self.folder / shim_files.FOLDER_NAME, ignore_errors=True)


class ExposeShim(Step, action="shimmed.cdi", summary="setting its CDI file"):
    """Nodes come and go with their driver, so they are looked for when the file is written."""

    path: Path
    cdi_name: str
    socket_folder: Path
    sysfs: Path
    device: PlatformDevice

    def do(self) -> None:
        nodes, driver = dict[str, str](), cdi.DriverFiles({})
        if address := self.device.address:
            device_nodes.make_nodes(self.sysfs, address)
            nodes, driver = device_nodes.whole_card(self.sysfs, address)
            if sysfs.link_name(self.sysfs / "bus/pci/devices" / address / "driver") == "nvidia":
                driver = driver_files.of_nvidia()
        shimmed = shim_files.for_container(self.device, driver, self.socket_folder)
        cdi.put(self.path, cdi.nodes_file(self.cdi_name, self.socket_folder, nodes, shimmed))

    def undo(self, _: None) -> None:
        cdi.put(self.path, None)


def _check_owner(card: Card, owner: str | None) -> None:
    if is_vm(owner):
        raise BadInput(
            f"The card '{card.name}' is shared by a shim, which serves only programs and containers. "
            "Give the VM the device itself, and make such a card in there."
        )


class ShimmedDriver(ServedDriver):
    enforced_by = "shim"

    def discover(self, layout: Layout, topology: Topology) -> list[Card]:
        return []

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        _check_owner(card, owner)
        return replace(by_cdi(host, name), kind="shim")

    def carve(self, card: Card, request: SliceSpec, whole_memory: int, owner: str | None) -> list[Grant]:
        _check_owner(card, owner)
        return super().carve(card, request, whole_memory, owner)

    def card_steps(self, layout: Layout, card: Card) -> tuple[Step, ...]:
        assert card.platform is not None
        prefix = f"vnpu-{layout.id}-{card.name}+"
        settings = CardSettings(prefix, (), str(card.policy), card.max_instances, sandbox=False, platform=card.platform)
        start = StartCard(layout.card_folder(card.name), layout.slices, layout.sysfs, settings)
        return LinkShim(start.folder, card.platform), start

    def slice_steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        assert card.platform is not None and granted.attachment.cdi_name is not None
        layout, folder = host.layout, host.layout.slices / granted.name
        serve = ServeSlice(layout.card_folder(granted.card), folder, Node.of(granted))
        path, name = layout.cdi_file(granted.name), granted.attachment.cdi_name
        return serve, ExposeShim(path, name, folder, layout.sysfs, card.platform)

    def read(self, layout: Layout, card: Card, slices: Sequence[Slice]) -> Reading:
        assert card.platform is not None
        reading, device = super().read(layout, card, slices), card.platform
        about = {"platform": str(device), "model": device.model, "device": device.address, "preemption_level": 1}
        return replace(reading, details=about | reading.details)
