"""What is wanted. Every front end produces a Spec, and nothing else."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CardSpec:
    name: str
    cpus: tuple[int, ...]
    memory: int
    policy: str = "fixed"
    max_instances: int = 64
    sandbox: bool = True


@dataclass(frozen=True)
class SliceSpec:
    name: str
    card: str | None = None  # None with no parent: the first card that fits.
    parent: str | None = None
    share: int | None = None  # Tenths of a percent of the card or parent. None is all of it.
    memory: int | None = None  # None is the same part of the memory as the share.
    via: str | None = None


@dataclass(frozen=True)
class Volume:
    source: str  # An absolute path, or the name of a podman volume.
    target: str
    read_only: bool = False

    @property
    def is_path(self) -> bool:
        return self.source.startswith("/")


@dataclass(frozen=True)
class Image:
    kind: str  # "folder", "archive", or "name" in podman's store.
    source: str


@dataclass(frozen=True)
class ContainerSpec:
    name: str
    image: Image
    slice: SliceSpec | None = None
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    volumes: tuple[Volume, ...] = ()
    ports: tuple[str, ...] = ()
    network: str | None = None  # None: no network, unless there are ports to publish.


@dataclass(frozen=True)
class VmSpec:
    name: str
    vcpus: int = 1
    memory: int = 1 << 30
    cpu_policy: str = "shared"
    image: str | None = None
    kernel: str | None = None
    initrd: str | None = None
    cmdline: str = ""
    firmware: str | None = None
    iommu: bool = True
    agent: bool = True
    start: bool = True
    slices: tuple[SliceSpec, ...] = ()
    files: tuple[Volume, ...] = ()
    containers: tuple[ContainerSpec, ...] = ()

    @property
    def has_guest_side(self) -> bool:
        """Whether vnpu has anything to set up inside the guest."""
        return self.agent and self.image is not None and bool(self.slices or self.files or self.containers)


@dataclass(frozen=True)
class Spec:
    origin: str | None = None  # Marks what this spec made, which is all that pruning may remove.
    cards: tuple[CardSpec, ...] = ()
    slices: tuple[SliceSpec, ...] = ()
    vms: tuple[VmSpec, ...] = ()
    containers: tuple[ContainerSpec, ...] = ()
