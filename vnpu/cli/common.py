"""What commands share: their options, and the two usual shapes of a command."""

import dataclasses
import functools
import logging
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from vnpu.cli.printing import Done, print_change, print_details, print_rows
from vnpu.config.input_file import InputFile
from vnpu.manager.guest_reports import TIMEOUT
from vnpu.manager.target import Target
from vnpu.sched import policies
from vnpu.types import units
from vnpu.types.plan import Plan
from vnpu.types.reports import Outcome
from vnpu.types.storage import Discard

F = TypeVar("F", bound=Callable[..., Any])
FILES = "vnpu.files"  # In a context's meta: the InputFiles that were read already, by argument.
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run = click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
explain = click.option("--explain", is_flag=True, help="Say why each placement won over the others.")


class Number(click.FloatRange):
    """NaN compares with nothing, so click's own range lets it in."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


def parsed_by(parse: Callable[[Any], object]) -> Callable[[click.Context, click.Parameter, object], object]:
    return lambda _context, _parameter, value: None if value is None else parse(value)


new_name = click.argument("name", callback=parsed_by(units.parse_name))


def policy_option(help_text: str) -> Callable[[F], F]:
    return click.option("--policy", help=f"{help_text} {policies.CHOICES}, or FILE.py:FUNCTION.")


class FileArgument(click.Path):
    """A file that a command reads whole, and that therefore travels with it to another host."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if ctx is None or ctx.resilient_parsing:
            return None
        return ctx.meta.get(FILES, {}).get(value) or InputFile.read(Path(value))


def changing(name: str, slow: bool = False) -> Callable[[Callable[..., Plan | Outcome | Done]], click.Command]:
    """A command that is given the manager, and whose change is printed. It takes --dry-run and --json."""

    def command_of(change: Callable[..., Plan | Outcome | Done]) -> click.Command:
        def run(target: Target, /, dry_run: bool, as_json: bool, **given: Any) -> None:
            if slow:
                show_progress()
            manager = target.manager(dry_run)
            print_change(change(manager, **given), as_json, manager.dry_run)

        return as_json(dry_run(click.command(name)(click.pass_obj(functools.wraps(change)(run)))))

    return command_of


def reporting(name: str, *columns: str) -> Callable[[Callable[..., object]], click.Command]:
    """A command that is given the manager, and whose report is printed: a list, with `columns`. It takes --json."""

    def command_of(report: Callable[..., Any]) -> click.Command:
        def run(target: Target, /, as_json: bool, **given: Any) -> None:
            found = report(target.manager(), **given)
            print_rows(found, as_json, *columns) if columns else print_details(found, as_json)

        return as_json(click.command(name)(click.pass_obj(functools.wraps(report)(run))))

    return command_of


def discard_options(command: F) -> F:
    """They reach the command as one argument, `discard`."""

    @click.option(
        "--remove-all-storage", is_flag=True, help="Also the disks, UEFI variables and volumes that vnpu made."
    )
    @click.option("--managed-save", is_flag=True, help="Also a VM's saved state.")
    @click.option("--snapshots-metadata", is_flag=True, help="Also libvirt's record of a VM's snapshots.")
    @functools.wraps(command)
    def with_discard(*arguments: Any, **options: Any) -> Any:
        flags = {field.name: options.pop(field.name) for field in dataclasses.fields(Discard)}
        return command(*arguments, discard=Discard(**flags), **options)

    return cast(F, with_discard)


def guest_timeout(questions: int = 1) -> Callable[[F], F]:
    """Each question starts vnpu in the guest, which takes an emulated guest tens of seconds."""
    seconds, default = Number(0, 86400, min_open=True), questions * TIMEOUT
    help_text = "Give up on a guest that has not answered by then."
    return click.option(
        "--timeout", type=seconds, default=default, show_default=True, metavar="SECONDS", help=help_text
    )


def show_progress() -> None:
    """Long commands name their steps to a person, without being asked."""
    if sys.stderr.isatty() or os.environ.get("VNPU_PROGRESS"):  # A person at the far end of SSH sets that.
        logging.getLogger().setLevel(logging.INFO)
