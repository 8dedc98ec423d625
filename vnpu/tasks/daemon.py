"""The pool's daemon. It holds no state of its own, so it may be killed at any point.

A task's slices are made, then it is stored as running, and then its keeper is started. At its end its slices are
deleted, and then it is stored as ended. So a slice of a task that is not running is left over, and a running task
that has not begun can be begun.
"""

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from vnpu.ledger.store import Ledger
from vnpu.linux import daemons
from vnpu.linux.loop import Loop
from vnpu.logs import writing
from vnpu.logs.events import announce
from vnpu.manager import Manager
from vnpu.manager.target import Target
from vnpu.tasks import queue, runs
from vnpu.tasks.conditions import Conditions
from vnpu.tasks.keeper import Outcome
from vnpu.tasks.runs import Run
from vnpu.tasks.store import Store
from vnpu.tasks.task import CANCELLED, FAILED, FINISHED, ORIGIN_PREFIX, RUNNING, WAITING, Task
from vnpu.types.errors import NotReady, VnpuError

log = logging.getLogger(__name__)
ENDED_KEPT = 1000
_POLL = 0.1  # Other commands do not know of the pool, so it looks at the ledger's change counter.
_RETRY = 10.0  # For what no file shows: a real card that has come back, or an error that has passed.


class _Empty(Exception):
    """There is nothing left to look after."""


def ensure(target: Target) -> None:
    layout = target.layout
    runs.pool_folder(layout).mkdir(0o700, exist_ok=True)
    writing.serving.set(layout.state)
    if daemons.is_outdated(runs.pool_folder(layout), layout.state):
        daemons.stop(runs.pool_folder(layout))
    daemons.ensure(runs.pool_folder(layout), __name__, *_arguments(target))


def _arguments(target: Target) -> list[str]:
    return [str(target.layout.sysfs), str(target.settings_file.absolute()), target.named_uri or ""]


def make_room_for(target: Target, conditions: Conditions, tasks: Collection[Task]) -> None:
    """End a daemon that is more confined than this submitter, or has other settings. The submitter starts the next."""
    folder = runs.pool_folder(target.layout)
    settings = own = _arguments(target)[1]
    with contextlib.suppress(ProcessLookupError, FileNotFoundError, ValueError):  # It may end at any moment.
        if (pid := daemons.pid_of(folder)) is None:
            return
        *_, settings, _uri, _end = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        if settings == own and Conditions.of(pid).allows(conditions):
            return
    for task in (task for task in tasks if task.state == WAITING):
        theirs = task.request.conditions
        if settings != own:
            raise NotReady(
                f"The task '{task.name}' waits under the settings in {settings}, and a pool has only one set. "
                "Give those with --settings, or submit once it has started."
            )
        if theirs and not conditions.allows(theirs) and not theirs.can_be_entered():
            raise NotReady(
                f"The task '{task.name}' waits with limits or a priority that this shell cannot give, and the pool "
                "cannot give this shell's. Submit once that has started, or from a shell without `ulimit` or `nice`."
            )
    daemons.stop(folder)


def leftovers(ledger: Ledger, running: Collection[Task]) -> list[str]:
    """The keys of the slices that were made for any other task."""
    origins = {task.origin for task in running}
    made = (resource for resource in ledger.resources().values() if (resource.origin or "").startswith(ORIGIN_PREFIX))
    return [resource.key for resource in made if resource.origin not in origins]


def announce_end(task: Task) -> None:
    message = f"The task '{task.name}' {'was cancelled' if task.state == CANCELLED else task.state}."
    slices = [held.name for held in task.slices]
    subject: dict[str, Any] = {"exit_code": task.exit_code, "slices": slices, "cards": task.cards}
    announce(log, f"task-{task.state}", " ".join(filter(None, (message, task.reason))), task=task.name, **subject)


