"""The cgroups in which a slice's programs and containers are counted, frozen and held to its memory.

The slice has one of its own. Under systemd that is a slice unit, and each program has a scope in it. Otherwise it is
made at the top of the tree. A container that starts elsewhere is adopted: it gets a group within its own.
"""

import contextlib
import os
import re
import zlib
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vnpu.linux import cgroup_files, kernel, machine, sysfs, systemd
from vnpu.linux.cgroup_files import Cgroup
from vnpu.types.errors import NotReady, VnpuError
from vnpu.wire import control, sockets

_TIMEOUT, _EXITING = 30.0, 1.0
_OURS = re.compile(r"/vnpu_\w+_[0-9a-f]{8}\b")
_REFUSAL = (
    "Programs cannot be held to their slice here, because {}. {} "
    "If you trust them to be mere clients, run `vnpu card-set CARD --no-hold-programs`."
)


def _refusal(cause: str, fix: str = "Run vnpu as root or in a session of systemd.") -> NotReady:
    return NotReady(_REFUSAL.format(cause, fix))


def _plain(name: str) -> str:
    """To systemd, a dash would make it part of another slice."""
    return f"{re.sub('[^A-Za-z0-9]', '_', name)[:100]}_{zlib.crc32(name.encode()):08x}"


class ProgramGroup:
    """Named for the slice alone, since a container keeps its cgroup whichever card that is on."""

    def __init__(self, slice_folder: Path, name: str | None = None) -> None:
        state_id, user = slice_folder.parent.parent.name, os.geteuid()
        self.name = name or _plain(f"vnpu_{state_id}_{slice_folder.name}") + ".slice" * systemd.is_running()
        self._is_unit = self.name.endswith(".slice")
        above = "" if machine.is_root() else f"user.slice/user-{user}.slice/user@{user}.service/"
        self._own = Cgroup.at(above + self.name)
        self._links = slice_folder / "containers"  # To the adopted groups, so that a card which starts again has them.

    @property
    def for_containers(self) -> str:
        """As a container engine's --cgroup-parent."""
        return self.name if self._is_unit else f"/{self.name}"

    @property
    def thaw_command(self) -> list[str]:
        """It waits for the end of its input."""
        script = 'read _; for group in "$0" "$1"/*/folder; do echo 0 > "$group/cgroup.freeze"; done'
        return ["/bin/sh", "-c", script, str(self._own.folder), str(self._links)]

    def exists(self) -> bool:
        return os.access(self._own.folder, os.F_OK)

    def limit(self, memory: int) -> None:
        """Make it, if need be. Raises NotReady unless the kernel then has that limit."""
        try:
            if self._is_unit:
                systemd.limit_slice(self.name, memory)
            elif machine.is_root():
                self._own.make()
                self._own.limit(memory)
            else:
                raise PermissionError("this user has no systemd")
            can_hold = self._own.can_hold_to(memory)
        except OSError as error:
            raise _refusal(f"no cgroup can be made for them ({error})") from None
        if not can_hold:
            raise _refusal(f"the cgroup {self._own.folder} cannot be limited and frozen")
        self._limit_adopted(memory)

    def join(self, cpus: Collection[int]) -> None:
        """Move this process in."""
        try:
            if self._is_unit:
                systemd.enter_scope(self.name)
            else:
                (leaf := self._own.child("programs")).make()  # A group that has containers can have no process itself.
                leaf.take(0)
            os.sched_setaffinity(0, cpus)
        except (OSError, VnpuError) as error:
            raise _refusal(f"this one cannot join their cgroup ({error})") from None
        if not self._has_this_process() and not kernel.wait_until(self._has_this_process, _TIMEOUT, 0.005):
            raise _refusal("systemd did not move this one into their cgroup")

    def adopt(self, pid: int, memory: int) -> None:
        """For a container's first process. Outside its engine's group it would lose that one's limits and walls."""
        fix = f"Give it --cgroup-parent={self.for_containers}."
        engines = Cgroup.of_process(pid)
        if any(sysfs.text(folder / "cgroup.procs").split() != [str(pid)] for folder in engines):
            raise _refusal("this container has no cgroup of its own", fix)
        try:
            (group := engines.child(_plain("vnpu_adopted"))).make()
            group.take(pid)
            group.limit(memory)
            self._links.mkdir(exist_ok=True)
            for field, folder in group._asdict().items():
                machine.link(self._links / _plain(engines.folder.name) / field, folder)
        except OSError as error:
            raise _refusal(f"no cgroup can be made within this container's ({error})", fix) from None

    def gather(self) -> None:
        """In the hybrid layout, `docker exec` starts a process beside the adopted group."""
        for group in self._adopted():
            for folder in group:
                cgroup_files.move_out(folder.parent, folder)

    def forget_ended(self) -> None:
        for link in self._links.glob("*/*"):
            with contextlib.suppress(OSError):
                if not link.exists():
                    link.unlink()
                    link.parent.rmdir()

    def is_populated(self) -> bool:
        return any(group.is_populated() for group in self._all())

    def seconds(self) -> float:
        return sum(group.seconds() for group in self._all())

    def memory_used(self) -> int:
        return sum(group.memory_used() for group in self._all())

    def kills(self) -> int:
        return sum(group.kills() for group in self._all())

    def freeze(self, is_frozen: bool) -> None:
        for group in self._all():
            group.freeze(is_frozen)

    def keep_to(self, cpus: Collection[int], unless_within: bool = False) -> None:
        for thread in (thread for group in self._all() for thread in group.threads()):
            with contextlib.suppress(OSError):
                if not (unless_within and os.sched_getaffinity(thread) <= set(cpus)):
                    os.sched_setaffinity(thread, cpus)

    def remove(self) -> None:
        """Programs that are still in it go on, unheld."""
        self.freeze(False)
        self._limit_adopted(None)
        if self._is_unit:
            systemd.forget_slice(self.name, is_empty=not self._own.is_populated())
            return
        for top in cgroup_files.ROOT.glob(f"*/{self.name}") if self._own.is_hybrid else [self._own.folder]:
            for folder, _, _ in os.walk(top, topdown=False):
                if folder.endswith(("/programs", "/conmon")):  # podman's monitor outlives its container for a moment.
                    kernel.wait_until(partial(cgroup_files.move_out, Path(folder), top.parent), _EXITING, 0.005)
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def _has_this_process(self) -> bool:
        return f"/{self.name}/" in Path("/proc/self/cgroup").read_text()

    def _limit_adopted(self, memory: int | None) -> None:
        for group in self._adopted():
            with contextlib.suppress(OSError):  # It may be ending.
                group.limit(memory)

    def _adopted(self) -> list[Cgroup]:
        found = []
        for links in self._links.iterdir() if os.access(self._links, os.F_OK) else ():
            with contextlib.suppress(OSError):
                found.append(Cgroup(*((links / field).readlink() for field in Cgroup._fields)))
        return found

    def _all(self) -> list[Cgroup]:
        return [self._own, *self._adopted()]


