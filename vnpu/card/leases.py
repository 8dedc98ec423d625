"""A card's slices as a tree, and the rule that keeps a guest within its own."""

from collections.abc import Iterable

from vnpu.allocation.free import check_children
from vnpu.sched import policies
from vnpu.sched.allowances import Node
from vnpu.types.errors import BadInput, DoesNotFit
from vnpu.types.records import LEASE_SEPARATOR, Grant
from vnpu.types.spec import PRIORITIES
from vnpu.types.units import MIB, WHOLE, parse_name
from vnpu.wire.documents import field, optional
from vnpu.wire.window import MAX_LEASES


def lease_name(root: str, name: str | None) -> str:
    """The card's name for what the guest that holds `root` calls `name`. None is its whole device."""
    return root if name is None else root + LEASE_SEPARATOR + parse_name(name)


def checked_leases(root: Node, asked: list[object]) -> list[Node]:
    """The children that a guest asks for, parents first, if they all fit in `root`."""
    if len(asked) > MAX_LEASES:
        raise DoesNotFit(f"A guest can cut '{root.name}' into at most {MAX_LEASES} slices. Delete one first.")
    nodes = {root.name: root}
    for lease in (_lease(root.name, entry) for entry in asked):
        if lease.name in nodes or lease.parent not in nodes or lease.share < 0 or lease.memory < MIB:
            raise BadInput(f"The slice '{_inner(lease)}' is repeated, comes before its parent, or is empty.")
        nodes[lease.name] = lease
    leases = list(nodes.values())[1:]
    for parent in nodes.values():
        check_children(f"slice '{_inner(parent)}'", parent.memory, _cut_from(parent, leases))
    return leases


def check_holds_leases(node: Node, others: Iterable[Node]) -> None:
    """The host's ledger knows nothing of a guest's slices, so only the card can refuse to shrink beneath them."""
    if LEASE_SEPARATOR not in node.name:
        leases = _cut_from(node, (other for other in others if LEASE_SEPARATOR in other.name))
        check_children(f"guest that has '{node.name}'", node.memory, leases, held=leases)


def _cut_from(parent: Node, nodes: Iterable[Node]) -> dict[str, Grant]:
    return {_inner(node): Grant(node.share, node.memory) for node in nodes if node.parent == parent.name}


def _inner(node: Node) -> str:
    return node.name.rpartition(LEASE_SEPARATOR)[2]


def _lease(root: str, entry: object) -> Node:
    priority, ceiling = optional(entry, "priority", str) or "normal", optional(entry, "ceiling", int)
    if priority not in PRIORITIES or not 0 <= (ceiling or 0) <= WHOLE:
        raise BadInput("A slice has an unknown priority, or a ceiling that is not a share.")
    policy = optional(entry, "policy", str)
    return Node(
        lease_name(root, field(entry, "name", str)),
        lease_name(root, optional(entry, "parent", str)),
        field(entry, "share", int),
        field(entry, "memory", int),
        priority,
        ceiling,
        policies.built_in(policy) if policy else None,  # A guest cannot have the host run its code.
    )
