"""VMs and containers as they stand. The fields are public."""

from collections.abc import Collection
from typing import Any

from vnpu.containers import podman
from vnpu.libvirt import domains
from vnpu.libvirt.guest_agent import Guest
from vnpu.manager import guest_reports, lifecycle, reports
from vnpu.manager.core import Manager
from vnpu.manager.guest_reports import GuestReport
from vnpu.types.frozen import frozen
from vnpu.types.plan import Resource
from vnpu.types.records import Container, Vm, key_of, name_of
from vnpu.types.reports import ContainerReport


@frozen
class VmReport:
    name: str
    uuid: str
    state: str
    managed: bool
    slices: tuple[str, ...]


@frozen
class VmDetails(VmReport):
    """With what `virsh dominfo` shows."""

    id: int | None
    vcpus: int
    cpu_seconds: float | None
    max_memory: int
    memory: int
    persistent: bool
    autostart: bool
    managed_save: bool
    addresses: list[str]


def vms(manager: Manager) -> list[VmReport]:
    resources = manager.ledger.resources().values()
    ours = {resource.record.uuid: slices_of(resource) for resource in resources if isinstance(resource.record, Vm)}
    found = domains.list_all(manager.uri)
    return [VmReport(vm.name, vm.uuid, vm.state, vm.uuid in ours, ours.get(vm.uuid, ())) for vm in found]


def slices_of(vm: Resource) -> tuple[str, ...]:
    return tuple(name_of(key) for key in vm.needs if key.startswith("slice/"))


def details(manager: Manager, name: str) -> VmDetails:
    uuid = domains.named(manager.uri, name).uuid
    (vm,), domain = (vm for vm in vms(manager) if vm.uuid == uuid), domains.require(manager.uri, uuid)
    with domains.explained("read the domain"):
        _, most_memory, memory, vcpus, nanoseconds = domain.info()
        number, seconds = (domain.ID(), nanoseconds / 1e9) if domain.isActive() else (None, None)
        flags = bool(domain.isPersistent()), bool(domain.autostart()), bool(domain.hasManagedSaveImage())
    sizes = vcpus, seconds, most_memory << 10, memory << 10
    return VmDetails(
        vm.name, uuid, vm.state, vm.managed, vm.slices, number, *sizes, *flags, domains.addresses(manager.uri, uuid)
    )


@frozen
class DiskReport:
    target: str | None
    device: str | None
    source: str | None


@frozen
class AddressReport:
    name: str
    mac: str | None
    protocol: str
    address: str


def disks(manager: Manager, name: str, inactive: bool) -> list[DiskReport]:
    from vnpu.libvirt.domxml import xml

    def first(disk: xml.Element, tag: str, *names: str) -> str | None:
        return next((value for own in disk.findall(tag) for value in map(own.get, names) if value), None)

    root = xml.parse(domains.xml_of(manager.uri, domains.named(manager.uri, name).uuid, inactive), "domain")
    return [
        DiskReport(
            first(disk, "target", "dev"), disk.get("device"), first(disk, "source", "file", "dev", "volume", "name")
        )
        for disk in root.findall("devices/disk")
    ]


def interfaces(manager: Manager, name: str, source: str | None) -> list[AddressReport]:
    found = domains.interfaces(manager.uri, lifecycle.running(manager, name).uuid, source)
    return [
        AddressReport(nic, facts["hwaddr"], "ipv6" if own["type"] else "ipv4", f"{own['addr']}/{own['prefix']}")
        for nic, facts in found.items()
        for own in facts["addrs"] or ()
    ]


def guest(manager: Manager, name: str, timeout: float) -> GuestReport:
    agent, uuid = lifecycle.guest_of(manager, name, timeout), domains.named(manager.uri, name).uuid
    owners = [key_of("vm", vm.name) for vm in manager.records(Vm) if vm.uuid == uuid]
    return guest_reports.info(agent, [report for report in reports.slices(manager) if report.owner in owners])


def containers(
    manager: Manager, vm_name: str | None, timeout: float, also: Collection[str] = ()
) -> list[ContainerReport]:
    """Those of one VM. Or those of this machine, of every VM whose spec has any, and `also` of these VMs."""
    if vm_name is not None:
        return guest_reports.containers(Guest(manager.uri, domains.named(manager.uri, vm_name).uuid, timeout))
    own = manager.records(Container)
    listing = podman.listing() if own else {}
    asked = [vm for vm in manager.records(Vm) if vm.spec.containers or (vm.spec.agent and vm.name in also)]
    here = [_container(container, listing.get(container.podman_name, {})) for container in own]
    return here + guest_reports.containers_of_all(asked, timeout)


def _container(container: Container, found: dict[str, Any]) -> ContainerReport:
    held = container.spec.slice.name if container.spec.slice else None
    state = str(found.get("State", "missing")).lower()
    exit_code = found.get("ExitCode") if found.get("Exited") else None
    return ContainerReport(
        container.name, None, held, state, exit_code, podman.has_finished(found), container.podman_name
    )
