"""What is wanted. Every front end produces a Spec, and nothing else."""

import re
from dataclasses import field

from vnpu.types.engines import Engine
from vnpu.types.frozen import frozen
from vnpu.types.platforms import PlatformDevice


@frozen
class CardSpec:
    name: str
    cpus: tuple[int, ...]
    memory: int
    policy: str = "fixed"
    max_instances: int = 64
    sandbox: bool = True
    engine: Engine = field(default_factory=Engine)
    hold_programs: bool = True
    platform: PlatformDevice | None = None  # Then it has no CPUs, and a memory of 0 is most of the device's.


@frozen
class DeviceMatch:
    """What one of Nova's PCI aliases stands for."""

    vendor: int | None = None
    device: int | None = None
    device_type: str | None = None  # "type-pci", "type-pf" or "type-vf".
    affinity: str | None = None
    more_ids: tuple[tuple[int | None, int | None], ...] = ()  # Other vendors and devices that will do as well.

    @classmethod
    def of_class(cls, name: str) -> "DeviceMatch | None":
        """Nova's resource class for a device that is given none."""
        ids = re.fullmatch(r"CUSTOM_PCI_([0-9A-F]{4})_([0-9A-F]{4})", name)
        return cls(int(ids[1], 16), int(ids[2], 16)) if ids else None

    def has(self, vendor: int | None, device: int | None) -> bool:
        ids = ((self.vendor, self.device), *self.more_ids)
        return any(own_vendor in (None, vendor) and own_device in (None, device) for own_vendor, own_device in ids)


@frozen
class Nic:
    """Settings of a NIC's VF. None leaves one as it is."""

    mac: str | None = None
    vlan: int | None = None
    spoof_check: bool | None = None
    trust: bool | None = None


VIAS = ("passthrough", "sriov", "mdev", "vgpu", "vnpu", "mig", "partition", "fpga", "fpga-vf")
PRIORITIES = ("normal", "high")


@frozen
class SliceSpec:
    name: str
    card: str | None = None  # A name or a PCI address. None with no parent: the planner chooses.
    parent: str | None = None
    share: int | None = None  # Tenths of a percent of the card or parent. None is all of it, or with `via` the least.
    memory: int | None = None  # None is the same part of the memory as the share.
    via: str | None = None
    match: DeviceMatch | None = None
    template: str | None = None
    nic: Nic | None = None
    priority: str = "normal"
    ceiling: int | None = None  # The most that it may grow to, while others leave the time unused.
    policy: str | None = None  # Among the slices that are cut from it.
    decoders: int = 0  # The video engines that it needs at least.
    encoders: int = 0
    bitstream: str | None = None  # The file to load into an FPGA's region.


@frozen
class Volume:
    source: str  # An absolute path, or the name of a podman volume.
    target: str
    read_only: bool = False

    @property
    def is_path(self) -> bool:
        return self.source.startswith("/")


@frozen
class Image:
    kind: str  # "folder", "archive", or "name" in podman's store.
    source: str


@frozen
class ContainerSpec:
    name: str
    image: Image
    slice: SliceSpec | None = None
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    volumes: tuple[Volume, ...] = ()
    ports: tuple[str, ...] = ()
    network: str | None = None  # None: no network, unless there are ports to publish.


@frozen
class Tuning:
    """What Nova's flavor properties ask for."""

    dedicated_mask: str | None = None
    thread_policy: str | None = None
    emulator_policy: str | None = None
    numa_nodes: int | None = None
    numa_cpus: tuple[tuple[int, ...], ...] = ()
    numa_memory: tuple[int, ...] = ()
    page_size: int | str | None = None  # Bytes, or "small", "large" or "any".
    affinity: str | None = None
    counted_vcpus: int | None = None  # The sum of resources:VCPU and resources:PCPU.
    separate_cards: bool = False
    host_has_siblings: bool | None = None
    cpu_shape: tuple[int, ...] = ()  # The guest's sockets, cores and threads, as preferred. 0 leaves one open.
    max_cpu_shape: tuple[int, ...] = ()

    @property
    def is_shaped(self) -> bool:
        return bool(self.cpu_shape or self.max_cpu_shape)

    @property
    def asks_for_nodes(self) -> bool:
        return self != Tuning(
            counted_vcpus=self.counted_vcpus,
            host_has_siblings=self.host_has_siblings,
            cpu_shape=self.cpu_shape,
            max_cpu_shape=self.max_cpu_shape,
        )


