"""Policies: the terms on which a slice shares its card, or its parent, with its siblings."""

from collections.abc import Callable
from typing import NamedTuple

from vnpu.config import user_code
from vnpu.types.errors import BadInput


class Member(NamedTuple):
    name: str
    share: float  # From 0 to 1.
    memory: int
    priority: str


class Family(NamedTuple):
    members: tuple[Member, ...]
    allocated: float  # The sum of their shares.
    places: int  # A card's max_instances. Within a slice, the number of members.


class Terms(NamedTuple):
    weight: float  # Those that have work divide the time by this.
    cap: float = 1.0  # The most that it gets of its parent, even if the rest goes unused.
    spare: bool = False  # It runs only while no sibling without this mark can.


# None leaves a slice to the kernel's scheduler.
Rule = Callable[[Member, Family], Terms | None]

# In the order of xGPU's numbers.
POLICIES: dict[str, Rule] = {
    "native": lambda member, family: None,
    "fixed": lambda member, family: Terms(member.share, cap=member.share),
    "average": lambda member, family: Terms(1, cap=1 / family.places),
    "preemptive": lambda member, family: Terms(1),
    "weighted-preemptive": lambda member, family: Terms(member.share, cap=member.share / (family.allocated or 1)),
    "hybrid": lambda member, family: Terms(member.share, cap=member.share) if member.share else Terms(1, spare=True),
    "weighted": lambda member, family: Terms(member.share),
}
_NUMBERED = {str(number): name for number, name in enumerate(POLICIES)}
CHOICES = ", ".join(f"{name} ({number})" for number, name in _NUMBERED.items())


def built_in(value: object) -> str:
    name = _NUMBERED.get(str(value), str(value).lower())
    if name not in POLICIES:
        raise BadInput(f"There is no policy {str(value)[:80]!r}. Choose {CHOICES}.")
    return name


def policy_named(value: str) -> str:
    """As it is stored: a built-in policy's name, or where to find a user's."""
    return value if user_code.is_reference(value) else built_in(value)


def rule_of(policy: str) -> Rule:
    return POLICIES[policy] if policy in POLICIES else user_code.load(policy)
