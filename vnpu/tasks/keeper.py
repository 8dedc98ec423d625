"""A running task's own small daemon. It starts the program, keeps its output, and writes down how it ended.

So a task carries on, and its exit status is not lost, while the pool's daemon is dead. In the task's folder:

order     what to run, from the pool. It is removed once read
session   made before the program starts, so that it never runs twice; then the number of its session
grace     the seconds from SIGTERM to SIGKILL, from the pool
outcome   how it ended
"""

import contextlib
import errno
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from vnpu.linux import daemons, files, program_groups, tools
from vnpu.linux.loop import Loop
from vnpu.tasks import output, processes
from vnpu.tasks.conditions import Conditions
from vnpu.types.codec import from_plain
from vnpu.types.errors import VnpuError

ORDER, SESSION, GRACE, OUTCOME = "order", "session", "grace", "outcome"
DEFAULT_GRACE = 10
_CANNOT_ENTER = "It cannot have the limits or priority that it was submitted with, or join its slice. Submit it again."
_PIPE_BYTES = 1 << 20  # The most that a pipe can be made to hold.
_PAUSE, _ROOM_PAUSE = 0.05, 0.5


class Order(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    directory: str
    conditions: object = None  # As plain values.
    slice_folder: str | None = None  # Of the slice that it is held to.


class Outcome(NamedTuple):
    ended: float
    exit_code: int | None
    reason: str | None
    was_stopped: bool = False


def leave(folder: Path, outcome: Outcome) -> NoReturn:
    """Nobody else knows how it ended, so on a full disk this waits for room."""
    while True:
        try:
            files.replace(folder / OUTCOME, json.dumps(outcome))
            sys.exit()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        time.sleep(_ROOM_PAUSE)


class _Keeper:
    def __init__(self, folder: Path) -> None:
        self._folder, self._loop, self._output = folder, Loop(), output.Writer(folder)
        self._deadline: float | None = None
        self._has_exited = False
        signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGTERM, lambda *_: None)
        self._loop.watch(signals, lambda: self._stop(signals))

    def start(self, order: Order) -> None:
        die_with_parent = tools.tether()
        hold = program_groups.of_slice(Path(order.slice_folder)) if order.slice_folder else None

        def before_the_program() -> None:
            """It can start no process that the pool would not find, whenever the keeper dies."""
            die_with_parent()
            with contextlib.suppress(OSError):
                files.replace(self._folder / SESSION, json.dumps(os.getpid()))
            if order.conditions:
                from_plain(Conditions, order.conditions).enter()
            if hold:
                hold.group.join(hold.cpus)

        self._printed, writer = os.pipe()
        self._program = subprocess.Popen(
            order.command,
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
            cwd=order.directory,
            env=order.environment,
            start_new_session=True,
            preexec_fn=before_the_program,
        )
        os.set_blocking(self._printed, False)
        self._loop.watch(self._printed, self._copy)  # The writing end stays open here, so this never reads as closed.
        self._pidfd = os.pidfd_open(self._program.pid)
        self._loop.watch(self._pidfd, self._note_exit)

    def step(self) -> None:
        self._loop.step(None if self._deadline is None else _PAUSE)
        # It is reaped last of all: until then its number, which is the session's, can go to nobody else.
        session = self._program.pid
        if self._deadline is None:
            is_over = self._has_exited
        else:  # All have the time to stop, though the shell that leads them goes at once.
            is_over = time.monotonic() > self._deadline or (self._has_exited and not processes.is_alive(session))
        if is_over:
            processes.kill(session, math.inf)
            self._copy()
            status = self._program.wait()
            reason = f"It was killed by signal {-status}." if status < 0 else f"It exited with status {status}."
            self.leave(128 - status if status < 0 else status, reason if status else None)

    def leave(self, exit_code: int, reason: str | None) -> NoReturn:
        leave(self._folder, Outcome(time.time(), exit_code, reason, self._deadline is not None))

    def _note_exit(self) -> None:
        self._loop.forget(self._pidfd)
        self._has_exited = True

    def _copy(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._output.write(os.read(self._printed, _PIPE_BYTES))

    def _stop(self, signals: int) -> None:
        os.read(signals, 4096)
        grace = DEFAULT_GRACE
        with contextlib.suppress(FileNotFoundError):
            grace = json.loads((self._folder / GRACE).read_text())
        if self._deadline is None:
            processes.send(self._program.pid, signal.SIGTERM)
        self._deadline = min(self._deadline or math.inf, time.monotonic() + grace)


def main(folder_name: str) -> None:
    folder = Path(folder_name)

    def prepare(_: contextlib.ExitStack) -> Callable[[], object]:
        if (folder / SESSION).exists():
            return sys.exit
        keeper, order = _Keeper(folder), Order(*json.loads((folder / ORDER).read_text()))
        files.replace(folder / SESSION, json.dumps(None))
        (folder / ORDER).unlink()
        try:
            keeper.start(order)
        except OSError as error:
            reason = f"Cannot run it: {error.filename or order.command[0]}: {error.strerror}."
            exit_code = 127 if isinstance(error, FileNotFoundError) else 126
            return lambda: keeper.leave(exit_code, reason)
        except VnpuError as error:
            refusal = str(error)
            return lambda: keeper.leave(126, refusal)
        except subprocess.SubprocessError:
            return lambda: keeper.leave(126, _CANNOT_ENTER)
        return keeper.step

    daemons.run(folder, prepare)
