"""One slice within the supervisor: its socket, its clients and its worker."""

import contextlib
import logging
import os
import select
import shutil
import signal
import socket
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from vnpu.card import meter
from vnpu.card.children import MAX_SESSIONS, WorkerProcess
from vnpu.card.profiling import Profiling
from vnpu.linux.loop import Loop
from vnpu.logs.events import announce
from vnpu.sched.allowances import Node
from vnpu.types.engines import CardSettings
from vnpu.types.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.types.units import format_size
from vnpu.wire import channel, control, sockets
from vnpu.wire.documents import Document

log = logging.getLogger(__name__)


class SliceServer:
    def __init__(
        self,
        node: Node,
        folder: Path,
        card: CardSettings,
        loop: Loop,
        on_ready: Callable[[str, WorkerProcess], None],
        describe: Callable[[], Document],
        profiling: Profiling,
    ) -> None:
        self.node = node
        self.divided = False
        self.worker: WorkerProcess | None = None
        self._folder, self._card, self._loop, self._on_ready = folder, card, loop, on_ready
        self._clients: list[socket.socket] = []
        self._unannounced: list[tuple[socket.socket, int]] = []
        self.profiling = profiling
        self._earlier_seconds = 0.0  # Of CPU time, by workers that have ended.
        self._earlier_busy = 0.0  # The same, in seconds of the whole card as it was then.
        self._cores = 1
        self._meter: tuple[int, meter.Meter] | None = None  # Made with the first worker, and handed to each next.
        self._worker_failures = 0
        self._last_failure: str | None = None
        # Whoever can reach this folder may use the slice: its owner, or a container that mounts it.
        folder.mkdir(exist_ok=True)
        self._listener = sockets.listen(folder / sockets.SLICE_SOCKET, 0o666)
        loop.watch(self._listener, self._accept)
        info = self._info = sockets.listen(folder / sockets.INFO_SOCKET, 0o666)
        loop.watch(info, lambda: control.tell_one(info, describe))

    def sessions(self) -> int:
        hang_ups = select.poll()
        for client in self._clients:
            hang_ups.register(client, select.POLLRDHUP)
        gone = {number for number, _ in hang_ups.poll(0)}
        for client in [client for client in self._clients if client.fileno() in gone]:
            self._clients.remove(client)
            client.close()
        return len(self._clients)

    def usage(self) -> Document:
        seconds, memory = self.worker.usage() if self.worker else (0.0, 0)
        return {
            "sessions": self.sessions(),
            "busy_seconds": round(self._earlier_seconds + seconds, 6),
            "memory_used": None if self._card.engine.device else memory,
            "worker_pid": self.worker.pid if self.worker else None,
            "worker_failures": self._worker_failures,
            "last_failure": self._last_failure,
        }

    def counts(self) -> meter.Counts:
        if self._meter is None:
            return Counter()
        busy = self._earlier_busy + (self.worker.usage()[0] / self._cores if self.worker else 0)
        return self._meter[1].counts() + Counter({"busy_microseconds": round(busy * 1e6)})

    @property
    def active_seconds(self) -> float:
        return self._meter[1].active_seconds() if self._meter else 0.0

    def check_divisible(self) -> None:
        if self.sessions():
            raise VnpuError(f"'{self.node.name}' is running models, so it cannot be divided. End those programs first.")

    def check_memory(self, memory: int) -> None:
        if self.worker is None or memory == self.node.memory or not self.sessions():
            return
        if self._card.engine.device:
            raise DoesNotFit(
                f"The {self._card.engine.name} engine fixes its memory limit when a model loads, and the slice "
                f"'{self.node.name}' has models loaded. End those programs first, or change only the share."
            )
        if memory < (used := self.worker.usage()[1]):
            raise DoesNotFit(
                f"The slice '{self.node.name}' is using {format_size(used)}, which is more than "
                f"{format_size(memory)}. Close some of its sessions first."
            )

    def change(self, node: Node, card: CardSettings) -> None:
        if self.worker is not None and node.memory != self.node.memory and not self.sessions():
            self.stop_worker()  # It may be holding on to memory that no model uses.
        self.node, self._card = node, card
        self.instruct_worker()

    def stop_worker(self) -> int:
        """End the worker and hang up on its clients. The next client starts another."""
        status = 0
        if self.worker is not None:
            self._loop.forget(self.worker.orders)
            self._loop.forget(self.worker.exit_notice)
            status = self.worker.end()
            self._count_seconds(self.worker.usage()[0])
            self.worker = None
        if self._meter is not None:
            self._meter[1].end_work()
        for client in self._clients:
            client.close()
        for client, memory in self._unannounced:
            client.close()
            os.close(memory)
        self._clients, self._unannounced = [], []
        return status

    def wipe(self) -> None:
        """A guest has gone. What its models left in the worker's memory goes too, unless the host is using that."""
        if not self.sessions():
            self.stop_worker()

    def close(self, keep_folder: bool = False) -> None:
        self.stop_worker()
        self.profiling.remove()
        if self._meter is not None:
            os.close(self._meter[0])
        for listener in (self._listener, self._info):
            self._loop.forget(listener)
            listener.close()
        if not keep_folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _limits(self) -> Document:
        return {"memory": self.node.memory, "level": self._card.engine.level, "profile": self.profiling.order}

    def _count_seconds(self, seconds: float) -> None:
        self._earlier_seconds += seconds
        self._earlier_busy += seconds / self._cores

    def instruct_worker(self) -> None:
        if self.worker is not None and self.worker.pid is not None:
            self.worker.confine(self._card.cpus, self.node.memory)
            self.worker.tell(self._limits)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except OSError:
            return
        try:
            self._check_room()
            worker = self.worker or self._start_worker()
            memory = channel.queue_memory()
        except (VnpuError, OSError) as error:
            channel.refuse(client, error if isinstance(error, VnpuError) else NotReady(f"{error}."))
            return
        channel.welcome(client, memory)
        self._clients.append(client)
        self._unannounced.append((client.dup(), memory))
        if worker.pid is not None:
            self._announce_clients(worker)

    def _check_room(self) -> None:
        if self.divided:
            raise BadInput(f"'{self.node.name}' is divided, so it runs no work itself. Use one of its slices.")
        if max(self.sessions(), len(self._unannounced)) >= MAX_SESSIONS:
            raise DoesNotFit(f"The slice has its limit of {MAX_SESSIONS} sessions. Close one first.")

    def _start_worker(self) -> WorkerProcess:
        if self._meter is None:
            memory = meter.new_memory()
            self._meter = memory, meter.Meter(memory)
        self.profiling.make_folder()
        self._cores, node = len(self._card.cpus) or 1, self.node
        worker = self.worker = WorkerProcess(self._card, node.name, node.memory, self._meter[0], self.profiling.folder)
        self._loop.watch(worker.orders, lambda: self._worker_ready(worker))
        self._loop.watch(worker.exit_notice, self._worker_failed)
        return worker

    def _worker_ready(self, worker: WorkerProcess) -> None:
        self._loop.forget(worker.orders)
        if worker.hear_ready():
            # No client is passed on until the limits hold.
            self._count_seconds(-worker.usage()[0])
            self.instruct_worker()
            self._on_ready(self.node.name, worker)
            self._announce_clients(worker)
            announce(log, "worker-started", f"The slice '{self.node.name}' has a worker.", slice=self.node.name)

    def _announce_clients(self, worker: WorkerProcess) -> None:
        for client, memory in self._unannounced:
            if not worker.tell(self._limits, [client.fileno(), memory]):
                with contextlib.suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)
            client.close()
            os.close(memory)
        self._unannounced = []

    def _worker_failed(self) -> None:
        complaint = self.worker and self.worker.complaint
        status = self.stop_worker()
        number = -status if status < 0 else status - 128  # bubblewrap reports a signal as a shell does.
        self._worker_failures += 1
        killed = number in signal.valid_signals()
        self._last_failure = complaint or (f"killed by signal {number}" if killed else f"exited with status {status}")
        message = f"The worker of the slice '{self.node.name}' failed: {self._last_failure}."
        announce(log, "worker-failed", message, level=logging.ERROR, slice=self.node.name)
