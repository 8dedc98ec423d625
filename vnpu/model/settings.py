"""A host's own choices, from its settings file."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vnpu.model.spec import DeviceMatch, SliceSpec
from vnpu.model.transports import DEFAULT_PCI_ID


@dataclass(frozen=True)
class Candidate:
    """One way to place a VM or a slice, which fits. Public: it is what a user's rule is given."""

    name: str  # The VM's, or the slice's.
    nodes: tuple[int, ...]  # Empty for a slice, and for a VM that would float over the host.
    cards: tuple[str, ...]
    free_cpus: int  # On those nodes, beforehand.
    free_memory: int
    free_share: float  # The sum over those cards, in percent.


# Gives a score, of which the highest wins, or the reason why the candidate is ruled out.
Rule = Callable[[Candidate], float | str]


@dataclass(frozen=True)
class Settings:
    reserved_cpus: tuple[int, ...] = ()
    shared_cpus: tuple[int, ...] = ()  # Empty: whatever nobody owns.
    reserved_memory: int = 0  # On each node.
    strategy: str = "pack"
    rule: Rule | None = None
    aliases: dict[str, DeviceMatch] = field(default_factory=dict)
    resources: dict[str, SliceSpec] = field(default_factory=dict)  # What one unit of each class is.
    emulator: str | None = None  # For new VMs of the host's own architecture.
    pci_id: str = DEFAULT_PCI_ID  # Of a vNPU over vfio-user.
