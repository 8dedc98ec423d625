"""What a way of dividing cards must provide. A driver never touches a VM or a container."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from vnpu.model.host import Host
from vnpu.model.layout import Layout
from vnpu.model.plan import Action, Resource, Step
from vnpu.model.records import Attachment, Card, Grant, Slice
from vnpu.model.spec import SliceSpec
from vnpu.model.topology import Topology


@dataclass(frozen=True)
class Reading:
    """A card's live state."""

    details: dict[str, Any] = field(default_factory=dict)
    slices: dict[str, dict[str, Any]] = field(default_factory=dict)  # Only those that can do work.
    problem: str | None = None
    lapsed: dict[str, str] = field(default_factory=dict)  # Why a slice cannot, where that is known.


class Driver(Protocol):
    @property
    def actions(self) -> Mapping[str, Action]:
        """The actions that its steps name."""

    def discover(self, layout: Layout, topology: Topology) -> list[Card]:
        """The cards that are there."""

    def carve(self, card: Card, request: SliceSpec, whole_memory: int, owner: str | None) -> list[Grant]:
        """What it could grant out of a card or slice that has `whole_memory`, the best first. Pure.

        It raises, with the reason, rather than return none.
        """

    def seat(
        self, host: Host, card: Card, grant: Grant, name: str, siblings: Sequence[Grant], held: Collection[str]
    ) -> Grant:
        """With the very VF or instance that it will be. Others have the PCI functions that are `held`. Pure."""

    def attachment(self, host: Host, card: Card, grant: Grant, name: str, owner: str | None) -> Attachment:
        """How the slice would reach its owner. Pure."""

    def setups(self, host: Host, card: Card, granted: Slice) -> tuple[Resource, ...]:
        """The settings of the host that the slice rests on. Pure."""

    def card_steps(self, layout: Layout, card: Card) -> tuple[Step, ...]:
        """What must be running before the card can be used. Pure."""

    def slice_steps(self, host: Host, card: Card, granted: Slice) -> tuple[Step, ...]:
        """What makes the slice real. Pure."""

    def read(self, layout: Layout, card: Card, slices: Sequence[Slice]) -> Reading:
        """The live state of a card, and of those of `slices` that are intact."""
