"""What one host is asked to do with its servers, here or over SSH.

Over SSH, the answer is a line of JSON for each message, and then one for the result or the error.
Hosts may run different releases, so a field may be added only with a default.
"""

import json
import logging
import threading
from pathlib import Path
from typing import Literal

from vnpu.config.input_file import InputFile
from vnpu.fleet import remote
from vnpu.fleet.publish import keep_published
from vnpu.fleet.remote import Address
from vnpu.fleet.remote_request import CarriedFile, Request
from vnpu.linux import signals, tools
from vnpu.manager import changes, servers, waking
from vnpu.manager.core import Manager
from vnpu.manager.servers import ServerOrder, ServerReport
from vnpu.manager.target import Target
from vnpu.types.catalog import Flavor
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.errors import BadInput, NotReady, VnpuError, error_for
from vnpu.types.frozen import frozen
from vnpu.types.journeys import Traveller, Welcome
from vnpu.types.reports import Change, Outcome

log = logging.getLogger(__name__)
COMMAND = "server-call"
_FILE = "/call.json"
Action = Literal["list", "create", "resize", "delete", "migrate", "arrive", "prepare", "look", "commit", "abort"]


@frozen
class Call:
    action: Action
    names: tuple[str, ...] = ()
    order: ServerOrder | None = None
    flavor: Flavor | None = None
    wait: bool = False  # For its guest. In a commit, that it is to run.
    traveller: Traveller | None = None
    destinations: tuple[str, ...] = ()
    way: Literal["live", "stopped"] | None = None
    copy_storage: bool = False


@frozen
class Answer:
    outcome: Outcome | None = None
    servers: tuple[ServerReport, ...] = ()
    message: str | None = None  # With a `level` it is for the log, and with a `status` it is an error.
    level: int | None = None
    status: int | None = None
    welcome: Welcome | None = None
    has_arrived: bool = False


def carry_out(manager: Manager, call: Call) -> Answer:
    if call.action == "list":
        return Answer(servers=tuple(servers.reports(manager)))
    if call.action == "migrate":
        from vnpu.fleet import migration

        moved = migration.to_first(manager, call.names[0], call.destinations, call.way, call.copy_storage)
        return Answer(Outcome(True, (Change("update", "vm", call.names[0], None, {"host": moved}),)))
    if call.traveller is not None:
        return _receive(manager, call, call.traveller)
    try:
        match call:
            case Call("create", order=ServerOrder() as order):
                plan = servers.create(manager, order)
            case Call("resize", (name,), flavor=Flavor() as flavor):
                plan = servers.resize(manager, name, flavor, call.wait)
            case _:
                plan = servers.delete(manager, call.names if call.action == "delete" else ())
        return Answer(changes.report(plan))
    finally:
        with signals.deferred():
            keep_published(manager)


def _receive(manager: Manager, call: Call, traveller: Traveller) -> Answer:
    from vnpu.libvirt.migration import has_arrived
    from vnpu.manager import arrival

    if call.action == "arrive" and manager.dry_run:
        return Answer(welcome=arrival.welcome(manager, traveller))
    with waking.moving_lock(manager.layout, traveller.vm, wait=True):  # An earlier call may be still undoing its work.
        if call.action == "arrive":
            return Answer(welcome=arrival.welcome(manager, traveller))
        if call.action == "prepare":
            arrival.prepare(manager, traveller)
        elif call.action == "commit":
            with signals.deferred():
                arrival.commit(manager, traveller, call.wait)
                keep_published(manager, arrived=traveller.vm.name)
        elif call.action == "abort":
            arrival.abort(manager, traveller)
        return Answer(has_arrived=has_arrived(manager.uri, traveller.vm.uuid))


def serve(target: Target, file: InputFile, dry_run: bool) -> None:
    """The far end of `send`."""

    def answer(said: Answer) -> bool:
        print(json.dumps(to_plain(said)), flush=True)
        return False

    for handler in logging.getLogger().handlers:  # What is for the terminal goes to the caller's.
        handler.addFilter(lambda record: answer(Answer(message=record.getMessage(), level=record.levelno)))
    try:
        answer(carry_out(target.manager(dry_run), from_plain(Call, json.loads(file.data))))
    except VnpuError as error:
        answer(Answer(message=str(error), status=error.exit_status))


def send(uri: str, call: Call, dry_run: bool, cancelled: threading.Event) -> Answer:
    host, unread, errors, answers = Address.of(uri).host, bytearray(), bytearray(), list[Answer]()

    def take(chunk: bytes) -> None:
        *lines, unread[:] = (unread + chunk).split(b"\n")
        for answer in (from_plain(Answer, json.loads(line)) for line in lines):
            log.log(answer.level, "%s: %s", host, answer.message) if answer.level else answers.append(answer)

    file = CarriedFile.of(_FILE, InputFile(Path(_FILE), json.dumps(to_plain(call)).encode()))
    request = Request(
        (COMMAND, _FILE, *["--dry-run"] * dry_run), (file,), logging.getLogger().isEnabledFor(logging.INFO)
    )
    status = remote.run(uri, request, take, errors.extend, cancelled)
    if not answers:
        said = tools.last_lines(errors.decode(errors="replace"), 1)
        fix = " Upgrade vnpu there." * (status == BadInput.exit_status)
        raise NotReady(f"{host}: vnpu ended with status {status}: {said}{fix}")
    if answers[0].status:
        raise error_for(answers[0].status, f"{host}: {answers[0].message}")
    return answers[0]
