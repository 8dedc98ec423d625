"""A YAML or JSON file as a tree of values that know their line, for errors that point at it.

Every scalar stays text until its key says what it is. So YAML's guesses, by which `no` is false
and `0000:01:00.0` is a number, never apply.
"""

import difflib
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml

from vnpu.host import text_file
from vnpu.model.errors import BadInput
from vnpu.model.units import format_size

MAX_BYTES = 1 << 20  # Of the file, and of its values once aliases are expanded.
MAX_VALUES = 100_000  # Likewise expanded.
MAX_DEPTH = 32
T = TypeVar("T")
_LONGEST_MESSAGE = 600
_STANDARD = "tag:yaml.org,2002:"
_NULL, _MERGE = f"{_STANDARD}null", f"{_STANDARD}merge"
_TAGS = {None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map", "merge"))}
_UNSEEN = {"\t": "tab", "\xa0": "no-break space"}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SURROGATES = re.compile(r"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})", re.IGNORECASE)


class Value:
    def __init__(self, node: yaml.Node, file: Path | str, folder: Path) -> None:
        """In place of a file, a text says what the value is of. Paths in it start from `folder`."""
        self._node, self._file, self.folder = node, file, folder

    def _inner(self, node: yaml.Node) -> "Value":
        return Value(node, self._file, self.folder)

    @property
    def is_list(self) -> bool:
        return isinstance(self._node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    @property
    def is_null(self) -> bool:
        return bool(self._node.tag == _NULL)

    def error(self, message: str) -> BadInput:
        line = f", line {self._node.start_mark.line + 1}" if isinstance(self._file, Path) else ""
        if len(message) > _LONGEST_MESSAGE:  # It quotes a value, and ends with the fix.
            message = f"{message[:100]}...{message[100 - _LONGEST_MESSAGE :]}"
        return BadInput(f"{self._file}{line}: {message}")

    def text(self) -> str:
        if not isinstance(self._node, yaml.ScalarNode):
            raise self.error("Expected one value, not a list or mapping.")
        if "\0" in self._node.value:
            raise self.error("A value cannot hold a NUL character.")
        return str(self._node.value)

    def parsed(self, parse: Callable[[str], T]) -> T:
        text = self.text()
        try:
            return parse(text)
        except BadInput as error:
            raise self.error(str(error)) from None

    def items(self) -> list["Value"]:
        if not self.is_list:
            raise self.error("Expected a list. Start each entry with '- '.")
        return [self._inner(node) for node in self._node.value]

    def pairs(self) -> list[tuple["Value", "Value"]]:
        if not isinstance(self._node, yaml.MappingNode):
            raise self.error("Expected a mapping of `key: value` pairs.")
        pairs: dict[str, tuple[Value, Value]] = {}
        merged: dict[str, tuple[Value, Value]] = {}
        for key_node, value_node in self._node.value:
            key, value = self._inner(key_node), self._inner(value_node)
            if key_node.tag == _MERGE:
                sources = value.items() if value.is_list else [value]
                merged |= {pair[0].text(): pair for source in reversed(sources) for pair in source.pairs()}
            elif key.text() in pairs:
                raise key.error(f"The key '{key.text()}' is repeated. Keep one.")
            else:
                pairs[key.text()] = key, value
        return list((merged | pairs).values())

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


def of(content: object, subject: str) -> Value:
    """A program's own dictionaries and lists, to be read as a file's would be. Paths are from the working folder."""
    try:
        text = yaml.safe_dump(json.loads(json.dumps(content, default=os.fspath)), sort_keys=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{subject}: Use only dictionaries, lists, text, numbers and paths ({error}).") from error
    root = yaml.compose(text, _LOADER)
    assert root is not None
    return Value(root, subject, Path.cwd())


def load(path: Path) -> Value:
    root = load_or_none(path)
    if root is None:
        raise BadInput(f"{path} is empty. Name at least one card, slice, VM or container in it.")
    return root


def load_or_none(path: Path) -> Value | None:
    text = text_file.read(path, MAX_BYTES)
    if text.lstrip().startswith("{"):
        # JSON may be indented with tabs, and writes a rare character as two escapes. YAML does neither.
        text = _SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"') if pair[1] else pair[0], text.replace("\t", " "))
    try:
        _check_events(path, text)
        documents = [root for root in yaml.compose_all(text, _LOADER) if root.tag != _NULL]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        near = "".join(text.split("\n")[max(line - 2, 0) : line])
        hints = "".join(f" Replace the {name} there with a space." for char, name in _UNSEEN.items() if char in near)
        where = f" on line {error.context_mark.line + 1}" if error.context_mark else ""
        cause = f"{error.context}{where}, {error.problem}" if error.context else error.problem
        raise BadInput(f"{path}, line {line}: This is not valid YAML or JSON: {cause}.{hints}") from error
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not valid YAML or JSON: {str(error).splitlines()[0]}.") from error
    roots = [Value(root, path, path.resolve().parent) for root in documents[:2]]
    if len(roots) > 1:
        raise roots[1].error("A second YAML document begins here. Join the two, or give each a file.")
    return roots[0] if roots else None


def _check_events(path: Path, text: str) -> None:
    """On the stream, so that nothing too deep or too large is ever built."""

    def refusal(message: str) -> BadInput:
        return BadInput(f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}: {message}")

    named: dict[str | None, tuple[int, int]] = {}  # Each anchor's values and bytes.
    opened: list[tuple[str | None, int, int]] = []
    values = size = 0
    for event in yaml.parse(text, _LOADER):
        if (tag := getattr(event, "tag", None)) not in _TAGS:
            raise refusal(f"vnpu does not know the tag {str(tag).replace(_STANDARD, '!!')[:80]}. Write the value out.")
        added = 0, 0
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in opened):
                raise refusal(f"The alias *{event.anchor} is inside what it names. Write the value out.")
            if event.anchor not in named:
                raise refusal(f"The alias *{event.anchor} names no anchor before it. Quote it, if it is text.")
            added = named[event.anchor]
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, first_value, first_byte = opened.pop()
            named[anchor] = values - first_value, size - first_byte
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, size))
            added = 1, 0
        elif isinstance(event, yaml.ScalarEvent):
            added = named[event.anchor] = 1, len(event.value.encode(errors="replace"))
        values, size = values + added[0], size + added[1]
        if len(opened) > MAX_DEPTH:
            raise refusal(f"This is nested too deeply, over {MAX_DEPTH} levels.")
        if values > MAX_VALUES or size > MAX_BYTES:
            limit = f"{MAX_VALUES} values" if values > MAX_VALUES else f"{format_size(MAX_BYTES)} in size"
            raise refusal(f"The file expands to over {limit}. Split it, or use fewer aliases.")
