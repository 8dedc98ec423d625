"""Starting and stopping vnpu's daemons. Each has a folder, and holds a lock there while it lives.

The lock is a POSIX one, so the kernel names its holder: no stale pid file can make vnpu signal a
process that it did not start.
"""

import contextlib
import fcntl
import os
import re
import resource
import select
import signal
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import vnpu
from vnpu.linux import files, machine, program_groups, signals, systemd
from vnpu.logs import writing
from vnpu.types.errors import NotReady, VnpuError

LOG = "daemon.log"
UNIT_VARIABLE = "VNPU_UNIT"  # Set for a daemon that systemd starts.
PACKAGE_FOLDER = Path(vnpu.__file__).resolve().parent
_LOCK, _START_LOCK = "daemon.lock", "start.lock"
_FLOCK = struct.Struct("hhqqi4x")
_START_TIMEOUT = 120.0  # A guest without KVM is slow.
_STOP_TIMEOUT = 10.0


def python_command(module: str) -> list[str]:
    """Call `main` in a module of this very vnpu, whatever the working folder and PYTHONPATH hold."""
    start = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-I", "-c", start, str(PACKAGE_FOLDER.parent)]


def pid_of(folder: Path) -> int | None:
    try:
        with (folder / _LOCK).open("rb") as lock:
            holder = fcntl.fcntl(lock, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except FileNotFoundError:
        return None
    kind, *_, pid = _FLOCK.unpack(holder)
    return None if kind == fcntl.F_UNLCK else int(pid)


def _not_starting(folder: Path) -> contextlib.AbstractContextManager[int]:
    """Hold the lock that is passed to a starting daemon, which keeps it until it is ready.

    So even if its starter is killed, the next command waits for the daemon and then finds it.
    """
    return files.locked(folder / _START_LOCK)


def started_for(folder: Path) -> tuple[str, Path | None]:
    """The version of a running daemon, and its state folder. It writes them into its lock."""
    version, _, state = os.fsdecode((folder / _LOCK).read_bytes()).partition(" ")
    return version, Path(state) if state else None


def is_outdated(folder: Path, state: Path) -> bool:
    """Whether it runs, and has since before an upgrade or before the state folder moved."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"[0-9]+", version)]

    def differs() -> bool:
        version, its_state = started_for(folder)
        return numbers(version) < numbers(vnpu.__version__) or (its_state or state).resolve() != state

    with contextlib.suppress(FileNotFoundError):
        # One that is starting has written nothing yet.
        return pid_of(folder) is not None and differs() and is_ready(folder) and differs()
    return False


def is_ready(folder: Path) -> bool:
    with _not_starting(folder):
        return pid_of(folder) is not None


def last_words(folder: Path) -> str:
    return (folder / LOG).read_text(errors="replace").strip().rpartition("\n")[2]


def own_unit() -> str | None:
    return os.environ.get(UNIT_VARIABLE)


def ensure(folder: Path, module: str, *arguments: str) -> None:
    """Return once the daemon is running and ready."""
    with _not_starting(folder) as starting:
        if pid_of(folder) is not None:
            return
        with (folder / LOG).open("wb") as log:
            first_half = subprocess.Popen(
                [*python_command(module), str(folder), *arguments],
                stdin=starting,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                env=writing.daemon_environment(),
                start_new_session=True,
            )
        try:
            said, _ = first_half.communicate(timeout=_START_TIMEOUT)
        except subprocess.TimeoutExpired:
            said = b""
        if said != b"ready":
            raise NotReady(f"The daemon of '{folder.name}' did not start: {last_words(folder) or 'it gave no reason'}")


def stop(folder: Path) -> None:
    """Return once the daemon is gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError), _not_starting(folder):
        pid = pid_of(folder)
        if pid is None:
            return
        pidfd = os.pidfd_open(pid)
        try:
            for request in (signal.SIGTERM, signal.SIGKILL):
                if pid_of(folder) == pid:  # Else the number may be someone else's by now.
                    signal.pidfd_send_signal(pidfd, request)
                if select.select([pidfd], [], [], _STOP_TIMEOUT)[0]:
                    return
            raise VnpuError(f"The daemon of '{folder.name}' (process {pid}) cannot be ended.")
        finally:
            os.close(pidfd)


def run(folder: Path, prepare: Callable[[contextlib.ExitStack], Callable[[], object]]) -> None:
    """Be the daemon that `ensure` or systemd started: prepare, report ready, and repeat one step until SIGTERM."""
    if not own_unit() and os.fork():
        os._exit(0)  # So that a long-lived starter is not left with a zombie.
    os.umask(0o022)
    role = prepare.__module__.removesuffix(".daemon").rpartition(".")[2]
    writing.keep_as_daemon(f"vnpu-{role}:{folder.name}", also_in_journal=bool(own_unit()))
    _shed_starters_limits()
    try:
        signals.interrupt_on(signal.SIGTERM)  # A SystemExit would pass for the fault of a user's policy.
        _serve(folder, prepare)
    except KeyboardInterrupt:
        sys.exit()
    finally:
        signals.heed()


def _shed_starters_limits() -> None:
    """As far as the kernel allows. Any command may happen to start a daemon, such as cron's under `nice`."""
    program_groups.leave()
    for name in ("NOFILE", "AS", "DATA", "CPU", "FSIZE", "NPROC"):
        limit = getattr(resource, f"RLIMIT_{name}")
        for most in (resource.getrlimit(limit)[1], resource.RLIM_INFINITY):
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(limit, (most, most))
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, min(os.getpriority(os.PRIO_PROCESS, 0), 0))


def _serve(folder: Path, prepare: Callable[[contextlib.ExitStack], Callable[[], object]]) -> None:
    with contextlib.ExitStack() as cleanup:
        with _started_by_systemd(folder) if own_unit() else _started_by_ensure():
            lock = cleanup.enter_context((folder / _LOCK).open("wb", buffering=0))
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with contextlib.suppress(OSError):  # The disk may be full.
                lock.write(os.fsencode(f"{vnpu.__version__} {writing.serving.get() or ''}"))
            step = prepare(cleanup)
        while True:
            step()


@contextlib.contextmanager
def _started_by_ensure() -> Iterator[None]:
    try:
        yield
    except VnpuError as error:
        sys.exit(str(error))
    with contextlib.suppress(BrokenPipeError):
        os.write(1, b"ready")
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)


@contextlib.contextmanager
def _started_by_systemd(folder: Path) -> Iterator[None]:
    if not folder.exists():  # After a reboot.
        machine.make_folder(folder, 0o700)
    try:
        with _not_starting(folder):
            yield
    except VnpuError as error:
        (folder / LOG).write_text(str(error))
        sys.exit(str(error))
    systemd.report_ready()
