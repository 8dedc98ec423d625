"""Memory cgroups, where this user may make them. They count what RLIMIT_DATA cannot: kernel memory."""

import contextlib
import os
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def writable_parent(controller: str = "memory") -> Path | None:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = _ROOT / controller / path.lstrip("/")
            return own if os.access(own, os.W_OK) else None
        if not controllers:
            # In version 2, only a group without processes hands a controller down.
            own = _ROOT / path.lstrip("/")
            for group in (own, *own.parents):
                with contextlib.suppress(OSError):
                    if controller in (group / "cgroup.subtree_control").read_text().split():
                        return group if os.access(group, os.W_OK) else None
    return None


def confine(name: str, pid: int, limit: int) -> Path | None:
    """Put a process in the group of that name, under that limit. None if that is not allowed."""
    parent = writable_parent()
    if parent is None:
        return None
    group = parent / name
    try:
        group.mkdir(exist_ok=True)
        setting = "memory.max" if (group / "memory.max").exists() else "memory.limit_in_bytes"
        (group / setting).write_text(str(limit))
        (group / "cgroup.procs").write_text(str(pid))
    except OSError:
        remove(group)
        return None
    return group


def remove(group: Path) -> None:
    with contextlib.suppress(OSError):
        group.rmdir()


def remove_all(prefix: str) -> None:
    """Remove the empty groups that a killed supervisor left."""
    parent = writable_parent()
    for group in parent.glob(f"{prefix}*") if parent else ():
        remove(group)
