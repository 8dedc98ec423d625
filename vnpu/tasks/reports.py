"""A task as people and programs are told of it. The fields are public, and docs/tasks.md lists them."""

from dataclasses import replace

from vnpu.tasks.task import Held, Need, Task
from vnpu.types.frozen import frozen
from vnpu.types.units import percent


@frozen
class TaskReport:
    id: int
    name: str
    state: str
    reason: str | None
    exit_code: int | None
    owner: str
    priority: int
    submitted: float
    started: float | None
    ended: float | None
    command: tuple[str, ...]
    image: str | None
    strategy: str | None
    needs: list[dict[str, object]]
    slices: list[dict[str, object]]
    cards: list[str]


def of(task: Task) -> TaskReport:
    request = task.request
    standing = task.id, task.name, task.state, task.reason, task.exit_code, request.owner, request.priority
    program = request.command, request.image.source if request.image else None
    needs = [_in_percent(replace(need, label=label)) for label, need in zip(request.labels, request.needs, strict=True)]
    times, held = (task.submitted, task.started, task.ended), list(map(_in_percent, task.slices))
    return TaskReport(*standing, *times, *program, request.strategy, needs, held, task.cards)


def _in_percent(size: Need | Held) -> dict[str, object]:
    """A real card that does not say how much memory a slice has gives 0."""
    return vars(size) | {"share": size.share and percent(size.share), "memory": size.memory or None}
