"""Reaching into a guest through libvirt's guest agent channel, so that it needs no network.

The guest is not trusted: every exchange has a time limit, and every reply is checked.
"""

import base64
import binascii
import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vnpu.host import tools
from vnpu.model import vm_files
from vnpu.model.errors import NotReady, ProtocolError, error_for
from vnpu.model.plan import Args
from vnpu.runtimes import domains
from vnpu.wire import documents
from vnpu.wire.documents import Document, field

_REPLY_TIMEOUT = 30
_BOOT_TIMEOUT = 300
_SET_UP_TIMEOUT = 1800  # It may load large container images.
_COMMAND_TIMEOUT = 180
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_BOOTSTRAP = f"""
set -e
if [ ! -d {vm_files.PAYLOAD_MOUNT}/package ]; then
    disk=$(grep -lx {vm_files.PAYLOAD_SERIAL} /sys/block/*/serial | cut -d/ -f4)
    mkdir -p {vm_files.PAYLOAD_MOUNT}
    mount -t squashfs -o ro "/dev/$disk" {vm_files.PAYLOAD_MOUNT}
fi
sh {vm_files.PAYLOAD_MOUNT}/package/install.sh
exec vnpu agent-set-up
"""


class Finished(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    truncated: bool


class Guest:
    def __init__(self, uri: str, uuid: str) -> None:
        self._domain = domains.require(uri, uuid)
        self.name = str(self._domain.name())

    @property
    def running(self) -> bool:
        with domains.explained("read the VM's state"):
            return bool(self._domain.isActive())

    def wait_for_boot(self, console_log: Path) -> None:
        import tenacity

        patience = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, NotReady) and self.running),
            stop=tenacity.stop_after_delay(_BOOT_TIMEOUT),
            wait=tenacity.wait_fixed(0.5),
            reraise=True,
        )
        try:
            patience(self._ask, "guest-ping")
        except NotReady as error:
            console = ""
            with contextlib.suppress(OSError):
                console = _printable(console_log.read_bytes()[-1000:])
            raise NotReady(
                f"The guest agent of '{self.name}' never answered. Install qemu-guest-agent in the image, or "
                f"set `agent: false`. Its console ended: {tools.last_lines(console or 'with nothing')}"
            ) from error

    def run(self, command: Sequence[str], stdin: bytes = b"", timeout: float | None = None) -> Finished:
        """Start a command as the guest's root, and poll until it ends."""
        arguments = {"path": "/usr/bin/env", "arg": [f"PATH={_PATH}", *command], "capture-output": True}
        arguments |= {"input-data": base64.b64encode(stdin).decode()} if stdin else {}
        pid = field(self._ask("guest-exec", arguments), "pid", int)
        started = time.monotonic()
        while not (state := self._ask("guest-exec-status", {"pid": pid})).get("exited"):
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
        output = self.vnpu(*arguments, "--json").stdout
        if len(output) > documents.MAX_DOCUMENT:
            raise ProtocolError(f"The VM '{self.name}' sent a report of over 1MiB.")
        rows = field(documents.decode(b'{"rows":' + output + b"}"), "rows", list)
        for row in rows:
            field(row, "name", str)
        return rows

    def ports_of(self, devices: dict[str, str]) -> dict[str, str]:
        """For each slice of a real card, the root port behind which the guest will find it."""
        from vnpu.render import facts, xml

        with domains.explained("read the domain"):
            root = xml.parse(self._domain.XMLDesc(), "domain")
        return {name: facts.port_address(root, member) for name, member in devices.items()}

    def set_up(self, order: Document) -> None:
        request = documents.encode({"version": vm_files.GUEST_PROTOCOL, **order})
        self._succeeded(self.run(["sh", "-c", _BOOTSTRAP], request, _SET_UP_TIMEOUT))

    def _succeeded(self, finished: Finished) -> Finished:
        if finished.status != 0:
            reason = tools.last_lines(_printable(finished.stderr[-2000:])).removeprefix("error: ")
            raise error_for(finished.status, f"In the VM '{self.name}': {reason}")
        return finished

    def _ask(self, command: str, arguments: Document | None = None) -> Document:
        import libvirt_qemu

        request = json.dumps({"execute": command, "arguments": arguments or {}})
        try:
            reply = libvirt_qemu.qemuAgentCommand(self._domain, request, _REPLY_TIMEOUT, 0)
        except domains.bindings().libvirtError as error:
            reason = _printable(str(error).encode()[:500])
            raise NotReady(f"The guest agent of '{self.name}' failed: {reason}. Is the VM up?") from error
        return field(documents.decode(reply.encode()), "return", dict)


def set_up(args: Args) -> None:
    """A VM that is off is set up when `vnpu start` starts it."""
    if args["order"] is not None:
        guest = Guest(args["uri"], args["uuid"])
        if guest.running:
            guest.wait_for_boot(Path(args["folder"], vm_files.CONSOLE_LOG))
            guest.set_up(args["order"] | {"ports": guest.ports_of(args["order"]["real"])})


def _output(state: Document, key: str) -> bytes:
    try:
        return base64.b64decode(field(state, key, str)) if key in state else b""
    except (binascii.Error, ValueError) as error:
        raise ProtocolError("The guest agent sent output that is not base64.") from error


def _printable(data: bytes) -> str:
    """A guest's words, without the control codes that could drive the host's terminal."""
    return "".join(c for c in data.decode(errors="replace") if c.isprintable() or c == "\n")
