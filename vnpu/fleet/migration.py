"""Moving a VM to another host, so that it ends on exactly one whatever is killed or cut.

1. The destination claims slices and pins, and defines the VM.
2. Its files are copied. If it runs, libvirt migrates it, and leaves it paused there.
3. The source stores that the move is committed.
4. The destination lets it run, and the source lets go of it.

`_settle` finishes a move from the stored journey alone: forward after 3, and backward before.
"""

import contextlib
import logging
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from vnpu.fleet import calls, luggage, remote
from vnpu.fleet.calls import Answer, Call
from vnpu.fleet.publish import keep_published
from vnpu.libvirt import domains, migration, parked
from vnpu.linux import signals
from vnpu.manager import departure, journeys, lifecycle, parking, waking
from vnpu.manager.core import Manager
from vnpu.types.domain import Domain
from vnpu.types.errors import BadInput, NotFound, NotReady, VnpuError, error_for
from vnpu.types.journeys import Journey, Traveller, Welcome

log = logging.getLogger(__name__)
Way = Literal["live", "stopped"]
_TRY_EVERY = 30
_TRIES = 720  # An hour at least. After that it is left to `vnpu watch`, or any other command.


def migrate(manager: Manager, name: str, destination: str, way: Way | None, copy_storage: bool) -> None:
    """A running VM needs a `way`. To move stopped, it is shut down, and started there."""
    domains.check_local(manager.uri)
    remote.Address.of(destination)
    settle_all(manager, at_once=destination)
    domain = domains.named(manager.uri, name)
    if domain.running and way is None:
        raise BadInput(f"The VM '{domain.name}' is {domain.state}. Add --live, or --stop to shut it down for the move.")
    traveller = departure.traveller_of(manager, domain, domain.running and way == "live", copy_storage)
    with domains.using(manager.uri, domain.uuid, "read") as handle:
        vm = replace(traveller.vm, spec=replace(traveller.vm.spec, autostart=bool(handle.autostart())))
    journey = Journey(replace(traveller, vm=vm), destination, domain.state == "running")
    _welcome(journey, dry_run=True)  # So that a host which cannot be reached, or says no, leaves nothing to settle.
    if manager.dry_run:
        return
    with _settled_anyhow(manager, traveller), waking.moving_lock(manager.layout, vm):
        journeys.check_at_home(manager.layout, vm.uuid)
        journeys.store(manager.layout, journey)
        try:
            _travel(manager, domain, journey)
        finally:
            with signals.deferred():
                problem = _settle(manager, traveller)
    if problem:
        raise problem


class Drained(NamedTuple):
    name: str
    destination: str | None
    reason: str | None


def to_first(manager: Manager, name: str, destinations: Sequence[str], way: Way | None, copy_storage: bool) -> str:
    """Returns the one that has taken it."""
    errors: list[VnpuError] = []
    for destination in destinations:
        try:
            migrate(manager, name, destination, way, copy_storage)
            return destination
        except VnpuError as error:
            if any(own.is_committed and own.traveller.vm.name == name for own in journeys.unsettled(manager.layout)):
                raise
            errors.append(error)
    if not errors:
        raise NotFound("There is no other host. See `vnpu fleet-list`.")
    raise error_for(errors[-1].exit_status, " ".join(dict.fromkeys(map(str, errors))))


def drain(manager: Manager, destinations: Sequence[str], way: Way, copy_storage: bool) -> list[Drained]:
    def move(name: str) -> Drained:
        try:
            return Drained(name, to_first(manager, name, destinations, way, copy_storage), None)
        except VnpuError as error:
            return Drained(name, None, str(error))

    domains.check_local(manager.uri)
    return [move(domain.name) for domain in domains.list_all(manager.uri)]


def settle_all(manager: Manager, at_once: str | None = None) -> None:
    """The moves whose command has died, or had lost the other host. Such a host is not waited for by every command."""
    for journey in () if manager.dry_run else journeys.unsettled(manager.layout):
        is_due = abs(time.time() - journey.tried_at) > _TRY_EVERY or journey.destination == at_once
        if journey.destination and is_due:
            with contextlib.suppress(waking.Held), contextlib.ExitStack() as lock:
                if not journey.is_given_up:
                    lock.enter_context(waking.moving_lock(manager.layout, journey.traveller.vm))
                _settle(manager, journey.traveller)


@contextlib.contextmanager
def _settled_anyhow(manager: Manager, traveller: Traveller) -> Iterator[None]:
    """A shell outlives this block, however that ends, and runs commands that settle the journey until it is gone."""
    script = f'exec 3<&0; (cat <&3; for _ in $(seq {_TRIES}); do [ -e "$0" ] || exit; "$@"; sleep 5; done) &'
    vnpu = [sys.executable, "-m", "vnpu", "--state-dir", str(manager.layout.state), *manager.options, "list"]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    command = ["sh", "-c", script, str(journeys.file_of(manager.layout, traveller)), *vnpu]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd="/", **quiet):
        yield


