"""The supervisor's handles on the processes that it starts: the scheduler and the workers."""

import contextlib
import os
import re
import resource
import select
import signal
import socket
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

from vnpu.card import meter
from vnpu.card.gate import cpu_seconds
from vnpu.linux import cgroups, sandbox
from vnpu.linux.daemons import PACKAGE_FOLDER, python_command
from vnpu.types.codec import to_plain
from vnpu.types.engines import CardSettings
from vnpu.types.errors import NotReady, ProtocolError
from vnpu.types.units import MIB
from vnpu.wire import documents
from vnpu.wire.documents import Document
from vnpu.wire.ring import QUEUE_SIZE

MAX_SESSIONS = 64
_TRIAL_TIMEOUT = 100.0
_CREDENTIALS = struct.Struct("3i")
# What ONNX Runtime sets up at its first model, beyond what is there when a worker reports ready.
_ENGINE_ALLOWANCE = 16 * MIB
# A device's libraries and their staging buffers, in the host's memory. The slice's own is on the device.
_DEVICE_ALLOWANCE = 4096 * MIB
# The queues and kernel memory, so that RLIMIT_DATA's clean error comes before the cgroup's kill. The cgroup also
# has room for the outputs that are lent to clients, which may take as much again as the slice.
_CGROUP_ALLOWANCE = MAX_SESSIONS * QUEUE_SIZE + 64 * MIB
_MEMORY_SHIM = PACKAGE_FOLDER / "shims/worker/libvnpu-worker-memory.so"
_WORKER_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # What one thread frees, another can use.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Transparent huge pages, since each call walks all the weights.
}


class Child:
    """A process that takes orders on a socket, and is never waited for while it lives."""

    def __init__(self) -> None:
        self.orders, self._their_orders = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.orders.setblocking(False)

    def _spawn(
        self, command: list[str], *more: socket.socket, environment: dict[str, str], lent: Sequence[int] = ()
    ) -> None:
        theirs = (self._their_orders, *more)
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[*(end.fileno() for end in theirs), *lent],
            env=environment,
            process_group=0,
        )
        self.exit_notice = os.pidfd_open(self.process.pid)
        for end in theirs:
            end.close()

    def tell(self, order: Document, descriptors: Sequence[int] = ()) -> bool:
        """False if the process is gone or is not keeping up."""
        try:
            socket.send_fds(self.orders, [documents.encode(order)], descriptors)
        except OSError:
            return False
        return True

    def end(self) -> int:
        """Kill the process if it lives, and return its exit status."""
        if self.process.returncode is None:
            # The group, since bubblewrap's own child waits for ever if bubblewrap is killed just after making it.
            os.killpg(self.process.pid, signal.SIGKILL)
        status = self.process.wait()
        self.orders.close()
        os.close(self.exit_notice)
        return status


class SchedulerProcess(Child):
    def __init__(self) -> None:
        super().__init__()
        self.orders.settimeout(5)  # A new scheduler is told of every worker at once.
        command = [*python_command("vnpu.card.scheduler"), str(self._their_orders.fileno())]
        self._spawn(command, environment={})


