"""Taking a slice from its programs for a while, without their seeing an error.

QEMU can neither save nor migrate a VM that has a vNPU. So the guest's programs pause, and the devices are unplugged.
Once they are plugged in anew, on this host or another, the guest's agents carry on by themselves. A migration takes
long, so meanwhile they use a detour.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from vnpu import planner
from vnpu.drivers.served import PAUSE_TIMEOUT
from vnpu.libvirt import domains, emulators, migration, parked
from vnpu.libvirt.domxml import xml
from vnpu.libvirt.guest_agent import Guest
from vnpu.linux import signals
from vnpu.manager import journeys, lifecycle, reports, waking
from vnpu.manager.core import Manager
from vnpu.types.domain import Domain
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.plan import Plan
from vnpu.types.records import Slice, Vm, is_vm, name_of

log = logging.getLogger(__name__)


def move_slice(manager: Manager, name: str, card: str) -> Plan:
    granted = manager.record(Slice, name)
    vm = manager.record(Vm, name_of(granted.owner or "")) if is_vm(granted.owner) else None
    with contextlib.ExitStack() as cleanup:
        if vm and not manager.dry_run and granted.card != card and domains.is_active(vm.uri, vm.uuid):
            # Any refusal comes before the guest pauses.
            journeys.check_untouched(manager.layout, planner.plan_move(manager.observe(ask_libvirt=True), name, card))
            cleanup.enter_context(waking.parking_lock(manager.layout, vm))
            _pause_programs(manager, vm, [name])
            cleanup.callback(parked.resume_programs, vm.uri, vm.uuid, [name])
        return manager.change(
            lambda host: planner.plan_move(host, name, card), ask_libvirt=None if vm is None else True
        )


def check_can_park(manager: Manager, domain: Domain, to_be: str) -> list[str]:
    """Returns the names of its vNPUs."""
    resource = lifecycle.resource_of(manager, domain)
    if resource is None:
        return []
    step = parked.edit_step(resource)
    for device in migration.unsaveable(step):
        fix = "It can move only stopped: use --stop." if to_be == "migrated" else "Shut it down, or detach the slice."
        raise VnpuError(
            f"The VM '{domain.name}' cannot be {to_be} while it runs: the driver of its slice '{device.slice}' "
            f"cannot save the device's state. {fix}"
        )
    names = [device.slice for device in parked.vnpus_of(step)]
    if names and domain.state != "running":
        raise VnpuError(f"The VM '{domain.name}' is {domain.state}, so it cannot let go of its vNPUs. Resume it first.")
    return names


def check_can_stream(manager: Manager, domain: Domain, to_be: str) -> None:
    """QEMU 11 has dropped an argument of its `migrate`, which an older libvirt always gives."""
    with domains.using(manager.uri, domain.uuid, "read") as handle:
        emulator = xml.parse(handle.XMLDesc(), "domain").findtext("devices/emulator") or ""
    if (domains.observe(manager.uri).version or ()) < (11, 4) and emulators.probe(emulator).version >= (11,):
        raise VnpuError(
            f"The VM '{domain.name}' cannot be {to_be} while it runs: with QEMU 11 or later, that takes libvirt 11.4. "
            "Upgrade libvirt, or give the VM an older `emulator` and `transport: ivshmem`."
        )


@contextlib.contextmanager
def vnpus_unplugged(manager: Manager, domain: Domain, to_be: str, with_detours: bool = False) -> Iterator[None]:
    """They are plugged in after the block, if the VM then runs here."""
    resource, names = lifecycle.resource_of(manager, domain), check_can_park(manager, domain, to_be)
    if not resource or not names or manager.dry_run:
        yield
        return
    vm = manager.record(Vm, resource.record.name)
    try:
        with waking.parking_lock(manager.layout, vm):
            try:
                parked.begin(parked.edit_step(resource), with_detours)
            except VnpuError as error:
                log.warning("The programs in the VM '%s' will wait until it has been %s. %s", vm.name, to_be, error)
            _pause_programs(manager, vm, names, *["--detour"] * with_detours)
            log.info("VM '%s': unplugging its vNPUs", vm.name)
            parked.park(parked.edit_step(resource))
            yield
    finally:
        with signals.deferred():
            waking.wake_parked(manager.layout, manager.ledger.resources().values())


def _pause_programs(manager: Manager, vm: Vm, names: Sequence[str], *options: str) -> None:
    """Those on these slices."""
    try:
        log.info("VM '%s': pausing its programs", vm.name)
        Guest(vm.uri, vm.uuid).vnpu("agent-pause", f"--timeout={PAUSE_TIMEOUT}", *options, *names)
    except VnpuError as error:
        if any(reports.slice(manager, name).state == "in-use" for name in names):
            raise NotReady(
                f"The programs in the VM '{vm.name}' cannot be paused. {error} If its vnpu is older than the host's, "
                "restart the VM once. Or end those programs first."
            ) from None
