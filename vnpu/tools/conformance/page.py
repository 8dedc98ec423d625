"""The report as one HTML file. Everything in it comes from the JSON, and is escaped."""

import shlex
from pathlib import Path

import jinja2

from vnpu.tools.conformance import plots
from vnpu.tools.conformance.results import Row
from vnpu.tools.conformance.settings import format_period
from vnpu.types import units

_UNKNOWN = "\N{EN DASH}"


def render(report: Row) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": _figure, "part": _part, "period": format_period, "command": shlex.join}
    environment.filters |= {"size": units.format_size, "cpus": units.format_cpus}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(report, plots=plots.plots_of(report))


def _figure(value: float | None) -> str:
    return (
        _UNKNOWN
        if value is None
        else f"{value:,.0f}"
        if value >= 1000 or isinstance(value, int)
        else f"{value:#.3g}".rstrip(".")
    )


def _part(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:z.1%}"
