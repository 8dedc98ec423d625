"""libvirt and podman: define, start, stop."""

import importlib
from collections.abc import Callable
from typing import Any

from vnpu.model.plan import Action


def _action(summary: str, waits: bool = False, **functions: str) -> Action:
    """Each function is imported when it is called: most commands call none, and a guest lacks lxml."""

    def deferred(module: str, name: str) -> Callable[..., Any]:
        return lambda *arguments: getattr(importlib.import_module(f"{__name__}.{module}"), name)(*arguments)

    parts: dict[str, Any] = {
        role: deferred(*path.split(".")) if path else lambda *_: None for role, path in functions.items()
    }
    return Action(summary, waits=waits, **parts)


ACTIONS = {
    "image.store": _action(
        "copying it", do="image_store.store", undo="image_store.remove", observe="vm_folder.check_absent"
    ),
    "vm.disk": _action(
        "making its disk", do="vm_folder.make", undo="vm_folder.unmake", observe="vm_folder.check_absent", leave=""
    ),
    "vm.payload": _action("packing what it carries", do="payload.pack"),
    "vm.define": _action(
        "defining its domain",
        do="editing.fit",
        undo="editing.take_back",
        observe="editing.is_marked",
        leave="editing.undefine",
    ),
    "vm.edit": _action(
        "editing its domain",
        do="editing.fit",
        undo="editing.take_back",
        observe="editing.is_marked",
        leave="editing.unfit",
    ),
    "vm.start": _action(
        "starting", do="domains.start", undo="domains.stop_unless", observe="domains.is_active", leave="domains.stop"
    ),
    "vm.guest": _action("waiting for its guest, then setting it up", do="booting.set_up", waits=True),
    "container.run": _action(
        "starting", do="podman.run", undo="podman.remove", observe="podman.check_absent", leave="podman.retire"
    ),
    "storage.files": _action("keeping its files", do="storage.keep_definition", leave="storage.remove"),
    "storage.settle": _action(
        "shutting its guest down",
        do="storage.shut_down",
        undo="storage.start_again",
        observe="domains.is_active",
        leave="",
        waits=True,
    ),
    "storage.volumes": _action("keeping its volumes", do="", leave="podman.remove_volumes"),
}
