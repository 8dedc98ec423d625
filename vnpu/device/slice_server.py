"""One slice within the supervisor: its socket, its clients and its worker."""

import contextlib
import os
import select
import shutil
import signal
import socket
from collections.abc import Callable
from pathlib import Path

from vnpu.device.children import MAX_SESSIONS, CardSettings, WorkerProcess
from vnpu.host.loop import Loop
from vnpu.model.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.model.units import format_size
from vnpu.sched.allowances import Node
from vnpu.wire import channel, control, sockets
from vnpu.wire.documents import Document


class SliceServer:
    def __init__(
        self,
        node: Node,
        folder: Path,
        card: CardSettings,
        loop: Loop,
        on_ready: Callable[[str, WorkerProcess], None],
        describe: Callable[[], Document],
    ) -> None:
        self.node = node
        self.divided = False
        self.worker: WorkerProcess | None = None
        self._folder, self._card, self._loop, self._on_ready = folder, card, loop, on_ready
        self._clients: list[socket.socket] = []
        self._unannounced: list[tuple[socket.socket, int]] = []
        self._earlier_seconds = 0.0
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
        self._apply_limits()

    def stop_worker(self) -> int:
        """End the worker and hang up on its clients. The next client starts another."""
        status = 0
        if self.worker is not None:
            self._earlier_seconds += self.worker.usage()[0]
            self._loop.forget(self.worker.orders)
            self._loop.forget(self.worker.exit_notice)
            status = self.worker.end()
            self.worker = None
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
        for listener in (self._listener, self._info):
            self._loop.forget(listener)
            listener.close()
        if not keep_folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _limits(self) -> Document:
        return {"memory": self.node.memory, "level": self._card.engine.level}

    def _apply_limits(self) -> None:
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
        worker = self.worker = WorkerProcess(self._card, self.node.name, self.node.memory)
        self._loop.watch(worker.orders, lambda: self._worker_ready(worker))
        self._loop.watch(worker.exit_notice, self._worker_failed)
        return worker

    def _worker_ready(self, worker: WorkerProcess) -> None:
        self._loop.forget(worker.orders)
        if worker.hear_ready():
            # No client is passed on until the limits hold.
            self._earlier_seconds -= worker.usage()[0]
            self._apply_limits()
            self._on_ready(self.node.name, worker)
            self._announce_clients(worker)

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
