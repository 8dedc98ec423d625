"""Starting and stopping VMs, containers and programs. The ledger holds none of this state."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path

from vnpu.allocation.inventory import Inventory
from vnpu.containers import podman
from vnpu.libvirt import domains
from vnpu.libvirt.booting import SetUpGuest
from vnpu.libvirt.guest_agent import Guest
from vnpu.linux import files, kernel
from vnpu.manager import journeys, vm_storage, waking, workloads
from vnpu.manager.core import Manager
from vnpu.types.domain import Domain
from vnpu.types.errors import BadInput, NotFound, NotReady, VnpuError
from vnpu.types.plan import Plan, Resource, Step
from vnpu.types.records import Card, Container, Slice, Storage, Vm, describe, key_of
from vnpu.types.storage import Discard
from vnpu.wire import sockets
from vnpu.wire.window import Identity

log = logging.getLogger(__name__)
_SHUTDOWN_TIMEOUT = 300
_REBOOT_TIMEOUT = 900  # Without KVM, a guest that has run for long can take five minutes to unpack its kernel again.


def start_vm(manager: Manager, name: str, wait: bool = True, is_moving: bool = False) -> bool:
    """Start any domain. If vnpu made it, also wait for its guest and set that up.

    False if it runs already, which is no error, so that `start` can follow an `apply`.
    """
    domains.check_local(manager.uri)
    domain = domains.named(manager.uri, name)
    if domain.state == "running":
        return False
    if domain.running:
        raise VnpuError(f"The VM '{domain.name}' is {domain.state}. See `vnpu resume`, or `vnpu destroy` it first.")
    if not is_moving:
        journeys.check_at_home(manager.layout, domain.uuid)
    _check_can_start(manager, domain)
    if manager.dry_run:
        return True
    restore_slices(manager, domain.uuid)
    domains.start(manager.uri, domain.uuid)
    waking.wake_parked(manager.layout, manager.ledger.resources().values())
    for step in _set_up_steps(manager, domain) if wait else ():
        manager.journal.do(key_of("vm", domain.name), step)
    return True


def restore_slices(manager: Manager, uuid: str) -> None:
    manager.restore([key_of("vm", vm.name) for vm in manager.records(Vm) if vm.uuid == uuid], strict=True)


def reboot_vm(manager: Manager, name: str) -> None:
    """If it has containers, also wait for its guest, since they do not start by themselves."""
    domain = running(manager, name)
    if manager.dry_run:
        return
    steps = _set_up_steps(manager, domain, with_containers=True)
    before = Guest(manager.uri, domain.uuid).boot_id() if steps else None
    with domains.using(manager.uri, domain.uuid, "reboot") as handle:
        handle.reboot()

    def is_back() -> bool:
        with contextlib.suppress(VnpuError):
            # A question asked while the guest goes down is never answered, so none is given long.
            return Guest(manager.uri, domain.uuid, timeout=8).boot_id() not in (before, b"")
        return False

    for step in steps:
        log.info("VM '%s': rebooting", domain.name)
        if not kernel.wait_until(is_back, _REBOOT_TIMEOUT, pause=2):
            raise NotReady(f"The VM '{name}' is not back after {_REBOOT_TIMEOUT} s. See `vnpu console-log {name}`.")
        manager.journal.do(key_of("vm", domain.name), step)


def stop_gracefully(manager: Manager, name: str) -> None:
    shut_down_vm(manager, name)
    if not kernel.wait_until(lambda: not domains.named(manager.uri, name).running, _SHUTDOWN_TIMEOUT, pause=1):
        raise NotReady(f"The VM '{name}' has not shut down in {_SHUTDOWN_TIMEOUT} s. Stop it yourself, and try again.")


def set_autostart(manager: Manager, name: str, enabled: bool) -> bool:
    """False if it was so already."""
    domains.check_local(manager.uri)
    domain = domains.named(manager.uri, name)
    with domains.using(manager.uri, domain.uuid, "set the autostart of") as handle:
        if (changes := bool(handle.autostart()) != enabled) and not manager.dry_run:
            handle.setAutostart(enabled)
    if enabled and _set_up_steps(manager, domain, with_containers=True):
        log.warning("libvirt will start '%s', but not its containers. Apply its spec to start those.", domain.name)
    return changes


def undefine_vm(manager: Manager, name: str, discard: Discard) -> Plan:
    """Once the domain is gone, its name still stands for the storage that it left."""
    domains.check_local(manager.uri)
    try:
        domain = domains.named(manager.uri, name)
    except NotFound:
        storage = key_of("storage", key_of("vm", name))
        if not (discard.remove_all_storage and storage in manager.ledger.resources()):
            raise
        return manager.delete([storage])
    if domain.running:
        raise VnpuError(f"The VM '{domain.name}' is {domain.state}, and would keep using its slices. Stop it first.")
    made = [key_of("vm", vm.name) for vm in manager.records(Vm) if vm.uuid == domain.uuid and not vm.spec.existing]
    if made:
        return manager.delete(made, discard=discard)
    kept = [
        key_of("storage", kept.name) for kept in manager.records(Storage) if kept.vm and kept.vm.uuid == domain.uuid
    ]
    if discard.remove_all_storage and not kept:
        raise BadInput(f"vnpu did not create the disks of '{domain.name}', and leaves them alone. Use virsh for that.")
    if manager.dry_run:
        return Plan()
    domains.undefine(manager.uri, domain.uuid, discard)
    manager.recover()
    return manager.delete(kept) if discard.remove_all_storage else Plan()


def _check_can_start(manager: Manager, domain: Domain) -> None:
    from vnpu.planner import audit

    host = manager.observe(ask_libvirt=True)
    for finding in audit.stale_slices(Inventory(host), host.hypervisor.domain(domain.uuid) or domain):
        raise VnpuError(f"The VM '{domain.name}' is not started. {finding.problem} {finding.fix}")
    if (resource := resource_of(manager, domain)) and (trouble := vm_storage.base_trouble(resource)):
        raise NotReady(f"The VM '{domain.name}' is not started. {trouble}")


def resource_of(manager: Manager, domain: Domain) -> Resource | None:
    """By its UUID, since a domain can be renamed."""
    resources = manager.ledger.resources().values()
    return next((own for own in resources if isinstance(own.record, Vm) and own.record.uuid == domain.uuid), None)


def _set_up_steps(manager: Manager, domain: Domain, with_containers: bool = False) -> list[Step]:
    resource = resource_of(manager, domain)
    step = resource and resource.step(SetUpGuest)
    return [step] if step and step.order and (step.order.spec.containers or not with_containers) else []


def shut_down_vm(manager: Manager, name: str) -> None:
    domain = running(manager, name)
    if not manager.dry_run:
        with domains.using(manager.uri, domain.uuid, "shut down") as handle:
            handle.shutdown()


def destroy_vm(manager: Manager, name: str) -> None:
    domain = running(manager, name)
    if not manager.dry_run:
        domains.stop(manager.uri, domain.uuid)


def rename_vm(manager: Manager, name: str, new_name: str) -> None:
    from vnpu.libvirt import storage
    from vnpu.planner import vm_changes

    domains.check_local(manager.uri)
    domain, resources = domains.named(manager.uri, name), manager.ledger.resources()
    if domain.running:
        raise VnpuError(f"The VM '{domain.name}' is {domain.state}. Shut it down first.")
    for key in (key_of("vm", new_name), key_of("storage", key_of("vm", new_name))):
        if key in resources:
            raise BadInput(f"The {describe(key)} exists already. Choose another name.")
    if manager.dry_run:
        return
    storage.rename(manager.uri, domain.uuid, new_name)
    for vm in (vm for vm in manager.records(Vm) if vm.uuid == domain.uuid):
        try:
            follow = functools.partial(vm_changes.follow_rename, old=vm, name=new_name)
            manager.change(follow, ask_libvirt=True, look=lambda host: manager.with_emulators(host, [vm.spec]))  # noqa: B023
        except BaseException:
            storage.rename(manager.uri, domain.uuid, domain.name)
            raise


def reset_vm(manager: Manager, name: str) -> None:
    domain = running(manager, name)
    if not manager.dry_run:
        with domains.using(manager.uri, domain.uuid, "reset") as handle:
            handle.reset()
        for step in _set_up_steps(manager, domain, with_containers=True):
            manager.journal.do(key_of("vm", domain.name), step)


def set_paused(manager: Manager, name: str, is_paused: bool, is_moving: bool = False) -> bool:
    """False if it was so already."""
    domain = running(manager, name)
    if not is_moving:
        journeys.check_at_home(manager.layout, domain.uuid)
    if (changes := (domain.state == "paused") != is_paused) and not manager.dry_run:
        with domains.using(manager.uri, domain.uuid, "suspend" if is_paused else "resume") as handle:
            handle.suspend() if is_paused else handle.resume()
    return changes


def start_container(manager: Manager, name: str) -> None:
    manager.restore([key_of("container", name)], strict=True)
    podman.start(manager.record(Container, name).podman_name)


def guest_of(manager: Manager, name: str, timeout: float | None = None) -> Guest:
    return Guest(manager.uri, running(manager, name).uuid, timeout)


def locate_container(manager: Manager, name: str, vm_name: str | None) -> Container | Guest:
    """This machine's container of that name, or else the guest that has one."""
    if vm_name is not None:
        return guest_of(manager, vm_name)
    for container in manager.records(Container):
        if container.name == name:
            return container
    homes = [vm.name for vm in manager.records(Vm) if any(inner.name == name for inner in vm.spec.containers)]
    if not homes:
        raise NotFound(f"There is no container '{name}'. See `vnpu container-list`, or name its VM with --vm.")
    if len(homes) > 1:
        raise BadInput(f"The VMs {', '.join(homes)} each have a container '{name}'. Choose one with --vm.")
    return guest_of(manager, homes[0])


