"""A whole run: every trial and scenario that is still to do, then the report."""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from vnpu import __version__
from vnpu.linux import files
from vnpu.manager import Manager
from vnpu.manager.target import Target
from vnpu.tasks.pool import Pool
from vnpu.tools.conformance import arrivals, cases, departures, page, progress, real_time, results, scheduling, testbed
from vnpu.tools.conformance.arrivals import Order
from vnpu.tools.conformance.cases import Trial
from vnpu.tools.conformance.job import Job, digest
from vnpu.tools.conformance.mounting import Mounting, patterns_of
from vnpu.tools.conformance.progress import Progress
from vnpu.tools.conformance.results import DONE, Row
from vnpu.tools.conformance.settings import INPUTS_FILE, Settings
from vnpu.types.records import Card
from vnpu.types.units import percent

FORMAT = 1  # Of report.json. Within one, fields are only added.
Tell = Callable[[str], None]


def certify(target: Target, settings: Settings, output: Path, restart: bool, tell: Tell) -> Row:
    """Returns the report, which is also in `output`."""
    pool, manager = Pool(target), target.manager()
    wanted = cases.cases_of(settings)
    trials = cases.trials_of(wanted)
    with testbed.taken(manager, pool) as folder:
        job, card = Job(settings, folder), testbed.card_for(manager, settings)
        described, host = _described(settings, card) | job.digests(), _host()
        done = Progress(output, described | {"vnpu_version": __version__, "host": host["name"]}, restart)
        if done.trials:
            tell(f"Going on from the run of {done.started}. To measure everything again, add --restart.")
        job.prepare(dict.fromkeys(model for trial in trials for model in trial.models), manager.layout.cache, tell)
        mounting = Mounting(manager, settings, card, job, patterns_of(settings, manager.layout.cache, tell))
        run = _Run(manager, pool, settings, card, mounting, done, tell)
        run.measure(trials)
        rows = [results.row_of(case, done.trials) for case in wanted]
        scenarios = run.schedule(rows)
    data = "images" if settings.images else "synthetic" if settings.asks_for(INPUTS_FILE) else "workload"
    report: Row = {"format": FORMAT, "standard": "GB/T 45401.1-2025", "vnpu_version": __version__}
    report |= {"started": done.started, "finished": progress.now(), "host": host, "settings": described}
    report |= {"models": job.models, "data": data, "cases": rows, "scheduling": scenarios}
    report |= {"departures": departures.departures_of(settings, report), "readings": departures.READINGS}
    files.replace(output / progress.REPORT_JSON, json.dumps(report, indent=2) + "\n")
    html = page.render(report).encode(errors="backslashreplace")  # A name that is not UTF-8 is spelt out.
    files.replace(output / progress.REPORT_HTML, html.decode())
    return report


@dataclasses.dataclass
class _Run:
    manager: Manager
    pool: Pool
    settings: Settings
    card: Card
    mounting: Mounting
    done: Progress
    tell: Tell

    def measure(self, trials: list[Trial]) -> None:
        measured = self.done.trials
        for number, trial in enumerate(trials, 1):
            if trial.name in measured or results.without_baseline(trial, measured):
                continue
            self.tell(f"[{number}/{len(trials)}] {trial.name}")
            measured[trial.name] = own = testbed.measure(self.manager, self.card, self.mounting, self.settings, trial)
            self.done.save()
            self.tell(f"  {own.throughput:.4g} samples/s" if own.status == DONE else f"  {own.status}: {own.reason}")

    def schedule(self, rows: list[Row]) -> list[Row]:
        settings, kinds = self.settings, arrivals.kinds_in(rows)
        scenarios = list(itertools.product(settings.loads, settings.arrivals)) * ("scheduling" in settings.tests)
        for number, (load, arrival) in enumerate(scenarios, 1):
            if (name := f"{load} load, {arrival} arrival") not in self.done.scenarios:
                self.tell(f"[{number}/{len(scenarios)}] scheduling: {name}")
                row = self._scenario(arrivals.orders_of(load, arrival, kinds, settings))
                self.done.scenarios[name] = {"load": load, "arrival": arrival} | row
                self.done.save()
        return list(self.done.scenarios.values())

    def _scenario(self, orders: list[Order]) -> Row:
        if not orders:
            return scheduling.not_run("Task lengths come from throughput on slices, and this load's was not measured.")
        testbed.check_empty(self.manager, self.card)
        plan = orders, self.mounting.request, self.settings.period
        period = scheduling.simulate(self.manager.observe(ask_libvirt=False), *plan)
        if self.settings.clock == "real" and period.tasks:  # Else it would wait for days to say that none fits.
            period = real_time.live_through(self.pool, real_time.Meter(self.manager, self.card), *plan)
        return scheduling.row_of(period)


def _described(settings: Settings, card: Card) -> Row:
    """Public JSON fields."""
    keys = ("profile", "tests", "models", "phases", "task_counts", "seconds", "mode", "workload", "baseline")
    template = settings.template and {"path": settings.template, "sha256": digest([Path(settings.template)])}
    return {key: getattr(settings, key) for key in (*keys, "clock", "arrivals", "loads")} | {
        "period_seconds": settings.period,
        "ratios": [list(map(percent, ratio)) for ratio in settings.ratios],
        "template": template,
        "card": testbed.facts_of(card),
    }


def _host() -> Row:
    system, named = os.uname(), re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = named[1] if named else system.machine
    return {"name": system.nodename, "kernel": system.release, "cpu": cpu, "cpu_count": os.cpu_count()}