@frozen
class Network:
    kind: str  # "network" for one of libvirt's, or "bridge".
    name: str
    mac: str | None = None
    vlans: tuple[int, ...] = ()  # Several make it a trunk.
    is_ovs: bool = False


@frozen
class DiskSpec:
    """With a `size`, vnpu makes it. With a `path`, it is the user's."""

    name: str
    size: int | None = None
    pool: str | None = None
    path: str | None = None
    format: str = "qcow2"
    read_only: bool = False


@frozen
class CloudInit:
    user_data: str = ""  # In base64, since it may be compressed.
    ssh_keys: tuple[str, ...] = ()


@frozen
class ServerOrigin:
    """The names of what `server-create` made a VM from."""

    flavor: str
    image: str
    keypair: str | None = None


# The fields of a VmSpec that say how a new domain is built, and so cannot apply to one that exists.
NEW_ONLY = (
    *("image", "kernel", "initrd", "cmdline", "firmware", "arch", "virt_type", "emulator"),
    *("iothreads", "iommu", "agent", "start", "files", "containers", "disk", "networks", "cloud_init"),
    *("disks", "cdrom", "graphics", "tpm", "secure_boot", "autostart", "cpu_model", "machine", "xml"),
)


@frozen
class VmSpec:
    """In a domain that exists, None leaves a setting as it is. In a new one it is the default."""

    name: str
    vcpus: int | None = None
    memory: int | None = None
    cpu_policy: str = "shared"
    tuning: Tuning = Tuning()
    max_vcpus: int | None = None
    current_memory: int | None = None
    cpu_share: int | None = None  # Tenths of a percent of each vCPU.
    iothreads: int | None = None
    spare_ports: int | None = None
    description: str | None = None
    existing: bool = False
    pins: str = "auto"  # For an existing domain: "keep", "replace", "mend" (in its own shape), or "auto".
    arch: str | None = None
    virt_type: str | None = None
    image: str | None = None
    kernel: str | None = None
    initrd: str | None = None
    cmdline: str = ""
    firmware: str | None = None
    iommu: bool = True
    agent: bool | None = None  # None: if there is anything to set up.
    start: bool = True
    slices: tuple[SliceSpec, ...] = ()
    aliases: dict[str, int] = field(default_factory=dict)  # Counts of devices, by the host's name for them.
    resources: dict[str, int] = field(default_factory=dict)
    files: tuple[Volume, ...] = ()
    containers: tuple[ContainerSpec, ...] = ()
    emulator: str | None = None
    transport: str | None = None  # Of its vNPUs. None in a spec leaves the choice open, and in a record is ivshmem.
    disk: int | None = None  # None is the image's own size.
    networks: tuple[Network, ...] = ()
    cloud_init: CloudInit | None = None
    server: ServerOrigin | None = None
    without_secure_boot: bool = False  # The planner's choice. Otherwise libvirt picks the UEFI, often one with keys.
    secure_boot: bool | None = None
    disks: tuple[DiskSpec, ...] = ()
    cdrom: str | None = None
    graphics: str | None = None
    tpm: bool = False
    autostart: bool | None = None
    cpu_model: str | None = None
    machine: str | None = None
    xml: str | None = None

    @property
    def is_efi(self) -> bool:
        return self.firmware == "efi" or bool(self.secure_boot) or (self.arch == "aarch64" and not self.kernel)

    @property
    def has_acpi(self) -> bool:
        return self.arch == "x86_64" or self.is_efi  # On ARM it takes UEFI.

    @classmethod
    def untouched(cls, name: str) -> "VmSpec":
        """Someone else's domain, of which nothing is asked but to hold the slices that are lent to it."""
        return cls(name, existing=True, pins="keep")


@frozen
class Spec:
    origin: str | None = None  # Marks what this spec made, which is all that it may remove.
    cards: tuple[CardSpec, ...] = ()
    slices: tuple[SliceSpec, ...] = ()
    vms: tuple[VmSpec, ...] = ()
    containers: tuple[ContainerSpec, ...] = ()
    former_origins: tuple[str, ...] = ()  # Before it had a name, or its file was moved.

    @property
    def origins(self) -> tuple[str | None, ...]:
        return self.origin, *self.former_origins
