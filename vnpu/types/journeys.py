"""What two hosts say to each other about a VM that moves."""

from pathlib import Path

from vnpu.types.domain import DomainConfig
from vnpu.types.frozen import frozen
from vnpu.types.records import Vm


@frozen
class Traveller:
    """Its spec asks for slices like those that it has, on no card in particular."""

    vm: Vm
    origin: str | None
    definition: str  # Without its slices.
    folder: Path | None  # It has the same path on both hosts. Someone else's domain has none.
    is_copied: bool
    is_live: bool
    trip: str  # Tells this move from any other of the same VM.
    probe: Path | None = None  # A file of the source's, which the destination sees if they share that folder.
    shared_files: tuple[str, ...] = ()  # The others that it needs there.
    empty_disks: tuple[tuple[str, str, int], ...] = ()  # To make for a live copy: each one's name, format and size.
    sockets: Path | None = None  # A folder for those through which a live migration goes.


@frozen
class Welcome:
    config: DomainConfig
    libvirt_socket: str


@frozen
class Journey:
    """Each host keeps one until the move is settled. The source alone decides how, and the destination waits for it."""

    traveller: Traveller
    destination: str | None = None  # None on the destination itself.
    was_running: bool = False
    is_stopping: bool = False  # Its guest has been told to shut down, and may not be done.
    is_committed: bool = False
    is_given_up: bool = False  # The VM is at home again, and only the destination is yet to be told.
    tried_at: float = 0.0  # When settling it last failed.
