"""Searching and following the log. An entry's keys are public JSON fields."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from vnpu.logs.writing import LEVELS, files_in, folder_of
from vnpu.types.errors import BadInput

Entry = dict[str, Any]
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TYPES = {"time": str, "level": str, "module": str, "pid": int, "process": str, "message": str, "subject": dict}


class Search(NamedTuple):
    level: str = "debug"
    since: str = ""  # As `moment` gives it, which sorts as text.
    words: tuple[str, ...] = ()
    about: str | None = None
    only_events: bool = False

    def finds(self, entry: Entry) -> bool:
        if LEVELS.get(entry["level"], 0) < LEVELS[self.level] or entry["time"] < self.since:
            return False
        if self.only_events and not entry.get("event"):
            return False
        if self.about and self.about not in entry["subject"].values() and f"'{self.about}'" not in entry["message"]:
            return False
        return all(word.casefold() in as_text(entry).casefold() for word in self.words)


def moment(text: str) -> str:
    """From an age such as 10m, or a date and time, which is local unless it says otherwise."""
    try:
        if age := re.fullmatch(r"([0-9]{1,9}) *([smhd])", text.strip().lower()):
            when = datetime.now(UTC) - timedelta(seconds=int(age[1]) * _UNITS[age[2]])
        else:
            when = datetime.fromisoformat(text.strip()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise BadInput(f"'{text}' is not a time. Write it like 90s, 10m, 2h, 7d or '2026-03-01 14:30'.") from None
    return when.isoformat(timespec="milliseconds")


def as_text(entry: Entry) -> str:
    """One line, whatever the message holds: a line break or a terminal's escape is spelled out."""
    line = "{time} {level:<7} {process}[{pid}] {module}: {message}".format(**entry)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


class Reader:
    """Each call of `news` gives what has been written since the last, the oldest first."""

    def __init__(self, state: Path) -> None:
        self._folder = folder_of(state)
        self._open: dict[int, BinaryIO] = {}  # By inode, which rotation keeps.

    def skip_to_end(self) -> None:
        for file in self._files():
            file.seek(0, os.SEEK_END)

    def news(self) -> Iterator[Entry]:
        for file in self._files():
            for line in iter(file.readline, b""):
                if not line.endswith(b"\n"):  # Its writer is not done, or its disk was full.
                    file.seek(-len(line), os.SEEK_CUR)
                    break
                if entry := _parsed(line):
                    yield entry

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _files(self) -> list[BinaryIO]:
        found: dict[int, BinaryIO] = {}
        for path in files_in(self._folder):  # The way that rotation moves them, so that none slips past.
            with contextlib.suppress(FileNotFoundError):
                file = path.open("rb")
                number = os.fstat(file.fileno()).st_ino
                found[number] = self._open.setdefault(number, file)
                if found[number] is not file:
                    file.close()
        for number in set(self._open) - set(found):
            self._open.pop(number).close()
        return list(reversed(found.values()))


def _parsed(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line[max(line.rfind(b'{"time": "'), 0) :])  # A full disk leaves half an entry before it.
    except ValueError:
        return None
    is_whole = isinstance(entry, dict) and all(type(entry.get(key)) is kind for key, kind in _TYPES.items())
    return entry if is_whole else None
