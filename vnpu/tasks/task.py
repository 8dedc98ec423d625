"""What a task asks for, and what became of it. The store keeps these, so a field may be added only with a default."""

from dataclasses import field

from vnpu.tasks.conditions import Conditions
from vnpu.types.frozen import frozen
from vnpu.types.spec import Image, Volume
from vnpu.types.units import WHOLE

WAITING, RUNNING, FINISHED, FAILED, CANCELLED = "waiting", "running", "finished", "failed", "cancelled"
STRATEGIES = ("pack", "spread")
ORIGIN_PREFIX = "task/"  # A spec's origin is a name or an absolute path, so none begins like this.


@frozen
class Need:
    """One slice that a task needs."""

    share: int | None = WHOLE  # Tenths of a percent. None goes with a template.
    memory: int | None = None  # None is the same part of the memory as the share.
    card: str | None = None
    template: str | None = None
    label: str = ""  # By which its program finds it. Without one, that is its place among the needs, from 0.


@frozen
class Request:
    needs: tuple[Need, ...]
    command: tuple[str, ...] = ()
    name: str = ""  # Without one, it is task-ID.
    owner: str = ""  # Tasks of one priority are shared out between owners.
    priority: int = 0  # The highest goes first.
    strategy: str | None = None  # None is the host's.
    separate_cards: bool = False  # Whether each need must have a card to itself.
    directory: str = "/"  # Of a command.
    env: dict[str, str] = field(default_factory=dict)
    image: Image | None = None  # With one, it is a container.
    volumes: tuple[Volume, ...] = ()
    network: str | None = None
    conditions: Conditions | None = None  # Its submitter's.

    @property
    def labels(self) -> list[str]:
        return [need.label or str(place) for place, need in enumerate(self.needs)]


@frozen
class Held:
    """A slice that a task has or had. A real card may have given more than was asked."""

    label: str
    name: str
    card: str
    share: int
    memory: int
    busy_seconds: float | None = None  # These two are set as the task ends, if its card can tell.
    peak_memory: int | None = None


@frozen
class Task:
    """Times are in seconds: since the epoch, or on a simulation's clock."""

    id: int
    request: Request
    submitted: float
    state: str = WAITING
    started: float | None = None
    ended: float | None = None
    slices: tuple[Held, ...] = ()
    exit_code: int | None = None
    reason: str | None = None  # Why it waits, or why it failed.
    overtaken: float | None = None  # When a task behind it first took room that it could have used.
    grace: float | None = None  # Once it is asked to stop, the seconds that it has for that.

    @property
    def name(self) -> str:
        return self.request.name or f"task-{self.id}"

    @property
    def origin(self) -> str:
        """Marks its slices in the ledger."""
        return f"{ORIGIN_PREFIX}{self.id}"

    @property
    def cards(self) -> list[str]:
        return list(dict.fromkeys(held.card for held in self.slices))

    @property
    def has_ended(self) -> bool:
        return self.state not in (WAITING, RUNNING)

    def slice_name(self, label: str) -> str:
        return f"task-{self.id}-{label}"
