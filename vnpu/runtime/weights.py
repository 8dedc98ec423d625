"""Taking a model's large weights out of it, so that they need not be copied. Numbers are onnx.proto's."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from vnpu.runtime.model_file import ModelFile
from vnpu.types.errors import BadInput
from vnpu.wire import protobuf
from vnpu.wire.element_types import BY_NUMBER
from vnpu.wire.heap import LARGE
from vnpu.wire.protobuf import Field, fields, having, integer, nested, text, text_of

GRAPH, INITIALIZER = 7, 5
DIMS, DATA_TYPE, NAME, RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 9, 13, 14
# Where a tensor can lie: each message's fields that lead to one.
_LEADS = {
    "model": {GRAPH: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", INITIALIZER: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_NAMES_A_FILE = re.compile(rb"\x0a\x08location\x12")
_LARGEST_MESSAGE = (2 << 30) - 1


class Extent(NamedTuple):
    data: memoryview
    file: ModelFile | None = None  # None for the program's own memory.
    offset: int = 0
    is_external: bool = False

    def part(self, start: int, size: int) -> Extent:
        return self._replace(data=self.data[start : start + size], offset=self.offset + start)


class Detached(NamedTuple):
    """In `model`, each of `weights` is external, in a file that has the key as its name."""

    model: bytes | memoryview
    weights: dict[str, Extent]


def detach(model: Extent, find: Callable[[str], Extent], replaced: Mapping[str, bytes]) -> Detached:
    """`find` opens external data by its location. Initializers are `replaced` with these tensors, by name."""
    detacher = _Detacher(find, replaced)
    try:
        pieces = [detacher.model_field(model, field) for field in fields(model.data)]
    except (protobuf.Malformed, RecursionError):  # The engine says what is wrong, or reads it as its own format.
        return Detached(model.data, {})
    if sum(map(len, pieces)) > _LARGEST_MESSAGE:
        raise BadInput(
            "The model cannot be loaded: over 2GiB of its weights lie in subgraphs, functions or constants. "
            "Make them initializers of the main graph."
        )
    return Detached(b"".join(pieces), detacher.weights)


def location_of(tensor: memoryview) -> str | None:
    return _external_data(tensor).get("location")


class _Detacher:
    def __init__(self, find: Callable[[str], Extent], replaced: Mapping[str, bytes]) -> None:
        self.weights: dict[str, Extent] = {}
        self._find, self._replaced = find, replaced

    def model_field(self, model: Extent, field: Field) -> bytes | memoryview:
        if field.number != GRAPH:
            return self._inlined("model", field)
        graph = _content(model, field)
        return nested(GRAPH, *(self._graph_field(graph, inner) for inner in fields(graph.data)))

    def _graph_field(self, graph: Extent, field: Field) -> bytes | memoryview:
        if field.number != INITIALIZER:
            return self._inlined("graph", field)
        tensor = _content(graph, field)
        if self._replaced and (name := text_of(tensor.data, NAME)) in self._replaced:
            tensor = Extent(memoryview(self._replaced[name]))
        raw = having(tensor.data, RAW_DATA)
        weight = self._external(tensor.data) or (_content(tensor, raw[-1]) if raw else None)
        if weight is None:
            return nested(INITIALIZER, tensor.data)
        if len(weight.data) < LARGE:  # Shape inference reads some of these.
            return nested(INITIALIZER, *_without_data(tensor.data), nested(RAW_DATA, weight.data))
        location = str(len(self.weights))
        self.weights[location] = weight
        entries = {"location": location, "length": str(len(weight.data))}
        where = (nested(_EXTERNAL_DATA, text(1, key), text(2, value)) for key, value in entries.items())
        return nested(INITIALIZER, *_without_data(tensor.data), *where, integer(_DATA_LOCATION, 1))

    def _inlined(self, parent: str, field: Field) -> bytes | memoryview:
        """ONNX Runtime takes external data from memory only for the main graph's initializers."""
        kind = _LEADS[parent].get(field.number)
        if kind is None or not _NAMES_A_FILE.search(field.content):
            return field.whole
        if kind != "tensor":
            return nested(field.number, *(self._inlined(kind, inner) for inner in fields(field.content)))
        if weight := self._external(field.content):
            return nested(field.number, *_without_data(field.content), nested(RAW_DATA, weight.data))
        return field.whole

    def _external(self, tensor: memoryview) -> Extent | None:
        if not (entries := _external_data(tensor)):
            return None
        whole, name = self._find(entries.get("location", "")), text_of(tensor, NAME)
        try:
            start = int(entries.get("offset", 0))
            size = int(entries.get("length", 0)) or _size(tensor, len(whole.data) - start)
        except ValueError:
            start = size = -1
        if not 0 <= start <= start + size <= len(whole.data):
            raise BadInput(
                f"The model cannot be loaded: '{name}' does not lie within {entries.get('location')}. "
                "That file may be cut short, or be another model's."
            ).caused_by("Fail")
        return whole.part(start, size)


def _content(message: Extent, field: Field) -> Extent:
    return message.part(field.end - len(field.content), len(field.content))


def _external_data(tensor: memoryview) -> dict[str, str]:
    if not any(any(field.integers) for field in having(tensor, _DATA_LOCATION)):
        return {}
    return {text_of(entry.content, 1): text_of(entry.content, 2) for entry in having(tensor, _EXTERNAL_DATA)}


def _without_data(tensor: memoryview) -> list[memoryview]:
    return [field.whole for field in fields(tensor) if field.number not in (RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION)]


def _size(tensor: memoryview, otherwise: int) -> int:
    dims, types = ([n for field in having(tensor, number) for n in field.integers] for number in (DIMS, DATA_TYPE))
    kind = BY_NUMBER.get(types[-1]) if types else None
    return (math.prod(dims) * kind.bits + 7) // 8 if kind else otherwise
