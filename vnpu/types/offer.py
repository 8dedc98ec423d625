"""What a real card says that it can be cut into."""

from typing import Any, NamedTuple


class Template(NamedTuple):
    """A fixed size. One that can sit in several places on its card appears once for each."""

    name: str
    share: int  # Rounded down, so that a full card's shares never pass the whole.
    memory: int = 0  # 0 if it is not known.
    uses: tuple[tuple[str, int], ...] = ()  # Of the card's resources, such as AI cores or VFs.
    available: int | None = None  # The card's own count of how many more it would make.
    details: tuple[tuple[str, Any], ...] = ()  # What its mechanism needs to make one.


class Offer(NamedTuple):
    """One mechanism's view of one card."""

    via: str
    templates: tuple[Template, ...] = ()
    capacity: tuple[tuple[str, int], ...] = ()
    instances: tuple[tuple[str, Template], ...] = ()  # By id: all that exist, whoever made them.
    vfs: tuple[str, ...] = ()  # Where each slice takes a VF, their addresses.
    memory: int = 0
    obstacle: str | None = None  # Why it cannot be used now, with the fix.
