"""Running vnpu on another host, through OpenSSH's own client, so that its settings mean what they do there."""

import contextlib
import re
import select
import shlex
import subprocess
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from vnpu.fleet.remote_request import COMMAND, GREETING, HEARTBEAT, OWN_STATUS, SSH_FAILED, Request
from vnpu.linux import signals, tools
from vnpu.types.errors import BadInput, NotReady

SCHEME = "qemu+ssh"
Writer = Callable[[bytes], object]
_CHUNK = 1 << 16
_CONNECT_TIMEOUT, _ALIVE_INTERVAL = 20, 10
_ALWAYS = ("BatchMode=yes", "StrictHostKeyChecking=yes", "LogLevel=ERROR")
_ALWAYS_OFF = ("RemoteCommand=none", "ClearAllForwardings=yes")


class Unreachable(NotReady):
    """Nothing was started there, so another way or another host may be tried."""


class Lost(NotReady):
    """It went silent in the middle of a command."""


class Address(NamedTuple):
    host: str
    user: str | None
    port: int | None
    key_file: str | None
    program: str
    libvirt_uri: str  # As it is on that host.

    @classmethod
    def of(cls, uri: str) -> "Address":
        try:
            parts = urlsplit(uri)
            port, options = parts.port, dict(parse_qsl(parts.query))
            # Not `hostname`, which loses the capitals that a Host pattern may have.
            host = re.sub(r":[0-9]*$", "", parts.netloc.rpartition("@")[2]).strip("[]")
            user = unquote(parts.username or "")
            # Both may end up in a ProxyCommand.
            if parts.scheme != SCHEME or not re.fullmatch(r"\w[\w.:%-]* (\w[\w.@-]*)?", f"{host} {user}"):
                raise ValueError
        except ValueError:
            raise BadInput(f"{uri!r} names no host. Write it like {SCHEME}://[USER@]HOST[:PORT]/system.") from None
        socket = f"?{urlencode({'socket': options['socket']}, safe='/')}" if "socket" in options else ""
        there = f"qemu://{parts.path or '/system'}{socket}"
        return cls(host, user or None, port, options.get("keyfile"), options.get("vnpu", "vnpu"), there)


def ssh_command(uri: str, forwarding: Sequence[str] = ()) -> tuple[list[str], int, int]:
    """All but what to run there; the seconds between its signs of life; and after how many it gives up."""
    address = Address.of(uri)
    given = {"-l": address.user, "-p": address.port, "-i": address.key_file}
    flags = [word for flag, value in given.items() if value for word in (flag, str(value))]
    stated = dict(
        line.partition(" ")[::2] for line in tools.run("ssh", "-G", *flags, "--", address.host).stdout.splitlines()
    )
    interval, connect = int(stated["serveraliveinterval"]) or _ALIVE_INTERVAL, stated["connecttimeout"]
    limits = f"ServerAliveInterval={interval}", f"ConnectTimeout={_CONNECT_TIMEOUT if connect == 'none' else connect}"
    options = [f"-o{option}" for option in (*_ALWAYS, *_ALWAYS_OFF[: 1 if forwarding else 2], *limits)]
    command = [tools.require("ssh"), "-T", *options, *forwarding, *flags, "--", address.host]
    return command, interval, interval * (int(stated["serveralivecountmax"]) + 1)


def run(uri: str, request: Request, output: Writer, errors: Writer, cancelled: threading.Event) -> int:
    """Returns its exit status. When `cancelled` is set, or on Ctrl-C, it is interrupted and waited for."""
    address, (command, interval, patience) = Address.of(uri), ssh_command(uri)
    request = replace(request, arguments=("-c", address.libvirt_uri, *request.arguments), patience=patience)
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # In a session of its own, so that it outlasts Ctrl-C and carries the rollback's messages.
    with subprocess.Popen(
        [*command, shlex.join([address.program, COMMAND])], 0, start_new_session=True, **pipes
    ) as ssh:
        session = _Session(ssh, output, errors)
        threading.Thread(target=session.speak, args=(request, interval / 2, cancelled), daemon=True).start()
        try:
            with signals.until_interrupted():
                return session.listen(address.host)
            cancelled.set()
            return session.listen(address.host)
        finally:
            ssh.terminate()


class _Session:
    def __init__(self, ssh: "subprocess.Popen[bytes]", output: Writer, errors: Writer) -> None:
        assert ssh.stdin and ssh.stdout and ssh.stderr
        self._ssh, self._input, self._errors = ssh, ssh.stdin, ssh.stderr
        self._writers = {ssh.stdout: output, ssh.stderr: errors}
        self._greeted = threading.Event()
        self._early_output = self._last_errors = b""

    def speak(self, request: Request, interval: float, cancelled: threading.Event) -> None:
        self._greeted.wait()  # So that without a greeting, it is certain that nothing was done.
        with contextlib.suppress(OSError, ValueError), self._input:
            self._input.write(request.encode())
            while not cancelled.wait(interval):
                self._input.write(HEARTBEAT)

    def listen(self, host: str) -> int:
        # A proxy or a shared connection may keep the pipes open after ssh has ended.
        while (
            ready := select.select(list(self._writers), [], [], 0.1)[0] if self._writers else []
        ) or self._ssh.poll() is None:
            for stream in ready:
                self._pass_on(stream)
            if not self._writers:
                self._ssh.wait()
        status, said = self._ssh.wait(), tools.last_lines(self._last_errors.decode(errors="replace"), 2).rstrip(".")
        if self._greeted.is_set() and (status != SSH_FAILED or self._last_errors.endswith(OWN_STATUS)):
            return status
        if self._greeted.is_set():
            raise Lost(f"{host} dropped out in the middle of the command. It undoes any change that was unfinished.")
        if status == SSH_FAILED:
            raise Unreachable(
                f"Cannot reach {host} by SSH: {said}. See that `ssh {host}` works without asking anything."
            )
        fix = "Install or upgrade it there, or end the URI with ?vnpu=/ITS/PATH."
        raise Unreachable(f"vnpu does not answer on {host}: {said}. {fix}")

    def _pass_on(self, stream: IO[bytes]) -> None:
        if not (chunk := stream.read(_CHUNK)):
            del self._writers[stream]
            return
        if stream is self._errors:
            self._last_errors = self._last_errors[-_CHUNK:] + chunk
        elif not self._greeted.is_set():
            self._early_output = self._early_output[-_CHUNK:] + chunk
            _, greeting, chunk = self._early_output.partition(GREETING)
            if greeting:
                self._greeted.set()
                self._writers.get(self._errors, len)(self._last_errors)
        if self._greeted.is_set():
            self._writers[stream](chunk)
