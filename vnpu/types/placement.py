"""Where a VM runs. The ledger stores these, so a field may be added only with a default."""

from vnpu.types.frozen import frozen

Cpus = tuple[int, ...]


@frozen
class Cell:
    """One of a guest's NUMA nodes."""

    vcpus: tuple[int, ...]
    memory: int
    node: int | None = None  # None: it floats over the host.
    page_size: int | None = None  # None: ordinary pages.
    pool: Cpus = ()  # Where those of its vCPUs run that have no pin.


@frozen
class Placement:
    cells: tuple[Cell, ...]
    pins: tuple[Cpus, ...]  # For each vCPU up to the maximum. Empty if it floats.
    threads: int = 1  # In each guest core.
    idle: Cpus = ()  # Siblings that are held so that nothing else runs on its cores.
    emulator: Cpus = ()  # Where QEMU's own threads run, the I/O threads among them.
    emulator_isolated: bool = False

    @property
    def owned(self) -> frozenset[int]:
        """The CPUs that it has to itself."""
        pinned = (cpu for pin in self.pins for cpu in pin)
        return frozenset((*pinned, *self.idle, *(self.emulator if self.emulator_isolated else ())))

    @property
    def floating(self) -> frozenset[int]:
        """The CPUs that it shares."""
        pools = (cpu for cell in self.cells for cpu in cell.pool)
        return frozenset((*pools, *self.emulator)) - self.owned

    @property
    def nodes(self) -> tuple[int, ...]:
        return tuple(cell.node for cell in self.cells if cell.node is not None)

    def cell_of(self, vcpu: int) -> Cell:
        return next(cell for cell in self.cells if vcpu in cell.vcpus)

    def cpus_of(self, vcpu: int) -> Cpus:
        return self.pins[vcpu] or self.cell_of(vcpu).pool
