"""The man page and the command reference, from the commands' own definitions."""

import inspect
import re
from typing import NamedTuple

import click

from vnpu import __version__
from vnpu.cli.index import COMMANDS

_TITLES = {
    "cards": "Cards",
    "slices": "Slices",
    "specs": "Specs",
    "storage": "Kept storage",
    "vms": "VMs",
    "saving": "Saving VMs",
    "migration": "Moving VMs",
    "tuning": "Changing any VM",
    "containers": "Containers",
    "tasks": "The task pool",
    "hardware": "Real cards",
    **dict.fromkeys(("monitoring", "logs"), "Monitoring"),
    "catalog": "Flavors, images and keypairs",
    "servers": "Servers",
    "fleet": "Several hosts",
    "guests": "Preparing guests",
    **dict.fromkeys(("overview", "node", "bench", "conformance"), "The host"),
    "helps": "Help",
}
_STATUSES = {
    "0": "Done.",
    "1": "Failed, and rolled back; or `check` has findings.",
    "2": "Bad usage or spec.",
    "3": "No such thing.",
    "4": "Does not fit.",
    "5": "The host is not ready.",
    "130": "Interrupted, and rolled back.",
}
# So many commands take these that they are explained once.
_COMMON = ("as_json", "dry_run", "explain")


class Entry(NamedTuple):
    usage: str
    paragraphs: list[str]
    options: dict[str, str]
    examples: list[str]


def sections(root: click.Context) -> dict[str, list[click.Command]]:
    """The visible commands, by title."""
    assert isinstance(root.command, click.Group)
    found: dict[str, list[click.Command]] = {title: [] for title in _TITLES.values()}
    for module, names in COMMANDS.items():
        commands = (root.command.get_command(root, name) for name in names)
        found.setdefault(_TITLES.get(module, module.title()), []).extend(c for c in commands if c and not c.hidden)
    return {title: commands for title, commands in found.items() if commands}


def entry(command: click.Command) -> Entry:
    blocks = inspect.cleandoc(command.help or "").split("\n\n")
    paragraphs = [" ".join(block.split()) for block in blocks if not _is_examples(block)]
    examples = [line for block in filter(_is_examples, blocks) for line in block.lstrip("\b\n").splitlines()]
    options = _options(command)
    own = {_flags(option): _meaning(option) for option in options if option.name not in _COMMON}
    words = [_argument(argument) for argument in command.params if isinstance(argument, click.Argument)]
    words += [_flags(option) for option in options if option.required]
    words += ["[OPTIONS]"] if any(not option.required and option.name not in _COMMON for option in options) else []
    words += [f"[{option.opts[0]}]" for option in options if option.name in _COMMON]
    named = [*words, "[COMMAND]"] if isinstance(command, click.Group) else [str(command.name), *words]
    return Entry(" ".join(["vnpu", *named]), paragraphs, own, examples)


def _is_examples(block: str) -> bool:
    return block.lstrip("\b\n").startswith("vnpu ")


def markdown(root: click.Context) -> str:
    def table(head: str, rows: dict[str, str]) -> list[str]:
        cells = ((f"`{key}`".replace("|", r"\|"), text.replace("|", r"\|")) for key, text in rows.items())
        return ["\n".join([f"| {head} | |", "|---|---|", *(f"| {key} | {text} |" for key, text in cells)])] * bool(rows)

    def described(entry: Entry) -> list[str]:
        examples = "\n".join(["```sh", *entry.examples, "```"])
        return [f"`{entry.usage}`", *entry.paragraphs, *table("option", entry.options), examples]

    blocks = ["# Command reference", "Made by `vnpu manual --markdown`. [Commands](commands.md) has the conventions."]
    blocks += [*described(entry(root.command)), *table("where a command lists it", _common_options(root))]
    for title, commands in sections(root).items():
        blocks.append(f"## {title}")
        for command in commands:
            blocks += [f"### {command.name}", *described(entry(command))]
    return "\n\n".join([*blocks, "## Exit status", *table("status", _STATUSES)]) + "\n"


def man_page(root: click.Context) -> str:
    def tagged(rows: dict[str, str]) -> list[str]:
        return [line for key, text in rows.items() for line in (".TP", _roff(f"`{key}`"), _roff(text))]

    def described(entry: Entry) -> list[str]:
        lines = [line for text in (f"`{entry.usage}`", *entry.paragraphs) for line in (".PP", _roff(text))]
        return [*lines, *tagged(entry.options), ".PP", ".RS 4", ".EX", *map(_roff, entry.examples), ".EE", ".RE"]

    main = entry(root.command)
    lines = [f'.TH VNPU 1 "" "vnpu {__version__}" "User Commands"', ".nh", ".ad l"]
    lines += [".SH NAME", rf"vnpu \- {_roff(main.paragraphs[0])}", ".SH DESCRIPTION", *described(main)]
    lines += [".PP", "Where a command lists them:", *tagged(_common_options(root))]
    for title, commands in sections(root).items():
        lines.append(f'.SH "{title.upper()}"')
        for command in commands:
            lines += [f".SS {_roff(str(command.name))}", *described(entry(command))]
    return "\n".join([*lines, '.SH "EXIT STATUS"', *tagged(_STATUSES), '.SH "SEE ALSO"', ".BR virsh (1)"]) + "\n"


def _options(command: click.Command) -> list[click.Option]:
    return [option for option in command.params if isinstance(option, click.Option) and not option.hidden]


def _common_options(root: click.Context) -> dict[str, str]:
    options = [option for commands in sections(root).values() for command in commands for option in _options(command)]
    return {option.opts[0]: _meaning(option) for option in reversed(options) if option.name in _COMMON}


def _value(parameter: click.Parameter) -> str:
    kind = parameter.type
    if parameter.metavar:
        return parameter.metavar
    if isinstance(kind, click.Choice):
        return "|".join(map(str, kind.choices))
    if isinstance(parameter, click.Argument):
        return str(parameter.name).upper()
    if isinstance(kind, click.Path):
        return "FILE" if kind.file_okay else "DIR"
    return "N" if isinstance(kind, click.IntRange | click.FloatRange) else "VALUE"


def _argument(argument: click.Argument) -> str:
    text = _value(argument).strip("[].") + "..." * (argument.nargs == -1)
    return text if argument.required else f"[{text}]"


def _flags(option: click.Option) -> str:
    return ", ".join((*option.opts, *option.secondary_opts)) + ("" if option.is_flag else f" {_value(option)}")


def _meaning(option: click.Option) -> str:
    shown = f"{option.default:g}" if isinstance(option.default, float) else option.default
    notes = [f"[default: {shown}]"] * bool(option.show_default) + ["[repeatable]"] * option.multiple
    return " ".join([*(option.help or "").split(), *notes])


def _roff(text: str) -> str:
    for plain, escaped in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ("~", r"\(ti"), ("^", r"\(ha")):
        text = text.replace(plain, escaped)
    return r"\&" + re.sub(r"`([^`]*)`", r"\\fB\1\\fR", text)
