"""Clause 9.2 in real time: a period of arrivals through the host's own task pool."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from vnpu.drivers import DRIVERS
from vnpu.linux import signals
from vnpu.manager import Manager
from vnpu.tasks.pool import Pool
from vnpu.tasks.task import Request, Task
from vnpu.tools.conformance.arrivals import Order
from vnpu.tools.conformance.mounting import ORIGIN
from vnpu.tools.conformance.scheduling import Period, Sample, sample_count
from vnpu.types.errors import DoesNotFit
from vnpu.types.records import Card, Slice

_POLL = 0.1  # A slice's count of its time goes with it, so it is read more often than samples are taken.
_GRACE = 2


class Meter:
    """An emulated card's reading is its busy time. A real card has none."""

    def __init__(self, manager: Manager, card: Card) -> None:
        self._manager, self._card = manager, card
        self._busy: dict[str, float] = {}
        self._sampled_at, self._sampled_busy, self._was_occupied = 0.0, 0.0, False

    def look(self) -> None:
        self._was_occupied |= any(granted.card == self._card.name for granted in self._manager.records(Slice))
        if self._card.cpus:
            slices = DRIVERS[self._card.driver].read(self._manager.layout, self._card, ()).slices
            self._busy |= {name: use.busy_seconds or 0 for name, use in slices.items()}

    def sample(self, now: float) -> Sample:
        """Of the time since the last."""
        busy = sum(self._busy.values())
        reading = min(max(busy - self._sampled_busy, 0) / (now - self._sampled_at), 1.0)
        sample = self._was_occupied, reading if self._card.cpus else None
        self._sampled_at, self._sampled_busy, self._was_occupied = now, busy, False
        return sample


def live_through(
    pool: Pool, meter: Meter, orders: Sequence[Order], request_of: Callable[[Order], Request], seconds: float
) -> Period:
    """What has not ended with the period is cancelled."""
    coming, count = deque(orders), sample_count(seconds)
    own, refusals, samples = set(), [], list[Sample]()
    epoch, began = time.time(), time.monotonic()
    try:
        while len(samples) < count:
            meter.look()
            now = time.monotonic() - began
            if (due := min(int(now * count / seconds), count) - len(samples)) > 0:
                samples += [meter.sample(now)] * due
            if not coming or coming[0].arrives > now:
                time.sleep(_POLL)
                continue
            try:
                own.add(pool.submit(request_of(coming.popleft())).id)
            except DoesNotFit as error:
                refusals.append(str(error))
        return Period(seconds, [_since(epoch, task) for task in pool.tasks() if task.id in own], refusals, samples)
    finally:
        withdraw(pool)


def withdraw(pool: Pool) -> None:
    with signals.deferred():
        if own := [task.id for task in pool.tasks(with_ended=False) if task.request.owner == ORIGIN]:
            pool.cancel(own, _GRACE)


def _since(epoch: float, task: Task) -> Task:
    started, ended = (moment and moment - epoch for moment in (task.started, task.ended))
    return replace(task, submitted=task.submitted - epoch, started=started, ended=ended)
