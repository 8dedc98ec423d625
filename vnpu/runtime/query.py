"""Asking a slice about itself."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from vnpu.model.errors import BadInput, NotFound, NotReady
from vnpu.runtime.connection import find_slices
from vnpu.wire import control
from vnpu.wire.sockets import DEVICES_FOLDER, SLICE_SOCKET, STATE_FILE


def slice_info(slice: str | None = None, timeout: float = 10.0) -> dict[str, Any]:
    """The `name`, `state`, `specification`, `topology`, `usage` and `faults` of this program's slice.

    It starts no worker and waits for no call. A slice that cannot answer is `unavailable`, with the reason.
    """
    offered = (
        [] if os.environ.get("VNPU_SLICE") else [one for one in DEVICES_FOLDER.glob("*") if slice in (None, one.name)]
    )
    is_real = len(offered) == 1 and not (offered[0] / SLICE_SOCKET).exists()
    folders = offered if is_real else [socket.parent for socket in find_slices(slice)]
    if len(folders) > 1:
        raise BadInput("This program has several slices. Ask about one at a time.")
    if not folders[0].exists():
        raise NotFound(f"There is no slice at {folders[0]}. It may have been deleted.")
    about: dict[str, Any] = {"name": folders[0].name, "state": "available"}
    about |= {"specification": {}, "topology": {}, "usage": {}, "faults": {"problem": None}}
    problem = None
    try:
        about |= {} if is_real else control.ask_about(folders[0], timeout)
    except OSError as error:
        problem = f"Its card does not answer ({error.strerror or error}). Any vnpu command of its owner's starts it."
    except NotReady as error:
        problem = str(error)
    with contextlib.suppress(OSError):
        problem = (folders[0] / STATE_FILE).read_text().strip().partition(": ")[2] or problem
    return about | ({"state": "unavailable", "faults": about["faults"] | {"problem": problem}} if problem else {})
