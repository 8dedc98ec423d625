"""Servers: VMs made from a flavor and an image."""

import functools
import logging
from collections.abc import Collection
from dataclasses import replace

from vnpu import planner
from vnpu.libvirt import domains
from vnpu.manager import catalog, lifecycle, vm_reports
from vnpu.manager.core import Manager
from vnpu.planner.ownership import vm_of
from vnpu.types.catalog import DiskImage, Flavor, Keypair
from vnpu.types.errors import BadInput
from vnpu.types.frozen import frozen
from vnpu.types.host import Host
from vnpu.types.plan import Plan, Resource, State
from vnpu.types.records import Vm, key_of, missing
from vnpu.types.spec import CloudInit, Network, ServerOrigin, Spec, VmSpec
from vnpu.types.storage import STORAGE
from vnpu.types.units import format_size, parse_name

log = logging.getLogger(__name__)
# OpenStack's words for the ledger's states, and for libvirt's.
_UNSETTLED = {State.CREATING: "BUILD", State.MARKED: "DELETING", State.DELETING: "DELETING", State.QUARANTINED: "ERROR"}
_STATUSES = {"shut off": "SHUTOFF", "paused": "PAUSED", "pmsuspended": "SUSPENDED", "crashed": "ERROR"}


@frozen
class ServerOrder:
    """It travels between hosts, so a field may be added only with a default."""

    names: tuple[str, ...]
    flavor: Flavor
    image: str
    keypair: Keypair | None = None
    user_data: str = ""  # In base64.
    networks: tuple[Network, ...] = ()
    wait: bool = False


@frozen
class ServerReport:
    """Its fields are public."""

    name: str
    uuid: str
    status: str
    problem: str | None
    flavor: str
    image: str
    key_name: str | None
    vcpus: int | None
    memory: int | None
    disk: int | None
    slices: tuple[str, ...]
    networks: list[str]
    addresses: list[str]
    host: str | None = None


def numbered(name: str, count: int) -> tuple[str, ...]:
    return (name,) if count == 1 else tuple(parse_name(f"{name}-{number}") for number in range(1, count + 1))


def create(manager: Manager, order: ServerOrder) -> Plan:
    image, keypair = manager.record(DiskImage, order.image), order.keypair
    _check_disk(order.flavor, image)
    like = VmSpec(
        "",
        image=image.path,
        kernel=image.kernel,
        initrd=image.initrd,
        cmdline=image.cmdline,
        firmware=image.firmware,
        disk=order.flavor.disk or None,
        networks=order.networks,
        cloud_init=CloudInit(order.user_data, (keypair.public_key,) if keypair else ()),
        server=ServerOrigin(order.flavor.name, image.name, keypair.name if keypair else None),
        **catalog.vm_fields(order.flavor),
    )
    spec = Spec(vms=tuple(replace(like, name=name) for name in order.names))
    return manager.apply(spec, only_new=True, wait=order.wait)


def resize(manager: Manager, name: str, flavor: Flavor, wait: bool) -> Plan:
    """A running server is shut down only once the change is known to fit, and is started again whatever happens."""
    vm, _ = _find(manager, name)
    decide = functools.partial(_plan_resize, name=name, flavor=flavor)
    _check_disk(flavor, manager.record(DiskImage, _origin(vm).image))
    look = functools.partial(manager.with_emulators, vms=[vm.spec])
    host = look(manager.observe(ask_libvirt=True))
    was_running = domains.named(manager.uri, vm.uuid).running
    plan = decide(_with_stopped(host, vm))
    if manager.dry_run or not plan.changes:
        return plan
    if was_running:
        log.info("VM '%s': shutting down", name)
        lifecycle.stop_gracefully(manager, name)
    try:
        return manager.change(decide, ask_libvirt=True, wait=False, look=look)
    finally:
        if was_running:
            lifecycle.start_vm(manager, name, wait)


def delete(manager: Manager, names: Collection[str]) -> Plan:
    """As in OpenStack, a server's root disk is a part of it."""
    return manager.delete([_find(manager, name)[1].key for name in names], discard=STORAGE)


def _servers(manager: Manager) -> dict[str, tuple[Vm, Resource]]:
    """With those of which only the disk is left."""
    found = ((vm_of(resource), resource) for resource in manager.ledger.resources().values())
    by_age = reversed([(vm, resource) for vm, resource in found if vm and vm.spec.server])
    return dict(sorted({vm.name: (vm, resource) for vm, resource in by_age}.items()))


def _find(manager: Manager, name: str) -> tuple[Vm, Resource]:
    if name not in (servers := _servers(manager)):
        raise missing(key_of("server", name))
    return servers[name]


def reports(manager: Manager) -> list[ServerReport]:
    servers = _servers(manager).values()
    states = {domain.uuid: domain.state for uri in {vm.uri for vm, _ in servers} for domain in domains.list_all(uri)}
    return [_report(vm, resource, states.get(vm.uuid)) for vm, resource in servers]


def _report(vm: Vm, resource: Resource, state: str | None) -> ServerReport:
    origin = _origin(vm)
    status = _UNSETTLED.get(resource.state) or (_STATUSES.get(state, "ACTIVE") if state else "ERROR")
    lost = "Its domain was removed. Only its disk is left." if status == "ERROR" and state is None else None
    spec, problem = vm.spec, resource.problem or lost
    addresses = domains.addresses(vm.uri, vm.uuid) if status == "ACTIVE" and spec.networks else []
    made_of = origin.flavor, origin.image, origin.keypair, spec.vcpus, spec.memory, spec.disk
    networks = [network.name for network in spec.networks]
    return ServerReport(
        vm.name, vm.uuid, status, problem, *made_of, vm_reports.slices_of(resource), networks, addresses
    )


def _origin(vm: Vm) -> ServerOrigin:
    assert vm.spec.server is not None
    return vm.spec.server


def _check_disk(flavor: Flavor, image: DiskImage) -> None:
    if 0 < flavor.disk < image.size:
        raise BadInput(
            f"The flavor '{flavor.name}' has a disk of {format_size(flavor.disk)}, and the image '{image.name}' needs "
            f"{format_size(image.size)}. Choose a flavor with a larger disk."
        )


def _plan_resize(host: Host, name: str, flavor: Flavor) -> Plan:
    resource = host.resources.get(key_of("vm", name))
    if resource is None or not isinstance(resource.record, Vm):
        raise missing(key_of("server", name))
    old, origin = resource.record.spec, replace(_origin(resource.record), flavor=flavor.name)
    spec = replace(old, max_vcpus=None, current_memory=None, iommu=True, disk=flavor.disk or old.disk, server=origin)
    return planner.plan_remake(host, replace(spec, **catalog.vm_fields(flavor)))


def _with_stopped(host: Host, vm: Vm) -> Host:
    found = [
        replace(domain, state="shut off", live_xml=None, facts=domain.facts[:1]) if domain.uuid == vm.uuid else domain
        for domain in host.hypervisor.domains
    ]
    return replace(host, hypervisor=replace(host.hypervisor, domains=tuple(found)))
