"""One slice within the supervisor: its folder, its sockets and its clients, whatever does its work."""

import abc
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

from vnpu.card.meter import Counts
from vnpu.card.profiling import Profiling
from vnpu.card.schedule import Admission, Schedule
from vnpu.linux.loop import Loop
from vnpu.sched.allowances import Node
from vnpu.types.engines import CardSettings
from vnpu.types.errors import BadInput, DoesNotFit, VnpuError
from vnpu.types.units import format_size
from vnpu.wire import control, sockets
from vnpu.wire.documents import Document
from vnpu.wire.notices import Notices


class SliceServer(abc.ABC):
    def __init__(
        self,
        node: Node,
        folder: Path,
        card: CardSettings,
        loop: Loop,
        schedule: Schedule,
        describe: Callable[[], Document],
        profiling: Profiling,
    ) -> None:
        self.node, self.profiling = node, profiling
        self.divided, self.notices = False, Notices()
        self._folder, self._card, self._loop, self._schedule = folder, card, loop, schedule
        self._listeners: list[socket.socket] = []
        # Whoever can reach this folder may use the slice: its owner, or a container that mounts it.
        folder.mkdir(exist_ok=True)
        self._start()
        self._listen(sockets.INFO_SOCKET, lambda listener: control.tell_one(listener, describe))

    @abc.abstractmethod
    def _start(self) -> None: ...

    @abc.abstractmethod
    def admissions(self) -> list[Admission]:
        """Its gates, for a scheduler that has started again."""

    @abc.abstractmethod
    def usage(self) -> Document: ...

    @abc.abstractmethod
    def counts(self) -> Counts: ...

    @property
    @abc.abstractmethod
    def active_seconds(self) -> float: ...

    @abc.abstractmethod
    def check_memory(self, memory: int) -> None:
        """Raise unless the slice can be given that much instead."""

    @abc.abstractmethod
    def change(self, node: Node, card: CardSettings) -> None: ...

    @abc.abstractmethod
    def tend(self) -> None:
        """Called twice a second."""

    def stop_worker(self) -> int:
        return 0

    def instruct_worker(self) -> None:
        return None

    def sessions(self) -> int:
        return 0

    def wipe(self) -> None:
        return None

    def check_divisible(self) -> None:
        if self.usage()["sessions"]:
            raise VnpuError(f"'{self.node.name}' is running models, so it cannot be divided. End those programs first.")

    def close(self, keep_folder: bool = False) -> None:
        self.profiling.remove()
        self.notices.close()
        for listener in self._listeners:
            self._loop.forget(listener)
            listener.close()
        if not keep_folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _listen(self, name: str, on_caller: Callable[[socket.socket], None]) -> None:
        self._listeners.append(listener := sockets.listen(self._folder / name, 0o666))
        self._loop.watch(listener, lambda: on_caller(listener))

    def _check_whole(self) -> None:
        if self.divided:
            raise BadInput(f"'{self.node.name}' is divided, so it runs no work itself. Use one of its slices.")

    def _check_holds(self, used: int, memory: int) -> None:
        if memory < used:
            raise DoesNotFit(
                f"The slice '{self.node.name}' is using {format_size(used)}, which is more than "
                f"{format_size(memory)}. Close some of its sessions first."
            )
