"""What the API returns. Sizes are bytes, shares are percentages, and None is unknown. Releases only add fields."""

from dataclasses import dataclass
from typing import Literal

SliceState = Literal["available", "in-use", "unavailable"]


@dataclass(frozen=True)
class Card:
    name: str
    driver: str
    address: str | None
    numa_node: int | None
    policy: str | None
    state: Literal["available", "disabled", "unavailable"]
    problem: str | None
    max_instances: int
    slices: tuple[str, ...]
    slices_in_use: int
    share_in_use: float  # Of the slices that programs are using now.
    free_share: float  # What no slice has.
    memory: int | None
    free_memory: int | None


@dataclass(frozen=True)
class Template:
    name: str | None  # None stands for a mechanism that cannot be used now.
    via: str
    share: float | None
    memory: int | None
    resources: dict[str, int]  # What it takes of a real card, such as AI cores.
    fits: int  # How many more of it alone.
    problem: str | None


@dataclass(frozen=True)
class Specification:
    share_of_card: float
    memory: int | None
    via: str
    template: str | None  # A real card's own. One of the host's becomes a share and a size.
    instance: str | None
    enforced_by: str


@dataclass(frozen=True)
class Topology:
    host: str
    card: str
    address: str | None
    numa_node: int | None
    cpus: tuple[int, ...]
    attachment: str
    path: str


@dataclass(frozen=True)
class Usage:
    sessions: int | None
    busy_seconds: float | None
    memory_used: int | None
    worker_failures: int | None
    last_failure: str | None


@dataclass(frozen=True)
class Slice:
    name: str
    card: str
    parent: str | None
    share: float  # Of its parent, if it has one.
    memory: int | None
    priority: str
    ceiling: float | None
    state: SliceState
    problem: str | None
    owner: str | None  # "vm/NAME" or "container/NAME".
    cdi_name: str | None
    specification: Specification
    topology: Topology
    usage: Usage


@dataclass(frozen=True)
class Change:
    action: Literal["create", "update", "delete"]
    kind: str
    name: str


@dataclass(frozen=True)
class Outcome:
    changed: bool
    changes: tuple[Change, ...]
    warnings: tuple[str, ...]
    diff: str  # Of the domains that it edits.
    kept: tuple[str, ...] = ()  # The files and volumes of what it deletes, which stay.
    removed: tuple[str, ...] = ()  # Those that go.
