"""Copying the host's files into the guest. What the guest has changed or removed since is its own, and stays so."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from vnpu.types.spec import Volume


def copy_in(volumes: Iterable[Volume], record: Path) -> None:
    """The `record` has the size and time of each file as it was copied."""
    copied: dict[str, list[int]] = {}
    with contextlib.suppress(FileNotFoundError, ValueError):
        copied = json.loads(record.read_text())

    def copy(source: str, target: str) -> None:
        is_untouched = _stamp(target) == copied.get(target)  # Also one that was never there.
        if is_untouched and _stamp(source) != copied.get(target):
            shutil.copy2(source, target + ".vnpu-part")
            os.replace(target + ".vnpu-part", target)
        if (stamp := _stamp(source)) and _stamp(target) == stamp:
            copied[target] = stamp

    for volume in volumes:
        os.makedirs(os.path.dirname(volume.target), exist_ok=True)
        if os.path.isdir(volume.source):
            shutil.copytree(
                volume.source, volume.target, copy_function=copy, dirs_exist_ok=True, ignore_dangling_symlinks=True
            )
        else:
            copy(volume.source, volume.target)
    if copied:
        os.sync()  # After a power cut, the record must not tell of a file that is not there.
        record.write_text(json.dumps(copied))


def _stamp(path: str) -> list[int] | None:
    if not os.path.lexists(path):
        return None
    status = os.stat(path) if os.path.exists(path) else os.lstat(path)
    return [status.st_size, status.st_mtime_ns]
