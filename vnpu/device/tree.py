"""A card's slices as a tree, and the rule that keeps a guest within its own."""

from vnpu.model.errors import BadInput, DoesNotFit
from vnpu.model.spec import PRIORITIES
from vnpu.model.units import MIB, WHOLE, format_share, format_size, parse_name
from vnpu.sched import policies
from vnpu.sched.allowances import Node
from vnpu.wire.documents import field, optional
from vnpu.wire.window import MAX_LEASES

LEASE_SEPARATOR = "@"  # No name holds it, so a guest cannot spell another tenant's slice.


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
        name, lease = field(entry, "name", str), _lease(root.name, entry)
        parent = lease.parent
        if lease.name in free or parent not in free or lease.share < 0 or lease.memory < MIB:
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


def check_holds_leases(node: Node, children: list[Node]) -> None:
    """The host's ledger knows nothing of a guest's slices, so only the card can refuse this."""
    leased = sum(child.memory for child in children if LEASE_SEPARATOR in child.name)
    if LEASE_SEPARATOR not in node.name and leased > node.memory:
        raise DoesNotFit(
            f"The guest has cut {format_size(leased)} of the slice '{node.name}' into slices, which is more than "
            f"{format_size(node.memory)}. Shrink or delete those in the guest first."
        )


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
