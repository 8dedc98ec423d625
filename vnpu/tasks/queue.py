"""Which tasks start now. This is pure: it has no clock, and reads and changes nothing.

The pool's daemon calls `decide` whenever a task or the ledger changes, and `Simulation` does so on a clock of its own.
Time passing by itself never lets a task start.

Waiting tasks take turns in this order, and each starts if it fits:
1. the highest priority;
2. those that have been overtaken for longer than `max_wait`;
3. the owner whose running tasks hold the least share, then the one that has gone longest without a start;
4. the first submitted.

One that does not fit keeps the cards that it could use from every lower priority, and after `max_wait` from its equals
too, so they drain until it fits. One that would not fit even with no task running keeps nothing, and holds no one up.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from vnpu import planner
from vnpu.tasks import slices
from vnpu.tasks.task import RUNNING, WAITING, Held, Task
from vnpu.types.errors import BadInput, DoesNotFit, VnpuError
from vnpu.types.frozen import frozen
from vnpu.types.host import Host
from vnpu.types.plan import Busy, Plan
from vnpu.types.records import Slice, describe, key_of
from vnpu.types.spec import Spec

MAX_WAIT = 60.0


@frozen
class Start:
    task: Task  # As it is once it runs.
    spec: Spec  # Its slices, to be applied all or none.


@frozen
class Decision:
    starts: tuple[Start, ...]  # In order.
    waiting: tuple[Task, ...]  # Those whose `reason` or `overtaken` has changed. Keep them for the next call.
    host: Host  # With the slices of those that start.


def check_possible(host: Host, task: Task) -> None:
    """Refuse a task that would not fit even on empty cards."""
    try:
        _plan(slices.at_its_best(host), task, {})
    except DoesNotFit as error:
        raise DoesNotFit(
            f"This host could never hold the task, even with every card empty. {error} "
            "Ask for less, or add a card; `vnpu card-list` shows what there is."
        ) from None


def decide(host: Host, tasks: Iterable[Task], now: float, max_wait: float = MAX_WAIT) -> Decision:
    """`tasks` are those that wait or run, and at least the one that each owner started last."""
    return _Round(host, list(tasks), now, max_wait).decide()


def held_in(plan: Plan, task: Task) -> tuple[Held, ...]:
    made = {resource.record.name: resource.record for resource in plan.create if isinstance(resource.record, Slice)}
    granted = {label: made[task.slice_name(label)] for label in task.request.labels}
    return tuple(
        Held(label, child.name, child.card, child.grant.share, child.grant.memory) for label, child in granted.items()
    )


def _plan(host: Host, task: Task, kept: dict[str, str]) -> tuple[Spec, Plan]:
    spec = slices.choose(host, task, kept)
    return spec, planner.plan_apply(host, spec)


class _Round:
    def __init__(self, host: Host, tasks: list[Task], now: float, max_wait: float) -> None:
        self._host, self._drained, self._now, self._max_wait = host, slices.without_tasks(host), now, max_wait
        self._before = {task.id: task for task in tasks if task.state == WAITING}
        self._waiting = dict(self._before)
        self._starts: list[Start] = []
        self._held, self._served = Counter[str](), dict[str, float]()
        self._kept: dict[str, str] = {}  # By card, the reason why no later task may use it.
        self._heads: list[tuple[int, frozenset[str]]] = []  # Each owner's first task that waits for these cards.
        self._awaited: dict[str, frozenset[str]] = {}  # Those cards, by owner.
        # Room only shrinks in a round, so what one task is refused, so are the later ones that ask the same.
        self._refused: dict[object, tuple[str, frozenset[str]]] = {}
        for task in tasks:
            self._count(task)

    def decide(self) -> Decision:
        ordered = sorted(self._before.values(), key=lambda task: (-task.request.priority, task.id))
        for _, equals in groupby(ordered, key=lambda task: task.request.priority):
            for task in self._turns(list(equals)):
                self._try(task)
            for head, cards in self._heads:
                self._keep(self._waiting[head], cards)
            self._heads.clear()
        changed = (task for task in self._waiting.values() if task is not self._before[task.id])
        return Decision(tuple(self._starts), tuple(changed), self._host)

    def _turns(self, equals: list[Task]) -> Iterator[Task]:
        """Lazily, since each start changes whose turn is next."""
        yield from sorted(filter(self._is_overdue, equals), key=lambda task: task.overtaken or 0)
        lines: dict[str, deque[Task]] = {}
        for task in equals:
            if not self._is_overdue(task):
                lines.setdefault(task.request.owner, deque()).append(task)
        while lines:
            owner = min(
                lines, key=lambda owner: (self._held[owner], self._served.get(owner, -math.inf), lines[owner][0].id)
            )
            starts = len(self._starts)
            while lines[owner] and len(self._starts) == starts:
                yield lines[owner].popleft()
            if not lines[owner]:
                del lines[owner]

    def _try(self, task: Task) -> None:
        request = task.request
        # A user's rule is told the task's name, and so may treat two of one size differently.
        seen_as = task.name if self._host.settings.rule else None
        shape = request.needs, request.separate_cards, request.image is None, request.strategy, seen_as
        if shape not in self._refused:
            if taken := [name for name in map(task.slice_name, request.labels) if self._exists(name)]:
                self._wait(task, f"Its slice's name '{taken[0]}' is taken. Delete that slice.", frozenset())
                return
            try:
                self._start(task, *_plan(self._host, task, self._kept))
                return
            except Busy as busy:
                self._refused[shape] = f"A command is changing the {describe(busy.resource.key)}.", self._usable(task)
            except DoesNotFit as error:
                self._refused[shape] = str(error), self._usable(task)
            except VnpuError as error:
                self._refused[shape] = str(error), frozenset()
        self._wait(task, *self._refused[shape])

    def _exists(self, name: str) -> bool:
        return key_of("slice", name) in self._host.resources

    def _usable(self, task: Task) -> frozenset[str]:
        try:
            return slices.usable_cards(self._drained, task)
        except BadInput:  # A rule that fails, or a template that has gone.
            return frozenset()

    def _start(self, task: Task, spec: Spec, plan: Plan) -> None:
        task = replace(task, state=RUNNING, started=self._now, slices=held_in(plan, task), reason=None)
        made = {resource.key: resource for resource in (*plan.create, *plan.update)}
        self._host = replace(self._host, resources=self._host.resources | made)
        self._starts.append(Start(task, spec))
        self._count(task)
        del self._waiting[task.id]
        for head, cards in self._heads:
            if self._waiting[head].overtaken is None and not cards.isdisjoint(task.cards):
                self._waiting[head] = replace(self._waiting[head], overtaken=self._now)

    def _wait(self, task: Task, reason: str, cards: frozenset[str]) -> None:
        if task.reason != reason:
            self._waiting[task.id] = replace(task, reason=reason)
        if self._is_overdue(task):
            self._keep(task, cards)
        # Only an owner's first counts as overtaken, or one long backlog would soon go ahead of everyone else.
        awaited = self._awaited.get(task.request.owner, frozenset())
        if not cards <= awaited:
            self._awaited[task.request.owner] = awaited | cards
            self._heads.append((task.id, cards))

    def _keep(self, task: Task, cards: frozenset[str]) -> None:
        self._kept = dict.fromkeys(cards, f"it is kept for the task '{task.name}'") | self._kept

    def _is_overdue(self, task: Task) -> bool:
        return task.overtaken is not None and self._now - task.overtaken >= self._max_wait

    def _count(self, task: Task) -> None:
        owner = task.request.owner
        if task.started is not None:
            self._served[owner] = max(self._served.get(owner, -math.inf), task.started)
        if task.state == RUNNING:
            self._held[owner] += sum(held.share for held in task.slices)
