"""How commands print what they have found or done."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import click

from vnpu.manager import changes
from vnpu.types import units
from vnpu.types.codec import to_plain
from vnpu.types.plan import Plan
from vnpu.types.records import describe, key_of
from vnpu.types.reports import Outcome

_MOST_INDENTED_ROWS = 100  # More get a line each: Python indents JSON five times as slowly as it writes it.
_SIZES = ("memory", "free_memory", "max_memory", "memory_used", "peak_memory", "disk")
_SHARES = ("share", "free_share", "share_of_card", "ceiling")
_RARE = ("label", "video")  # Columns that are shown only if a row has them.


class Done(NamedTuple):
    """A change that libvirt, podman or Placement makes, outside any plan."""

    verb: str
    past: str
    subjects: Sequence[str]  # None if there was nothing to do.


def print_json(report: object) -> None:
    value = to_plain(report)
    if isinstance(value, list) and len(value) > _MOST_INDENTED_ROWS:
        click.echo("[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n]")
    else:
        click.echo(json.dumps(value, indent=2))


def print_change(change: Plan | Outcome | Done, json_wanted: bool, only_planned: bool) -> None:
    outcome = changes.report(change) if isinstance(change, Plan) else change
    if json_wanted:
        print_json({"changed": bool(outcome.subjects)} if isinstance(outcome, Done) else outcome)
        return

    def said(verb: str, past: str, subject: str) -> str:
        return f"Would {verb} {subject}" if only_planned else f"{past} {subject}"

    if isinstance(outcome, Done):
        click.echo(
            "\n".join(said(outcome.verb, outcome.past, subject) for subject in outcome.subjects) or "Nothing to change"
        )
        return
    lines = [*outcome.explanation, outcome.diff if only_planned else ""]
    for own in outcome.changes:
        subject = describe(key_of(own.kind, own.name)) + f" on {own.host}" * bool(own.host)
        lines.append(said(own.action, f"{own.action.title()}d", subject))
    lines += [said("remove", "Removed", cell("", lost)) for lost in outcome.removed]
    lines += [said("keep", "Kept", cell("", kept)) for kept in outcome.kept]
    lines += ["`vnpu storage-list` shows what is kept"] * bool(outcome.kept) + ["Nothing to change"] * (
        not outcome.changed
    )
    click.echo("\n".join(filter(None, lines)))


def print_drawing(drawing: object) -> None:
    from rich.console import Console

    # Wide, so that no name is ever cut short.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(drawing)


def print_rows(reports: Sequence[object], json_wanted: bool, *keys: str) -> None:
    if json_wanted:
        print_json(reports)
        return
    rows = to_plain(reports) if reports else []
    keys = tuple(key for key in keys if key not in _RARE or any(row.get(key) for row in rows))
    click.echo(
        "\n".join(table_lines([list(map(_label, keys)), *([cell(key, row.get(key)) for key in keys] for row in rows)]))
    )


def table_lines(rows: Sequence[list[str]], gap: str = "   ") -> list[str]:
    """The first row is the heading."""
    columns = [_padded(list(column)) for column in zip(*rows, strict=True)]
    head, *lines = (gap.join(cells) for cells in zip(*columns, strict=True))
    return [line.rstrip() for line in (head, "-" * len(head), *lines)]


def print_details(report: object, json_wanted: bool) -> None:
    if json_wanted:
        print_json(report)
    else:
        click.echo("\n".join(_detail_lines(to_plain(report), "")))


def cell(key: str, value: Any) -> str:
    if value is None or value in ([], (), {}):
        return "-"
    if key in _SIZES:
        return units.format_size(value)
    if key in _SHARES:
        return f"{value:g}%"
    if key == "cpus":
        return units.format_cpus(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if key in ("properties", "video"):
        value = [f"{name}={setting}" for name, setting in value.items()]
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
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
        members = [value] if value and isinstance(value, dict) and key not in ("properties", "video") else value
        if isinstance(members, list | tuple) and members and isinstance(members[0], dict):
            yield f"{indent}{_label(key)}:"
            for member in members:
                yield from _detail_lines(member, indent + "  ")
        else:
            yield f"{f'{indent}{_label(key)}: ':<22}{cell(key, value)}"
