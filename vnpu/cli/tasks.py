"""Commands about the task pool."""

import datetime
import getpass
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click

from vnpu.cli import common
from vnpu.cli.common import parsed_by
from vnpu.cli.printing import Done, print_change, print_details, print_json, print_rows
from vnpu.config import spec_file
from vnpu.config.value import Value
from vnpu.manager.target import Target
from vnpu.tasks import checks, keeper, reports
from vnpu.tasks.pool import Pool
from vnpu.tasks.task import FINISHED, STRATEGIES, WAITING, Need, Request, Task
from vnpu.types.codec import to_plain
from vnpu.types.errors import BadInput
from vnpu.types.units import WHOLE, parse_name, parse_share_or_zero, parse_size

_NEED_KEYS: dict[str, Callable[[str], object]] = {"label": str, "share": parse_share_or_zero, "memory": parse_size}
_NEED_KEYS |= {"template": str, "card": str}
_SLICE_HELP = f"One of several slices, each with its own size and card. The keys are {', '.join(_NEED_KEYS)}."
_CARDS_HELP = "A slice of that size on each of so many cards, or with no size the whole cards."
_GRACE_HELP, _SECONDS = "Seconds from SIGTERM to SIGKILL.", click.IntRange(0, 86400)
_PRIORITIES = click.IntRange(-checks.MOST_PRIORITY, checks.MOST_PRIORITY)


def _need(text: str) -> Need:
    given: dict[str, Any] = {}
    for part in text.split(","):
        key, _, value = part.partition("=")
        if key not in _NEED_KEYS or key in given or not value:
            raise BadInput(
                f"{text!r} is not a slice. Write it like label=detect,share=25,memory=1GiB, "
                f"with each of {', '.join(_NEED_KEYS)} at most once."
            )
        given[key] = _NEED_KEYS[key](value)
    return replace(Need(share=None), **given)


def _needs(options: dict[str, Any]) -> tuple[Need, ...]:
    size = {key: options[key] for key in ("share", "memory", "template", "card") if options[key] is not None}
    if options["slices"]:
        if size or options["cards"]:
            raise BadInput("With --slice, each slice has its own size and card. Move the other options into it.")
        return tuple(map(_need, options["slices"]))
    if not ({"share", "template"} & set(size) or options["cards"]):
        raise BadInput("Say how much: give --share, --template, --cards or --slice.")
    return (replace(Need(share=None if "template" in size else WHOLE), **size),) * (options["cards"] or 1)


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # It has no entry in /etc/passwd.
        return str(os.getuid())


def _request(options: dict[str, Any]) -> Request:
    for setting in options["env"]:
        if "=" not in setting:
            raise BadInput(f"{setting!r} does not set a variable. Write NAME=VALUE.")
    request = Request(
        _needs(options),
        options["command"],
        name=options["name"] or "",
        owner=options["owner"] or _user(),
        priority=options["priority"],
        strategy=options["strategy"],
        separate_cards=bool(options["cards"]),
        directory=os.getcwd(),
        env=dict(setting.split("=", 1) for setting in options["env"]),
        network=options["network"],
    )
    if not (options["image"] or options["volumes"]):
        return request
    image = spec_file.read_image(Value.of(options["image"], "--image")) if options["image"] else None
    volumes = tuple(spec_file.read_volume(Value.of(volume, "--volume")) for volume in options["volumes"])
    return replace(request, image=image, volumes=volumes)


@click.command("task-submit", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1)
@click.option("--name", metavar="NAME", callback=parsed_by(parse_name), help="[default: task-ID]")
@click.option("--share", metavar="PERCENT", callback=parsed_by(parse_share_or_zero), help="Of a card's time.")
@click.option("--memory", metavar="SIZE", callback=parsed_by(parse_size), help="[default: as its share]")
@click.option("--template", metavar="NAME", help="A size from template-list, instead of a share.")
@click.option("--card", metavar="CARD", help="Wait for this card.  [default: any]")
@click.option("--cards", type=click.IntRange(1, checks.MOST_SLICES), metavar="COUNT", help=_CARDS_HELP)
@click.option("--slice", "slices", metavar="KEY=VALUE,...", multiple=True, help=_SLICE_HELP)
@click.option("--priority", type=_PRIORITIES, default=0, show_default=True, help="The highest starts first.")
@click.option("--owner", metavar="NAME", help="Owners of one priority get equal shares.  [default: the user]")
@click.option("--strategy", type=click.Choice(STRATEGIES), help="Fill cards, or level them.  [default: the host's]")
@click.option("--env", metavar="NAME=VALUE", multiple=True, help="Set a variable.")
@click.option("--image", metavar="SOURCE", help="Run in a container: a root folder, an OCI archive or podman's name.")
@click.option("--volume", "volumes", metavar="SOURCE:TARGET[:ro]", multiple=True, help="Mount this in the container.")
@click.option("--network", metavar="NAME", callback=parsed_by(parse_name), help="The container's.  [default: none]")
@common.dry_run
@common.as_json
@click.pass_obj
def submit(target: Target, /, dry_run: bool, as_json: bool, **options: Any) -> None:
    """Queue a command or a container, which runs once its slices fit.

    Its program finds its slices as under `vnpu exec`, and each one in the variable VNPU_SLICE_LABEL.

    vnpu task-submit --share 25 --memory 1GiB -- python3 infer.py
    vnpu task-submit --name train --cards 2 --priority 10 --image trainer
    vnpu task-submit --slice label=detect,share=50 --slice label=read,share=20 -- python3 plates.py
    """
    task = Pool(target, dry_run).submit(_request(options))
    if as_json:
        print_json({"changed": True, **to_plain(reports.of(task))})
    elif not dry_run:
        click.echo(f"Submitted task '{task.name}'")
    else:
        fate = f"wait. {task.reason}" if task.state == WAITING else f"start now on {', '.join(task.cards)}"
        click.echo(f"Would submit task '{task.name}', which would {fate}")


