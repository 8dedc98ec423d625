"""What commands share: their options, and their ways of printing."""

import dataclasses
import functools
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from vnpu.manager import changes
from vnpu.manager.guest_reports import PATIENCE
from vnpu.model import units, user_code
from vnpu.model.belongings import Discard
from vnpu.model.plan import Plan
from vnpu.model.records import describe, key_of
from vnpu.sched import policies

F = TypeVar("F", bound=Callable[..., Any])
Row = dict[str, Any]
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run = click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
explain = click.option("--explain", is_flag=True, help="Say why each placement won over the others.")
_MOST_INDENTED_ROWS = 100  # More get a line each: Python indents JSON five times as slowly as it writes it.
_SIZES = ("memory", "free_memory", "max_memory", "memory_used", "disk")
_SHARES = ("share", "free_share", "share_of_card", "ceiling")


class Number(click.FloatRange):
    """NaN compares with nothing, so click's own range lets it in."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


def parsed_by(
    parse: Callable[[object], object],
) -> Callable[[click.Context, click.Parameter, object], object]:
    return lambda _context, _parameter, value: None if value is None else parse(value)


new_name = click.argument("name", callback=parsed_by(units.parse_name))


def given(options: Row) -> Row:
    """Without those that were left out."""
    return {key: value for key, value in options.items() if value is not None}


def policy_option(help_text: str, **more: Any) -> Callable[[F], F]:
    choices = f"{policies.CHOICES}, or FILE.py:FUNCTION."
    callback = parsed_by(lambda value: user_code.anchored(str(value), Path.cwd()))
    return click.option("--policy", callback=callback, help=f"{help_text} {choices}", **more)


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


def guest_timeout(command: F) -> F:
    seconds = Number(0, 86400, min_open=True)
    help_text = "Give up on a guest that has not answered by then."
    return click.option(
        "--timeout", type=seconds, default=PATIENCE, show_default=True, metavar="SECONDS", help=help_text
    )(command)


def show_progress() -> None:
    """Long commands name their steps to a person, without being asked."""
    if sys.stderr.isatty() or os.environ.get("VNPU_PROGRESS"):  # A person at the far end of SSH sets that.
        logging.getLogger().setLevel(logging.INFO)


def print_json(value: object) -> None:
    if isinstance(value, list) and len(value) > _MOST_INDENTED_ROWS:
        click.echo("[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n]")
    else:
        click.echo(json.dumps(value, indent=2))


def print_plan(plan: Plan, json_wanted: bool, only_planned: bool) -> None:
    print_changes(changes.report(plan), json_wanted, only_planned)


def print_changes(report: Row, json_wanted: bool, only_planned: bool) -> None:
    if json_wanted:
        print_json(report)
        return
    lines = [*report["explanation"], report["diff"] if only_planned else ""]
    for change in report["changes"]:
        verb = f"Would {change['action']}" if only_planned else f"{change['action'].title()}d"
        place = f" on {change['host']}" if change.get("host") else ""
        lines.append(f"{verb} {describe(key_of(change['kind'], change['name']))}{place}")
    lines += storage_lines(report, only_planned)
    click.echo("\n".join(filter(None, (*lines, "" if report["changed"] else "Nothing to change"))))


def storage_lines(report: Row, only_planned: bool) -> list[str]:
    verbs = (
        {"removed": "Would remove", "kept": "Would keep"} if only_planned else {"removed": "Removed", "kept": "Kept"}
    )
    lines = [f"{verb} {cell('', one)}" for key, verb in verbs.items() for one in report[key]]
    return lines + ["`vnpu storage-list` shows what is kept"] * bool(report["kept"])


def print_drawing(drawing: object) -> None:
    from rich.console import Console

    # Wide, so that no name is ever cut short.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(drawing)


def print_outcome(verb: str, subject: str, json_wanted: bool, only_planned: bool) -> None:
    """For changes that libvirt or podman makes, outside any plan."""
    if json_wanted:
        print_json({"changed": True})
    else:
        done = {"start": "Started", "stop": "Stopped", "destroy": "Destroyed", "shut down": "Shutting down"}
        done |= {"reboot": "Rebooted", "publish": "Published", "forget": "Forgot"}
        click.echo(f"{f'Would {verb}' if only_planned else done[verb]} {subject}")


def print_rows(rows: Sequence[Row], json_wanted: bool, *keys: str) -> None:
    if json_wanted:
        print_json(rows)
        return
    click.echo(
        "\n".join(table_lines([list(map(_label, keys)), *([cell(key, row.get(key)) for key in keys] for row in rows)]))
    )


def table_lines(rows: Sequence[list[str]], gap: str = "   ") -> list[str]:
    """The first row is the heading."""
    columns = [_padded(list(column)) for column in zip(*rows, strict=True)]
    head, *lines = (gap.join(cells) for cells in zip(*columns, strict=True))
    return [line.rstrip() for line in (head, "-" * len(head), *lines)]


def print_details(row: Row, json_wanted: bool) -> None:
    if json_wanted:
        print_json(row)
    else:
        click.echo("\n".join(_detail_lines(row, "")))


def cell(key: str, value: Any) -> str:
    if value is None or value in ([], {}):
        return "-"
    if key in _SIZES:
        return units.format_size(value)
    if key in _SHARES:
        return f"{value:g}%"
    if key == "cpus":
        return units.format_cpus(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if text.isprintable() else "".join(filter(str.isprintable, text))  # It may have come from a guest.


def _padded(cells: list[str]) -> list[str]:
    widths = [len(text) if text.isascii() else _width(text) for text in cells]
    widest = max(widths)
    return [text + " " * (widest - width) for text, width in zip(cells, widths, strict=True)]


def _width(text: str) -> int:
    """A Chinese character takes two of a terminal's columns."""
    import unicodedata

    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def _label(key: str) -> str:
    acronyms = {"cpus": "CPUs", "cdi": "CDI", "numa": "NUMA", "pid": "PID", "uuid": "UUID", "vm": "VM"}
    acronyms |= {"vcpu": "vCPU", "pci": "PCI", "id": "ID", "iommu": "IOMMU", "pcie": "PCIe"}
    acronyms |= {"cpu": "CPU", "vcpus": "vCPUs", "flops": "FLOPS"}
    label = " ".join(acronyms.get(word, word) for word in key.split("_"))
    return label[0].upper() + label[1:]


def _detail_lines(row: Mapping[str, Any], indent: str) -> Iterator[str]:
    for key, value in row.items():
        members = [value] if value and isinstance(value, dict) else value
        if isinstance(members, list) and members and isinstance(members[0], dict):
            yield f"{indent}{_label(key)}:"
            for member in members:
                yield from _detail_lines(member, indent + "  ")
        else:
            yield f"{f'{indent}{_label(key)}: ':<22}{cell(key, value)}"
