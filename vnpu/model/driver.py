"""What a way of dividing cards must provide. A driver never touches a VM or a container."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.plan import Action, Step
from vnpu.model.records import Attachment, Card, Grant, Slice
from vnpu.model.spec import SliceSpec
from vnpu.model.topology import Topology


@dataclass(frozen=True)
class Reading:
    """A card's live state."""

    details: dict[str, Any] = field(default_factory=dict)
    slices: dict[str, dict[str, Any]] = field(default_factory=dict)  # Only those that can do work.
    problem: str | None = None


class Driver(Protocol):
    @property
    def actions(self) -> Mapping[str, Action]:
        """The actions that its steps name."""

    def discover(self, layout: Layout, topology: Topology) -> list[Card]:
        """The cards that are there."""

    def carve(self, card: Card, request: SliceSpec, whole_memory: int) -> Grant:
        """What it would grant out of a card or slice that has `whole_memory`, or BadInput. Pure."""

    def attachment(self, host: Host, card: Card, name: str, owner: str | None) -> Attachment:
        """How the slice would reach its owner. Pure."""

    def card_steps(self, layout: Layout, card: Card) -> tuple[Step, ...]:
        """What must be running before the card can be used. Pure."""

    def slice_steps(self, host: Host, granted: Slice) -> tuple[Step, ...]:
        """What makes the slice real. Pure."""

    def read(self, layout: Layout, card: Card, slices: Sequence[Slice]) -> Reading:
        """The live state of a card, and of those of `slices` that are intact."""
