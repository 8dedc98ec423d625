"""The `conformance` command."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from vnpu.cli import common
from vnpu.cli.common import parsed_by
from vnpu.cli.printing import print_json, print_rows
from vnpu.manager.target import Target
from vnpu.tools.conformance import cases
from vnpu.tools.conformance import settings as choices
from vnpu.tools.conformance.settings import Settings
from vnpu.types.errors import VnpuError
from vnpu.types.units import parse_size
from vnpu.wire.documents import Document

_OUTPUT, _PROFILE = click.Path(file_okay=False, path_type=Path), click.Choice(list(choices.PROFILES))
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True)
_TEMPLATE_HELP = "Make VMs and containers like this spec's.  [default: from guest-image]"
_TIMEOUT_HELP = f"How much longer than --seconds a case's workloads may take.  [default: {Settings.timeout}]"


def _some(name: str, among: Sequence[str], what: str) -> Callable[[common.F], common.F]:
    help_text = f"Only this {what}. Repeat it for more.  [default: all]"
    return click.option(f"--{name}", f"{name}s", type=click.Choice(among), multiple=True, help=help_text)


def _read_by(parse: Callable[[Any], object], name: str, metavar: str, meaning: str) -> Callable[[common.F], common.F]:
    return click.option(name, metavar=metavar, callback=parsed_by(parse), help=meaning)


def _each(parse: Callable[[str], object], name: str, metavar: str, meaning: str) -> Callable[[common.F], common.F]:
    callback = parsed_by(lambda values: tuple(map(parse, values)))
    plural = f"{name[2:].replace('-', '_')}s"
    return click.option(name, plural, metavar=metavar, multiple=True, callback=callback, help=meaning)


@click.command("conformance")
@click.option("--output", type=_OUTPUT, default="vnpu-conformance", show_default=True, help="The reports' folder.")
@click.option("--restart", is_flag=True, help="Discard what that folder holds of an earlier run.")
@click.option("--profile", type=_PROFILE, default="quick", show_default=True, help="Sets --seconds and --ratio.")
@click.option("--card", metavar="CARD", help="An empty card.  [default: an emulated one, made for the run]")
@_read_by(parse_size, "--memory", "SIZE", "Of that one.  [default: half of what is free]")
@click.option("--mode", type=click.Choice(choices.MODES), help="Where workloads run.  [default: host]")
@click.option("--template", metavar="SPEC", type=_FILE, help=_TEMPLATE_HELP)
@_read_by(choices.parse_command, "--workload", "CMD", "Given MODEL PHASE SECONDS, prints samples and seconds as JSON.")
@_read_by(choices.parse_command, "--baseline", "CMD", "The same, for the host without vnpu.  [default: the workload]")
@_each(choices.parse_model_file, "--model-file", "NAME=FILE", "An ONNX model, instead of the seeded one.")
@click.option("--images", type=_FOLDER, help="A folder of images, instead of synthetic ones.")
@_some("test", choices.TESTS, "test")
@_some("model", choices.VISION_MODELS, "model")
@_some("phase", choices.PHASES, "phase")
@_some("load", choices.LOADS, "load in the scheduling test")
@_some("arrival", choices.ARRIVALS, "pattern of arrival")
@_each(choices.parse_ratio, "--ratio", "PERCENTS", "The slices of an isolation case, as in 25,75. Repeat it for more.")
@_read_by(choices.parse_counts, "--task-counts", "LIST", "For the scaling test.  [default: 1,2,4,8,16]")
@_read_by(choices.parse_seconds, "--seconds", "SECONDS", "To measure each case.")
@_read_by(choices.parse_period, "--period", "DURATION", "Of each scheduling scenario.  [default: 30d]")
@click.option("--clock", type=click.Choice(choices.CLOCKS), help="On which that passes.  [default: simulated]")
@_read_by(choices.parse_seconds, "--timeout", "SECONDS", _TIMEOUT_HELP)
@common.dry_run
@common.as_json
@click.pass_obj
def run(target: Target, /, output: Path, restart: bool, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Run the tests of GB/T 45401.1, clause 9, and write their report.

    The quick profile takes about 15 minutes. After an interruption, the same command goes on where it stopped.

    vnpu conformance
    vnpu conformance --test isolation --model resnet50 --output resnet
    vnpu conformance --card 0000:81:00.0 --mode container --template app.yaml --workload /opt/bench --profile full
    """
    files = {name: str(Path(path).resolve()) for name, path in given.pop("model_files")}
    settings = Settings.of(model_files=files, **given)
    if dry_run:
        wanted = cases.cases_of(settings)
        rows = [
            {"test": case.test, "kind": case.kind, "phase": case.trial.phase, "name": case.trial.layout}
            for case in wanted
        ]
        print_rows(rows, as_json, "test", "kind", "phase", "name")
        return
    from vnpu.tools.conformance.run import certify

    started = time.monotonic()

    def tell(message: str) -> None:
        click.echo("{:3}:{:02}  ".format(*divmod(int(time.monotonic() - started), 60)) + message, err=True)

    _conclude(certify(target, settings, output, restart, tell), output, as_json)


def _conclude(report: Document, output: Path, as_json: bool) -> None:
    rows = [*report["cases"], *report["scheduling"]]
    counts = Counter(row["status"] for row in rows)
    if as_json:
        print_json(report)
    else:
        click.echo(f"{counts['done']} cases measured, {counts['not-run']} not run, {counts['failed']} failed")
        click.echo(f"The report is {output / 'report.html'}, with report.json beside it")
    if counts["failed"]:
        reason = next(row["reason"] for row in rows if row["status"] == "failed")
        raise VnpuError(f"A case failed. {reason.rstrip('.')}. The same command tries the failed ones again.")
