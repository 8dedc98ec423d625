"""What a VM needs of the host's CPUs and memory, worked out from its spec and any domain beneath it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from vnpu.types.domain import Facts
from vnpu.types.errors import BadInput
from vnpu.types.frozen import frozen
from vnpu.types.placement import Cell, Placement
from vnpu.types.spec import Tuning, VmSpec
from vnpu.types.units import MIB, ceil_div, format_cpus, format_size, parse_cpus, round_up

DEFAULT_MEMORY = 1 << 30


@frozen
class Request:
    name: str
    max_vcpus: int
    enabled: tuple[int, ...]
    memory: int
    dedicated: frozenset[int]  # The vCPUs that get a CPU to themselves while they are enabled.
    tuning: Tuning
    may_float: bool  # Nothing asks for a node, so it can do without one.
    threads: int | None = None  # Fixed, by a domain's own topology.
    cells: tuple[Cell, ...] = ()  # Fixed, by Nova's properties or a domain's own.

    def cores(self, threads: int) -> list[range]:
        """The guest's cores, as ranges of vCPUs."""
        return [range(first, first + threads) for first in range(0, self.max_vcpus, threads)]

    def layouts(self, count: int, most_threads: int) -> Iterator[tuple[int, tuple[Cell, ...]]]:
        """Each way to give it `count` cells, with the threads in each guest core, the most threads first."""
        siblings = self.dedicated and self.tuning.thread_policy != "isolate"
        choices = [self.threads] if self.threads else list(range(most_threads if siblings else 1, 0, -1))
        if self.tuning.is_shaped:  # Shared vCPUs are on no core of the host, and so can be given any threads.
            wanted = dict.fromkeys(shape[2] for shape in self.shapes(count))
            choices = [threads for threads in wanted if threads in choices or not self.dedicated]
        for threads in choices:
            cells = self.cells or self._split(count, threads)
            if cells and self.max_vcpus % threads == 0 and (self.threads or self._keeps_cores_whole(threads, cells)):
                yield threads, cells

    def shapes(self, cells: int) -> list[tuple[int, int, int]]:
        """The sockets, cores and threads that Nova's properties allow, the nearest to those preferred first."""
        count, wanted, limits = self.max_vcpus, self.tuning.cpu_shape, self.tuning.max_cpu_shape
        factors = [factor for factor in range(1, count + 1) if count % factor == 0]
        every = [(s, count // s // t, t) for s in factors for t in factors if count % (s * t) == 0]

        def rank(shape: tuple[int, int, int]) -> tuple[int, ...]:
            matches = sum(own == other for own, other in zip(shape, wanted, strict=False))
            return matches, shape[0] % cells == 0, shape[2] if self.dedicated else -shape[2], shape[0]

        allowed = (shape for shape in every if not any(0 < most < n for n, most in zip(shape, limits, strict=False)))
        return sorted(allowed, key=rank, reverse=True)

    def sockets(self, placement: Placement) -> int | None:
        shapes = self.shapes(len(placement.cells)) if self.tuning.is_shaped else ()
        return next((sockets for sockets, _, threads in shapes if threads == placement.threads), None)

    def _keeps_cores_whole(self, threads: int, cells: tuple[Cell, ...]) -> bool:
        kinds = [self.dedicated, frozenset(self.enabled), *(frozenset(cell.vcpus) for cell in cells)]
        return all(len(kind.intersection(core)) in (0, threads) for core in self.cores(threads) for kind in kinds)

    def _split(self, count: int, threads: int) -> tuple[Cell, ...]:
        """As evenly as whole cores allow, with the memory in proportion."""
        active = [core for core in self.cores(threads) if core[0] in self.enabled]
        spare = [core for core in self.cores(threads) if core[0] not in self.enabled]
        # hw:numa_nodes asks for equal cells, which fewer threads in a core can give.
        is_unequal = self.tuning.numa_nodes and len(active) % count and threads > 1 and not self.threads
        if len(active) < count or is_unequal:
            return ()
        least = MIB if self.tuning.numa_nodes else 2 * MIB
        grain = self.tuning.page_size if isinstance(self.tuning.page_size, int) else least
        parts = _parts(active, count)
        sizes = [self.memory * len(part) // len(active) // grain * grain for part in parts]
        sizes[0] += self.memory - sum(sizes)
        vcpus = [tuple(sorted(itertools.chain(*a, *b))) for a, b in zip(parts, _parts(spare, count), strict=True)]
        return tuple(itertools.starmap(Cell, zip(vcpus, sizes, strict=True))) if all(sizes) else ()


def _parts(items: Sequence[range], count: int) -> list[Sequence[range]]:
    ends = [ceil_div(len(items) * part, count) for part in range(count + 1)]
    return [items[start:end] for start, end in itertools.pairwise(ends)]


def enabled_after(enabled: tuple[int, ...], count: int) -> tuple[int, ...]:
    """libvirt adds the lowest vCPUs that are off, and removes the highest that are on."""
    off = (vcpu for vcpu in itertools.count() if vcpu not in enabled)
    return tuple(sorted((*enabled[:count], *itertools.islice(off, max(count - len(enabled), 0)))))


def make_request(spec: VmSpec, base: Facts | None) -> Request:
    count = spec.vcpus or (len(base.enabled) if base else 1)
    # A domain that has room to grow keeps it.
    roomy = base is not None and len(base.enabled) < base.max_vcpus
    maximum = spec.max_vcpus or max(count, base.max_vcpus if base and roomy else 0)
    if maximum < count:
        raise BadInput(f"The VM '{spec.name}' has {count} vCPUs, and max_vcpus is {maximum}. Raise that.")
    kept = tuple(vcpu for vcpu in base.enabled if vcpu < maximum) if base else ()
    memory = round_up(spec.memory, MIB) if spec.memory else base.memory if base else DEFAULT_MEMORY
    if (spec.current_memory or 0) > memory:
        raise BadInput(f"The VM '{spec.name}' has {format_size(memory)} at most. Ask for less, or raise its memory.")
    _check_policies(spec)
    may_float = spec.cpu_policy == "shared" and not spec.tuning.asks_for_nodes
    request = Request(
        spec.name, maximum, enabled_after(kept, count), memory, _dedicated(spec, maximum), spec.tuning, may_float
    )
    request = replace(request, cells=_stated_cells(request))
    if spec.tuning.is_shaped and base:
        raise BadInput(
            f"The domain '{spec.name}' keeps its own sockets and cores. Leave out hw:cpu_sockets and its like."
        )
    if spec.tuning.is_shaped and not any(request.layouts(spec.tuning.numa_nodes or 1, maximum)):
        raise BadInput(
            f"The {count} vCPUs of the VM '{spec.name}' do not fit within its hw:cpu_max_sockets, hw:cpu_max_cores and "
            "hw:cpu_max_threads. Raise one."
        )
    return _on_base(request, spec, base) if base else request


def _check_policies(spec: VmSpec) -> None:
    tuning, name = spec.tuning, spec.name
    if (spec.cpu_policy == "mixed") != (tuning.dedicated_mask is not None):
        raise BadInput(f"In the VM '{name}', `cpu_policy: mixed` and hw:cpu_dedicated_mask go together. Give both.")
    if spec.cpu_policy == "shared" and (tuning.thread_policy or tuning.emulator_policy == "isolate"):
        key = "hw:cpu_thread_policy" if tuning.thread_policy else "hw:emulator_threads_policy: isolate"
        raise BadInput(f"In the VM '{name}', {key} needs dedicated vCPUs. Set `cpu_policy: dedicated`.")


def _dedicated(spec: VmSpec, count: int) -> frozenset[int]:
    mask = spec.tuning.dedicated_mask
    if mask is None:
        return frozenset(range(count) if spec.cpu_policy == "dedicated" else ())
    # As in Nova, a mask that begins with an exclusion starts from all the vCPUs.
    vcpus = parse_cpus(f"0-{count - 1},{mask}" if mask.lstrip().startswith("^") else mask)
    if vcpus[-1] >= count or len(vcpus) == count:
        raise BadInput(
            f"hw:cpu_dedicated_mask of the VM '{spec.name}' must name some of its vCPUs 0-{count - 1}, but not all."
        )
    return frozenset(vcpus)


def _stated_cells(request: Request) -> tuple[Cell, ...]:
    tuning, name, count = request.tuning, request.name, request.tuning.numa_nodes
    if not (tuning.numa_cpus or tuning.numa_memory):
        if count and (request.max_vcpus % count or request.memory // MIB % count):
            raise BadInput(
                f"The {request.max_vcpus} vCPUs and {format_size(request.memory)} of the VM '{name}' do not divide "
                f"evenly among {count} nodes. Change them, or give hw:numa_cpus.N and hw:numa_mem.N."
            )
        return ()
    if not len(tuning.numa_cpus) == len(tuning.numa_memory) == count:
        raise BadInput(f"The VM '{name}' needs hw:numa_nodes, with hw:numa_cpus.N and hw:numa_mem.N for every node.")
    named = sorted(itertools.chain(*tuning.numa_cpus))
    if named != list(range(request.max_vcpus)):
        raise BadInput(
            f"hw:numa_cpus of the VM '{name}' must name each of its vCPUs 0-{request.max_vcpus - 1} once. "
            f"They name {format_cpus(set(named))}, {len(named)} in all."
        )
    if sum(tuning.numa_memory) != request.memory:
        raise BadInput(
            f"hw:numa_mem of the VM '{name}' adds up to {sum(tuning.numa_memory) // MIB} MB, and its memory is "
            f"{request.memory // MIB} MB. Make them equal."
        )
    return tuple(itertools.starmap(Cell, zip(tuning.numa_cpus, tuning.numa_memory, strict=True)))


def _on_base(request: Request, spec: VmSpec, base: Facts) -> Request:
    """The guest keeps the shape that it knows: its threads, its cells and its huge pages."""
    resized = (request.max_vcpus, request.memory) != (base.max_vcpus, base.memory)
    if base.has_cells and (resized or request.cells or request.tuning.numa_nodes not in (None, len(base.cells))):
        raise BadInput(
            f"The domain '{spec.name}' has NUMA cells of its own, which fix its {base.max_vcpus} vCPUs, "
            f"{format_size(base.memory)} and {len(base.cells)} nodes. Leave those out of the spec, or edit the cells."
        )
    threads = base.threads or (1 if spec.pins == "mend" else None)
    if threads and request.max_vcpus % threads:
        threads = 1
    if (threads or 1) > 1 and request.tuning.thread_policy == "isolate":
        raise BadInput(f"The domain '{spec.name}' has {threads} threads in a core, so they cannot be isolated.")
    cells, tuning = request.cells, replace(request.tuning, affinity=request.tuning.affinity or "preferred")
    if base.has_cells:
        cells = tuple(replace(cell, node=None) for cell in base.cells)
        homeless = set(range(base.max_vcpus)).difference(*(cell.vcpus for cell in cells))
        cells = (replace(cells[0], vcpus=tuple(sorted(homeless.union(cells[0].vcpus)))), *cells[1:])
    else:
        tuning = replace(tuning, page_size=tuning.page_size or base.cells[0].page_size)
    return replace(
        request, threads=threads, cells=cells, tuning=replace(tuning, numa_nodes=len(cells) or tuning.numa_nodes or 1)
    )
