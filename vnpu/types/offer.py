"""What a real card says that it can be cut into."""

import re
from typing import Any, NamedTuple

from vnpu.types.frozen import frozen


@frozen
class Video:
    """Counts of a card's engines for video and images."""

    decoders: int = 0
    encoders: int = 0
    jpeg_decoders: int = 0


class Template(NamedTuple):
    """A fixed size. One that can sit in several places on its card appears once for each."""

    name: str
    share: int  # Rounded down, so that a full card's shares never pass the whole.
    memory: int = 0  # 0 if it is not known.
    uses: tuple[tuple[str, int], ...] = ()  # Of the card's resources, such as AI cores or VFs. Compute is first.
    available: int | None = None  # The card's own count of how many more it would make.
    details: tuple[tuple[str, Any], ...] = ()  # What its mechanism needs to make one.
    label: str | None = None  # Its name in the vendor's manual, where that is another.
    video: Video | None = None  # None if the card does not say.
    computes: bool = True  # Some sizes serve only a desktop.

    def answers_to(self, name: str) -> bool:
        """Vendors write GRID T4-4Q, grid_t4-4q and T4-4Q for one type, and MIG 1g.10gb for 1g.10gb."""

        def plain(text: str) -> str:
            return re.sub(r"^((grid|nvidia|mig|vnpu)[ _-])+(?=.*[a-z])", "", text.strip().lower()).replace(" ", "_")

        label = self.label or self.name
        return plain(name) in (plain(self.name), plain(label), plain(label.split()[-1]))


class Offer(NamedTuple):
    """One mechanism's view of one card."""

    via: str
    templates: tuple[Template, ...] = ()
    capacity: tuple[tuple[str, int], ...] = ()
    instances: tuple[tuple[str, Template], ...] = ()  # By id: all that exist, whoever made them.
    vfs: tuple[str, ...] = ()  # Where each slice takes a VF, their addresses.
    memory: int = 0
    obstacle: str | None = None  # Why it cannot be used now, with the fix.
    container_obstacle: str | None = None  # The same, for a container alone.
