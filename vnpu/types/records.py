"""What was granted. The ledger stores these, so a field may be added only with a default."""

from dataclasses import field
from typing import Any, ClassVar, get_args

from vnpu.types import transports
from vnpu.types.catalog import DiskImage, Flavor, Keypair
from vnpu.types.engines import Engine
from vnpu.types.errors import NotFound
from vnpu.types.frozen import frozen
from vnpu.types.offer import Offer, Video
from vnpu.types.placement import Placement
from vnpu.types.platforms import PlatformDevice
from vnpu.types.spec import ContainerSpec, SliceSpec, VmSpec


@frozen
class Card:
    kind: ClassVar[str] = "card"
    name: str
    driver: str
    memory: int  # 0 if it is not known.
    max_instances: int
    policy: str | None = None
    cpus: tuple[int, ...] = ()
    sandbox: bool = True
    address: str | None = None
    numa_node: int | None = None
    listed: bool = True  # Otherwise it is a device that is used only when it is asked for.
    offers: tuple[Offer, ...] = ()  # Only a real card has any, and it is never stored.
    identity: str | None = None
    links: tuple[str, ...] = ()  # The cards that it has a link of its own to, such as NVLink or HCCS.
    problem: str | None = None
    engine: Engine = field(default_factory=Engine)  # Of an emulated card.
    hold_programs: bool = True
    platform: PlatformDevice | None = None  # Of one that a shim shares.

    @property
    def device(self) -> str | None:
        """The address of the real card beneath it."""
        return self.platform.address if self.platform else self.engine.device

    @property
    def off_switch(self) -> str:
        """The name of the Setup that keeps it out of the pool."""
        return f"off-{self.name}"

    @property
    def policy_switch(self) -> str:
        """The name of the Setup in which a guest keeps the policy that it chose for its vNPU."""
        return f"policy-{self.name}"


@frozen
class Setup:
    """A setting of the host that slices rest on and may share: a VF count, a binding, a vendor's mode."""

    kind: ClassVar[str] = "setup"
    name: str
    card: str | None
    value: str
    automatic: bool = True  # It is undone when its last user goes.


@frozen
class Attachment:
    """How a slice reaches its owner."""

    kind: str  # "socket", "shim" or "devices" for programs and containers; a transport, "pci" or "mdev" for a VM.
    path: str  # Of the socket or the CDI file; or the PCI address, or the mdev's UUID.
    cdi_name: str | None = None
    functions: tuple[str, ...] = ()  # Every PCI function of the host that goes with it.

    @property
    def is_vnpu(self) -> bool:
        """Whether it is the emulated PCI device."""
        return self.kind in transports.TRANSPORTS


@frozen
class Grant:
    """What a driver can give for a request. A fixed-size mechanism may give more than was asked."""

    share: int
    memory: int
    via: str = ""
    enforced_by: str = ""
    # These are for real cards.
    template: str | None = None
    uses: dict[str, int] = field(default_factory=dict)
    instance: str | None = None  # Which VF, mdev or vendor's instance it is.
    details: dict[str, Any] = field(default_factory=dict)  # Only its mechanism reads these.
    asked: SliceSpec | None = None
    video: Video | None = None
    # These are for vNPUs.
    priority: str = "normal"
    ceiling: int | None = None
    policy: str | None = None


@frozen
class Slice:
    kind: ClassVar[str] = "slice"
    name: str
    card: str
    parent: str | None
    grant: Grant
    attachment: Attachment
    owner: str | None = None  # The key of a VM or container.
    lent: bool = False  # It was attached to its owner, and will outlive it.
    identity: str | None = None  # Of its card, when it was cut.
    domain: str | None = None  # The UUID of the VM that has a vNPU.


@frozen
class Vm:
    kind: ClassVar[str] = "vm"
    name: str
    spec: VmSpec
    uri: str
    uuid: str
    placement: Placement | None = None  # None where an existing domain keeps the pins that it has.
    volumes: dict[str, str] = field(default_factory=dict)  # By source, the names of those that it has inherited.


@frozen
class Container:
    kind: ClassVar[str] = "container"
    name: str
    spec: ContainerSpec
    podman_name: str


@frozen
class Storage:
    """What a VM or container had written when it was removed. The next of its name and spec takes it up again."""

    kind: ClassVar[str] = "storage"
    name: str  # The key that its owner had.
    vm: Vm | None = None
    is_doomed: bool = False  # It goes as soon as its owner has.


# In the order of creation: each kind may need those before it.
Record = Flavor | DiskImage | Keypair | Storage | Card | Setup | Slice | Vm | Container
RECORD_TYPES: dict[str, type[Record]] = {record.kind: record for record in get_args(Record)}


def key_of(kind: str, name: str) -> str:
    return f"{kind}/{name}"


def is_vm(key: str | None) -> bool:
    return key is not None and key.startswith("vm/")


def describe(key: str) -> str:
    kind, _, name = key.partition("/")
    return f"{'VM' if kind == 'vm' else kind} '{name}'"


def missing(key: str) -> NotFound:
    kind = key.partition("/")[0]
    return NotFound(f"There is no {describe(key)}. See `vnpu {'list --all' if kind == 'vm' else kind + '-list'}`.")


def name_of(key: str) -> str:
    return key.partition("/")[2]


LEASE_SEPARATOR = "@"  # No name holds it, so a guest cannot spell another tenant's slice.
