"""A slice of an emulated card within the supervisor: its clients, its worker, and the programs that run on it."""

import contextlib
import logging
import os
import select
import signal
import socket
from collections import Counter

from vnpu.card import meter
from vnpu.card.children import MAX_SESSIONS, WorkerProcess
from vnpu.card.held_programs import HeldPrograms
from vnpu.card.schedule import Admission
from vnpu.card.slice_server import SliceServer
from vnpu.logs.events import announce
from vnpu.sched.allowances import Node
from vnpu.types.engines import CardSettings
from vnpu.types.errors import DoesNotFit, NotReady, VnpuError
from vnpu.types.units import format_size
from vnpu.wire import channel, control, sockets
from vnpu.wire.documents import Document

log = logging.getLogger(__name__)


class WorkerServer(SliceServer):
    def _start(self) -> None:
        self.worker: WorkerProcess | None = None
        self._clients: list[socket.socket] = []
        self._unannounced: list[tuple[socket.socket, int]] = []
        self._earlier_seconds = 0.0  # Of CPU time, by workers that have ended.
        self._earlier_busy = 0.0  # The same, in seconds of the whole card as it was then.
        self._cores = 1
        self._meter: tuple[int, meter.Meter] | None = None  # Made with the first worker, and handed to each next.
        self._worker_failures = 0
        self._last_failure: str | None = None
        self._programs = HeldPrograms(self._folder)
        self._listen(sockets.NOTICE_SOCKET, self.notices.accept)
        self._listen(sockets.SLICE_SOCKET, self._accept)
        self._listen(sockets.PROGRAMS_SOCKET, lambda listener: control.tell_one(listener, self._hold_programs))

    def admissions(self) -> list[Admission]:
        worker, gates = self.worker, []
        if worker and worker.pid is not None:
            gates.append(Admission("worker", {"pid": worker.pid}, (worker.pidfd, worker.activity.fileno())))
        if self._programs.is_held:
            gates.append(self._programs.admission(self._card.cpus, self._own_meter()))
        return gates

    def tend(self) -> None:
        """A container may have started in the group unasked, as after a reboot."""
        if self._card.holds_programs and not self._programs.is_held and self._programs.group.exists():
            with contextlib.suppress(VnpuError):
                self._hold_programs()
        if killed := self._programs.newly_killed():
            self._last_failure = f"a program was killed for using more than {format_size(self.node.memory)}"
            for _ in range(killed):
                meter.Meter(self._own_meter()).count_failure(out_of_memory=True)
            announce(log, "program-killed", f"On '{self.node.name}', {self._last_failure}.", slice=self.node.name)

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
            "sessions": self.sessions() or int(self._programs.are_running()),
            "busy_seconds": round(self._earlier_seconds + seconds + self._programs.seconds(), 6),
            "memory_used": None if self._card.engine.device else memory + self._programs.memory_used(),
            "peak_memory": None if self._card.engine.device else max(self._meter[1].peak if self._meter else 0, memory),
            "models": self.worker.sessions if self.worker else [],
            "worker_pid": self.worker.pid if self.worker else None,
            "worker_failures": self._worker_failures,
            "last_failure": self._last_failure,
        }

    def counts(self) -> meter.Counts:
        if self._meter is None:
            return Counter()
        busy = self._earlier_busy + (self.worker.usage()[0] / self._cores if self.worker else 0)
        busy += self._programs.seconds() / len(self._card.cpus)
        return self._meter[1].counts() + Counter({"busy_microseconds": round(busy * 1e6)})

    @property
    def active_seconds(self) -> float:
        return self._meter[1].active_seconds() if self._meter else 0.0

    def check_memory(self, memory: int) -> None:
        if memory < self.node.memory:
            self._check_holds(self._programs.memory_used(), memory)
        if self.worker is None or memory == self.node.memory or not self.sessions():
            return
        if self._card.engine.device:
            raise DoesNotFit(
                f"The {self._card.engine.name} engine fixes its memory limit when a model loads, and the slice "
                f"'{self.node.name}' has models loaded. End those programs first, or change only the share."
            )
        self._check_holds(self.worker.usage()[1], memory)

    def change(self, node: Node, card: CardSettings) -> None:
        if self.worker is not None and node.memory != self.node.memory and not self.sessions():
            self.stop_worker()  # It may be holding on to memory that no model uses.
        has_moved, self.node, self._card = card.cpus != self._card.cpus, node, card
        self.instruct_worker()
        if self._programs.is_held and not card.holds_programs:
            self._schedule.dismiss(node.name, "programs")
            self._programs.release()
        elif self._programs.is_held:
            self._programs.limit(node.memory, has_clients=self.worker is not None)
            if has_moved:
                self._schedule.admit(node.name, self.admissions()[-1])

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
        self._programs.close(keep_group=keep_folder)
        if self._meter is not None:
            os.close(self._meter[0])
        super().close(keep_folder)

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

    def _hold_programs(self) -> Document:
        """For one that is about to start."""
        if not self._card.holds_programs:
            return {"group": None}
        self._check_whole()
        self._programs.group.forget_ended()
        was_held = self._programs.is_held
        self._programs.limit(self.node.memory, has_clients=self.worker is not None)
        if not was_held:
            self._schedule.admit(self.node.name, self.admissions()[-1])
        return self._programs.terms(self._card.cpus)

    def _accept(self, listener: socket.socket) -> None:
        try:
            client, _ = listener.accept()
        except OSError:
            return
        try:
            self._check_room()
            worker = self.worker or self._start_worker()
            memory = channel.queue_memory()
        except (VnpuError, OSError) as error:
            channel.refuse(client, error if isinstance(error, VnpuError) else NotReady(f"{error}."))
            return
        if self._programs.is_held:
            with contextlib.suppress(VnpuError):
                self._programs.limit(self.node.memory, has_clients=True)
            self._schedule.note_client(self.node.name)
        channel.welcome(client, memory, near=True)
        self._clients.append(client)
        self._unannounced.append((client.dup(), memory))
        if worker.pid is not None:
            self._announce_clients(worker)

    def _check_room(self) -> None:
        self._check_whole()
        self.notices.check_open()
        if max(self.sessions(), len(self._unannounced)) >= MAX_SESSIONS:
            raise DoesNotFit(f"The slice has its limit of {MAX_SESSIONS} sessions. Close one first.")

    def _own_meter(self) -> int:
        if self._meter is None:
            memory = meter.new_memory()
            self._meter = memory, meter.Meter(memory)
        return self._meter[0]

    def _start_worker(self) -> WorkerProcess:
        self.profiling.make_folder()
        self._cores, node = len(self._card.cpus) or 1, self.node
        worker = self.worker = WorkerProcess(
            self._card, node.name, node.memory, self._own_meter(), self.profiling.folder
        )
        self._loop.watch(worker.orders, lambda: self._worker_ready(worker))
        self._loop.watch(worker.exit_notice, self._worker_failed)
        return worker

    def _worker_ready(self, worker: WorkerProcess) -> None:
        self._loop.forget(worker.orders)
        if worker.hear_ready():
            # No client is passed on until the limits hold.
            self._count_seconds(-worker.usage()[0])
            self.instruct_worker()
            self._schedule.admit(self.node.name, self.admissions()[0])
            self._announce_clients(worker)
            self._loop.watch(worker.orders, lambda: self._hear_sessions(worker))
            announce(log, "worker-started", f"The slice '{self.node.name}' has a worker.", slice=self.node.name)

    def _hear_sessions(self, worker: WorkerProcess) -> None:
        if not worker.hear_sessions():
            self._loop.forget(worker.orders)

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
