"""What a way of dividing cards must provide. A driver never touches a VM or a container."""

from collections.abc import Collection, Sequence
from dataclasses import field
from typing import Protocol

from vnpu.types.frozen import frozen
from vnpu.types.host import Host
from vnpu.types.layout import Layout
from vnpu.types.plan import Resource, Step
from vnpu.types.records import Attachment, Card, Grant, Slice
from vnpu.types.reports import GuestSlice, Usage
from vnpu.types.spec import SliceSpec
from vnpu.types.topology import Topology


@frozen
class Reading:
    """A card's live state."""

    details: dict[str, object] = field(default_factory=dict)  # What its driver adds to the card's report.
    slices: dict[str, Usage] = field(default_factory=dict)  # Only those that can do work.
    problem: str | None = None
    faults: dict[str, str] = field(default_factory=dict)  # Why a slice cannot, where that is known.
    guest_slices: dict[str, list[GuestSlice]] = field(default_factory=dict)  # By the slice that each guest holds.


class Driver(Protocol):
    def discover(self, layout: Layout, topology: Topology) -> list[Card]:
        """The cards that are there."""

    def carve(self, card: Card, request: SliceSpec, whole_memory: int, owner: str | None) -> list[Grant]:
        """What it could grant out of a card or slice that has `whole_memory`, the best first. Pure.

        It raises, with the reason, rather than return none.
        """

    def pick_instance(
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
