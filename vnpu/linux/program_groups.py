"""The cgroup in which a slice's programs and containers are counted, frozen and held to its memory.

Under systemd it is a slice unit, and each program has a scope in it. Otherwise it is made at the top of the tree.
"""

import contextlib
import os
import re
import zlib
from collections.abc import Collection
from functools import partial
from pathlib import Path

from vnpu.linux import kernel, machine, sysfs, systemd
from vnpu.types.errors import NotReady, VnpuError
from vnpu.wire import control, sockets

_ROOT = Path("/sys/fs/cgroup")
_TIMEOUT, _EXITING = 30.0, 1.0
_REFUSAL = (
    "Programs cannot be held to their slice here, because {}. Run vnpu as root or in a session of systemd. "
    "If you trust them to be mere clients, run `vnpu card-set CARD --no-hold-programs`."
)


def _move_out(group: Path, to: Path) -> bool:
    """True once it has no process left."""
    pids = sysfs.text(group / "cgroup.procs").split()
    for pid in pids:
        with contextlib.suppress(OSError):
            (to / "cgroup.procs").write_text(pid)
    return not pids


def _plain(name: str) -> str:
    """To systemd, a dash would make it part of another slice."""
    return f"{re.sub('[^A-Za-z0-9]', '_', name)[:100]}_{zlib.crc32(name.encode()):08x}"


