"""Memory cgroups, where this user may make them. They count what RLIMIT_DATA cannot: kernel memory."""

import contextlib
import os
from pathlib import Path

from vnpu.linux import daemons
from vnpu.linux.cgroup_files import ROOT


def take_delegation() -> None:
    """Step down into a leaf of this unit's group, since only a group without processes hands a controller down."""
    own = ROOT / Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2].lstrip("/")
    with contextlib.suppress(OSError):
        if "memory" in (own / "cgroup.controllers").read_text().split():
            (own / "supervisor").mkdir(exist_ok=True)
            (own / "supervisor/cgroup.procs").write_text(str(os.getpid()))
            (own / "cgroup.subtree_control").write_text("+memory")


def writable_parent(controller: str = "memory") -> Path | None:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = ROOT / controller / path.lstrip("/")
            return own if os.access(own, os.W_OK) else None
        if not controllers:
            own = ROOT / path.lstrip("/")
            for group in (own, *own.parents):
                with contextlib.suppress(OSError):
                    if controller in (group / "cgroup.subtree_control").read_text().split():
                        return group if os.access(group, os.W_OK) else None
    return None


def _workers_parent() -> Path | None:
    """systemd owns the whole tree, apart from what it has delegated."""
    parent = writable_parent()
    return (
        parent if parent and (not os.path.isdir("/run/systemd/system") or parent.name == daemons.own_unit()) else None
    )


def confine(name: str, pid: int, limit: int) -> Path | None:
    """Put a process in the group of that name, under that limit. None if that is not allowed."""
    parent = _workers_parent()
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
    parent = _workers_parent()
    for group in parent.glob(f"{prefix}*") if parent else ():
        remove(group)
