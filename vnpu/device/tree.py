"""A card's slices as a tree, and the rule that keeps a guest within its own."""

from dataclasses import dataclass

from vnpu.model.errors import BadInput, DoesNotFit
from vnpu.model.units import MIB, WHOLE, format_share, format_size, parse_name
from vnpu.wire.documents import field
from vnpu.wire.window import MAX_LEASES

LEASE_SEPARATOR = "@"  # No name holds it, so a guest cannot spell another tenant's slice.


@dataclass(frozen=True)
class Node:
    name: str
    parent: str | None
    share: int  # Tenths of a percent of the parent.
    memory: int


def part_of_card(nodes: dict[str, Node], name: str) -> float:
    node = nodes[name]
    return node.share / WHOLE * (part_of_card(nodes, node.parent) if node.parent else 1)


def lease_name(root: str, name: str | None) -> str:
    """The card's name for what the guest that holds `root` calls `name`. None is its whole device."""
    return root if name is None else root + LEASE_SEPARATOR + parse_name(name)


def checked_leases(root: Node, asked: list[object]) -> list[Node]:
    """The children that a guest asks for, parents first, if they all fit in `root`."""
    if len(asked) > MAX_LEASES:
        raise DoesNotFit(f"A guest can cut '{root.name}' into at most {MAX_LEASES} slices. Delete one first.")
    free = {root.name: (WHOLE, root.memory)}
    leases = []
    for entry in asked:
        name = field(entry, "name", str)
        assert isinstance(entry, dict)
        parent = lease_name(root.name, entry.get("parent"))
        lease = Node(lease_name(root.name, name), parent, field(entry, "share", int), field(entry, "memory", int))
        if lease.name in free or parent not in free or lease.share < 1 or lease.memory < MIB:
            raise BadInput(f"The slice '{name}' is repeated, comes before its parent, or is empty.")
        share, memory = free[parent]
        if lease.share > share or lease.memory > memory:
            raise DoesNotFit(
                f"The slice '{name}' does not fit: {format_share(share)} and {format_size(memory)} are free."
            )
        free[parent] = (share - lease.share, memory - lease.memory)
        free[lease.name] = (lease.share, lease.memory)
        leases.append(lease)
    return leases
