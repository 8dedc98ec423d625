"""Running vnpu on another host."""

import contextlib
import select
import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import paramiko

from vnpu.fleet import ssh
from vnpu.fleet.errors import Lost, Unreachable
from vnpu.fleet.remote_request import COMMAND, GREETING, HEARTBEAT, Request
from vnpu.fleet.ssh_config import Address, Route, route_to
from vnpu.host import tools
from vnpu.model import signals

Writer = Callable[[bytes], object]
_CHUNK = 1 << 16
_TICK = 0.1
_BROKEN = (paramiko.SSHException, OSError, EOFError)


def run(uri: str, request: Request, output: Writer, errors: Writer, cancelled: threading.Event) -> int:
    """Returns its exit status. When `cancelled` is set, or on Ctrl-C, it is interrupted and waited for."""
    address = Address.of(uri)
    route = route_to(address)
    request = replace(request, arguments=("-c", address.libvirt_uri, *request.arguments), patience=route.patience)
    with ssh.logged_in(address.host, route) as transport:
        try:
            channel = transport.open_session(timeout=route.patience)
        except _BROKEN as error:
            raise Unreachable(f"{address.host} opens no SSH session: {error}. See its sshd's log.") from error
        call = _Call(address, route, channel, output, errors)
        threading.Thread(target=call.speak, args=(request, cancelled), daemon=True).start()
        try:
            return call.listen()
        except KeyboardInterrupt:
            signals.heed()
            cancelled.set()
            return call.listen()


class _Call:
    def __init__(self, address: Address, route: Route, channel: paramiko.Channel, output: Writer, errors: Writer):
        self._address, self._route, self._channel = address, route, channel
        self._output, self._errors = output, errors
        self._heard_at = time.monotonic()
        self._greeted = threading.Event()
        self._early_output = self._early_errors = b""

    def speak(self, request: Request, cancelled: threading.Event) -> None:
        """Each of these can block for ever on a dead host, which `listen` then notices."""
        channel = self._channel
        with contextlib.suppress(*_BROKEN):
            channel.exec_command(shlex.join([self._address.program, COMMAND]))
            threading.Thread(target=self._ask_for_signs_of_life, daemon=True).start()
            self._greeted.wait()  # So that without a greeting, it is certain that nothing was done.
            channel.sendall(request.encode())
            while not cancelled.wait(self._route.alive_interval / 2):
                channel.sendall(HEARTBEAT)
            channel.shutdown_write()

    def _ask_for_signs_of_life(self) -> None:
        transport = self._channel.get_transport()
        with contextlib.suppress(*_BROKEN):
            while transport.is_active():
                transport.global_request("keepalive@openssh.com")
                self._heard_at = time.monotonic()
                time.sleep(self._route.alive_interval)

    def listen(self) -> int:
        channel = self._channel
        while time.monotonic() - self._heard_at < self._route.patience:
            has_ended = channel.closed or (channel.exit_status_ready() and channel.eof_received)
            while channel.recv_ready() or channel.recv_stderr_ready():
                self._pass_on()
                self._heard_at = time.monotonic()
            if has_ended:
                break
            # After the end of its output the channel is always readable, though the status is still to come.
            select.select(
                [] if channel.eof_received else [channel], [], [], _TICK / 10 if channel.eof_received else _TICK
            )
        status, host = channel.recv_exit_status() if channel.exit_status_ready() else -1, self._address.host
        if not self._greeted.is_set():
            said = tools.last_lines(self._early_errors.decode(errors="replace"), 1).rstrip(".")
            raise Unreachable(
                f"vnpu does not answer on {host}: {said}. Install or upgrade it there, or end the URI with "
                "?vnpu=/ITS/PATH."
            )
        if status < 0:
            raise Lost(f"{host} dropped out in the middle of the command. It undoes any change that was unfinished.")
        return status

    def _pass_on(self) -> None:
        data = self._channel.recv(_CHUNK) if self._channel.recv_ready() else b""
        said = self._channel.recv_stderr(_CHUNK) if self._channel.recv_stderr_ready() else b""
        if not self._greeted.is_set():
            self._early_output = self._early_output[-_CHUNK:] + data
            self._early_errors = self._early_errors[-_CHUNK:] + said
            _, greeting, data = self._early_output.partition(GREETING)
            if not greeting:
                return
            self._greeted.set()
            said = self._early_errors
        for write, chunk in ((self._output, data), (self._errors, said)):
            if chunk:
                write(chunk)