class ProgramGroup:
    def __init__(self, name: str) -> None:
        self.name, self._is_unit = name, name.endswith(".slice")
        user = os.geteuid()
        place = name if machine.is_root() else f"user.slice/user-{user}.slice/user@{user}.service/{name}"
        self._is_hybrid = not (_ROOT / "cgroup.controllers").exists()
        self.folder = _ROOT / ("unified" if self._is_hybrid else "") / place
        self._memory = _ROOT / "memory" / place if self._is_hybrid else self.folder

    @classmethod
    def named(cls, slice_folder: Path) -> "ProgramGroup":
        """For the slice alone, since a container keeps its cgroup whichever card that is on."""
        state_id = slice_folder.parent.parent.name
        return cls(_plain(f"vnpu_{state_id}_{slice_folder.name}") + ".slice" * systemd.is_running())

    @property
    def for_containers(self) -> str:
        """As a container engine's --cgroup-parent."""
        return self.name if self._is_unit else f"/{self.name}"

    def exists(self) -> bool:
        return os.access(self.folder, os.F_OK)

    def limit(self, memory: int) -> None:
        """Make it, if need be. Raises NotReady unless the kernel then has that limit."""
        setting = self._memory / ("memory.limit_in_bytes" if self._is_hybrid else "memory.max")
        try:
            if self._is_unit:
                systemd.limit_slice(self.name, memory)
            else:
                self._make()
                self._write_limits(setting, memory)
            is_limited = abs(int(setting.read_text()) - memory) < 1 << 16
        except (OSError, ValueError) as error:
            raise NotReady(_REFUSAL.format(f"no cgroup can be made for them ({error})")) from None
        if not is_limited or not os.access(self.folder / "cgroup.freeze", os.W_OK):
            raise NotReady(_REFUSAL.format(f"the cgroup {self.folder} cannot be limited and frozen"))

    def join(self, cpus: Collection[int]) -> None:
        """Move this process in."""
        try:
            if self._is_unit:
                systemd.enter_scope(self.name)
            for folder in () if self._is_unit else {self.folder, self._memory}:
                (folder / "programs").mkdir(exist_ok=True)  # A group that has containers can have no process itself.
                (folder / "programs/cgroup.procs").write_text("0")
            os.sched_setaffinity(0, cpus)
        except (OSError, VnpuError) as error:
            raise NotReady(_REFUSAL.format(f"this one cannot join their cgroup ({error})")) from None
        if not self._has_this_process() and not kernel.wait_until(self._has_this_process, _TIMEOUT, 0.005):
            raise NotReady(_REFUSAL.format("systemd did not move this one into their cgroup"))

    def is_populated(self) -> bool:
        return bool(self._figure(self.folder / "cgroup.events", "populated"))

    def seconds(self) -> float:
        return self._figure(self.folder / "cpu.stat", "usage_usec") / 1e6

    def memory_used(self) -> int:
        """Not files in the cache, which the kernel takes back by itself."""
        keys = ("total_rss", "total_shmem") if self._is_hybrid else ("anon", "shmem")
        return sum(self._figure(self._memory / "memory.stat", key) for key in keys)

    def kills(self) -> int:
        files = self._memory.rglob("memory.oom_control") if self._is_hybrid else [self._memory / "memory.events"]
        with contextlib.suppress(OSError):  # A container's own group may go meanwhile.
            return sum(self._figure(file, "oom_kill") for file in files)
        return 0

    def freeze(self, is_frozen: bool) -> None:
        with contextlib.suppress(OSError):
            (self.folder / "cgroup.freeze").write_bytes(b"%d" % is_frozen)

    def keep_to(self, cpus: Collection[int], unless_within: bool = False) -> None:
        for thread in self._members("cgroup.threads"):
            with contextlib.suppress(OSError):
                if not (unless_within and os.sched_getaffinity(thread) <= set(cpus)):
                    os.sched_setaffinity(thread, cpus)

    def remove(self) -> None:
        """Programs that are still in it go on, unheld."""
        self.freeze(False)
        if self._is_unit:
            systemd.forget_slice(self.name, is_empty=not self.is_populated())
            return
        for top in _ROOT.glob(f"*/{self.name}") if self._is_hybrid else [self.folder]:
            for folder, _, _ in os.walk(top, topdown=False):
                if folder.endswith(("/programs", "/conmon")):  # podman's monitor outlives its container for a moment.
                    kernel.wait_until(partial(_move_out, Path(folder), top.parent), _EXITING, 0.005)
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def _has_this_process(self) -> bool:
        return f"/{self.name}/" in Path("/proc/self/cgroup").read_text()

    def _make(self) -> None:
        if not machine.is_root():
            raise PermissionError("this user has no systemd")
        if not self._is_hybrid:
            (_ROOT / "cgroup.subtree_control").write_text("+memory")
        for folder in {self.folder, self._memory}:
            folder.mkdir(exist_ok=True)

    def _write_limits(self, setting: Path, memory: int) -> None:
        """Swap is no way past it. In version 1 the limit with swap may never be the lower, so it is lifted first."""
        swap = self._memory / ("memory.memsw.limit_in_bytes" if self._is_hybrid else "memory.swap.max")
        before, after = (-1, memory) if self._is_hybrid else (0, 0)
        for file, value in ((swap, before), (setting, memory), (swap, after)):
            if file is setting or file.exists():
                file.write_text(str(value))

    def _members(self, file: str) -> list[int]:
        return [int(word) for folder, _, _ in os.walk(self.folder) for word in sysfs.text(Path(folder, file)).split()]

    @staticmethod
    def _figure(file: Path, key: str) -> int:
        found = re.search(rf"^{key} ([0-9]+)", sysfs.text(file), re.MULTILINE)
        return int(found[1]) if found else 0


def check() -> None:
    """Raise NotReady unless this user can make such a group."""
    trial = ProgramGroup.named(Path(f"trial/slices/{os.getpid()}"))
    try:
        trial.limit(1 << 30)
    finally:
        trial.remove()


def of_slice(folder: Path) -> tuple[ProgramGroup, list[int]] | None:
    """The slice's group, which its card now makes, and the card's CPUs. None if the card holds no programs."""
    if not (folder / sockets.PROGRAMS_SOCKET).exists():
        return None
    try:
        told = control.ask_about(folder, _TIMEOUT, sockets.PROGRAMS_SOCKET)
    except OSError as error:
        raise NotReady(f"The card of '{folder.name}' does not answer ({error.strerror}). See `vnpu doctor`.") from None
    return (ProgramGroup(told["group"]), told["cpus"]) if told["group"] else None


def enter(folder: Path) -> None:
    """Have this process, and all that it starts, held to the slice that this folder is of."""
    if held := of_slice(folder):
        held[0].join(held[1])
