"""One host's servers, here or over SSH. Both take the same errands, and give plain JSON back."""

import json
import logging
import threading
from dataclasses import dataclass
from typing import Any

from vnpu.fleet.publish import keep_published
from vnpu.fleet.remote_request import CarriedFile, Request
from vnpu.fleet.ssh_config import Address
from vnpu.manager import changes, servers
from vnpu.manager.core import Manager
from vnpu.manager.servers import Order
from vnpu.model import signals
from vnpu.model.catalog import Flavor
from vnpu.model.codec import to_plain
from vnpu.model.errors import NotReady, error_for

log = logging.getLogger(__name__)
COMMAND = "fleet-order"
_FILE = "/errand.json"


@dataclass(frozen=True)
class Errand:
    """It travels between hosts, so a field may be added only with a default."""

    action: str  # "list", "create", "resize" or "delete".
    names: tuple[str, ...] = ()
    order: Order | None = None
    flavor: Flavor | None = None
    wait: bool = False


def carry_out(manager: Manager, errand: Errand) -> Any:
    if errand.action == "list":
        return servers.rows(manager)
    try:
        match errand:
            case Errand("create", order=Order() as order):
                return changes.report(servers.create(manager, order))
            case Errand("resize", (name,), flavor=Flavor() as flavor):
                return changes.report(servers.resize(manager, name, flavor, errand.wait))
            case Errand("delete"):
                return changes.report(servers.delete(manager, errand.names))
        raise NotReady(f"This host's vnpu does not know how to '{errand.action}' a server. Upgrade it.")
    finally:
        with signals.deferred():
            keep_published(manager)


def send(uri: str, errand: Errand, dry_run: bool, cancelled: threading.Event) -> Any:
    from vnpu.fleet import remote  # paramiko is slow to import, and one host does without it.

    host, output, messages = Address.of(uri).host, bytearray(), _Messages(Address.of(uri).host)
    file = CarriedFile.of(_FILE, json.dumps(to_plain(errand)).encode())
    request = Request(
        (COMMAND, _FILE, *["--dry-run"] * dry_run), (file,), logging.getLogger().isEnabledFor(logging.INFO)
    )
    status = remote.run(uri, request, output.extend, messages.take, cancelled)
    if status != 0:
        raise error_for(status, f"{host}: {messages.error or f'vnpu ended with status {status}.'}")
    return json.loads(output)


class _Messages:
    """Another host's progress and warnings, line by line, and its error."""

    def __init__(self, host: str) -> None:
        self._host, self._rest, self.error = host, b"", ""

    def take(self, chunk: bytes) -> None:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in (one.decode(errors="replace") for one in lines):
            if self.error or line.startswith("error: "):
                self.error = f"{self.error}\n{line}" if self.error else line.removeprefix("error: ")
            else:
                level = logging.WARNING if line.startswith("warning: ") else logging.INFO
                log.log(level, "%s: %s", self._host, line.removeprefix("warning: "))
