"""Reading a YAML or JSON file into values that know their lines."""

import contextlib
import json
from pathlib import Path

import yaml

from vnpu.config.input_file import InputFile
from vnpu.config.value import MAX_DEPTH, MAX_VALUES, Value
from vnpu.types.errors import BadInput
from vnpu.types.units import format_size

MAX_BYTES = 1 << 20  # Of the file, and of its values once aliases are expanded.
_STANDARD = "tag:yaml.org,2002:"
_NULL, _MERGE = f"{_STANDARD}null", f"{_STANDARD}merge"
_TAGS = {None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map", "merge"))}
_UNSEEN = {b"\t": "tab", b"\xa0": "no-break space"}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load(file: InputFile) -> Value:
    root = load_or_none(file)
    if root is None:
        raise BadInput(f"{file.path} is empty. Name at least one card, slice, VM or container in it.")
    return root


def load_or_none(file: InputFile) -> Value | None:
    path, data, folder = file.path, file.content(MAX_BYTES), file.path.resolve().parent
    try:
        _check_events(path, data)
        roots = [_value(root, path, folder) for root in yaml.compose_all(data, _LOADER) if root.tag != _NULL]
    except yaml.YAMLError as error:
        with contextlib.suppress(ValueError, RecursionError):  # JSON has escapes, and tabs, that YAML lacks.
            return Value.of(json.loads(data, parse_float=str), str(path), folder)
        raise _explained(path, data, error) from error
    if len(roots) > 1:
        raise roots[1].error("A second YAML document begins here. Join the two, or give each a file.")
    return roots[0] if roots else None


def _value(node: yaml.Node, path: Path, folder: Path) -> Value:
    place = f"{path}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.ScalarNode):
        return Value(node.value, place, folder, node.tag == _NULL)
    if isinstance(node, yaml.SequenceNode):
        return Value([_value(item, path, folder) for item in node.value], place, folder)
    own: dict[str, tuple[Value, Value]] = {}
    merged: dict[str, tuple[Value, Value]] = {}
    for key_node, value_node in node.value:
        key, value = _value(key_node, path, folder), _value(value_node, path, folder)
        if key_node.tag == _MERGE:
            sources = value.items() if value.is_list else [value]
            merged |= {pair[0].text(): pair for source in reversed(sources) for pair in source.pairs()}
        elif own.setdefault(key.text(), (key, value))[0] is not key:
            raise key.error(f"The key '{key.text()}' is repeated. Keep one.")
    return Value(dict((merged | own).values()), place, folder)


def _explained(path: Path, data: bytes, error: yaml.YAMLError) -> BadInput:
    if not isinstance(error, yaml.MarkedYAMLError):
        return BadInput(f"{path} is not text in UTF-8 or UTF-16: {str(error).splitlines()[0]}. Save it as UTF-8.")
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    near = b"".join(data.splitlines()[max(line - 2, 0) : line])
    hints = "".join(f" Replace the {name} there with a space." for code, name in _UNSEEN.items() if code in near)
    where = f" on line {error.context_mark.line + 1}" if error.context_mark else ""
    cause = f"{error.context}{where}, {error.problem}" if error.context else error.problem
    return BadInput(f"{path}, line {line}: This is not valid YAML or JSON: {cause}.{hints}")


def _check_events(path: Path, data: bytes) -> None:
    """On the stream, so that nothing too deep or too large is ever built."""

    def refusal(message: str) -> BadInput:
        return BadInput(f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}: {message}")

    named: dict[str | None, tuple[int, int]] = {}  # Each anchor's values and bytes.
    opened: list[tuple[str | None, int, int]] = []
    values = size = 0
    for event in yaml.parse(data, _LOADER):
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