def _travel(manager: Manager, domain: Domain, journey: Journey) -> None:
    traveller, destination = journey.traveller, journey.destination or ""
    resource = lifecycle.resource_of(manager, domain)
    assert resource is not None
    log.info("VM '%s': claiming its place", domain.name)
    welcome, step = _welcome(journey, dry_run=False), parked.edit_step(resource)
    if traveller.is_live:
        migration.check_shape(step, welcome.config)
    elif domain.running:
        log.info("VM '%s': shutting it down", domain.name)
        journeys.store(manager.layout, replace(journey, is_stopping=True))
        try:
            lifecycle.stop_gracefully(manager, domain.name)
        except VnpuError:
            journeys.store(manager.layout, journey)
            raise
    log.info("VM '%s': copying its files", domain.name)
    luggage.copy(destination, departure.luggage(manager, traveller))
    if traveller.sockets is None:
        if domains.is_active(manager.uri, domain.uuid):
            raise VnpuError(f"The VM '{domain.name}' was started while its disk was being copied. Try again.")
        journeys.store(manager.layout, replace(journey, is_committed=True))
        return
    _ask(journey, "prepare")
    with (
        luggage.tunnel(step, destination, traveller.sockets, welcome),
        parking.vnpus_unplugged(manager, domain, "migrated", with_detours=True),
    ):
        log.info("VM '%s': migrating", domain.name)
        arrived = migration.migrate(step, welcome.config, traveller.sockets, traveller.is_copied)
        journeys.store(manager.layout, replace(journey, is_committed=True))
        if journey.was_running:
            with contextlib.suppress(VnpuError), domains.explained("resume it"):  # Settling does it too, but later.
                arrived.resume()


def _settle(manager: Manager, traveller: Traveller) -> VnpuError | None:
    """Returns why it is left for later."""
    if (journey := journeys.of(manager.layout, traveller)) is None:
        return None
    try:
        if not journey.is_committed and not journey.is_given_up:
            journey = _decided(manager, journey)
        if journey.is_committed:
            try:
                _ask(journey, "commit")
            finally:
                departure.let_go(manager, traveller)
        else:
            _ask(journey, "abort")
    except VnpuError as error:
        journeys.store(manager.layout, replace(journey, tried_at=time.time()))
        state = "has moved" if journey.is_committed else "stays here"
        problem = NotReady(
            f"The VM '{traveller.vm.name}' {state}, and vnpu will go on trying to finish that. {error} "
            f"If that host is gone for good, delete {journeys.file_of(manager.layout, traveller)}."
        )
        log.warning("%s", problem)
        return problem
    for leftover in filter(None, (traveller.sockets, traveller.probe and traveller.probe.parent)):
        shutil.rmtree(leftover, ignore_errors=True)
    journeys.file_of(manager.layout, traveller).unlink(missing_ok=True)
    keep_published(manager)
    return None


def _decided(manager: Manager, journey: Journey) -> Journey:
    """A VM that stays runs here again at once, since on the other host it never runs unless it is told to."""
    uuid, is_live = journey.traveller.vm.uuid, journey.traveller.is_live
    if is_live:
        migration.stop(manager.uri, uuid)
    # libvirt may have finished just as the command died. Then only the destination has the guest's memory.
    if is_live and not domains.is_active(manager.uri, uuid) and _ask(journey, "look").has_arrived:
        journeys.store(manager.layout, journey := replace(journey, is_committed=True))
        return journey
    try:
        if journey.is_stopping and domains.is_active(manager.uri, uuid):
            lifecycle.stop_gracefully(manager, uuid)
        if journey.was_running and domains.named(manager.uri, uuid).state == "paused":
            lifecycle.set_paused(manager, uuid, False, is_moving=True)
        elif journey.was_running:
            lifecycle.start_vm(manager, uuid, is_moving=True)
        migration.let_qemu_use(departure.edit_step(manager, journey.traveller), None)
    except VnpuError as error:
        log.warning("The VM '%s' stays here, and does not run: %s", journey.traveller.vm.name, error)
    journeys.store(manager.layout, journey := replace(journey, is_given_up=True))
    waking.wake_parked(manager.layout, manager.ledger.resources().values())
    return journey


def _welcome(journey: Journey, dry_run: bool) -> Welcome:
    probe = journey.traveller.probe
    try:
        if probe is not None:
            probe.parent.mkdir(exist_ok=True)
            probe.touch()
        welcome = _ask(journey, "arrive", dry_run).welcome
    finally:
        if probe is not None:
            shutil.rmtree(probe.parent)
    assert welcome is not None
    return welcome


def _ask(journey: Journey, action: calls.Action, dry_run: bool = False) -> Answer:
    call = Call(action, traveller=journey.traveller, wait=journey.was_running)
    return calls.send(journey.destination or "", call, dry_run, threading.Event())
