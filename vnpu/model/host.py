"""A frozen snapshot of a machine, which is all that the planner sees of it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vnpu.model.belongings import Belongings
from vnpu.model.domain import Domain
from vnpu.model.layout import Layout
from vnpu.model.plan import Lapse, Resource
from vnpu.model.records import Card
from vnpu.model.settings import Settings
from vnpu.model.topology import Topology


@dataclass(frozen=True)
class Hypervisor:
    uri: str
    kvm: bool
    qemu_user: tuple[int, int]  # Its user and group ids.
    relabels: bool = True  # Whether it changes the owners of a VM's files. A user's session does not.
    domains: tuple[Domain, ...] = ()  # Empty also when libvirt was not asked.
    is_preview: bool = False  # Only the XML is wanted, so what bars changing a domain is no bar.
    confinement: str | None = None  # "apparmor" or "selinux", if libvirt confines QEMU with it.
    version: tuple[int, ...] | None = None  # libvirt's, if it was asked.
    # These run a program, so they are asked only when a plan needs to know. They take an architecture and a path.
    default_emulator: Callable[[str], str | None] = lambda _: None
    has_vfio_user: Callable[[str], bool] = lambda _: False
    lacks_ivshmem: Callable[[str], bool] = lambda _: False
    emulator_version: Callable[[str], tuple[int, ...]] = lambda _: ()
    lacks_s2fwb: Callable[[], bool] = lambda: False  # Of an ARM host's KVM.

    def domain(self, name_or_uuid: str) -> Domain | None:
        return next((domain for domain in self.domains if name_or_uuid in (domain.name, domain.uuid)), None)


@dataclass(frozen=True)
class Host:
    layout: Layout
    topology: Topology
    found_cards: tuple[Card, ...]  # Emulated cards are not found but made, so they are resources.
    resources: dict[str, Resource]
    hypervisor: Hypervisor
    settings: Settings = field(default_factory=Settings)
    vm_folders: frozenset[str] = frozenset()  # The names of those that exist.
    # These are looked at only for the resources that a command concerns, and are by key.
    belongings: dict[str, Belongings] = field(default_factory=dict)
    lapses: dict[str, list[Lapse]] = field(default_factory=dict)
