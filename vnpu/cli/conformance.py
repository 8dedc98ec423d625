"""The `conformance` command."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from vnpu.cli import common
from vnpu.cli.common import parsed_by
from vnpu.conformance import cases
from vnpu.conformance import settings as choices
from vnpu.conformance.settings import Settings
from vnpu.manager.target import Target
from vnpu.model.errors import VnpuError
from vnpu.model.units import parse_size

_COMMAND: dict[str, Any] = {"metavar": "CMD", "callback": parsed_by(choices.parse_command)}


def _some(name: str, among: Sequence[str], what: str) -> Callable[[common.F], common.F]:
    help_text = f"Only this {what}. Repeat it for more.  [default: all]"
    return click.option(f"--{name}", f"{name}s", type=click.Choice(among), multiple=True, help=help_text)


def _each(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, tuple[str, ...]], object]:
    return lambda _context, _parameter, values: tuple(map(parse, values))


@click.command("conformance")
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="vnpu-conformance",
    show_default=True,
    help="The folder for report.html and report.json.",
)
@click.option("--restart", is_flag=True, help="Discard what that folder holds of an earlier run.")
@click.option(
    "--profile",
    type=click.Choice(list(choices.PROFILES)),
    default="quick",
    show_default=True,
    help="Sets --seconds and --ratio.",
)
@click.option("--card", metavar="CARD", help="An empty card.  [default: an emulated one, made for the run]")
@click.option(
    "--memory", metavar="SIZE", callback=parsed_by(parse_size), help="Of that one.  [default: half the host's]"
)
@click.option("--mode", type=click.Choice(choices.MODES), help="Where workloads run.  [default: host]")
@click.option(
    "--template",
    metavar="SPEC",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="Make VMs and containers like this spec's.  [default: from guest-image]",
)
@click.option("--workload", **_COMMAND, help="Given MODEL PHASE SECONDS, it prints samples and seconds as JSON.")
@click.option("--baseline", **_COMMAND, help="The same, for the host without vnpu.  [default: the workload]")
@click.option(
    "--model-file",
    "model_files",
    metavar="NAME=FILE",
    multiple=True,
    callback=_each(choices.parse_model_file),
    help="An ONNX model, instead of the seeded one.",
)
@click.option(
    "--images",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="A folder of images, instead of synthetic ones.",
)
@_some("test", choices.TESTS, "test")
@_some("model", choices.VISION_MODELS, "model")
@_some("phase", choices.PHASES, "phase")
@_some("load", choices.LOADS, "load in the scheduling test")
@_some("arrival", choices.ARRIVALS, "pattern of arrival")
@click.option(
    "--ratio",
    "ratios",
    metavar="PERCENTS",
    multiple=True,
    callback=_each(choices.parse_ratio),
    help="The slices of an isolation case, as in 25,75. Repeat it for more.",
)
@click.option(
    "--task-counts",
    metavar="LIST",
    callback=parsed_by(choices.parse_counts),
    help="For the scaling test.  [default: 1,2,4,8,16]",
)
@click.option("--seconds", metavar="SECONDS", callback=parsed_by(choices.parse_seconds), help="To measure each case.")
@click.option(
    "--period",
    metavar="DURATION",
    callback=parsed_by(choices.parse_period),
    help="Of each scheduling scenario.  [default: 30d]",
)
@click.option("--clock", type=click.Choice(choices.CLOCKS), help="On which that passes.  [default: simulated]")
@click.option(
    "--timeout",
    metavar="SECONDS",
    callback=parsed_by(choices.parse_seconds),
    help=f"How much longer than --seconds a case's workloads may take.  [default: {Settings.timeout}]",
)
@common.dry_run
@common.as_json
@click.pass_obj
def run(target: Target, /, output: Path, restart: bool, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Run the tests of GB/T 45401.1, clause 9, and write their report.

    The quick profile takes about 15 minutes. After an interruption, the same command goes on where it stopped.

    \b
    vnpu conformance
    vnpu conformance --test isolation --model resnet50 --output resnet
    vnpu conformance --card 0000:81:00.0 --mode container --template app.yaml --workload /opt/bench --profile full
    """
    files = {name: str(Path(path).resolve()) for name, path in given.pop("model_files")}
    settings = Settings.of(model_files=files, **given)
    if dry_run:
        wanted = cases.cases_of(settings)
        rows = [
            {"test": one.test, "kind": one.kind, "phase": one.trial.phase, "name": one.trial.layout} for one in wanted
        ]
        common.print_rows(rows, as_json, "test", "kind", "phase", "name")
        return
    from vnpu.conformance.run import certify

    started = time.monotonic()

    def tell(message: str) -> None:
        click.echo("{:3}:{:02}  ".format(*divmod(int(time.monotonic() - started), 60)) + message, err=True)

    _conclude(certify(target, settings, output, restart, tell), output, as_json)


def _conclude(report: common.Row, output: Path, as_json: bool) -> None:
    rows = [*report["cases"], *report["scheduling"]]
    counts = Counter(row["status"] for row in rows)
    if as_json:
        common.print_json(report)
    else:
        click.echo(f"{counts['done']} cases measured, {counts['not-run']} not run, {counts['failed']} failed")
        click.echo(f"The report is {output / 'report.html'}, with report.json beside it")
    if counts["failed"]:
        reason = next(row["reason"] for row in rows if row["status"] == "failed")
        raise VnpuError(f"A case failed. {reason.rstrip('.')}. The same command tries the failed ones again.")