class Hold(NamedTuple):
    """What a slice's programs are held to."""

    group: ProgramGroup
    cpus: list[int]
    memory: int


def check() -> None:
    """Raise NotReady unless this user can make such a group."""
    trial = ProgramGroup(Path(f"/trial/slices/{os.getpid()}"))
    try:
        trial.limit(1 << 30)
    finally:
        trial.remove()


def of_slice(folder: Path) -> Hold | None:
    """The slice's card now makes its group. None if the card holds no programs."""
    if not (folder / sockets.PROGRAMS_SOCKET).exists():
        return None
    try:
        told = control.ask_about(folder, _TIMEOUT, sockets.PROGRAMS_SOCKET)
    except OSError as error:
        raise NotReady(f"The card of '{folder.name}' does not answer ({error.strerror}). See `vnpu doctor`.") from None
    return Hold(ProgramGroup(folder, told["group"]), told["cpus"], told["memory"]) if told["group"] else None


def enter(folder: Path) -> None:
    """Have this process, and all that it starts, held to the slice that this folder is of."""
    if hold := of_slice(folder):
        hold.group.join(hold.cpus)


def _is_held(pid: int) -> bool:
    return bool(_OURS.search(Path(f"/proc/{pid}/cgroup").read_text()))


def leave() -> None:
    """For a daemon that a held program has started. It serves others too, and a scheduler would freeze itself."""
    if not _is_held(own := os.getpid()):
        return
    if systemd.is_running():
        systemd.enter_scope("system.slice" if machine.is_root() else "app.slice")
    else:
        Cgroup.at("").take(own)
    kernel.wait_until(lambda: not _is_held(own), _TIMEOUT, 0.005)
    os.sched_setaffinity(0, range(os.cpu_count() or 1))


def adopt(folder: Path, pid: int) -> None:
    """The same for a container that is about to start, unless a slice holds it already."""
    if not _is_held(pid) and (hold := of_slice(folder)):
        hold.group.adopt(pid, hold.memory)
        os.sched_setaffinity(pid, hold.cpus)
