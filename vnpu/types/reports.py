"""What vnpu says of cards, slices and changes, in `--json` and in the API.

Sizes are bytes, shares are percentages, and None is unknown. The fields are public, so releases only add to them.
"""

from dataclasses import field
from typing import Literal

from vnpu.types.codec import Extensible
from vnpu.types.frozen import frozen
from vnpu.types.offer import Video


@frozen
class CardReport(Extensible):
    name: str
    driver: str
    address: str | None
    numa_node: int | None
    policy: str | None
    state: Literal["available", "disabled", "unavailable"]
    problem: str | None
    is_changing: bool  # A command is at work on it.
    cpus: tuple[int, ...]
    memory: int | None
    free_memory: int | None
    free_share: float  # What no slice has.
    held_by: str | None
    max_instances: int
    slices: tuple[str, ...]
    slices_in_use: int
    share_in_use: float  # Of the slices that programs are using now.
    pci_id: str | None
    host_driver: str | None
    iommu_group: int | None
    pcie_path: tuple[str, ...] | None
    extra: dict[str, object] = field(hash=False)  # What its driver adds.


@frozen
class TemplateReport:
    name: str | None  # None stands for a mechanism that cannot be used now.
    via: str
    share: float | None
    memory: int | None
    resources: dict[str, int]  # What it takes of a real card, such as AI cores.
    fits: int  # How many more of it alone.
    problem: str | None
    label: str | None = None  # Its name in the vendor's manual.
    video: Video | None = None


@frozen
class Specification:
    share_of_card: float
    memory: int | None
    via: str
    template: str | None  # A real card's own. One of the host's becomes a share and a size.
    instance: str | None
    enforced_by: str
    video: Video | None = None
    bitstream: str | None = None


@frozen
class SliceTopology:
    host: str
    card: str
    address: str | None
    numa_node: int | None
    cpus: tuple[int, ...]
    attachment: str
    path: str


@frozen
class LoadedModel:
    """One session's. Sessions of one model share its memory."""

    program: str | None
    model: str | None
    memory: int


@frozen
class Usage:
    sessions: int | None = None
    busy_seconds: float | None = None
    memory_used: int | None = None
    worker_pid: int | None = None
    worker_failures: int | None = None
    last_failure: str | None = None
    peak_memory: int | None = None
    models: tuple[LoadedModel, ...] = ()


@frozen
class GuestSlice:
    name: str
    share: float
    memory: int
    priority: str
    ceiling: float | None
    parent: str | None
    usage: Usage


@frozen
class Asked:
    share: float | None
    memory: int | None
    template: str | None


@frozen
class SliceReport:
    name: str
    card: str
    parent: str | None
    share: float  # Of its parent, if it has one.
    memory: int | None
    priority: str
    ceiling: float | None
    policy: str | None
    asked: Asked | None  # Of a real card, which may give more.
    state: Literal["available", "in-use", "unavailable"]
    problem: str | None
    is_changing: bool
    owner: str | None  # "vm/NAME" or "container/NAME".
    cdi_name: str | None
    specification: Specification
    topology: SliceTopology
    usage: Usage
    guest_slices: tuple[GuestSlice, ...]


@frozen
class Change:
    action: Literal["create", "update", "delete"]
    kind: str
    name: str
    before: dict[str, object] | None = field(default=None, compare=False)  # Its main settings.
    after: dict[str, object] | None = field(default=None, compare=False)
    host: str | None = None  # Of a server in a fleet.


@frozen
class Outcome:
    changed: bool
    changes: tuple[Change, ...] = ()
    warnings: tuple[str, ...] = ()
    explanation: tuple[str, ...] = ()
    diff: str = ""  # Of the domains that it edits.
    kept: tuple[str, ...] = ()  # The files and volumes of what it deletes, which stay.
    removed: tuple[str, ...] = ()  # Those that go.


@frozen
class ContainerReport:
    name: str
    vm: str | None = None
    slice: str | None = None
    state: str | None = None
    exit_code: int | None = None
    finished: bool | None = None  # Whether it has done its work since its machine started.
    podman_name: str | None = None


@frozen
class Finding:
    check: str
    problem: str
    fix: str = "`vnpu check --fix` mends it."
    mendable: bool = True
