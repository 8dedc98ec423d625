"""Where a run differs from the standard, and how its formulas were read. Each `id` is public."""

from collections import Counter
from collections.abc import Iterator

from vnpu.tools.conformance import arrivals
from vnpu.tools.conformance import settings as choices
from vnpu.tools.conformance.results import DONE, Row
from vnpu.tools.conformance.settings import Settings, format_period
from vnpu.types.units import percent

Departures = Iterator[tuple[str, str]]
_LEAST_PERIOD = 7 * choices.DAY
_STEADY_SECONDS = 10
_STEADY_SPREAD = 0.1
READINGS = [
    {"measure": measure, "formula": formula, "reading": reading}
    for measure, formula, reading in (
        ("throughput", None, "samples / seconds, as the workload counts them"),
        ("deviation", 1, "Σ |P·aᵢ − pᵢ|, with P the model's throughput without vnpu and aᵢ the share that was granted"),  # noqa: RUF001
        ("loss", 2, "1 − (Tp·core_p) / (Tv·core_v), with core_v = aᵢ·core_p; over slices, the mean weighted by aᵢ"),  # noqa: RUF001
        ("fluctuation", 3, "the slowest equal slice's mean time for a sample, over the fastest's"),
        ("cluster utilization", 4, "the mean of (5) over all cards"),
        ("card utilization", 5, "the mean of the samples, taking 1 when occupied if there is no reading"),
        (
            "task utilization",
            6,
            "the mean of (5) over a task's cards while it holds them; the mean over tasks is shown",
        ),
        ("success rate", None, "tasks placed within the period, over requests that the card could hold"),
    )
]


def departures_of(settings: Settings, report: Row) -> list[Row]:
    found = [*_of_the_card(settings, report), *_of_the_loads(settings, report), *_of_the_method(settings, report)]
    found += [*_of_scheduling(settings), *_of_coverage(settings, report)]
    return [{"id": name, "text": text} for name, text in found]


def _of_the_card(settings: Settings, report: Row) -> Departures:
    card = report["settings"]["card"]
    if card["emulated"]:
        engine = card["engine"]
        beneath = f"the device {engine['device']}" if engine["device"] else "the host's CPUs"
        yield "emulated-card", f"The card is emulated: ONNX Runtime's {engine['name']} engine on {beneath}."
    if settings.mode == "host":
        yield "host-processes", "Workloads ran as host processes, which is none of clause 6.3's four mounting modes."
    if settings.baseline:
        yield "baseline-command", "The baselines were measured with another command than the slices."
    if any(task["share"] != task["asked_share"] for case in report["cases"] for task in case["tasks"]):
        yield "fixed-sizes", "The card granted other shares than were asked for. The formulas use those granted."


def _of_the_loads(settings: Settings, report: Row) -> Departures:
    if seeded := [model["name"] for model in report["models"] if model["source"] == "seeded"]:
        yield "seeded-weights", f"Weights are seeded and untrained in: {', '.join(seeded)}."
    if any(model["source"] != "seeded" for model in report["models"]):
        yield (
            "unchecked-models",
            "vnpu did not check that the tester's models are the networks that they are named for.",
        )
    data, images = report["data"], report["settings"]["images"]
    if data == "synthetic":
        yield "synthetic-data", "The data are seeded noise, and not ImageNet 2012."
    elif data == "images":
        yield "own-images", f"The data are {images['count']} of the tester's images, and not all of ImageNet 2012."
    else:
        yield "workload-data", "The workload chose its own data. vnpu did not check that they are ImageNet 2012."
    if settings.workload is None and "training" in settings.phases:
        yield (
            "last-layer-training",
            "A training step runs the whole network, but updates only its last layer, on made-up labels.",
        )


def _of_the_method(settings: Settings, report: Row) -> Departures:
    yield (
        "formulas",
        "Our copy of the standard names each formula's symbols but lacks the formula. Our readings are below.",
    )
    yield "throughput", "Throughput is as the workload counts it, and was not checked against GB/T 45087-2024."
    if "isolation" in settings.tests:
        ratios = "; ".join(" + ".join(str(percent(share)) for share in ratio) + "%" for ratio in settings.ratios)
        yield "ratios", f"Our copy of Tables 6 and 7 lacks their ratios. This run used {ratios}."
    if "scaling" in settings.tests:
        yield "static-scaling", "Each number of tasks ran on new, equal slices. None came or went during a measurement."
    if settings.seconds < _STEADY_SECONDS:
        yield (
            "short-measurements",
            f"Each case on slices was measured once, for {settings.seconds:g} s, so its figures are rough.",
        )
    spread = max((max(own) / min(own) - 1 for case in report["cases"] if (own := case["rounds"])), default=0)
    if spread > _STEADY_SPREAD:
        yield (
            "unsteady-machine",
            f"Rounds of one baseline differed by up to {spread:.0%}. Deviation and loss hold that much noise.",
        )
    if any(case["started_together"] is False for case in report["cases"]):
        yield (
            "not-started-together",
            "The workload does not say when it is ready, so its copies may overlap only in part.",
        )


def _of_scheduling(settings: Settings) -> Departures:
    if "scheduling" not in settings.tests:
        return
    period = format_period(settings.period)
    if settings.clock == "simulated":
        yield (
            "simulated-clock",
            f"The scheduling test's {period} passed on a simulated clock, through vnpu's real planner and queue. "
            "Task lengths and utilization follow from measured throughput, and starting a task takes no time.",
        )
    else:
        yield "timed-tasks", "A task works for the time that its data would take at the measured throughput."
    if settings.period < 28 * choices.DAY:
        least = "7 days or more, and a month" if settings.period < _LEAST_PERIOD else "a month"
        yield "short-period", f"The period is {period}. The standard suggests {least} for cluster utilization."
    yield "one-card", "The cluster is the one card under test."
    yield (
        "scheduling-loads",
        f"Tasks ask for {arrivals.OFFERED:.0%} of the card's time. Vision has no video, language is one encoder on "
        "seeded tokens unless the workload has its own, mixed is half of each, and the optional load is left out.",
    )


def _of_coverage(settings: Settings, report: Row) -> Departures:
    whole = {"tests": choices.TESTS, "models": choices.VISION_MODELS, "phases": choices.PHASES}
    whole |= {"arrivals": choices.ARRIVALS, "loads": choices.LOADS} if "scheduling" in settings.tests else {}
    left_out = [choice for key, all_of in whole.items() for choice in all_of if choice not in getattr(settings, key)]
    if "scaling" in settings.tests:
        left_out += [f"scaling at {count}" for count in choices.TASK_COUNTS if count not in settings.task_counts]
    if left_out:
        yield "selection", f"The tester left out: {', '.join(left_out)}."
    statuses = Counter(row["status"] for row in (*report["cases"], *report["scheduling"]))
    for status in sorted(set(statuses) - {DONE}):
        verb = "failed" if status == "failed" else "could not be run"
        yield status, f"{statuses[status]} of {statuses.total()} cases {verb}. The last section gives each reason."
