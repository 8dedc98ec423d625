"""A value from a file, a command line or a program, which knows where it came from, for errors that point at it.

Every scalar stays text until its key says what it is. So YAML's guesses, by which `no` is false
and `0000:01:00.0` is a number, never apply.
"""

import difflib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from vnpu.types.errors import BadInput

S = TypeVar("S")
T = TypeVar("T")
MAX_DEPTH = 32
MAX_VALUES = 100_000  # Once a file's aliases are expanded.
_LONGEST_MESSAGE = 600


class Value:
    def __init__(
        self, content: "str | list[Value] | dict[Value, Value]", place: str, folder: Path, is_null: bool = False
    ) -> None:
        """`place` begins each error. Paths start from `folder`."""
        self._content, self._place, self.folder, self.is_null = content, place, folder, is_null

    @classmethod
    def of(cls, content: object, place: str = "", folder: Path | None = None) -> "Value":
        """Of a program's own dictionaries and lists. Paths are from the working folder."""

        def made(part: object, depth: int) -> Value:
            inner: str | list[Value] | dict[Value, Value]
            if isinstance(part, Mapping) and depth < MAX_DEPTH:
                inner = {made(key, depth + 1): made(entry, depth + 1) for key, entry in part.items()}
            elif isinstance(part, list | tuple) and depth < MAX_DEPTH:
                inner = [made(item, depth + 1) for item in part]
            elif isinstance(part, str | int | float | os.PathLike | None):
                inner = str(part).lower() if isinstance(part, bool) else "" if part is None else str(part)
            else:
                raise BadInput(
                    f"{place}: Use only dictionaries, lists, text, numbers and paths, {MAX_DEPTH} deep at most."
                )
            return cls(inner, place, folder or Path(), part is None)

        return made(content, 0)

    @property
    def is_list(self) -> bool:
        return isinstance(self._content, list)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._content, dict)

    def error(self, message: str) -> BadInput:
        if len(message) > _LONGEST_MESSAGE:  # It quotes a value, and ends with the fix.
            message = f"{message[:100]}...{message[100 - _LONGEST_MESSAGE :]}"
        return BadInput(f"{self._place}: {message}" if self._place else message)

    def text(self) -> str:
        if not isinstance(self._content, str):
            raise self.error("Expected one value, not a list or mapping.")
        if "\0" in self._content:
            raise self.error("A value cannot hold a NUL character.")
        return self._content

    def parsed(self, parse: Callable[[str], T]) -> T:
        return self.blamed(parse, self.text())

    def blamed(self, check: Callable[[S], T], subject: S) -> T:
        """With this value's place on any error."""
        try:
            return check(subject)
        except BadInput as error:
            raise self.error(str(error)) from None

    def items(self) -> list["Value"]:
        if not isinstance(self._content, list):
            raise self.error("Expected a list. Start each entry with '- '.")
        return self._content

    def pairs(self) -> list[tuple["Value", "Value"]]:
        if not isinstance(self._content, dict):
            raise self.error("Expected a mapping of `key: value` pairs.")
        return list(self._content.items())

    def fields(self, readers: Mapping[str, Callable[["Value"], Any]], *required: str) -> dict[str, Any]:
        """Read a mapping with known keys. A key with no value counts as left out."""
        found = {}
        for key, value in self.pairs():
            if key.text() not in readers:
                near = difflib.get_close_matches(key.text()[:100].lower(), readers, 1)
                fix = f"Did you mean '{near[0]}'?" if near else f"The keys here are {', '.join(readers)}."
                raise key.error(f"The key '{key.text()}' is unknown. {fix}")
            if not value.is_null:
                found[key.text()] = readers[key.text()](value)
        for name in required:
            if name not in found:
                raise self.error(f"The key '{name}' is missing. Add it.")
        return found
