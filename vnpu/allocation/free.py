"""What is left of a card or a slice, and whether children fit their parent."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from vnpu.types.errors import DoesNotFit
from vnpu.types.records import Grant
from vnpu.types.units import WHOLE, format_share, format_size


class Free(NamedTuple):
    share: int
    memory: int | None  # None where it is counted among the other resources, or not at all.
    other: tuple[tuple[str, int], ...] = ()  # A real card's AI cores, VFs and the like.
    instances: int = sys.maxsize  # How many more slices it can have.

    def covers(self, grant: Grant) -> bool:
        fits = grant.share <= self.share and (self.memory is None or grant.memory <= self.memory)
        return fits and self.instances > 0 and not (self.other and self._lacking(grant))

    def less(self, grant: Grant) -> "Free":
        other = tuple((name, left - _uses(grant, name)) for name, left in self.other)
        memory = None if self.memory is None else self.memory - grant.memory
        return Free(self.share - grant.share, memory, other, self.instances - 1)

    def count(self, grants: Sequence[Grant]) -> int:
        """How many more slices fit, if each gets the first of these that still does."""
        free, count = self, 0
        while grant := next(filter(free.covers, grants), None):
            free, count = free.less(grant), count + 1
        return count

    def take(self, name: str, grant: Grant, source: str) -> "Free":
        """Raises if the slice of that `name` does not fit."""
        if not self.covers(grant):
            needed, left = self.against(grant)
            raise DoesNotFit(
                f"The slice '{name}' needs {needed}, and the {source} has {left} free. Ask for less, or delete a slice."
            )
        return self.less(grant)

    def against(self, grant: Grant) -> tuple[str, str]:
        """What is needed and what is free, in the figures that differ."""
        if lacking := self._lacking(grant):
            needed = ", ".join(f"{_uses(grant, name)} of {name}" for name in lacking)
            return f"{needed} (as {grant.template})", ", ".join(str(max(dict(self.other)[name], 0)) for name in lacking)
        return str(Free(grant.share, None if self.memory is None else grant.memory)), str(self)

    def _lacking(self, grant: Grant) -> list[str]:
        return [name for name, left in self.other if _uses(grant, name) > max(left, 0)]

    def __str__(self) -> str:
        return format_share(max(self.share, 0)) + ("" if self.memory is None else f" and {format_size(self.memory)}")


def _uses(grant: Grant, resource: str) -> int:
    """A card may also limit the number of each template."""
    return grant.uses.get(resource, int(resource == grant.template))


def check_children(parent: str, memory: int, children: Mapping[str, Grant], held: Collection[str] = ()) -> None:
    """A child's share is a part of its parent, whatever that has of the card. Those in `held` have theirs already."""
    kept = [children[name] for name in held]
    if (taken := sum(grant.memory for grant in kept)) > memory:
        raise DoesNotFit(
            f"The slices of the {parent} hold {format_size(taken)}, which is more than {format_size(memory)}. "
            "Shrink or delete one first."
        )
    free = Free(WHOLE - sum(grant.share for grant in kept), memory - taken)
    for name, grant in children.items():
        if name not in held:
            free = free.take(name, grant, parent)
