"""From a card's tree of slices and its policies, to what each slice may have of the whole card."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vnpu.sched.policies import POLICIES, Family, Member, Terms, rule_of
from vnpu.types.errors import BadInput
from vnpu.types.frozen import frozen
from vnpu.types.records import Slice
from vnpu.types.units import WHOLE

_LEAST = 1e-6  # For a weight or cap of 0, which a slice can have between two steps of a plan.


@frozen
class Node:
    name: str
    parent: str | None
    share: int  # Tenths of a percent of the parent, as is the ceiling.
    memory: int
    priority: str = "normal"
    ceiling: int | None = None
    policy: str | None = None  # Among its children. None is the one that it is under.

    @classmethod
    def of(cls, granted: Slice) -> "Node":
        grant = granted.grant
        return cls(granted.name, granted.parent, grant.share, grant.memory, grant.priority, grant.ceiling, grant.policy)


class Allowance(NamedTuple):
    weight: float
    cap: float | None = None  # A part of the whole card, as is the next.
    may_preempt: float = 0.0
    spare: bool = False


def terms_of(policy: str, siblings: list[Node], places: int | None) -> list[Terms | None]:
    members = tuple(Member(node.name, node.share / WHOLE, node.memory, node.priority) for node in siblings)
    family = Family(members, sum(node.share for node in siblings) / WHOLE, places or len(siblings))
    rule = rule_of(policy)
    try:
        return [_checked(rule(member, family)) for member in members]
    except (Exception, SystemExit) as error:
        raise BadInput(f"The policy {policy} failed: {error!r}. Mend it, or choose another.") from error


def families(nodes: Iterable[Node], policy: str) -> Iterator[tuple[str | None, str, list[Node]]]:
    """Each parent, with the policy among its children, and those. The card is None, and comes first."""
    children = defaultdict(list)
    for node in nodes:
        children[node.parent].append(node)
    pending: list[tuple[str | None, str]] = [(None, policy)]
    while pending:
        parent, inherited = pending.pop()
        yield parent, inherited, children[parent]
        pending += [(node.name, node.policy or inherited) for node in children[parent] if node.name in children]


def allowances(nodes: Iterable[Node], policy: str, places: int) -> dict[str, Allowance | None]:
    found: dict[str, Allowance | None] = {}
    sizes: dict[str | None, float] = {None: 1.0}  # What the caps of each one's children are parts of.
    promised: dict[str | None, float] = {None: 1.0}
    for parent, rule, siblings in families(nodes, policy):
        terms = terms_of(rule, siblings, places if parent is None else None)
        for node, own, part in zip(siblings, terms, _parts_when_all_are_busy(terms), strict=True):
            promised[node.name] = promised[parent] * (part if own else node.share / WHOLE)
            cap = 1.0 if own is None else node.ceiling / WHOLE if node.ceiling else own.cap
            sizes[node.name] = sizes[parent] * cap if cap < 1 else promised[node.name]
            found[node.name] = own and Allowance(
                max(own.weight, _LEAST),
                max(sizes[node.name], _LEAST) if cap < 1 else None,
                promised[node.name] if node.priority == "high" else 0.0,
                own.spare,
            )
    return found


def broken_promises(nodes: Iterable[Node], card_policy: str) -> dict[str, str]:
    """By slice, why it cannot work under the built-in policy that it is under. A user's own is its own judge."""
    broken = {}
    for _, policy, siblings in families(nodes, card_policy):
        for node, terms in zip(siblings, terms_of(policy, siblings, None), strict=True) if policy in POLICIES else ():
            if terms is not None and not terms.weight:
                broken[node.name] = (
                    f"Under the {policy} policy, the slice '{node.name}' would never run, since its share is 0. "
                    "Give it a share, or use the hybrid policy."
                )
            elif policy == "hybrid" and node.priority == "high":
                broken[node.name] = (
                    f"The hybrid policy has no high priority, and the slice '{node.name}' asks for it. "
                    "Make its priority normal, or use another policy."
                )
    return broken


def _parts_when_all_are_busy(terms: list[Terms | None]) -> list[float]:
    parts, left = [0.0] * len(terms), 1.0
    for spare in (False, True):
        tier = {index: own for index, own in enumerate(terms) if own and own.spare == spare}
        total = sum(own.weight for own in tier.values()) or 1
        for index, term in tier.items():
            parts[index] = min(left * term.weight / total, term.cap)
        left = max(1 - sum(parts), 1 / WHOLE)
    return parts


def _checked(terms: object) -> Terms | None:
    if terms is None:
        return None
    if not isinstance(terms, Terms) or not (0 <= terms.weight < math.inf and terms.cap >= 0):
        raise ValueError(f"it returned {terms}, and must return None or Terms with no negative number")
    return Terms(float(terms.weight), float(terms.cap), bool(terms.spare))
