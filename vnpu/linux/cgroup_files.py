"""One cgroup's clock, freezer and memory limit, in version 2 or the hybrid layout."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from vnpu.linux import sysfs

ROOT = Path("/sys/fs/cgroup")


def move_out(group: Path, to: Path) -> bool:
    """True once it has no process left."""
    pids = sysfs.text(group / "cgroup.procs").split()
    for pid in pids:
        with contextlib.suppress(OSError):
            (to / "cgroup.procs").write_text(pid)
    return not pids


def _figure(file: Path, key: str) -> int:
    found = re.search(rf"^{key} ([0-9]+)", sysfs.text(file), re.MULTILINE)
    return int(found[1]) if found else 0


class Cgroup(NamedTuple):
    folder: Path
    memory: Path  # The hybrid layout has a tree of version 1 for this.

    @classmethod
    def at(cls, place: str, memory_place: str | None = None) -> "Cgroup":
        if (ROOT / "cgroup.controllers").exists():
            return cls(ROOT / place, ROOT / place)
        return cls(ROOT / "unified" / place, ROOT / "memory" / (place if memory_place is None else memory_place))

    @classmethod
    def of_process(cls, pid: int) -> "Cgroup":
        places = dict(line.split(":", 2)[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
        return cls.at(places.get("", "").lstrip("/"), places.get("memory", "").lstrip("/"))

    @property
    def is_hybrid(self) -> bool:
        return self.folder != self.memory

    def child(self, name: str) -> "Cgroup":
        return Cgroup(self.folder / name, self.memory / name)

    def make(self) -> None:
        for folder in self:
            folder.mkdir(exist_ok=True)

    def take(self, pid: int) -> None:
        for folder in set(self):
            (folder / "cgroup.procs").write_text(str(pid))

    def limit(self, memory: int | None) -> None:
        """Swap is no way past it. In version 1 the limit with swap may never be the lower, so it is lifted first."""
        if self.is_hybrid:
            swap, values = self.memory / "memory.memsw.limit_in_bytes", [-1, memory or -1, memory or -1]
            settings = zip((swap, self._limit, swap), map(str, values), strict=True)
        else:
            (self.folder.parent / "cgroup.subtree_control").write_text("+memory")
            swap = self.memory / "memory.swap.max"
            settings = zip((swap, self._limit), ("0", str(memory)) if memory else ("max", "max"), strict=True)
        for file, value in settings:
            if file != swap or swap.exists():
                file.write_text(value)

    def can_hold_to(self, memory: int) -> bool:
        """Whether the kernel has that limit, and this user may freeze the group."""
        has = self._limit.read_text().strip()
        return has.isdigit() and abs(int(has) - memory) < 1 << 16 and os.access(self.folder / "cgroup.freeze", os.W_OK)

    def freeze(self, is_frozen: bool) -> None:
        with contextlib.suppress(OSError):
            (self.folder / "cgroup.freeze").write_bytes(b"%d" % is_frozen)

    def is_populated(self) -> bool:
        return bool(_figure(self.folder / "cgroup.events", "populated"))

    def seconds(self) -> float:
        return _figure(self.folder / "cpu.stat", "usage_usec") / 1e6

    def memory_used(self) -> int:
        """Not files in the cache, which the kernel takes back by itself."""
        keys = ("total_rss", "total_shmem") if self.is_hybrid else ("anon", "shmem")
        return sum(_figure(self.memory / "memory.stat", key) for key in keys)

    def kills(self) -> int:
        files = self.memory.rglob("memory.oom_control") if self.is_hybrid else [self.memory / "memory.events"]
        with contextlib.suppress(OSError):  # A container's own group may go meanwhile.
            return sum(_figure(file, "oom_kill") for file in files)
        return 0

    def threads(self) -> list[int]:
        found: list[int] = []
        for folder, _, _ in os.walk(self.folder):
            with contextlib.suppress(OSError):
                found += map(int, Path(folder, "cgroup.threads").read_text().split())
        return found

    @property
    def _limit(self) -> Path:
        return self.memory / ("memory.limit_in_bytes" if self.is_hybrid else "memory.max")
