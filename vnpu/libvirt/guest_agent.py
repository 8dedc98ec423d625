"""Reaching into a guest through libvirt's guest agent channel, so that it needs no network.

The guest is not trusted: every exchange has a time limit, and every reply is checked.
"""

import base64
import binascii
import contextlib
import json
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vnpu.libvirt import bounded, domains
from vnpu.linux import tools
from vnpu.types import vm_files
from vnpu.types.codec import to_plain
from vnpu.types.errors import NotReady, ProtocolError, error_for
from vnpu.types.vm_files import GuestOrder
from vnpu.wire import documents
from vnpu.wire.documents import Document, field

_REPLY_TIMEOUT = 30
_BUSY_TIMEOUT = 100  # A command can keep a slow guest's only vCPU from its agent.
_BOOT_TIMEOUT = 300
_SET_UP_TIMEOUT = 1800  # It may load large container images.
_COMMAND_TIMEOUT = 180
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_BOOTSTRAP = vm_files.INSTALL_PACKAGE + "exec vnpu agent-set-up"
_INSTALL_AN_AGENT = "Install qemu-guest-agent in the image, or set `agent: false`."
_CONSOLE_END = 1 << 15
_TELL_EVERY = 30
log = logging.getLogger(__name__)


class Finished(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    truncated: bool


class Guest:
    def __init__(self, uri: str, uuid: str, timeout: float | None = None) -> None:
        """With `timeout`, all that is asked of it must be answered within so many seconds."""
        self._timeout = timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._domain = domains.require(uri, uuid)
        self.name = str(self._domain.name())

    @property
    def running(self) -> bool:
        with domains.explained("read the VM's state"):
            return bool(self._domain.isActive())

    def answers(self) -> bool:
        with contextlib.suppress(NotReady):
            self._ask("guest-ping")
            return True
        return False

    def wait_for_boot(
        self,
        console_log: Path,
        timeout: float = _BOOT_TIMEOUT,
        advice: str = _INSTALL_AN_AGENT,
        watch: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`watch` is shown the end of the console while the agent is silent, and raises to end the wait."""
        started, told = time.monotonic(), 0
        while not self.answers():
            console, waited = _end_of(console_log), time.monotonic() - started
            watch(console)
            if waited > timeout or not self.running:
                end = tools.last_lines(console[-1000:] or "with nothing")
                raise NotReady(f"The guest agent of '{self.name}' never answered. {advice} Its console ended: {end}")
            if waited > told + _TELL_EVERY:
                told += _TELL_EVERY
                log.info("VM '%s': booting for %d s; its console is in %s", self.name, told, console_log)
            time.sleep(0.5)

    def boot_id(self) -> bytes:
        return self.run(["cat", "/proc/sys/kernel/random/boot_id"], timeout=_REPLY_TIMEOUT).stdout

    def run(self, command: Sequence[str], stdin: bytes = b"", timeout: float | None = None) -> Finished:
        """Start a command as the guest's root, and poll until it ends."""
        arguments = {"path": "/usr/bin/env", "arg": [f"PATH={_PATH}", *command], "capture-output": True}
        arguments |= {"input-data": base64.b64encode(stdin).decode()} if stdin else {}
        pid = field(self._ask("guest-exec", arguments), "pid", int)
        started, seconds = time.monotonic(), min(max(timeout or math.inf, _REPLY_TIMEOUT), _BUSY_TIMEOUT)
        while not (state := self._ask("guest-exec-status", {"pid": pid}, seconds)).get("exited"):
            waited = time.monotonic() - started
            if timeout is not None and waited > timeout:
                raise NotReady(f"A command in '{self.name}' is still running after {timeout:g} s.")
            time.sleep(min(0.1 + waited / 20, 1))
        status = 128 + field(state, "signal", int) if "signal" in state else field(state, "exitcode", int)
        truncated = bool(state.get("out-truncated") or state.get("err-truncated"))
        return Finished(status, _output(state, "out-data"), _output(state, "err-data"), truncated)

    def vnpu(self, *arguments: str, timeout: float | None = _COMMAND_TIMEOUT) -> Finished:
        """Run one of the guest's own vnpu commands, and raise its error as ours."""
        return self._succeeded(self.run(["vnpu", *arguments], timeout=timeout))

    def report(self, *arguments: str) -> list[Document]:
        """The rows of one of the guest's list commands."""
        _, output, _, truncated = self.vnpu(*arguments, "--json")
        if truncated or len(output) > documents.MAX_DOCUMENT:
            raise ProtocolError(f"The VM '{self.name}' sent a report of over 1MiB.")
        rows = field(documents.decode(b'{"rows":' + output + b"}"), "rows", list)
        for row in rows:
            field(row, "name", str)
        return rows

    def ports_of(self, devices: dict[str, str]) -> dict[str, str]:
        """For each slice of a real card, the root port behind which the guest will find it."""
        from vnpu.libvirt.domxml import facts, xml

        with domains.explained("read the domain"):
            root = xml.parse(self._domain.XMLDesc(), "domain")
        return {name: facts.port_address(root, member) for name, member in devices.items()}

    def set_up(self, order: GuestOrder) -> None:
        order = replace(order, ports=self.ports_of(order.real))
        request = documents.encode({"version": vm_files.GUEST_PROTOCOL, **to_plain(order)})
        self._succeeded(self.run(["sh", "-c", _BOOTSTRAP], request, _SET_UP_TIMEOUT))

    def _succeeded(self, finished: Finished) -> Finished:
        if finished.status != 0:
            reason = tools.last_lines(_printable(finished.stderr[-2000:])).removeprefix("error: ")
            raise error_for(finished.status, f"In the VM '{self.name}': {reason}")
        return finished

    def _ask(self, command: str, arguments: Document | None = None, seconds: float = _REPLY_TIMEOUT) -> Document:
        import libvirt_qemu

        request = json.dumps({"execute": command, "arguments": arguments or {}})
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise NotReady(f"The guest of '{self.name}' has not finished answering in {self._timeout:g} s.")
        try:
            seconds = math.ceil(min(left, seconds))
            reply = bounded.call(libvirt_qemu.qemuAgentCommand, self._domain, request, seconds, 0)
        except domains.bindings().libvirtError as error:
            reason = _printable(str(error).encode()[:500])
            raise NotReady(f"The guest agent of '{self.name}' failed: {reason}. Is the VM up?") from error
        return field(documents.decode(reply.encode()), "return", dict)


def _end_of(console_log: Path) -> str:
    with contextlib.suppress(OSError), console_log.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _CONSOLE_END, 0))
        return _printable(file.read(_CONSOLE_END))
    return ""


def _output(state: Document, key: str) -> bytes:
    try:
        return base64.b64decode(field(state, key, str)) if key in state else b""
    except (binascii.Error, ValueError) as error:
        raise ProtocolError("The guest agent sent output that is not base64.") from error


def _printable(data: bytes) -> str:
    """A guest's words, without the control codes that could drive the host's terminal."""
    return "".join(c for c in data.decode(errors="replace") if c.isprintable() or c == "\n")
