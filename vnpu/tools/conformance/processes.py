"""A workload's process, on this machine or in a guest. Its output goes to files, which are polled."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from vnpu.libvirt.guest_agent import Guest
from vnpu.linux import kernel, tools
from vnpu.types.errors import VnpuError

_TAIL = 1 << 16
_GRACE = 5
_GUEST_TIMEOUT = 180
# Its input is opened for writing too, so that it never sees an end.
_START = """mkdir "$0" && mkfifo "$0/in" && : > "$0/out" && : > "$0/err" || exit
("$@" 0<> "$0/in" > "$0/out" 2> "$0/err"; echo $? > "$0/status") < /dev/null > /dev/null 2>&1 &"""
_LOOK = f"""echo $(cat "$0/status" 2> /dev/null); tail -c {_TAIL} "$0/out"; tail -c {_TAIL} "$0/err" >&2"""


class Output(NamedTuple):
    status: str  # Empty while it runs.
    printed: str
    errors: str


class Process(Protocol):
    def output(self) -> Output: ...

    def release(self) -> None:
        """Give it the line that it may be waiting for."""


class Local:
    """It dies with vnpu, even after `kill -9`."""

    def __init__(
        self, cleanup: contextlib.ExitStack, command: Sequence[str], env: Mapping[str, str], cpus: Collection[int]
    ) -> None:
        die_with_parent = tools.tether()

        def prepare() -> None:
            die_with_parent()
            os.sched_setaffinity(0, cpus)

        self._out, self._err = os.memfd_create("out"), os.memfd_create("err")
        for descriptor in (self._out, self._err):
            cleanup.callback(os.close, descriptor)
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._out,
            stderr=self._err,
            env=env,
            start_new_session=True,
            preexec_fn=prepare,
        )
        assert self._process.stdin is not None
        self._in = self._process.stdin
        cleanup.callback(self._end)

    def output(self) -> Output:
        # Not reaped yet, so that its id still names its group.
        ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        status = "" if ended is None else str(ended.si_status + 128 * (ended.si_code != os.CLD_EXITED))
        return Output(status, _tail(self._out), _tail(self._err))

    def release(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._in.write(b"\n")

    def _end(self) -> None:
        self._in.close()
        os.killpg(self._process.pid, signal.SIGTERM)
        kernel.wait_until(lambda: bool(self.output().status), _GRACE, pause=0.01)
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class InGuest:
    """It ends with its VM."""

    def __init__(self, guest: Guest, name: str, command: Sequence[str]) -> None:
        self._guest, self._folder = guest, f"/tmp/{name}"
        self._shell(_START, *command)

    def output(self) -> Output:
        printed, errors = self._shell(_LOOK)
        status, _, printed = printed.partition("\n")
        return Output(status, printed, errors)

    def release(self) -> None:
        self._shell('echo 1<> "$0/in"')

    def _shell(self, script: str, *arguments: str) -> tuple[str, str]:
        done = self._guest.run(["sh", "-c", script, self._folder, *arguments], timeout=_GUEST_TIMEOUT)
        printed, errors = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
        if done.status != 0:
            raise VnpuError(f"The shell of the VM '{self._guest.name}' failed: {tools.last_lines(errors)}")
        return printed, errors


def _tail(descriptor: int) -> str:
    return os.pread(descriptor, _TAIL, max(os.fstat(descriptor).st_size - _TAIL, 0)).decode(errors="replace")
