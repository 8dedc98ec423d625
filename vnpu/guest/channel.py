"""As much of qemu-guest-agent's protocol as vnpu's host side uses, for cloud images that come without that agent."""

import base64
import json
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from vnpu.wire.documents import Document

PORT = Path("/dev/virtio-ports/org.qemu.guest_agent.0")
_OTHER_AGENTS = ("/usr/sbin/qemu-ga", "/usr/bin/qemu-ga")
_MOST_OUTPUT = 1 << 20  # libvirt takes replies of 4 MiB at most.
_RESYNC = b"\xff"
_SHUTDOWN = {"powerdown": "-P", "halt": "-H", "reboot": "-r"}
_FAMILIES = {"inet": "ipv4", "inet6": "ipv6"}


class Channel:
    def __init__(self) -> None:
        self._running: dict[int, tuple[subprocess.Popen[bytes], IO[bytes], IO[bytes]]] = {}
        self._handlers: dict[str, Callable[[Document], object]] = {
            "guest-ping": lambda _: {},
            "guest-sync": lambda arguments: arguments["id"],
            "guest-sync-delimited": lambda arguments: arguments["id"],
            "guest-exec": self._exec,
            "guest-exec-status": self._status,
            "guest-network-get-interfaces": _interfaces,
        }

    def answer(self, line: bytes) -> bytes:
        try:
            request = json.loads(line.rpartition(_RESYNC)[2])
            command, arguments = request["execute"], request.get("arguments", {})
            if command == "guest-shutdown":  # It has no reply.
                subprocess.Popen(["shutdown", _SHUTDOWN[arguments.get("mode", "powerdown")], "now"])
                return b""
            if command not in self._handlers:
                return _failure("CommandNotFound", f"Install qemu-guest-agent for {command}.")
            reply: bytes = json.dumps({"return": self._handlers[command](arguments)}).encode() + b"\n"
        except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
            return _failure("GenericError", repr(error))
        return _RESYNC + reply if command == "guest-sync-delimited" else reply

    def _exec(self, arguments: Document) -> Document:
        output, errors = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile() as given:
            given.write(base64.b64decode(arguments.get("input-data", "")))
            given.seek(0)
            command = [arguments["path"], *arguments.get("arg", ())]
            process = subprocess.Popen(command, stdin=given, stdout=output, stderr=errors, start_new_session=True)
        self._running[process.pid] = process, output, errors
        return {"pid": process.pid}

    def _status(self, arguments: Document) -> Document:
        status = self._running[arguments["pid"]][0].poll()
        if status is None:
            return {"exited": False}
        state: dict[str, Any] = {"exited": True} | ({"signal": -status} if status < 0 else {"exitcode": status})
        for name, file in zip(("out", "err"), self._running.pop(arguments["pid"])[1:], strict=True):
            with file:
                data = os.pread(file.fileno(), _MOST_OUTPUT + 1, 0)
            state[f"{name}-data"] = base64.b64encode(data[:_MOST_OUTPUT]).decode()
            state[f"{name}-truncated"] = len(data) > _MOST_OUTPUT
        return state


def _interfaces(_: Document) -> list[Document]:
    """On a bridge, only the guest knows its address."""
    links = json.loads(subprocess.run(["ip", "-json", "address"], stdout=subprocess.PIPE, check=False).stdout)
    return [
        {
            "name": link["ifname"],
            "hardware-address": link.get("address", ""),
            "ip-addresses": [
                {"ip-address-type": _FAMILIES[row["family"]], "ip-address": row["local"], "prefix": row["prefixlen"]}
                for row in link["addr_info"]
                if row["family"] in _FAMILIES
            ],
        }
        for link in links
    ]


def _failure(kind: str, text: str) -> bytes:
    return json.dumps({"error": {"class": kind, "desc": text}}).encode() + b"\n"


def serve() -> None:
    """Until the real agent is installed, which needs the port to itself."""
    channel = Channel()
    while not PORT.exists():
        time.sleep(0.5)  # udev makes the link.
    with PORT.open("r+b", buffering=0) as port:
        pending = b""
        while not any(map(os.path.exists, _OTHER_AGENTS)):
            if not select.select([port], [], [], 2)[0]:
                continue
            data = port.read(1 << 16)
            if not data:
                time.sleep(0.2)  # The host's end is closed.
            *lines, pending = (pending + data).split(b"\n")
            reply = b"".join(channel.answer(line) for line in lines if line.strip())
            while reply:
                reply = reply[port.write(reply) :]
    subprocess.run(["systemctl", "restart", "--no-block", "qemu-guest-agent.service"], check=False)