class WorkerProcess(Child):
    def __init__(
        self,
        card: CardSettings,
        name: str,
        memory: int,
        meter_memory: int,
        profile_folder: Path | None,
        is_trial: bool = False,
    ) -> None:
        super().__init__()
        self._seconds = 0.0
        self.pid: int | None = None  # Known once it reports ready: under bubblewrap it is a grandchild.
        self.pidfd = -1
        self._baseline = 0
        self._allowance = _DEVICE_ALLOWANCE if card.engine.device else _ENGINE_ALLOWANCE
        self._cgroup_name = card.cgroup_prefix + name
        self.complaint: str | None = None  # Why its engine would not start.
        self.cgroup: Path | None = None
        self.sessions: list[Document] = []
        self.orders.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.activity, their_activity = socket.socketpair()
        descriptors = [str(end.fileno()) for end in (self._their_orders, their_activity)]
        start = {"engine": to_plain(card.engine), "cpus": card.cpus, "memory": memory, "sandbox": card.sandbox}
        start |= {"is_trial": is_trial}
        start |= {"meter": meter_memory, "profile_folder": sandbox.OUTPUT if card.sandbox else str(profile_folder)}
        command = [*python_command("vnpu.card.worker_start"), *descriptors, documents.encode(start).decode()]
        libraries = [card.environment.get("LD_LIBRARY_PATH") or (card.engine.path and f"{card.engine.path}/lib")]
        # By its name alone, since LD_PRELOAD can hold no path with a space.
        preload = f"LD_LIBRARY_PATH={':'.join(filter(None, [*libraries, str(_MEMORY_SHIM.parent)]))}"
        command = ["/usr/bin/env", preload, f"LD_PRELOAD={_MEMORY_SHIM.name}", *command]
        if card.sandbox:
            files = [*filter(None, [card.engine.path]), *card.device_files]
            command = sandbox.wrap(command, files, card.device_nodes, card.engine.name != "cpu", profile_folder)
        self._spawn(command, their_activity, environment=_WORKER_ENVIRONMENT | card.environment, lent=[meter_memory])

    def hear_ready(self) -> bool:
        """Read the worker's one message, and measure it before any tenant has used it."""
        try:
            said, ancillary, _, _ = self.orders.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
            if said != b"ready":
                self.complaint = said.decode(errors="replace") or None
                return False
            pid = _CREDENTIALS.unpack(ancillary[0][2])[0]
            self._baseline = _data_size(pid) + self._allowance
            self.pidfd = os.pidfd_open(pid)
        except OSError:
            return False
        self.pid = pid
        return True

    def hear_sessions(self) -> bool:
        """Take its list of sessions, which a tenant may have written. False if it has ended."""
        try:
            said = self.orders.recv(1 << 17)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        with contextlib.suppress(ProtocolError):
            rows = documents.field(documents.decode(said), "sessions", list)[:MAX_SESSIONS]
            self.sessions = [_session(row) for row in rows]
        return bool(said)

    def confine(self, cpus: Sequence[int], memory: int) -> None:
        assert self.pid is not None
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            _, hard = resource.prlimit(self.pid, resource.RLIMIT_DATA)
            soft = self._baseline + memory
            soft = soft if hard == resource.RLIM_INFINITY else min(soft, hard)
            resource.prlimit(self.pid, resource.RLIMIT_DATA, (soft, hard))
            self.cgroup = cgroups.confine(self._cgroup_name, self.pid, soft + memory + _CGROUP_ALLOWANCE) or self.cgroup
            for thread in os.listdir(f"/proc/{self.pid}/task"):
                os.sched_setaffinity(int(thread), cpus)

    def usage(self) -> tuple[float, int]:
        """CPU seconds, and bytes of the host's memory that count against the slice."""
        with contextlib.suppress(OSError):
            if self.pid is not None:
                self._seconds = cpu_seconds(self.pid)
                return self._seconds, max(0, _data_size(self.pid) - self._baseline)
        return self._seconds, 0

    def end(self) -> int:
        """`usage` then gives all the time that it ever had, even if it was killed since it was last read."""
        of_others = _seconds_of_reaped_children()
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self.pidfd, signal.SIGKILL)
            ended = select.poll()
            ended.register(self.exit_notice)
            ended.poll(2000)  # bubblewrap reaps the worker and follows it out.
            os.close(self.pidfd)
        self.activity.close()
        status = super().end()
        if self.pid is not None:
            self.pid, self._seconds = None, max(self._seconds, _seconds_of_reaped_children() - of_others)
        if self.cgroup is not None:
            cgroups.remove(self.cgroup)
        return status


def try_engine(card: CardSettings) -> None:
    """Raise NotReady unless a worker can compute with these settings."""
    unread = meter.new_memory()
    try:
        worker = WorkerProcess(card, "trial", 256 * MIB, unread, None, is_trial=True)
    finally:
        os.close(unread)
    try:
        worker.orders.settimeout(_TRIAL_TIMEOUT)
        if not worker.hear_ready():
            raise NotReady(worker.complaint or f"The {card.engine.name} engine crashed or hung as it started.")
    finally:
        worker.end()


def _session(row: object) -> Document:
    texts = {key: (documents.optional(row, key, str) or "")[:60] for key in ("program", "model")}
    size = min(max(documents.field(row, "memory", int), 0), 1 << 60)
    return {key: "".join(filter(str.isprintable, text)) or None for key, text in texts.items()} | {"memory": size}


def _seconds_of_reaped_children() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _data_size(pid: int) -> int:
    match = re.search(r"VmData:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    if match is None:
        raise ProcessLookupError(pid)
    return int(match[1]) * 1024
