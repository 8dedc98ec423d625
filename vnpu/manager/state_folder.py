"""Keeping a state folder and its daemons together: none is lost, and none serves what the ledger does not know."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from vnpu.ledger import store
from vnpu.linux import daemons, files, machine, services
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.layout import Layout
from vnpu.types.plan import Resource
from vnpu.types.records import LEASE_SEPARATOR, describe, key_of
from vnpu.wire import control

_STATE_FILES = (store.FILE_NAME, "plans.lock", "tree", "tree.json", "tree.stamp", "logs", "tasks", "tasks.sqlite")


def find(state_dir: Path | None, sysfs_root: Path | None = None) -> Layout:
    """The cards are where the ledger put them, whatever XDG_RUNTIME_DIR or the state folder's path is now."""
    layout = machine.find_layout(state_dir, sysfs_root)
    card_folder = store.a_cards_folder(layout.state)
    if card_folder is None:
        return layout
    run = card_folder.parent.parent
    return replace(layout, id=run.name, run=run, cdi=layout.cdi if machine.is_root() else run.parent / "cdi")


def keep_private(layout: Layout) -> None:
    """Each file rather than the folder, which may be the user's own and hold other things."""
    machine.keep_private(*(layout.state / name for name in _STATE_FILES))


def check_is_no_copy(layout: Layout) -> None:
    for folder in _daemon_folders(layout.run / "cards"):
        with contextlib.suppress(FileNotFoundError):
            _, other = daemons.started_for(folder)
            if other and other.resolve() != layout.state and (other / store.FILE_NAME).exists():
                raise NotReady(
                    f"{layout.state} is a copy of {other}, whose cards are running, and two ledgers would grant them "
                    "twice. Use that one, or move it aside."
                )


def unknown(layout: Layout, resources: Mapping[str, Resource]) -> dict[str, Path]:
    """By key, the emulated cards and slices that are served and are not in the ledger, each with its card's folder."""
    cards = _daemon_folders(layout.run / "cards")
    names = [name for name in os.listdir(layout.slices) if LEASE_SEPARATOR not in name] if _has(layout.slices) else []
    suspects = {name for name in names if key_of("slice", name) not in resources}
    found: dict[str, Path] = {}
    for folder in cards:
        with contextlib.suppress(VnpuError):
            served = control.call(folder, "status")["slices"] if suspects else ()
            found |= {key_of("slice", name): folder for name in served if name in suspects}
            # A guest's vNPUs are found, and so are in no ledger.
            if key_of("card", folder.name) not in resources and "supervisor_pid" in control.call(folder, "status"):
                found[key_of("card", folder.name)] = folder
    return found


def check_nothing_unknown(layout: Layout, resources: Mapping[str, Resource]) -> None:
    if found := unknown(layout, resources):
        raise NotReady(
            f"The ledger in {layout.state} does not know the {describe(min(found))}, which is running, so a card could "
            "be granted twice. Put back a newer copy of the ledger, or end all such with `vnpu restore --end-unknown`."
        )


def end(layout: Layout, key: str, card_folder: Path) -> None:
    """One of the `unknown`. A VM that had such a slice runs on without it."""
    kind, _, name = key.partition("/")
    if kind == "card":
        services.remove(services.CARD, card_folder)
        return
    control.call(card_folder, "drop_slice", name=name)
    services.remove(services.PORT, layout.port_folder(name))
    layout.cdi_file(name).unlink(missing_ok=True)


def retire_outdated(layout: Layout) -> None:
    """End the daemons that an upgrade or a move has left behind, for `revive` to start anew.

    QEMU never reconnects, so a port stays for as long as its VM runs.
    """
    kinds = {"cards": (services.CARD, services.AGENT), "ports": (services.PORT,)}
    for folder in (*_daemon_folders(layout.run / "cards"), *_daemon_folders(layout.run / "ports")):
        if daemons.is_outdated(folder, layout.state) and not (folder.parent.name == "ports" and _has_guest(folder)):
            with files.locked(folder):
                for service in kinds[folder.parent.name] if daemons.is_outdated(folder, layout.state) else ():
                    services.stop(service, folder)


def _has(folder: Path) -> bool:
    return os.access(folder, os.R_OK)


def _daemon_folders(parent: Path) -> list[Path]:
    return [folder for folder in (parent.iterdir() if _has(parent) else ()) if daemons.pid_of(folder) is not None]


def _has_guest(port: Path) -> bool:
    """It has a window only while a QEMU is connected. Asked of the kernel, since an old port answers nothing."""
    for descriptor in Path(f"/proc/{daemons.pid_of(port)}/fd").glob("*"):
        with contextlib.suppress(OSError):
            if "vnpu-window" in os.readlink(descriptor):
                return True
    return False
