"""The task pool, for every front end. Each call opens the store anew, so threads may share a Pool.

pool = Pool(Target.of(None, None, None, None))
task = pool.submit(Request((Need(share=250),), command=("python3", "infer.py"), directory="/srv/job"))
(task,) = pool.wait([task.id])
"""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from vnpu.ledger.store import Ledger
from vnpu.libvirt import domains
from vnpu.logs.events import announce
from vnpu.manager.target import Target
from vnpu.tasks import checks, daemon, keeper, output, queue, runs
from vnpu.tasks.conditions import Conditions
from vnpu.tasks.store import Store
from vnpu.tasks.task import CANCELLED, WAITING, Request, Task
from vnpu.types.errors import NotReady

log = logging.getLogger(__name__)
_POLL = 0.1
_CLEAR_UP_TIMEOUT = 60.0
Name = str | int  # A task's name, or its id.


class Pool:
    def __init__(self, target: Target, dry_run: bool = False) -> None:
        """With `dry_run`, nothing is stored and no daemon is started."""
        domains.check_local(target.uri)
        self._target, self._dry_run = target, dry_run

    def submit(self, request: Request) -> Task:
        """DoesNotFit if the host could never hold it. A command gets this process's environment beneath its own."""
        checks.check(request)
        manager = self._target.manager(dry_run=True, recover=False)
        with contextlib.closing(manager.ledger):
            host = manager.observe(ask_libvirt=False)
        with self._store() as store:
            store.check_name_is_free(request.name)
            task = Task(store.next_id(), request, time.time())
            queue.check_possible(host, task)
            if self._dry_run:
                decision = queue.decide(host, [*store.for_the_queue(), task], task.submitted)
                decided = (*decision.waiting, *(start.task for start in decision.starts))
                return next(other for other in decided if other.id == task.id)
        if request.image is None:
            # A task may submit another, which must not find the first one's slices.
            inherited = {name: value for name, value in os.environ.items() if not name.startswith("VNPU_SLICE")}
            request = replace(request, env=inherited | request.env)
        conditions = Conditions.of(os.getpid())
        with self._store(create=True) as store:
            daemon.make_room_for(self._target, conditions, store.open_tasks())
            task = store.add(replace(request, conditions=conditions), time.time())
        announce(log, "task-queued", f"The task '{task.name}' is queued.", task=task.name, owner=request.owner)
        try:
            daemon.ensure(self._target)
        except NotReady as error:
            log.warning("The task is queued, but will not start until the next task command. %s", error)
        return task

    def tasks(self, with_ended: bool = True) -> list[Task]:
        """In the order of submission."""
        self.revive()
        with self._store() as store:
            return store.tasks() if with_ended else store.open_tasks()

    def find(self, name: Name) -> Task:
        self.revive()
        with self._store() as store:
            return store.find(name)

    def wait(self, names: Iterable[Name], timeout: float | None = None) -> list[Task]:
        """Return once all have ended and given their slices back. NotReady if that takes over `timeout` seconds."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self.revive()
        with self._store() as store:
            tasks = {task.id: task for task in map(store.find, names)}
            seen = None
            while left := [task for task in tasks.values() if not task.has_ended]:
                if time.monotonic() > deadline:
                    raise NotReady(_still(left[0], timeout))
                self._ensure_daemon()
                time.sleep(_POLL)
                if seen != (stamp := store.version_stamp()):
                    tasks |= {task.id: store.find(task.id) for task in left}
                    seen = stamp
        return list(tasks.values())

    def cancel(self, names: Iterable[Name], grace: float = keeper.DEFAULT_GRACE) -> list[Task]:
        """Returns those that had not ended, once they have. A running one has `grace` seconds after SIGTERM."""
        with self._store() as store, store.transaction():
            tasks = list({task.id: task for task in map(store.find, names) if not task.has_ended}.values())
            if self._dry_run:
                return tasks
            at_once = {"state": CANCELLED, "ended": time.time(), "reason": None}
            changed = [store.change(task, **(at_once if task.state == WAITING else {"grace": grace})) for task in tasks]
        ended = [task for task in changed if task and task.has_ended]
        for task in ended:
            daemon.announce_end(task)
        ended += self.wait((task.id for task in tasks if task.state != WAITING), grace + _CLEAR_UP_TIMEOUT)
        return sorted(ended, key=lambda task: task.id)

    def output(self, name: Name, follow: bool = False, tail: int | None = None) -> Iterator[bytes]:
        """What is kept of its standard output and error. With `follow`, also what it prints until it ends."""
        task = self.find(name)
        folder = runs.folder_of(self._target.layout, task.id)
        return output.read(folder, lambda: follow and not self.find(task.id).has_ended, tail)

    def revive(self) -> None:
        """Start the daemon, if it has work."""
        with self._store() as store, contextlib.closing(Ledger(self._target.layout.state, writable=False)) as ledger:
            if store.has_open_tasks() or daemon.leftovers(ledger, ()):
                self._ensure_daemon()

    def _ensure_daemon(self) -> None:
        if not self._dry_run:
            daemon.ensure(self._target)

    def _store(self, create: bool = False) -> contextlib.closing[Store]:
        return contextlib.closing(Store(self._target.layout.state, create))


def _still(task: Task, timeout: float | None) -> str:
    fix = task.reason or f"See `vnpu task-logs {task.name}`."
    return f"The task '{task.name}' is still {task.state} after {timeout:g} s. {fix}"
