"""The real queue and planner on a simulated clock. Nothing is run, and the host is only a snapshot.

host = manager.observe(ask_libvirt=False)
simulation = Simulation(host)
for second in range(1000):
    simulation.run_until(second)
    simulation.submit(Request((Need(share=250),), owner="alice"), seconds=30)
simulation.run_until(math.inf)
waits = [task.started - task.submitted for task in simulation.tasks]
"""

import heapq
import math
from dataclasses import replace

from vnpu import planner
from vnpu.tasks import queue
from vnpu.tasks.task import FINISHED, Request, Task
from vnpu.types.host import Host
from vnpu.types.records import key_of


class Simulation:
    def __init__(self, host: Host, max_wait: float = queue.MAX_WAIT) -> None:
        self.host, self.now, self._max_wait = host, 0.0, max_wait
        self._tasks: dict[int, Task] = {}
        self._open: dict[int, float] = {}  # How long each task takes, of those that wait or run.
        self._last_started: dict[str, int] = {}  # By owner.
        self._ends: list[tuple[float, int]] = []
        self._is_decided = True

    @property
    def tasks(self) -> list[Task]:
        """Every task, in the order of submission, with its times and slices so far."""
        return list(self._tasks.values())

    def submit(self, request: Request, seconds: float) -> Task:
        """It arrives now, and will run for so long. DoesNotFit if the host could never hold it."""
        task = Task(len(self._tasks) + 1, request, self.now)
        queue.check_possible(self.host, task)
        self._tasks[task.id], self._open[task.id], self._is_decided = task, seconds, False
        return task

    def run_until(self, moment: float) -> None:
        """With math.inf, until nothing runs, and the clock then stays at the last end."""
        while True:
            self._decide()
            if not self._ends or self._ends[0][0] > moment:
                break
            self.now = self._ends[0][0]
            while self._ends and self._ends[0][0] == self.now:
                self._end(self._tasks[heapq.heappop(self._ends)[1]])
        if self.now < moment < math.inf:
            self.now = moment

    def _decide(self) -> None:
        if self._is_decided:
            return
        known = (self._tasks[number] for number in {*self._open, *self._last_started.values()})
        decision = queue.decide(self.host, known, self.now, self._max_wait)
        self.host, self._is_decided = decision.host, True
        self._tasks |= {task.id: task for task in decision.waiting}
        for task in (start.task for start in decision.starts):
            self._tasks[task.id], self._last_started[task.request.owner] = task, task.id
            heapq.heappush(self._ends, (self.now + self._open[task.id], task.id))

    def _end(self, task: Task) -> None:
        plan = planner.plan_delete(self.host, (key_of("slice", held.name) for held in task.slices))
        gone = {resource.key for resource in plan.delete}
        self.host = replace(
            self.host, resources={k: resource for k, resource in self.host.resources.items() if k not in gone}
        )
        self._tasks[task.id], self._is_decided = replace(task, state=FINISHED, ended=self.now, exit_code=0), False
        del self._open[task.id]
