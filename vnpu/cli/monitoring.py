"""Commands that show what cards and slices are doing."""

import sys
import time
from pathlib import Path

import click

from vnpu.cli import common, top_screen
from vnpu.cli.printing import print_json, print_rows
from vnpu.linux import signals
from vnpu.manager.target import Target
from vnpu.monitor import alerts, figures
from vnpu.monitor.sampler import Sampler
from vnpu.types.codec import to_plain
from vnpu.types.errors import BadInput
from vnpu.wire.documents import Document

_SECONDS = common.Number(0.1, 3600)
_INTERVAL = click.option("--interval", type=_SECONDS, default=1.0, show_default=True, help="Seconds between samples.")
_HOT_OPERATORS = 10


@click.command("top")
@_INTERVAL
@click.option("--once", is_flag=True, help="Print one table and exit, as it does when piped.")
@common.as_json
@click.pass_obj
def top(target: Target, interval: float, once: bool, as_json: bool) -> None:
    """Show what each card and slice is promised beside what it gets, live, as a tree.

    vnpu top
    vnpu top --interval 5 --json
    """
    frames = (figures.between(*pair) for pair in Sampler(target).every(interval))
    if as_json:
        print_json(next(frames))
    elif once or not sys.stdout.isatty():
        click.echo("\n".join(top_screen.lines(next(frames))))
    else:
        from rich.live import Live
        from rich.text import Text

        with signals.until_interrupted(), Live(auto_refresh=False, screen=True) as screen:
            for frame in frames:
                screen.update(Text("\n".join(top_screen.lines(frame)), no_wrap=True, overflow="crop"), refresh=True)


def _address(text: object) -> tuple[str, int]:
    host, _, port = str(text).rpartition(":")
    if not (port.isascii() and port.isdecimal() and int(port) < 65536):
        raise BadInput(f"'{text}' has no port. Write it like 9454, 0.0.0.0:9454 or [::1]:9454.")
    return host.strip("[]") or "127.0.0.1", int(port)


@click.command("metrics")
@click.option("--serve", is_flag=True, help="Serve them over HTTP, until interrupted.")
@click.option(
    "--listen",
    metavar="[ADDRESS:]PORT",
    callback=common.parsed_by(_address),
    help="Serve them there. Whoever reaches it sees every tenant's figures.  [default: 127.0.0.1:9454]",
)
@_INTERVAL
@click.option(
    "--window",
    type=common.Number(0, 3600),
    default=15.0,
    show_default=True,
    help="Seconds that served rates span, up to 120 samples.",
)
@common.as_json
@click.pass_obj
def metrics(
    target: Target, serve: bool, listen: tuple[str, int] | None, interval: float, window: float, as_json: bool
) -> None:
    """Print the figures of `top` as Prometheus text, or serve them.

    vnpu metrics
    vnpu metrics --serve
    """
    from vnpu.monitor import metrics

    if as_json and (serve or listen):
        raise BadInput("Only Prometheus text is served. Leave out --json.")
    if not (serve or listen):
        samples = next(Sampler(target).every(interval))
        print_json(figures.between(*samples)) if as_json else click.echo(metrics.as_text(samples), nl=False)
        return
    address, port = listen or _address(9454)
    place = f"[{address}]" if ":" in address else address
    with signals.until_interrupted():

        def announce(bound: int) -> None:
            click.echo(f"Serving at http://{place}:{bound}/metrics")

        metrics.serve(Sampler(target, window), interval, address, port, announce)


@click.command("alert-list")
@_INTERVAL
@common.as_json
@click.pass_obj
def list_alerts(target: Target, interval: float, as_json: bool) -> None:
    """List the alerts' rules, and the cards and slices of which each is true now. `watch` raises them.

    vnpu alert-list
    """
    rules = alerts.in_force(target.settings().alerts)
    found = list(alerts.findings(rules, figures.between(*next(Sampler(target).every(interval)))))
    rows = [
        {key: getattr(rule, key) for key in ("name", "figure", "above", "below")}
        | {"for": rule.lasting, "true_of": [alert.slice or alert.card for own, alert in found if own is rule]}
        for rule in rules
    ]
    print_rows(rows, as_json, "name", "figure", "above", "below", "for", "true_of")


@click.command("alert-test")
@click.pass_obj
def test_alert(target: Target) -> None:
    """Send an alert named `test` to every receiver, whatever it matches. Exits 1 if one cannot be reached.

    vnpu alert-test
    """
    from vnpu.monitor.delivery import send_test

    if not (receivers := target.settings().receivers):
        raise BadInput(f"{target.settings_file} has no `receivers`, so alerts go only to the log. Add one.")
    send_test(receivers)
    click.echo(f"Receivers reached: {len(receivers)}")


@click.command("profile")
@click.argument("name", metavar="SLICE")
@click.option("--seconds", type=common.Number(0.1, 600), default=5.0, show_default=True, help="How long to record.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="For the timeline.  [default: SLICE-TIME.trace.json]",
)
@click.option(
    "--operators/--no-operators", default=True, help="Operators cost each session one more load of its model."
)
@common.as_json
@click.pass_obj
def profile(target: Target, name: str, seconds: float, output: Path | None, operators: bool, as_json: bool) -> None:
    """Record a slice's calls, turns and operators as a timeline for Perfetto, and sum them up.

    A slice that a guest has cut is named as in `top`: SLICE@INNER.

    vnpu profile a --seconds 10 -o a.trace.json
    """
    from vnpu.monitor import profile

    output = output or Path(f"{name}-{time.strftime('%Y%m%d-%H%M%S')}.trace.json")
    summary = profile.take(target, name, seconds, output, operators)
    print_json(summary) if as_json else _print_summary(to_plain(summary), operators)


def _print_summary(row: Document, operators_wanted: bool) -> None:
    size, duration = top_screen.size, top_screen.duration
    click.echo(f"Recorded:          {duration(row['seconds'])}")
    click.echo(f"Calls:             {row['calls']}, and {row['failed_calls']} failed")
    click.echo(f"Turns:             {row['turns']}")
    for phase in ("queueing", "input", "compute", "output", "waiting_for_turn"):
        rate = row.get(f"{phase}_bytes_per_second")
        moved = f"   {size(row[f'{phase}_bytes'])} at {size(rate)}/s" if rate else ""
        click.echo(f"{phase.replace('_', ' ').capitalize() + ':':<19}{duration(row[f'{phase}_seconds'])}{moved}")
    hot = [entry | {"time": duration(entry["seconds"])} for entry in row["operators"][:_HOT_OPERATORS]]
    if hot:
        click.echo()
        print_rows(hot, False, "name", "type", "count", "time", "percent")
    elif operators_wanted and row["calls"]:
        click.echo("No operators: the slice lacks the memory to load a model twice, or no session made a second call.")
    if not row["complete"]:
        click.echo("The timeline is cut short: there were too many calls, or a worker ended or is still in a call.")
    click.echo(f"\nOpen {row['timeline']} in Perfetto.")
