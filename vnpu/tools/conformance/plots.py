"""The report's plots, each as the address of an image that holds its own data."""

import base64
import io
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from vnpu.tools.conformance.results import DONE, Row
from vnpu.tools.conformance.settings import VISION_MODELS

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")  # Apart also for the colour-blind.
_MARKERS = "os^D"


def plots_of(report: Row) -> dict[str, str]:
    """By test. One with nothing to show has none."""
    figures = {}
    for test, draw in {"isolation": _isolation, "scaling": _scaling, "loss": _bars, "fluctuation": _bars}.items():
        if cases := [case for case in report["cases"] if case["test"] == test and case["status"] == DONE]:
            figures[test] = draw(cases)
    if scenarios := [row for row in report["scheduling"] if row["timeline"]]:
        figures["scheduling"] = _timelines(scenarios)
    return {test: _address(figure) for test, figure in figures.items()}


def _panels(figure: Figure, rows: Sequence[Row], key: str) -> Iterator[tuple[Axes, list[Row]]]:
    titles = list(dict.fromkeys(row[key] for row in rows))
    for axes, title in zip(figure.subplots(1, len(titles), sharey=True, squeeze=False)[0], titles, strict=True):
        axes.set_title(title, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes, [row for row in rows if row[key] == title]


def _figure(height: float = 3.3) -> Figure:
    return Figure((9.6, height), layout="constrained")


def _style(model: str) -> dict[str, Any]:
    index = VISION_MODELS.index(model)
    return {"label": model, "color": _COLOURS[index], "marker": _MARKERS[index]}


def _finish(figure: Figure, measure: str) -> Figure:
    first = figure.axes[0]
    first.set_ylabel(measure)
    first.set_ylim(0, max(first.get_ylim()[1], 1.05))
    first.yaxis.set_major_formatter(PercentFormatter(1))
    lines = {name: line for axes in figure.axes for line, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines), frameon=False)
    return figure


def _isolation(cases: Sequence[Row]) -> Figure:
    figure = _figure(3.6)
    for axes, own in _panels(figure, cases, "phase"):
        axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1, label="promised")
        for model in VISION_MODELS:
            if tasks := [task for case in own for task in case["tasks"] if task["model"] == model]:
                delivered = [task["throughput"] / task["baseline"] for task in tasks]
                axes.plot([task["share"] / 100 for task in tasks], delivered, ls="", fillstyle="none", **_style(model))
        axes.set_xlabel("share granted")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _finish(figure, "a slice's throughput, of baseline")


def _scaling(cases: Sequence[Row]) -> Figure:
    figure, counts = _figure(), sorted({case["task_count"] for case in cases})
    for axes, own in _panels(figure, cases, "phase"):
        axes.axhline(1, ls="--", color="grey", linewidth=1, label="without vnpu")
        for model in VISION_MODELS:
            if line := [case for case in own if case["models"] == [model]]:
                totals = [case["throughput"] / case["tasks"][0]["baseline"] for case in line]
                axes.plot([counts.index(case["task_count"]) for case in line], totals, **_style(model))
        axes.set_xticks(range(len(counts)), map(str, counts))
        axes.set_xlabel("tasks")
    return _finish(figure, "total throughput, of baseline")


def _bars(cases: Sequence[Row]) -> Figure:
    """Loss, or fluctuation. Each bar starts from the ideal."""
    test, names = cases[0]["test"], list(dict.fromkeys(case["name"] for case in cases))
    ideal, figure = (1 if test == "fluctuation" else 0), _figure(1 + 0.28 * len(names))
    for axes, own in _panels(figure, cases, "phase"):
        known = [case for case in own if case[test] is not None]
        places = [names.index(case["name"]) for case in known]
        axes.barh(places, [case[test] - ideal for case in known], 0.6, ideal, color=_COLOURS[0])
        axes.axvline(ideal, color="grey", linewidth=1)
        axes.set_yticks(range(len(names)), names, fontsize=9)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.set_xlabel(test)
        axes.locator_params("x", nbins=4)
        if axes is not figure.axes[0]:
            axes.sharex(figure.axes[0])
            axes.autoscale(axis="x")
        if test == "loss":
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _timelines(scenarios: Sequence[Row]) -> Figure:
    loads, arrivals = (list(dict.fromkeys(row[key] for row in scenarios)) for key in ("load", "arrival"))
    figure = _figure(1 + 1.2 * len(arrivals))
    grid = figure.subplots(len(arrivals), len(loads), sharex=True, sharey=True, squeeze=False)
    for scenario in scenarios:
        axes, steps = (
            grid[arrivals.index(scenario["arrival"]), loads.index(scenario["load"])],
            len(scenario["timeline"]),
        )
        axes.stairs(scenario["timeline"], [index / steps for index in range(steps + 1)], fill=True, color=_COLOURS[0])
        axes.set_title(f"{scenario['load']}, {scenario['arrival']}", fontsize=10)
        axes.set(xlim=(0, 1), ylim=(0, 1))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    figure.supxlabel("part of the period", fontsize=10)
    figure.supylabel("card utilization", fontsize=10)
    return figure


def _address(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