def _print_tasks(tasks: list[Task], as_json: bool) -> None:
    rows = to_plain(list(map(reports.of, tasks)))
    if not as_json:
        rows = [row | {"slices": [held["name"] for held in row["slices"]]} for row in rows]
    columns = ("id", "name", "state", "owner", "priority", "slices", "cards", "exit_code", "reason")
    print_rows(rows, as_json, *columns)


@click.command("task-list")
@click.option("--all", "with_ended", is_flag=True, help="Also those that have ended.")
@common.as_json
@click.pass_obj
def list_tasks(target: Target, with_ended: bool, as_json: bool) -> None:
    """List the tasks that run, with their slices and cards, and those that wait, with the reason.

    vnpu task-list --all
    """
    _print_tasks(Pool(target).tasks(with_ended), as_json)


@click.command("task-info")
@click.argument("name", metavar="TASK")
@common.as_json
@click.pass_obj
def info(target: Target, name: str, as_json: bool) -> None:
    """Show what a task asked for, what it got, and when.

    vnpu task-info train
    """
    row = to_plain(reports.of(Pool(target).find(name)))
    if not as_json:
        times = {key: row[key] for key in ("submitted", "started", "ended") if row[key] is not None}
        row |= {key: f"{datetime.datetime.fromtimestamp(at):%F %T}" for key, at in times.items()}
        row |= {"command": shlex.join(row["command"]) or None}
    print_details(row, as_json)


@click.command("task-logs")
@click.argument("name", metavar="TASK")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until it ends.")
@click.option("--tail", type=click.IntRange(0), metavar="LINES", help="Only the last lines.")
@click.pass_obj
def logs(target: Target, name: str, follow: bool, tail: int | None) -> None:
    """Print a task's output.

    vnpu task-logs train --follow
    """
    for chunk in Pool(target).output(name, follow, tail):
        click.echo(chunk, nl=False)


@click.command("task-cancel")
@click.argument("names", metavar="TASK...", nargs=-1, required=True)
@click.option("--time", "grace", type=_SECONDS, default=keeper.DEFAULT_GRACE, show_default=True, help=_GRACE_HELP)
@common.dry_run
@common.as_json
@click.pass_obj
def cancel(target: Target, names: tuple[str, ...], grace: int, dry_run: bool, as_json: bool) -> None:
    """Take tasks out of the queue, or stop them and give their slices back.

    vnpu task-cancel train task-12
    """
    tasks = Pool(target, dry_run).cancel(names, grace)
    if as_json:
        print_json({"changed": bool(tasks), "tasks": [reports.of(task) for task in tasks]})
    else:
        print_change(Done("cancel", "Cancelled", [f"task '{task.name}'" for task in tasks]), False, dry_run)


@click.command("task-wait")
@click.argument("names", metavar="[TASK]...", nargs=-1)
@click.option("--timeout", type=common.Number(0), metavar="SECONDS", help="Then give up, with status 5.")
@common.as_json
@click.pass_obj
def wait(target: Target, names: tuple[str, ...], timeout: float | None, as_json: bool) -> None:
    """Wait for tasks to end, or for all that wait or run now. The status is 1 if any failed or was cancelled.

    vnpu task-wait train --timeout 3600
    """
    pool = Pool(target)
    tasks = pool.wait(names or [task.id for task in pool.tasks(with_ended=False)], timeout)
    _print_tasks(tasks, as_json)
    if any(task.state != FINISHED for task in tasks):
        sys.exit(1)
