"""The kernel's own CPU quota, which is what shares are compared with."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from vnpu.linux import cgroups

_PERIOD = 100_000  # Microseconds: the kernel's default, and so that of container engines.


def is_available() -> bool:
    return cgroups.writable_parent("cpu") is not None


@contextlib.contextmanager
def limited(pid: int, part: float) -> Iterator[None]:
    parent = cgroups.writable_parent("cpu")
    assert parent is not None
    group, quota = parent / f"vnpu-bench-{pid}", round(_PERIOD * part)
    group.mkdir()
    try:
        if (group / "cpu.max").exists():
            (group / "cpu.max").write_text(f"{quota} {_PERIOD}")
        else:
            (group / "cpu.cfs_period_us").write_text(str(_PERIOD))
            (group / "cpu.cfs_quota_us").write_text(str(quota))
        (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        _end_and_remove(pid, group)


def _end_and_remove(pid: int, group: Path) -> None:
    """The process is our own child, and a group cannot go while that is in it."""
    os.kill(pid, 9)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    cgroups.remove(group)
