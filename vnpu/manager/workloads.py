"""What a program on the host needs in order to run on a slice."""

import os
from collections.abc import Mapping
from pathlib import Path

from vnpu.containers import cdi, shim_files
from vnpu.drivers import guest
from vnpu.libvirt import domains
from vnpu.linux import machine
from vnpu.linux.daemons import PACKAGE_FOLDER
from vnpu.manager.core import Manager
from vnpu.types.errors import BadInput, VnpuError
from vnpu.types.records import Card, Slice, describe
from vnpu.wire.sockets import DEVICES_FOLDER, SLICE_SOCKET


def environment(manager: Manager, names: list[str], base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The environment in which a program finds these slices, or in a guest whole vNPUs."""
    domains.check_local(manager.uri)
    paths = [str(folder_of(manager, name) / SLICE_SOCKET) for name in names]
    cards = {granted.card for granted in manager.records(Slice) if granted.name in names}
    shimmed = [(card.name, card.platform) for card in manager.records(Card) if card.name in cards and card.platform]
    if shimmed and len(names) > 1:
        raise BadInput(f"A program on the card '{shimmed[0][0]}' can have only one slice. Run one for each.")
    # So that any Python with numpy can import the runtime, without seeing vnpu's own libraries.
    runtime = manager.layout.state / ("runtime-alone" if shimmed else "runtime")
    for name, folder in cdi.importable(PACKAGE_FOLDER).items():
        if name == "vnpu" or not shimmed:
            machine.link(runtime / name, folder)
    python_path = os.pathsep.join(filter(None, (str(runtime), base.get("PYTHONPATH"))))
    own = {"VNPU_SLICE": ",".join(paths), "PYTHONPATH": python_path}
    for card, device in shimmed:
        own |= shim_files.environment(device, manager.layout.card_folder(card) / shim_files.FOLDER_NAME, base)
    return {**base, **own}


def folder_of(manager: Manager, name: str) -> Path:
    """That of its sockets."""
    is_slice = any(granted.name == name for granted in manager.records(Slice))
    if not is_slice and any(card.name == name for card in guest.cards(manager.layout)):
        return DEVICES_FOLDER / name
    granted = manager.record(Slice, name)
    if granted.owner is not None:
        raise VnpuError(f"The slice '{name}' belongs to the {describe(granted.owner)}. Run the program there.")
    if granted.attachment.kind not in ("socket", "shim"):
        raise BadInput(f"The slice '{name}' is of a real card. Give it to a VM or a container.")
    return manager.layout.slices / name