def serve_slice(manager: Manager, name: str, path: Path, transport: str, on_ready: Callable[[], None]) -> None:
    """Be the port of a slice that no VM has. The lock on its folder keeps a second one from taking its leases."""
    from vnpu.card.port import Port
    from vnpu.card.port.card_client import CardClient

    domains.check_local(manager.uri)
    granted, layout, host = manager.record(Slice, name), manager.layout, manager.observe(ask_libvirt=False)
    workloads.folder_of(manager, name)
    if granted.attachment.kind != "socket":
        raise BadInput(
            f"The slice '{name}' is of a real device, which a shim shares. Give it to a program or a container."
        )
    if not any(card.name == granted.card for card in manager.records(Card)):
        raise BadInput(f"The slice '{name}' is cut from a guest's vNPU, which cannot be handed on. Use a container.")
    if os.path.lexists(path):
        raise BadInput(f"{path} exists already. Remove it, or name another.")
    with contextlib.ExitStack() as cleanup:
        refusal = VnpuError(f"The slice '{name}' is being served already. End that `slice-serve` first.")
        cleanup.enter_context(files.locked(layout.slices / name, refusal))
        listener = cleanup.enter_context(sockets.listen(path, 0o600))
        cleanup.callback(path.unlink, missing_ok=True)
        client = CardClient(name, layout.card_folder(granted.card), layout.slices)
        served = Port({transport: listener}, Identity(name, granted.grant.memory), client, host.settings.pci_id)
        cleanup.callback(served.disconnect)
        on_ready()
        while True:
            served.step()


def running(manager: Manager, name: str) -> Domain:
    domains.check_local(manager.uri)
    domain = domains.named(manager.uri, name)
    if not domain.running:
        raise VnpuError(f"The VM '{domain.name}' is {domain.state}. Start it with `vnpu start {domain.name}`.")
    return domain
