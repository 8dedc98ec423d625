"""Commands that read the log."""

import contextlib
import json
import math
import os
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import click

from vnpu.cli import common
from vnpu.cli.printing import print_json
from vnpu.libvirt import domains
from vnpu.linux import signals
from vnpu.logs import reading
from vnpu.logs.reading import Entry, Reader, Search
from vnpu.logs.writing import LEVELS
from vnpu.manager.target import Target
from vnpu.types.errors import BadInput

_PAUSE = 0.2
_MOMENT = common.parsed_by(lambda text: reading.moment(str(text)))
_SINCE = click.option("--since", metavar="TIME", callback=_MOMENT, help="An age such as 10m, or a date and time.")
_ABOUT = click.option("--about", metavar="NAME", help="Only what concerns this card, slice, VM, container or task.")


@click.command("logs")
@click.option("--level", type=click.Choice(list(LEVELS)), default="debug", help="This level and those after it.")
@_SINCE
@_ABOUT
@click.option("--grep", "words", metavar="TEXT", multiple=True, help="Only lines that hold this, in either case.")
@click.option("-n", "--lines", type=click.IntRange(0), help="Only the last so many.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new ones, until interrupted.")
@click.option("--export", type=click.Path(dir_okay=False, path_type=Path), help="Write them to this new file instead.")
@common.as_json
@click.pass_obj
def logs(
    target: Target,
    level: str,
    since: str | None,
    about: str | None,
    words: tuple[str, ...],
    lines: int | None,
    follow: bool,
    export: Path | None,
    as_json: bool,
) -> None:
    """Search, follow or export the log of vnpu's commands and daemons.

    vnpu logs --level warning --since 2h
    vnpu logs --about a --follow
    vnpu logs --grep failed --json --export failures.json
    """
    if follow and export:
        raise BadInput("An export has an end. Leave out --follow, or redirect its output.")
    domains.check_local(target.uri)
    search = Search(level, since or "", words, about)
    with contextlib.closing(Reader(target.layout.state)) as reader:
        entries = deque(filter(search.finds, reader.news()), lines)
        if export:
            _export(
                export, json.dumps(list(entries), indent=2) if as_json else "\n".join(map(reading.as_text, entries))
            )
            click.echo(f"Wrote {len(entries)} entries to {export}", err=True)
        elif as_json and not follow:
            print_json(list(entries))
        else:
            _print(entries, as_json)
        if follow:
            _follow(reader, search, as_json, math.inf)


@click.command("events")
@_SINCE
@_ABOUT
@click.option("--timeout", type=common.Number(0), metavar="SECONDS", help="Stop after this long.")
@common.as_json
@click.pass_obj
def events(target: Target, since: str | None, about: str | None, timeout: float | None, as_json: bool) -> None:
    """Print each change to the pool as it happens: what is made, changed, deleted or failed, tasks and alerts.

    vnpu events
    vnpu events --since 1h --timeout 0 --json
    """
    domains.check_local(target.uri)
    with contextlib.closing(Reader(target.layout.state)) as reader:
        if since is None:
            reader.skip_to_end()
        search = Search(since=since or "", about=about, only_events=True)
        _follow(reader, search, as_json, math.inf if timeout is None else timeout)


def _print(entries: Iterable[Entry], as_json: bool) -> None:
    for entry in entries:
        click.echo(json.dumps(entry) if as_json else reading.as_text(entry))


def _follow(reader: Reader, search: Search, as_json: bool, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with signals.until_interrupted():
        while True:
            _print(filter(search.finds, reader.news()), as_json)
            if time.monotonic() >= deadline:
                return
            time.sleep(_PAUSE)


def _export(path: Path, text: str) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
            file.write(text + "\n" * bool(text))
    except FileExistsError:
        raise BadInput(f"{path} exists already. Choose another name, or remove it.") from None
