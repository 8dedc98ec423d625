"""A frozen snapshot of a machine, which is all that the planner sees of it."""

from collections.abc import Mapping
from dataclasses import field
from typing import TYPE_CHECKING, NamedTuple

from vnpu.types.domain import Domain
from vnpu.types.frozen import frozen
from vnpu.types.layout import Layout
from vnpu.types.plan import Drift, Resource
from vnpu.types.records import Card
from vnpu.types.settings import Settings
from vnpu.types.storage import StorageInfo
from vnpu.types.topology import Topology

if TYPE_CHECKING:
    from vnpu.types.driver import Driver


class Emulator(NamedTuple):
    """What a QEMU says that it can do."""

    path: str
    version: tuple[int, ...] = ()  # Empty, and so below any version, if it does not say.
    has_vfio_user: bool = False
    lacks_ivshmem: bool = False  # Red Hat's does.


@frozen
class Hypervisor:
    uri: str
    kvm: bool
    qemu_user: tuple[int, int]  # Its user and group ids.
    relabels: bool = True  # Whether it changes the owners of a VM's files. A user's session does not.
    domains: tuple[Domain, ...] = ()  # Empty also when libvirt was not asked.
    is_preview: bool = False  # Only the XML is wanted, so what bars changing a domain is no bar.
    confinement: str | None = None  # "apparmor" or "selinux", if libvirt confines QEMU with it.
    version: tuple[int, ...] | None = None  # libvirt's, if it was asked.
    # These take time to ask, so they are known only where a change may depend on them.
    emulators: dict[str, Emulator] = field(default_factory=dict)  # By path, and the default ones by architecture.
    lacks_s2fwb: bool = False  # Of an ARM host's KVM.

    def domain(self, name_or_uuid: str) -> Domain | None:
        return next((domain for domain in self.domains if name_or_uuid in (domain.name, domain.uuid)), None)


@frozen
class Host:
    layout: Layout
    drivers: Mapping[str, "Driver"]
    topology: Topology
    found_cards: tuple[Card, ...]  # Emulated cards are not found but made, so they are resources.
    resources: dict[str, Resource]
    hypervisor: Hypervisor
    settings: Settings = field(default_factory=Settings)
    vm_folders: frozenset[str] = frozenset()  # The names of those that exist.
    # These are looked at only for the resources that a command concerns, and are by key.
    storage: dict[str, StorageInfo] = field(default_factory=dict)
    drifts: dict[str, list[Drift]] = field(default_factory=dict)
