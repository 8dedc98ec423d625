"""Placing one of a guest's cells on one host node: its pins and its pages."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from vnpu.allocation.claims import Claims
from vnpu.allocation.request import Request
from vnpu.types.placement import Cell
from vnpu.types.topology import Node, Topology
from vnpu.types.units import format_cpus, format_size


class CellFit(NamedTuple):
    pins: dict[int, int]
    emulator: int | None
    page_size: int | None


def fit_cell(
    topology: Topology, claims: Claims, request: Request, cell: Cell, threads: int, node: Node, is_first: bool
) -> CellFit | str:
    """Its place on the node, or the figure that rules the node out."""
    policy, free = request.tuning.thread_policy, set(claims.free_cpus(node.cpus))
    pins = take(topology, free, cores_to_pin(request, threads, cell.vcpus), policy)
    if isinstance(pins, str):
        return pins + _taken(claims, node)
    used = {*pins.values(), *idle_siblings(topology, pins.values(), policy)}
    emulator = None
    if is_first and request.tuning.emulator_policy == "isolate":
        if not free - used:
            return f"it has {len(free)} free CPUs, and the vCPUs leave none for the emulator{_taken(claims, node)}"
        # One whose core is broken into already, if there is one.
        emulator = min(free - used, key=lambda cpu: (len((free - used).intersection(topology.core_of[cpu])), -cpu))
    floats = any(vcpu in request.enabled and vcpu not in request.dedicated for vcpu in cell.vcpus)
    if floats and not set(claims.pool(node.cpus)) - used - {emulator}:
        return f"it has no CPU left for shared vCPUs{_taken(claims, node)}"
    page_size = _pages(claims, node, cell.memory, request.tuning.page_size or cell.page_size)
    return page_size if isinstance(page_size, str) else CellFit(pins, emulator, page_size)


def cores_to_pin(request: Request, threads: int, among: Collection[int]) -> list[list[int]]:
    """A guest core gets all its pins once one thread is enabled, so that the others find their siblings free."""
    active = (core for core in request.cores(threads) if any(vcpu in request.enabled for vcpu in core))
    return list(
        filter(None, ([vcpu for vcpu in core if vcpu in request.dedicated and vcpu in among] for core in active))
    )


def take(
    topology: Topology, free: set[int], guest_cores: Sequence[Sequence[int]], policy: str | None
) -> dict[int, int] | str:
    """A CPU for each vCPU, with each guest core on one host core. Whole cores are used before broken ones."""
    if not guest_cores:
        return {}
    cores = [part for core in topology.cores if (part := [cpu for cpu in core if cpu in free])]
    threads, count = max(map(len, guest_cores)), sum(map(len, guest_cores))
    if policy == "isolate":
        cores, kind = [part for part in cores if _is_whole(topology, part)], "wholly free cores"
    elif threads > 1:
        cores, kind = [part for part in cores if len(part) >= threads], f"cores with {threads} free threads"
    elif policy == "require":
        cores, kind = [part for part in cores if len(part) > 1], "free CPUs that have a free sibling"
    else:
        kind = "free CPUs"
    dense = threads == 1 and policy != "isolate"
    cores = _best_first(topology, cores, len(guest_cores), dense)
    places = [[cpu] for part in cores for cpu in part] if dense else cores
    if len(places) < len(guest_cores):
        return f"it has {len(places)} {kind}, and {count} dedicated vCPUs need {len(guest_cores)}"
    pairs = (zip(core, part, strict=False) for core, part in zip(guest_cores, places, strict=False))
    return {vcpu: cpu for pair in pairs for vcpu, cpu in pair}


def idle_siblings(topology: Topology, pinned: Collection[int], policy: str | None) -> tuple[int, ...]:
    siblings = (
        {sibling for cpu in pinned for sibling in topology.core_of.get(cpu, ())} if policy == "isolate" else set()
    )
    return tuple(sorted(siblings.difference(pinned)))


def _is_whole(topology: Topology, part: Sequence[int]) -> bool:
    return len(part) == len(topology.core_of[part[0]])


def _best_first(topology: Topology, cores: list[list[int]], needed: int, dense: bool) -> list[list[int]]:
    """Under the fullest last-level cache that holds them all, or else under the fewest caches."""
    room = Counter[int | None]()
    for part in cores:
        room[topology.last_cache_of.get(part[0])] += (len(part) if dense else 1) * _is_whole(topology, part)

    def order(part: list[int]) -> tuple[int, ...]:
        cache = topology.last_cache_of.get(part[0])
        fits = room[cache] >= needed
        # The host's own work gathers on its first core.
        is_first = topology.cpus[0] in topology.core_of[part[0]]
        return not _is_whole(topology, part), not fits, room[cache] * (1 if fits else -1), -(cache or 0), is_first

    return sorted(cores, key=order)


def _pages(claims: Claims, node: Node, memory: int, wanted: int | str | None) -> int | str | None:
    """The page size to use, None for ordinary pages, or the shortfall. As in Nova, the largest that fits wins."""
    huge = sorted((pool.size for pool in node.huge_pages if pool.total), reverse=True)
    choices: dict[int | str | None, Sequence[int | None]] = {"large": huge, "any": [*huge, None], "small": [None]}
    shortfalls = []
    for size in [wanted] if isinstance(wanted, int) else choices[wanted or "small"]:
        free = claims.free_memory(node, size)
        if size and memory % size:
            shortfalls.append(f"{format_size(memory)} is not a whole number of {format_size(size)} pages")
        elif free is None or free >= memory:
            return size
        elif size:
            shortfalls.append(
                f"it has {free // size} free huge pages of {format_size(size)}, and {memory // size} are needed"
            )
        else:
            shortfalls.append(f"it has {format_size(free)} of free memory, and {format_size(memory)} is needed")
    return "; ".join(shortfalls) or f"it has no huge pages, and {format_size(memory)} of them is needed"


def _taken(claims: Claims, node: Node) -> str:
    owners = [f"{owner} has {format_cpus(cpus)}" for owner, cpus in claims.by_owner(node.cpus).items()]
    return f" ({'; '.join(owners)})" if owners else ""
