"""A host's own choices, from its settings file."""

from collections.abc import Callable
from dataclasses import field

from vnpu.types.alerts import AlertRule, Receiver
from vnpu.types.frozen import frozen
from vnpu.types.spec import DeviceMatch, SliceSpec
from vnpu.types.transports import DEFAULT_PCI_ID
from vnpu.types.units import WHOLE


@frozen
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


_PARTS = {"whole": 1, "half": 2, "quarter": 4, "eighth": 8}
BUILT_IN_TEMPLATES = {name: SliceSpec("", share=WHOLE // parts) for name, parts in _PARTS.items()}


@frozen
class Fleet:
    placement: str  # The URL of OpenStack Placement.
    uri: str | None = None  # By which others reach this host. One that only gives orders has none.
    token_file: str | None = None
    cpu_ratio: int = 4  # Shared vCPUs for each CPU.


@frozen
class Settings:
    reserved_cpus: tuple[int, ...] = ()
    shared_cpus: tuple[int, ...] = ()  # Empty: whatever nobody owns.
    reserved_memory: int = 0  # On each node.
    memory_ratio: float = 1  # Above 1, memory that is bound to no node is overcommitted.
    strategy: str = "pack"
    rule: Rule | None = None
    aliases: dict[str, DeviceMatch] = field(default_factory=dict)
    resources: dict[str, SliceSpec] = field(default_factory=dict)  # What one unit of each class is.
    emulator: str | None = None  # For new VMs of the host's own architecture.
    pci_id: str = DEFAULT_PCI_ID  # Of a vNPU over vfio-user.
    templates: dict[str, SliceSpec] = field(default_factory=dict)
    blank_bitstreams: tuple[str, ...] = ()  # What wipes a region, for each kind of FPGA.
    fleet: Fleet | None = None
    alerts: tuple[AlertRule, ...] = ()
    receivers: tuple[Receiver, ...] = ()

    @property
    def all_templates(self) -> dict[str, SliceSpec]:
        return BUILT_IN_TEMPLATES | self.templates
