"""Moving a VM to another host, so that it ends on exactly one whatever is killed or cut.

1. The destination claims slices and pins, and defines the VM.
2. Its files are copied. If it runs, libvirt migrates it, and leaves it paused there.
3. The source stores that the move is committed.
4. The destination lets it run, and the source lets go of it.

`settle` finishes a move from the stored journey alone: forward after 3, and backward before.
"""

import contextlib
import logging
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from vnpu.fleet import calls, remote
from vnpu.fleet.calls import Answer, Call
from vnpu.fleet.publish import keep_published
from vnpu.libvirt import domains, migration, parked
from vnpu.linux import kernel, signals, tools
from vnpu.manager import departure, journeys, lifecycle, parking, waking
from vnpu.manager.core import Manager
from vnpu.types.domain import Domain
from vnpu.types.errors import BadInput, NotFound, NotReady, VnpuError, error_for
from vnpu.types.journeys import Journey, Welcome

log = logging.getLogger(__name__)
Way = Literal["live", "stopped"]
_TUNNEL_TIMEOUT = 60


def migrate(manager: Manager, name: str, destination: str, way: Way | None, copy_storage: bool) -> None:
    """A running VM needs a `way`. To move stopped, it is shut down, and started there."""
    domains.check_local(manager.uri)
    remote.Address.of(destination)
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
    with waking.moving_lock(manager.layout, vm):
        journeys.store(manager.layout, journey)
        try:
            _travel(manager, domain, journey)
        finally:
            with signals.deferred():
                problem = _settle(manager, vm.uuid)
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


def settle_all(manager: Manager) -> None:
    """The moves whose command has died, or had lost the other host."""
    for uuid in () if manager.dry_run else journeys.unsettled(manager.layout):
        if (journey := journeys.find(manager.layout, uuid)) and journey.destination:
            with contextlib.suppress(waking.Held), waking.moving_lock(manager.layout, journey.traveller.vm):
                _settle(manager, uuid)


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
        lifecycle.stop_gracefully(manager, domain.name)
    log.info("VM '%s': copying its files", domain.name)
    _copy(destination, departure.luggage(manager, traveller))
    if traveller.sockets is None:
        if domains.is_active(manager.uri, domain.uuid):
            raise VnpuError(f"The VM '{domain.name}' was started while its disk was being copied. Try again.")
        journeys.store(manager.layout, replace(journey, is_committed=True))
        return
    _ask(journey, "prepare")
    with (
        _tunnel(manager, destination, traveller.sockets, welcome),
        parking.vnpus_unplugged(manager, domain, "migrated", with_detours=True),
    ):
        log.info("VM '%s': migrating", domain.name)
        arrived = migration.migrate(step, welcome.config, traveller.sockets, traveller.is_copied)
        journeys.store(manager.layout, replace(journey, is_committed=True))
        if journey.was_running:
            with contextlib.suppress(VnpuError), domains.explained("resume it"):  # Settling does it too, but later.
                arrived.resume()


def _settle(manager: Manager, uuid: str) -> VnpuError | None:
    """Returns why it is left for later."""
    journey = journeys.find(manager.layout, uuid)
    if journey is None:
        return None
    traveller = journey.traveller
    try:
        if not journey.is_committed and traveller.is_live:
            journey = _decided(manager, journey)
        if journey.is_committed:
            try:
                _ask(journey, "commit")
            finally:
                departure.let_go(manager, traveller)
        else:
            _stay(manager, journey)
    except VnpuError as error:
        state = "has moved" if journey.is_committed else "stays here"
        problem = NotReady(
            f"The VM '{traveller.vm.name}' {state}, and the next vnpu command here will finish that. {error}"
        )
        log.warning("%s", problem)
        return problem
    for leftover in filter(None, (traveller.sockets, traveller.probe and traveller.probe.parent)):
        shutil.rmtree(leftover, ignore_errors=True)
    journeys.file_of(manager.layout, uuid).unlink()
    keep_published(manager)
    return None


def _decided(manager: Manager, journey: Journey) -> Journey:
    """libvirt may have finished just as the command died. Then only the destination has the guest's memory."""
    uuid = journey.traveller.vm.uuid
    with contextlib.suppress(VnpuError), domains.using(manager.uri, uuid, "stop migrating") as handle:
        handle.abortJob()
    if not domains.is_active(manager.uri, uuid) and _ask(journey, "look").is_active:
        journeys.store(manager.layout, journey := replace(journey, is_committed=True))
    return journey


def _stay(manager: Manager, journey: Journey) -> None:
    """It runs here again without waiting for the other host, where it never runs unless it is told to."""
    uuid = journey.traveller.vm.uuid
    if journey.was_running:
        if domains.named(manager.uri, uuid).state == "paused":
            lifecycle.set_paused(manager, uuid, False, is_moving=True)
        lifecycle.start_vm(manager, uuid, is_moving=True)
    # So that no later look at the other host can turn this round.
    decided = replace(journey, was_running=False, traveller=replace(journey.traveller, is_live=False))
    journeys.store(manager.layout, decided)
    _ask(journey, "abort")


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


def _copy(destination: str, paths: list[Path]) -> None:
    """By tar, which keeps holes and owners. A file that both hosts share is left alone, since it is as new."""
    if not paths:
        return
    pack = [
        tools.require("tar"),
        "--create",
        "--sparse",
        "--format=posix",
        "--directory=/",
        "--",
        *(str(path)[1:] for path in paths),
    ]
    unpack = "tar --extract --keep-newer-files --warning=none --directory=/ && sync"
    with subprocess.Popen(pack, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tar:
        assert tar.stdout and tar.stderr
        sent = subprocess.run([*remote.ssh_command(destination)[0], unpack], stdin=tar.stdout, capture_output=True)
        tar.stdout.close()
        said = (sent.stderr + tar.stderr.read()).decode(errors="replace")
    if sent.returncode or tar.returncode:
        raise NotReady(f"Its files could not be copied to {destination}: {tools.last_lines(said, 2)}")


@contextlib.contextmanager
def _tunnel(manager: Manager, destination: str, folder: Path, welcome: Welcome) -> Iterator[None]:
    """It ends when its input does, and so with this command, however that ends."""
    folder.mkdir(0o710)
    os.chown(folder, -1, domains.observe(manager.uri).qemu_user[1])  # QEMU connects to that of the disks.
    ends = {migration.LIBVIRT: welcome.libvirt_socket} | {
        name: str(folder / name) for name in (migration.MEMORY, migration.DISKS)
    }
    forwards = [f"-L{folder / name}:{there}" for name, there in ends.items()]
    options = ["-oStreamLocalBindMask=0111", "-oExitOnForwardFailure=yes", "-oControlPath=none", *forwards]
    command = [*remote.ssh_command(destination, options)[0], "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as ssh:
        try:
            if not kernel.wait_until(lambda: all((folder / name).exists() for name in ends), _TUNNEL_TIMEOUT):
                raise NotReady(
                    f"SSH does not forward sockets to {destination}. Allow that with AllowStreamLocalForwarding."
                )
            (folder / migration.LIBVIRT).chmod(0o600)
            yield
        finally:
            ssh.terminate()
