"""Clause 9.2: a period of arrivals on a simulated clock, and the measures of a period on either clock."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from vnpu.monitor import measures
from vnpu.tasks import task as states
from vnpu.tasks.simulation import Simulation
from vnpu.tasks.task import Request, Task
from vnpu.tools.conformance.arrivals import Order
from vnpu.tools.conformance.results import DONE, FAILED, NOT_RUN, Row
from vnpu.types.errors import DoesNotFit
from vnpu.types.host import Host

Sample = tuple[bool, float | None]  # Whether the card was occupied, and its reading if it gave one.
_MOST_SAMPLES = 20_000
_TIMELINE = 100
_FIGURES = (
    *("requests", "holdable_requests", "placed", "finished", "success_rate", "mean_wait_seconds", "sample_seconds"),
    *("cluster_utilization", "card_utilization", "occupied_card_utilization", "task_utilization"),
)


class Period(NamedTuple):
    seconds: float
    tasks: list[Task]  # As they stood at its end, with times from its start.
    refusals: list[str]  # For each request that the card could never hold.
    samples: list[Sample]  # Each for an equal part of it.


def simulate(host: Host, orders: Sequence[Order], request_of: Callable[[Order], Request], seconds: float) -> Period:
    """The card's reading is the part of its baseline that the running tasks were measured to deliver."""
    simulation, accepted, refusals = Simulation(host), [], []
    for order in orders:
        if order.arrives > simulation.now:  # Those that come together are decided together.
            simulation.run_until(order.arrives)
        try:
            simulation.submit(request_of(order), order.seconds)
            accepted.append(order.kind)
        except DoesNotFit as error:
            refusals.append(str(error))
    simulation.run_until(seconds)
    readings = np.zeros(sample_count(seconds))
    for task, kind in zip(simulation.tasks, accepted, strict=True):
        readings[_samples_of(task, seconds, len(readings))] += kind.throughput / kind.baseline
    return Period(seconds, simulation.tasks, refusals, [(load > 0, min(load, 1.0)) for load in readings.tolist()])


def sample_count(seconds: float) -> int:
    """One a second, or fewer in a long period."""
    return min(math.ceil(seconds), _MOST_SAMPLES)


def not_run(reason: str) -> Row:
    return {"status": NOT_RUN, "reason": reason} | dict.fromkeys(_FIGURES) | {"timeline": []}


def row_of(period: Period) -> Row:
    seconds, tasks, refusals, samples = period
    if not tasks:
        return not_run(refusals[0])
    waits = [task.started - task.submitted for task in tasks if task.started is not None]
    failures = [
        task.reason or f"It ended with status {task.exit_code}." for task in tasks if task.state == states.FAILED
    ]
    card = measures.card_utilization(samples)
    of_tasks = [own for task in tasks if (own := _task_utilization(task, period)) is not None]
    size = math.ceil(len(samples) / _TIMELINE)
    return {
        "status": FAILED if failures else DONE,
        "reason": f"{len(failures)} of its tasks failed. The first: {failures[0]}" if failures else None,
        "requests": len(tasks) + len(refusals),
        "holdable_requests": len(tasks),
        "placed": len(waits),
        "finished": sum(task.state == states.FINISHED for task in tasks),
        "success_rate": measures.success_rate(len(waits), len(tasks)),
        "mean_wait_seconds": fmean(waits) if waits else None,
        "sample_seconds": seconds / len(samples),
        "cluster_utilization": measures.cluster_utilization([card]),
        "card_utilization": card,
        "occupied_card_utilization": measures.card_utilization(samples, only_occupied=True),
        "task_utilization": fmean(of_tasks) if of_tasks else None,
        "timeline": [measures.card_utilization(samples[at : at + size]) for at in range(0, len(samples), size)],
    }


def _task_utilization(task: Task, period: Period) -> float | None:
    """A task keeps one slice from start to end, so formula 6 has one term."""
    own = period.samples[_samples_of(task, period.seconds, len(period.samples))]
    card = measures.card_utilization(own)
    return None if card is None else measures.task_utilization([(len(own), [card])])


def _samples_of(task: Task, seconds: float, count: int) -> slice:
    """Those whose middle falls while it runs."""
    if task.started is None:
        return slice(0)
    ended = seconds if task.ended is None else task.ended
    return slice(*(math.ceil(moment * count / seconds - 0.5) for moment in (task.started, ended)))
