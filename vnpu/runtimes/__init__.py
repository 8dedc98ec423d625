"""libvirt and podman: define, start, stop."""

import importlib
from collections.abc import Callable
from typing import Any

from vnpu.model.plan import Action


def _action(summary: str, *functions: str, waits: bool = False) -> Action:
    """Each function is imported when it is called: most commands call none, and a guest lacks lxml."""

    def deferred(module: str, name: str) -> Callable[..., Any]:
        return lambda *arguments: getattr(importlib.import_module(f"{__name__}.{module}"), name)(*arguments)

    parts = dict(zip(("do", "undo", "observe"), (deferred(*one.split(".")) for one in functions), strict=False))
    return Action(summary, waits=waits, **parts)


ACTIONS = {
    "image.store": _action("copying it", "image_store.store", "vm_folder.remove", "vm_folder.check_absent"),
    "vm.disk": _action("making its disk", "vm_folder.make", "vm_folder.remove", "vm_folder.check_absent"),
    "vm.payload": _action("packing what it carries", "vm_folder.pack_payload"),
    "vm.define": _action("defining its domain", "editing.fit", "editing.undefine"),
    "vm.edit": _action("editing its domain", "editing.fit", "editing.unfit"),
    "vm.start": _action("starting", "domains.start", "domains.stop"),
    "vm.guest": _action("waiting for its guest, then setting it up", "booting.set_up", waits=True),
    "container.run": _action("starting", "podman.run", "podman.remove", "podman.check_absent"),
}
