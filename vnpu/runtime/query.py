"""Asking a slice about itself."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from vnpu.runtime.connection import find_slices
from vnpu.types.errors import BadInput, NotFound, NotReady
from vnpu.wire import control
from vnpu.wire.sockets import DEVICES_FOLDER, SLICE_SOCKET, SPECIFICATION_FILE, STATE_FILE


def slice_info(slice: str | None = None, timeout: float = 10.0) -> dict[str, Any]:
    """The `name`, `state`, `specification`, `topology`, `usage` and `faults` of this program's slice.

    It starts no worker and waits for no call. A slice that cannot answer is `unavailable`, with the reason.
    """
    folder, is_real = _folder_of(slice)
    about: dict[str, Any] = {"name": folder.name, "state": "available"}
    about |= {"specification": {}, "topology": {}, "usage": {}, "faults": {"problem": None}}
    problem = None
    try:
        about |= {} if is_real else control.ask_about(folder, timeout)
    except OSError as error:
        problem = f"Its card does not answer ({error.strerror or error}). Any vnpu command of its owner's starts it."
    except NotReady as error:
        problem = str(error)
    with contextlib.suppress(OSError):
        about["specification"] |= json.loads((folder / SPECIFICATION_FILE).read_text())
    with contextlib.suppress(OSError):
        problem = (folder / STATE_FILE).read_text().strip().partition(": ")[2] or problem
    return about | ({"state": "unavailable", "faults": about["faults"] | {"problem": problem}} if problem else {})


def _folder_of(choice: str | None) -> tuple[Path, bool]:
    """And whether it is of a real card, which has a folder and no socket."""
    named = choice or os.environ.get("VNPU_SLICE")
    # `vnpu exec` gives paths, and the program knows only their names.
    given = [path for path in os.environ.get("VNPU_SLICE", "").split(",") if Path(path).parent.name == choice]
    offered = [path for path in sorted(DEVICES_FOLDER.glob("*")) if not named or path.name == named]
    real = [path for path in offered if not (path / SLICE_SOCKET).exists()]
    folders = real if real and real == offered else [socket.parent for socket in find_slices(given or choice)]
    if len(folders) > 1:
        raise BadInput(
            f"This program has several slices. Ask about one of: {', '.join(path.name for path in folders)}."
        )
    if not folders[0].exists():
        raise NotFound(f"There is no slice at {folders[0]}. It may have been deleted.")
    return folders[0], folders[0] in real
