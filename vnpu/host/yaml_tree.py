"""A YAML or JSON file as a tree of values that know their line, for errors that point at it.

Every scalar stays text until its key says what it is. So YAML's guesses, by which `no` is false
and `0000:01:00.0` is a number, never apply.
"""

import codecs
import difflib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml

from vnpu.model.errors import BadInput

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # Counted after aliases are expanded.
T = TypeVar("T")
_NULL = "tag:yaml.org,2002:null"


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = 0


class Value:
    def __init__(self, node: yaml.Node, file: _File) -> None:
        self._node, self._file = node, file
        file.values += 1
        if file.values > MAX_VALUES:
            raise BadInput(f"{file.path} expands to over {MAX_VALUES} values. Split it, or use fewer aliases.")

    @property
    def folder(self) -> Path:
        return self._file.path.resolve().parent

    @property
    def is_list(self) -> bool:
        return isinstance(self._node, yaml.SequenceNode)

    def error(self, message: str) -> BadInput:
        return BadInput(f"{self._file.path}, line {self._node.start_mark.line + 1}: {message}")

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
        for key_node, value_node in self._node.value:
            key = Value(key_node, self._file)
            if key.text() in pairs:
                raise key.error(f"The key '{key.text()}' is repeated. Keep one.")
            pairs[key.text()] = key, Value(value_node, self._file)
        return list(pairs.values())

    def fields(self, readers: Mapping[str, Callable[["Value"], Any]], *required: str) -> dict[str, Any]:
        """Read a mapping with known keys. A key with no value counts as left out."""
        found = {}
        for key, value in self.pairs():
            if key.text() not in readers:
                near = difflib.get_close_matches(key.text(), readers, 1)
                fix = f"Did you mean '{near[0]}'?" if near else f"The keys here are {', '.join(readers)}."
                raise key.error(f"The key '{key.text()}' is unknown. {fix}")
            if value._node.tag != _NULL:
                found[key.text()] = readers[key.text()](value)
        for name in required:
            if name not in found:
                raise self.error(f"The key '{name}' is missing. Add it.")
        return found


def load(path: Path) -> Value:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BadInput(f"{path} is over 1MiB, the limit for a spec. Split it.")
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not.
        root = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise BadInput(f"{path} is not text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise BadInput(f"{path} is nested too deeply to be a spec.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{path}, line {line}: This is not valid YAML or JSON: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not valid YAML or JSON: {str(error).splitlines()[0]}.") from error
    if root is None:
        raise BadInput(f"{path} is empty. Name at least one card, slice, VM or container in it.")
    return Value(root, _File(path))
