"""What was granted. The ledger stores these, so a field may be added only with a default."""

from dataclasses import dataclass
from typing import ClassVar

from vnpu.model.placement import Placement
from vnpu.model.spec import ContainerSpec, VmSpec


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Attachment:
    """How a slice reaches its owner."""

    kind: str  # "socket" for processes and containers; "ivshmem" or "pci" for a VM.
    path: str  # For "pci", the card's address.
    cdi_name: str | None = None
    functions: tuple[str, ...] = ()  # Every PCI function of the host that goes with it.


@dataclass(frozen=True)
class Grant:
    """What a driver can give for a request. A fixed-size mechanism may give more than was asked."""

    share: int
    memory: int
    via: str
    enforced_by: str


@dataclass(frozen=True)
class Slice:
    kind: ClassVar[str] = "slice"
    name: str
    card: str
    parent: str | None
    grant: Grant
    attachment: Attachment
    owner: str | None = None  # The key of a VM or container.
    lent: bool = False  # It was attached to its owner, and will outlive it.


@dataclass(frozen=True)
class Vm:
    kind: ClassVar[str] = "vm"
    name: str
    spec: VmSpec
    uri: str
    uuid: str
    placement: Placement | None = None  # None where an existing domain keeps the pins that it has.


@dataclass(frozen=True)
class Container:
    kind: ClassVar[str] = "container"
    name: str
    spec: ContainerSpec
    podman_name: str


Record = Card | Slice | Vm | Container
# In the order of creation: each kind may need those before it.
RECORD_TYPES: dict[str, type[Record]] = {"card": Card, "slice": Slice, "vm": Vm, "container": Container}


def key_of(kind: str, name: str) -> str:
    return f"{kind}/{name}"


def is_vm(key: str | None) -> bool:
    return key is not None and key.startswith("vm/")


def describe(key: str) -> str:
    kind, _, name = key.partition("/")
    return f"{'VM' if kind == 'vm' else kind} '{name}'"
