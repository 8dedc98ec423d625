"""libvirt domains as data: what one says of itself, and what vnpu wants it to say."""

from dataclasses import field

from vnpu.types.frozen import frozen
from vnpu.types.placement import Cell, Cpus, Placement
from vnpu.types.records import Attachment


@frozen
class Facts:
    """What bears on placement, read from a domain's XML."""

    name: str
    arch: str | None
    is_emulated: bool
    max_vcpus: int
    enabled: tuple[int, ...]
    memory: int
    current_memory: int
    topology: int | None  # The product of its sockets, cores and so on.
    cpu_sockets: int | None
    threads: int | None
    cells: tuple[Cell, ...]  # At least one. A cell has a node if its memory is bound to exactly one.
    has_cells: bool
    nodeset: tuple[int, ...]
    pins: dict[int, Cpus]
    cpuset: Cpus  # For each thread without a pin of its own.
    emulator: Cpus
    iothreads: dict[int, Cpus]
    is_auto: bool  # numad places it.
    quota: tuple[int, int] | None  # With its period.
    hard_limit: int | None
    hostdevs: dict[str, tuple[int, int] | None]  # Host addresses, each with its guest bus and slot.
    mdevs: tuple[str, ...]
    has_iommu: bool
    has_balloon: bool
    has_topoext: bool
    takes_features: bool  # libvirt allows a CPU feature only beside a CPU model.
    window: int | None  # The firmware's 64-bit PCI window, if it is a fixed one.
    marked_cpus: Cpus | None  # What it owns, if some vnpu placed it.
    marked_devices: tuple[str, ...]  # The addresses and names of those that vnpu added.
    is_marked: bool
    skeleton: str | None  # A digest of its fixed part, if vnpu created it.
    emulator_path: str | None
    sockets: tuple[str, ...] = ()  # Of its ivshmem and vfio-user devices.

    @property
    def is_placed(self) -> bool:
        return bool(self.pins or self.cpuset or self.emulator or self.nodeset or self.is_auto)

    @property
    def all_cpus(self) -> frozenset[int]:
        return frozenset(cpu for vcpu in self.enabled for cpu in self.cpus_of(vcpu))

    def cpus_of(self, vcpu: int) -> Cpus:
        """Empty if it can run anywhere."""
        return self.pins.get(vcpu) or self.cpuset

    def can_become(self, other: "Facts") -> bool:
        """Whether a running domain can take another's pins and vCPU count. Its memory stays where it is."""
        if self.is_emulated and len(other.enabled) < len(self.enabled):
            return False  # Without KVM, QEMU unplugs a vCPU and never tells libvirt, which then fails.
        if self.cpu_sockets and other.cpu_sockets and self.cpu_sockets != other.cpu_sockets:
            return False
        shapes = [(facts.max_vcpus, facts.threads or 1, [c.vcpus for c in facts.cells]) for facts in (self, other)]
        return shapes[0] == shapes[1] and (not self.nodeset or not other.nodeset or self.nodeset == other.nodeset)


@frozen
class Domain:
    name: str
    uuid: str
    state: str
    xml: str = ""  # As at its next start, without secrets.
    live_xml: str | None = None
    facts: tuple[Facts, ...] = ()  # Of those two, in that order.
    is_transient: bool = False

    @property
    def running(self) -> bool:
        return self.state != "shut off"


@frozen
class Device:
    slice: str
    card: str
    attachment: Attachment
    slot: str  # Devices that have the same one share a slot in the guest.
    cell: int | None = None  # The guest's node for it, in a guest that has several.
    managed: bool = False  # libvirt binds it to VFIO. Only for XML that is to be used without vnpu.


@frozen
class DomainConfig:
    """All that vnpu puts into a domain. None leaves a setting as it is. Steps store this."""

    devices: tuple[Device, ...] = ()
    placement: Placement | None = None
    distances: tuple[tuple[int, ...], ...] = ()  # Between its cells.
    binds_memory: bool = True
    pins: dict[int, Cpus] = field(default_factory=dict)  # Single ones, for an edit that is never stored.
    enabled: tuple[int, ...] | None = None
    max_vcpus: int | None = None
    memory: int | None = None
    current_memory: int | None = None
    cpu_share: int | None = None
    iothreads: int = 0
    spare_ports: int = 0
    bars64: tuple[int, ...] = ()  # Of every host device that it has, vnpu's or not.
    cpu_sockets: int | None = None  # None is one for each cell.
    topoext: bool = False
    description: str | None = None
