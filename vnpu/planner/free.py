"""What is left of a card or a slice."""

from collections.abc import Iterable
from typing import NamedTuple

from vnpu.model.records import Grant
from vnpu.model.units import WHOLE, format_share, format_size


class Free(NamedTuple):
    share: int
    memory: int | None  # None where it is counted among the other resources, or not at all.
    other: tuple[tuple[str, int], ...] = ()  # A real card's AI cores, VFs and the like.

    @classmethod
    def left_of(cls, memory: int, grants: Iterable[Grant]) -> "Free":
        taken = list(grants)
        return cls(WHOLE - sum(grant.share for grant in taken), memory - sum(grant.memory for grant in taken))

    def covers(self, grant: Grant) -> bool:
        fits = grant.share <= self.share and (self.memory is None or grant.memory <= self.memory)
        return fits and not (self.other and self._lacking(grant))

    def less(self, grant: Grant) -> "Free":
        other = tuple((name, left - grant.uses.get(name, 0)) for name, left in self.other)
        return Free(self.share - grant.share, None if self.memory is None else self.memory - grant.memory, other)

    def against(self, grant: Grant) -> tuple[str, str]:
        """What is needed and what is free, in the figures that differ."""
        if lacking := self._lacking(grant):
            needed = ", ".join(f"{grant.uses[name]} of {name}" for name in lacking)
            return f"{needed} (as {grant.template})", ", ".join(str(max(dict(self.other)[name], 0)) for name in lacking)
        return str(Free(grant.share, None if self.memory is None else grant.memory)), str(self)

    def _lacking(self, grant: Grant) -> list[str]:
        return [name for name, left in self.other if grant.uses.get(name, 0) > max(left, 0)]

    def __str__(self) -> str:
        return format_share(max(self.share, 0)) + ("" if self.memory is None else f" and {format_size(self.memory)}")
