"""Plans as plain data: resources, and the steps that make each one real."""

from collections.abc import Iterable, Mapping
from dataclasses import field
from enum import StrEnum
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, dataclass_transform

from vnpu.types.domain import DomainConfig
from vnpu.types.frozen import frozen
from vnpu.types.records import Card, Record, Setup, Slice, Storage, key_of

Verb = Literal["create", "update", "delete"]
S = TypeVar("S", bound="Step")
STEP_TYPES: dict[str, type["Step"]] = {}


@dataclass_transform(frozen_default=True)
class Step:
    """One change to the machine. `do` and `undo` look before they act, so repeating them is harmless.

    Each subclass is a frozen dataclass. The ledger stores its fields and its `action`, so both are part of the format.
    """

    action: ClassVar[str]
    summary: ClassVar[str]
    waits: ClassVar[bool] = False  # For a guest. It is its resource's last, and a plan does all such side by side.

    def __init_subclass__(cls, action: str = "", summary: str = "") -> None:
        frozen(cls)
        if action:
            cls.action, cls.summary, STEP_TYPES[action] = action, summary, cls

    def observe(self) -> Any:
        """The state that `do` will replace, as plain JSON. It is stored first, and handed to `undo`."""

    def do(self) -> None: ...

    def undo(self, found: Any) -> None: ...

    def delete(self, found: Any) -> None:
        """A delete differs from a rollback where users have written something since."""
        self.undo(found)

    def repair(self) -> None:
        """Do it again, since the host has drifted."""
        self.do()

    def holds(self) -> bool:
        """Whether a step on real hardware is still done, as it may not be after a reboot."""
        return True


class State(StrEnum):
    CREATING = "creating"
    UPDATING = "updating"
    READY = "ready"
    MARKED = "marked"  # To be deleted, if the rest of its plan succeeds.
    DELETING = "deleting"
    QUARANTINED = "quarantined"


@frozen
class Resource:
    record: Record
    steps: tuple[Step, ...]
    needs: tuple[str, ...] = ()  # Keys of the resources that must outlive this one.
    origin: str | None = None
    state: State = State.READY
    plan: int | None = None  # The plan that is changing it.
    problem: str | None = None

    @property
    def key(self) -> str:
        return key_of(self.record.kind, self.record.name)

    def step(self, kind: type[S]) -> S | None:
        return next((step for step in self.steps if isinstance(step, kind)), None)

    @property
    def is_on_hardware(self) -> bool:
        record = self.record
        if isinstance(record, Card):
            return record.device is not None
        return bool(self.steps if isinstance(record, Setup) else isinstance(record, Slice) and record.grant.template)

    @property
    def is_changing(self) -> bool:
        return self.state != State.READY and not self.problem

    @property
    def retry(self) -> str:
        """How to get it out of quarantine."""
        card = self.record.card if isinstance(self.record, Setup) else None
        return f"run `vnpu card-enable {card}`" if card else "delete it again"


class Drift(NamedTuple):
    """The host is not as the ledger says. Repairing the resource's steps of these kinds mends it."""

    problem: str
    steps: tuple[type[Step], ...]


class Preview(NamedTuple):
    """A domain's XML, without its secrets, before and after a plan."""

    name: str
    before: str | None
    after: str


@frozen
class Plan:
    create: tuple[Resource, ...] = ()
    update: tuple[Resource, ...] = ()  # The same kinds of step as before, with other fields.
    delete: tuple[Resource, ...] = ()
    kept: tuple[str, ...] = ()  # The keys of what it asks for, and the ledger has already.
    warnings: tuple[str, ...] = ()
    explanation: tuple[str, ...] = ()  # Lines that say why each placement won.
    previews: tuple[Preview, ...] = ()
    replaced: tuple[Resource, ...] = ()  # What it updates, as that was.
    forget: tuple[Resource, ...] = ()  # These leave the ledger with no undo, since another resource takes them over.
    drifts: dict[str, list[Drift]] = field(default_factory=dict)  # Of some that it updates, by key.
    direct_edits: dict[str, DomainConfig] = field(default_factory=dict)  # By UUID. The user's own, so in no ledger.
    keeps: tuple[str, ...] = ()  # The files and volumes of what it deletes, which stay.
    loses: tuple[str, ...] = ()  # Those that go.
    already_done: tuple[type[Step], ...] = ()  # Kinds of step that another host has done, or will.

    @property
    def changes(self) -> list[tuple[Verb, Resource]]:
        """Storage that is kept is no news: it was there before, as a part of its owner."""
        groups: dict[Verb, tuple[Resource, ...]] = {"create": self.create, "update": self.update, "delete": self.delete}
        listed = ((verb, resource) for verb, group in groups.items() for resource in group)
        return [(verb, own) for verb, own in listed if verb == "delete" or not isinstance(own.record, Storage)]


class Busy(Exception):
    """Another plan is changing a resource that this one needs. Wait for it, then plan again."""

    def __init__(self, resource: Resource) -> None:
        self.resource = resource


def with_needs(keys: Iterable[str], resources: Mapping[str, Resource]) -> set[str]:
    """Those of `keys` that exist, and all that they rest on."""
    found = set(keys) & set(resources)
    while more := {key for own in found for key in resources[own].needs if key in resources} - found:
        found |= more
    return found