class _Daemon:
    def __init__(self, target: Target, store: Store) -> None:
        self._target, self._store, self._ledger = target, store, Ledger(target.layout.state)
        self._loop = Loop()
        self._keepers: dict[int, int] = {}  # A pidfd for each, by its task's id.
        self._seen: object = None
        self._due = 0.0
        self._complaint = ""

    def step(self) -> None:
        self._loop.step(_POLL)
        if not self._store.path.exists():
            raise _Empty
        now = self._store.version_stamp(), self._ledger.resources()
        if now == self._seen and time.monotonic() < self._due:
            return
        self._seen = now
        with self._target.session(recover=False) as manager:
            self._round(manager)
        self._due = time.monotonic() + _RETRY
        if not self._store.has_open_tasks():
            raise _Empty

    def _round(self, manager: Manager) -> None:
        for part in (self._recover, self._tend_all, self._sweep, self._start_what_fits, self._forget_old):
            try:
                part(manager)
            except (VnpuError, OSError) as error:
                if str(error) != self._complaint:
                    log.warning("The task pool will try again: %s", error)
                self._complaint = str(error)

    def _in_state(self, state: str) -> list[Task]:
        return [task for task in self._store.open_tasks() if task.state == state]

    def _recover(self, manager: Manager) -> None:
        manager.recover(ask_libvirt=False)

    def _tend_all(self, manager: Manager) -> None:
        for task in self._in_state(RUNNING):
            self._tend(manager, task)

    def _sweep(self, manager: Manager) -> None:
        if keys := leftovers(manager.ledger, self._in_state(RUNNING)):
            manager.delete(keys, missing_ok=True)

    def _start_what_fits(self, manager: Manager) -> None:
        if not (waiting := self._in_state(WAITING)):
            return
        try:
            # Only a container can have a real card, which someone else's VM may hold.
            may_use_real = any(task.request.image for task in waiting) and any(c.offers for c in manager.cards())
            host = manager.observe(ask_libvirt=None if may_use_real else False)
        except VnpuError as error:
            with self._store.transaction():
                for task in waiting:
                    self._say_why(task, str(error))
            return
        decision = queue.decide(host, self._store.for_the_queue(), time.time())
        with self._store.transaction():
            for task in decision.waiting:
                self._store.change(task, reason=task.reason, overtaken=task.overtaken)
        for start in decision.starts:
            self._start(manager, start)

    def _start(self, manager: Manager, start: queue.Start) -> None:
        task = self._store.find(start.task.id)
        if task.state != WAITING:
            return
        try:
            slices = queue.held_in(manager.apply(start.spec, only_new=True), task)
        except (VnpuError, OSError) as error:
            # Another command took the room, or the card is at fault. Failing would throw the whole queue away.
            self._say_why(task, f"Its slices could not be made: {error}")
            return
        shutil.rmtree(runs.folder_of(manager.layout, task.id), ignore_errors=True)  # Of a store that was removed.
        running = self._store.change(task, state=RUNNING, started=time.time(), slices=slices, reason=None)
        if running is None:
            self._sweep(manager)
            return
        message = f"The task '{task.name}' started on {', '.join(running.cards)}."
        announce(
            log, "task-started", message, task=task.name, slices=[held.name for held in slices], cards=running.cards
        )
        self._tend(manager, running)

    def _tend(self, manager: Manager, task: Task) -> None:
        """It stays running for as long as its slices cannot be given back."""
        run = Run(manager.layout, task)
        try:
            if outcome := self._outcome(manager, task, run):
                run.clear_up()
                task = self._with_usage(manager, task)
                own = [key for key, resource in manager.ledger.resources().items() if resource.origin == task.origin]
                manager.delete(own, missing_ok=True)
                self._end(task, outcome)
        except (VnpuError, OSError) as error:
            self._say_why(task, f"It cannot give its slices back yet: {error}")

    def _with_usage(self, manager: Manager, task: Task) -> Task:
        """Stored before its slices go, since their counters go with them."""
        used = {name: use for reading in manager.readings().values() for name, use in reading.slices.items()}
        slices = tuple(
            replace(held, busy_seconds=use.busy_seconds, peak_memory=use.peak_memory)
            if (use := used.get(held.name))
            else held
            for held in task.slices
        )
        return self._store.change(task, slices=slices) or task

    def _outcome(self, manager: Manager, task: Task, run: Run) -> Outcome | None:
        if not run.has_begun and task.grace is None:
            try:
                run.begin(manager, self._store.environment(task))
            except (VnpuError, OSError) as error:
                if not run.has_begun:
                    return Outcome(time.time(), None, f"It could not be started: {error}")
        if task.id not in self._keepers:
            if (pidfd := run.open_keeper()) is None:
                return run.outcome()
            self._keepers[task.id] = pidfd
            self._loop.watch(pidfd, lambda: self._note_exit(task.id))
        if task.grace is not None:
            run.stop(self._keepers[task.id])
        return None

    def _note_exit(self, number: int) -> None:
        pidfd = self._keepers.pop(number)
        self._loop.forget(pidfd)
        os.close(pidfd)
        self._due = 0

    def _end(self, task: Task, outcome: Outcome) -> None:
        state, reason = FAILED if outcome.reason else FINISHED, outcome.reason
        if outcome.was_stopped and task.grace is not None:
            state, reason = CANCELLED, None
        elif outcome.was_stopped:  # Even an exit status of 0 does not say that its work was done.
            state, reason = FAILED, "It was stopped from outside, as when the machine shuts down."
        if ended := self._store.change(
            task, state=state, ended=outcome.ended, exit_code=outcome.exit_code, reason=reason
        ):
            announce_end(ended)

    def _say_why(self, task: Task, reason: str) -> None:
        if task.reason != reason:
            self._store.change(task, reason=reason)

    def _forget_old(self, manager: Manager) -> None:
        for number in self._store.ended_before_the_last(ENDED_KEPT):
            shutil.rmtree(runs.folder_of(manager.layout, number), ignore_errors=True)
            self._store.remove(number)


def main(folder: str, sysfs: str, settings: str, uri: str) -> None:
    target = Target.of(uri or None, Path(folder).parent, Path(sysfs), Path(settings))

    def prepare(cleanup: contextlib.ExitStack) -> Callable[[], None]:
        return _Daemon(target, cleanup.enter_context(contextlib.closing(Store(target.layout.state)))).step

    with contextlib.suppress(_Empty):
        daemons.run(Path(folder), prepare)
    # Whoever submitted a task while this still held its lock took it for a daemon that would stay.
    with contextlib.closing(Store(target.layout.state)) as store:
        if store.has_open_tasks():
            ensure(target)
