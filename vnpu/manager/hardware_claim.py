"""A machine's real cards are claimed in one ledger, or two state folders could hand out the same VF."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from vnpu.ledger.store import Ledger
from vnpu.linux import machine
from vnpu.types.errors import NotReady
from vnpu.types.layout import Layout
from vnpu.types.plan import Resource


def claim(layout: Layout, resources: Iterable[Resource]) -> None:
    """Make this state folder the one, if any of these is on a real card. Another that still has some keeps them."""
    if not any(resource.is_on_hardware for resource in resources):
        return
    pointer = pointer_of(layout)
    other = Path(os.readlink(pointer)) if pointer.is_symlink() else layout.state
    if other != layout.state:
        with contextlib.closing(Ledger(other, writable=False)) as ledger:
            if any(resource.is_on_hardware for resource in ledger.resources().values()):
                raise NotReady(f"This machine's real cards are claimed in {other}. Use that with --state-dir.")
    machine.make_folder(pointer.parent, 0o711)
    machine.link(pointer, layout.state)


def pointer_of(layout: Layout) -> Path:
    return layout.run.with_name(f"real-cards-{hashlib.sha256(os.fsencode(layout.sysfs)).hexdigest()[:8]}")
