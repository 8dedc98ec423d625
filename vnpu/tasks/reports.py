"""A task as plain data. The fields are public, and docs/tasks.md lists them."""

from typing import Any

from vnpu.model.codec import to_plain
from vnpu.model.units import percent
from vnpu.tasks.task import Task


def row(task: Task) -> dict[str, Any]:
    request = task.request
    needs = [to_plain(need) | {"label": label} for label, need in zip(request.labels, request.needs, strict=True)]
    return {
        "id": task.id,
        "name": task.name,
        "state": task.state,
        "reason": task.reason,
        "exit_code": task.exit_code,
        "owner": request.owner,
        "priority": request.priority,
        "submitted": task.submitted,
        "started": task.started,
        "ended": task.ended,
        "command": list(request.command),
        "image": request.image and request.image.source,
        "strategy": request.strategy,
        "needs": list(map(_in_percent, needs)),
        "slices": list(map(_in_percent, to_plain(task.slices))),
        "cards": task.cards,
    }


def _in_percent(plain: dict[str, Any]) -> dict[str, Any]:
    """A real card that does not say how much memory a slice has gives 0."""
    return plain | {"share": plain["share"] and percent(plain["share"]), "memory": plain["memory"] or None}
