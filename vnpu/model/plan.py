"""Plans as plain data: resources, and the steps that make each one real."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from vnpu.model.records import Card, Record, Setup, Slice, Storage, key_of

Args = dict[str, Any]


@dataclass(frozen=True)
class Step:
    action: str
    args: Args


def _nothing(*_: object) -> None:
    return None


@dataclass(frozen=True)
class Action:
    """What a kind of step does. `do` and `undo` look before they act, so repeating them is harmless.

    `observe` gives the state that `do` will replace. It is stored first, and handed to `undo`.
    `holds` says whether a step on real hardware is still done, as it may not be after a reboot.
    One that `waits` for a guest is its resource's last. A plan does those last, side by side.
    `leave` takes the place of `undo` in a delete, where that differs from a rollback: users have written since.
    """

    summary: str
    do: Callable[[Args], None]
    undo: Callable[[Args, Any], None] = _nothing
    observe: Callable[[Args], Any] = _nothing
    holds: Callable[[Args], bool] = lambda _: True
    waits: bool = False
    leave: Callable[[Args, Any], None] | None = None


class State(StrEnum):
    CREATING = "creating"
    UPDATING = "updating"
    READY = "ready"
    MARKED = "marked"  # To be deleted, if the rest of its plan succeeds.
    DELETING = "deleting"
    QUARANTINED = "quarantined"


@dataclass(frozen=True)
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

    @property
    def is_on_hardware(self) -> bool:
        record = self.record
        if isinstance(record, Card):
            return record.engine.device is not None
        return bool(self.steps if isinstance(record, Setup) else isinstance(record, Slice) and record.grant.template)

    @property
    def retry(self) -> str:
        """How to get it out of quarantine."""
        card = self.record.card if isinstance(self.record, Setup) else None
        return f"run `vnpu card-enable {card}`" if card else "delete it again"


class Lapse(NamedTuple):
    """The host is not as the ledger says. Doing these actions again, with `repair` among their arguments, mends it."""

    problem: str
    actions: tuple[str, ...]


class Preview(NamedTuple):
    """A domain's XML, without its secrets, before and after a plan."""

    name: str
    before: str | None
    after: str


@dataclass(frozen=True)
class Plan:
    create: tuple[Resource, ...] = ()
    update: tuple[Resource, ...] = ()  # The same actions as before, with other arguments.
    delete: tuple[Resource, ...] = ()
    kept: tuple[str, ...] = ()  # The keys of what it asks for, and the ledger has already.
    warnings: tuple[str, ...] = ()
    explanation: tuple[str, ...] = ()  # Lines that say why each placement won.
    previews: tuple[Preview, ...] = ()
    replaced: tuple[Resource, ...] = ()  # What it updates, as that was.
    forget: tuple[Resource, ...] = ()  # These leave the ledger with no undo, since another resource takes them over.
    lapses: dict[str, list[Lapse]] = field(default_factory=dict)  # Of some that it updates, by key.
    keeps: tuple[str, ...] = ()  # The files and volumes of what it deletes, which stay.
    loses: tuple[str, ...] = ()  # Those that go.

    @property
    def changes(self) -> list[tuple[str, Resource]]:
        """Storage that is kept is no news: it was there before, as a part of its owner."""
        groups = {"create": self.create, "update": self.update, "delete": self.delete}
        listed = ((verb, resource) for verb, group in groups.items() for resource in group)
        return [(verb, one) for verb, one in listed if verb == "delete" or not isinstance(one.record, Storage)]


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
