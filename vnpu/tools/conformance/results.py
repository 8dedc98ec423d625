"""From what workloads counted to the standard's measures. The keys of these rows are public JSON fields."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from vnpu.monitor import measures
from vnpu.tools.conformance.cases import Case, Trial
from vnpu.types.frozen import frozen
from vnpu.types.units import WHOLE, percent

Row = dict[str, Any]
DONE, NOT_RUN, FAILED = "done", "not-run", "failed"
_FIGURES = ("throughput", "deviation", "relative_deviation", "loss", "fluctuation", "started_together")


@frozen
class TaskCount:
    share: int  # That was granted.
    samples: float
    seconds: float

    @property
    def throughput(self) -> float:
        return self.samples / self.seconds


@frozen
class Measurement:
    status: str
    reason: str | None = None
    tasks: tuple[TaskCount, ...] = ()
    together: bool = True

    @property
    def throughput(self) -> float:
        return sum(task.throughput for task in self.tasks)


def without_baseline(trial: Trial, measured: Mapping[str, Measurement]) -> Measurement | None:
    """What stands for a trial that there would be nothing to compare with."""
    for baseline in trial.baselines:
        for own in _rounds_of(baseline, measured):
            if own.status != DONE:
                lacking = Measurement(NOT_RUN, f"There is no baseline of {baseline.models[0]}. {own.reason}")
                return own if trial.is_baseline else lacking
    return None


def _rounds_of(trial: Trial, measured: Mapping[str, Measurement]) -> list[Measurement]:
    return [measured[turn.name] for turn in trial.rounds if turn.name in measured]


def _median_of(trial: Trial, measured: Mapping[str, Measurement]) -> Measurement:
    rounds = sorted(_rounds_of(trial, measured), key=lambda measurement: measurement.throughput)
    return rounds[len(rounds) // 2]


def row_of(case: Case, measured: Mapping[str, Measurement]) -> Row:
    """Every figure that the trial determines, whichever test it is for."""
    trial = case.trial
    own = without_baseline(trial, measured) or _median_of(trial, measured)
    row: Row = {"test": case.test, "kind": case.kind, "phase": trial.phase, "name": trial.layout}
    row |= {"models": trial.models, "task_count": len(trial.tenants), "status": own.status, "reason": own.reason}
    row |= dict.fromkeys(_FIGURES) | {"rounds": [], "tasks": []}
    if own.status != DONE:
        return row
    tasks = [
        _task(model, asked, count, _median_of(Trial.baseline(trial.phase, model), measured).throughput)
        for (model, asked), count in zip(trial.tenants, own.tasks, strict=True)
    ]
    are_equal = len(tasks) > 1 and len({(task["model"], task["share"]) for task in tasks}) == 1
    return row | {
        "throughput": own.throughput,
        "rounds": [measurement.throughput for measurement in _rounds_of(trial, measured)],
        "deviation": sum(task["deviation"] for task in tasks),
        "relative_deviation": sum(task["deviation"] / task["baseline"] for task in tasks),
        "loss": fmean([task["loss"] for task in tasks], [task["share"] for task in tasks]),
        "fluctuation": measures.fluctuation([1 / task["throughput"] for task in tasks]) if are_equal else None,
        "started_together": own.together,
        "tasks": tasks,
    }


def _task(model: str, asked: int, count: TaskCount, baseline: float) -> Row:
    part = count.share / WHOLE
    return {
        "model": model,
        "asked_share": percent(asked),
        "share": percent(count.share),
        "samples": count.samples,
        "seconds": count.seconds,
        "throughput": count.throughput,
        "baseline": baseline,
        "expected": baseline * part,
        "deviation": measures.deviation(baseline, part, count.throughput),
        "loss": measures.loss(1 / baseline, 1 / count.throughput, part),
    }
