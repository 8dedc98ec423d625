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

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # Counted after aliases are expanded.
MAX_DEPTH = 32
T = TypeVar("T")
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_UNSEEN = {"\t": "tab", "\xa0": "no-break space"}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SURROGATES = re.compile(r"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})", re.IGNORECASE)


class Value:
    def __init__(self, node: yaml.Node, file: Path | str) -> None:
        """In place of a file, a text says what the value is of."""
        self._node, self._file = node, file

    @property
    def folder(self) -> Path:
        return self._file.resolve().parent if isinstance(self._file, Path) else Path.cwd()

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
        return [Value(node, self._file) for node in self._node.value]

    def pairs(self) -> list[tuple["Value", "Value"]]:
        if not isinstance(self._node, yaml.MappingNode):
            raise self.error("Expected a mapping of `key: value` pairs.")
        pairs: dict[str, tuple[Value, Value]] = {}
        merged: dict[str, tuple[Value, Value]] = {}
        for key_node, value_node in self._node.value:
            key, value = Value(key_node, self._file), Value(value_node, self._file)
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
    return Value(root, subject)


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
        _check_limits(path, text)
        root = yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        near = "".join(text.split("\n")[max(line - 2, 0) : line])
        hints = "".join(f" Replace the {name} there with a space." for char, name in _UNSEEN.items() if char in near)
        raise BadInput(f"{path}, line {line}: This is not valid YAML or JSON: {error.problem}.{hints}") from error
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not valid YAML or JSON: {str(error).splitlines()[0]}.") from error
    return None if root is None or root.tag == _NULL else Value(root, path)


def _check_limits(path: Path, text: str) -> None:
    """On the stream of events, so that nothing too deep or too large is ever built."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    values = 0
    for event in yaml.parse(text, _LOADER):
        place = f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise BadInput(f"{place}: The alias *{event.anchor} is inside what it names. Write the value out.")
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, first = opened.pop()
            sizes[anchor] = values - first
        elif isinstance(event, yaml.NodeEvent):
            opened += [(event.anchor, values)] * isinstance(event, yaml.CollectionStartEvent)
            values += 1
        if len(opened) > MAX_DEPTH:
            raise BadInput(f"{place}: This is nested too deeply, over {MAX_DEPTH} levels.")
        if values > MAX_VALUES:
            raise BadInput(f"{place}: The file expands to over {MAX_VALUES} values. Split it, or use fewer aliases.")
