"""Cutting a model's graph into stages that run one after the other. Numbers are onnx.proto's."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from vnpu.runtime.weights import GRAPH, INITIALIZER, NAME, Detached, location_of
from vnpu.types.errors import BadInput, DoesNotFit
from vnpu.types.units import format_size
from vnpu.wire import protobuf
from vnpu.wire.documents import Document
from vnpu.wire.element_types import BY_DECLARATION
from vnpu.wire.protobuf import fields, having, nested, text, text_of

_NODE, _INPUT, _OUTPUT, _VALUE_INFO, _SPARSE = 1, 11, 12, 13, 15
_BY_CHANCE = ("Random", "Bernoulli", "Multinomial", "Dropout")
_USABLE = 0.9  # Of a slice's free memory, for weights. The rest is for calls.
_LEEWAY = 0.05  # Of the weights: how far from the even cut a narrower one is sought.


class _Node(NamedTuple):
    whole: memoryview
    inputs: list[str]  # With those that its subgraphs take from outside.
    outputs: list[str]


class Stage(NamedTuple):
    nodes: list[int]
    reads: set[str]
    inputs: list[str]  # From the caller, or from earlier stages.
    outputs: list[str]


class Graph:
    def __init__(self, model: Detached) -> None:
        self._model, self._data = model, memoryview(model.model)
        try:
            self._graph = graph = having(self._data, GRAPH)[-1].content
            self._nodes = _sorted([_node(field.content) for field in having(graph, _NODE)])
            self._initializers = _initializers(graph)
            self._inputs, self._outputs, self._value_infos = (
                {text_of(field.content, 1): field.content for field in having(graph, number)}
                for number in (_INPUT, _OUTPUT, _VALUE_INFO)
            )
        except (IndexError, protobuf.Malformed, graphlib.CycleError):
            raise BadInput("The model cannot be split, since it is not a valid ONNX graph.") from None
        self.input_names, self.output_names = list(self._inputs), list(self._outputs)
        # A node that only works on weights, such as DequantizeLinear, goes along with each stage that reads it.
        self._constant_from: dict[str, int] = {}
        self._steps: list[int] = []
        for index, node in enumerate(self._nodes):
            is_constant = all(name in self._initializers or name in self._constant_from for name in node.inputs)
            if is_constant and not text_of(node.whole, 4).startswith(_BY_CHANCE):
                self._constant_from |= dict.fromkeys(node.outputs, index)
            else:
                self._steps.append(index)

    def cut(self, rooms: Sequence[int]) -> list[Stage]:
        """A stage for each room, with weights in proportion. One that would be empty has no nodes."""
        seen: set[str] = set()
        sums = [0, *itertools.accumulate(self._weigh(self._nodes[step].inputs, seen) for step in self._steps)]
        if sums[-1] > sum(rooms):
            raise DoesNotFit(
                f"The model's weights take {format_size(sums[-1])}, and its slices have {format_size(sum(rooms))} "
                "free between them. Use larger slices, or more."
            )
        widths, cuts = self._widths(), [0]
        for number, room in enumerate(rooms[:-1]):
            start, later = sums[cuts[-1]], sum(rooms[number + 1 :])
            even = start + (sums[-1] - start) * room / max(room + later, 1)
            places = range(cuts[-1], len(sums))
            fitting = [
                at for at in places if sums[at] - start <= room * _USABLE and sums[-1] - sums[at] <= later * _USABLE
            ]
            off = min(abs(sums[at] - even) for at in fitting or places) + _LEEWAY * sums[-1] * bool(fitting)
            near = [at for at in fitting or places if abs(sums[at] - even) <= off]
            cuts.append(min(near, key=lambda at: (widths[at], abs(sums[at] - even))))
        return self._stages([self._steps[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)])

    def write(self, stage: Stage, passed: Mapping[str, Document]) -> Detached:
        """`passed` describes the outputs of the stages before it."""
        made = {name for index in stage.nodes for name in self._nodes[index].outputs}
        initializers = [field for name, field in self._initializers.items() if name in stage.reads]
        graph: list[bytes | memoryview] = [
            text(2, text_of(self._graph, 2)),
            *(nested(_NODE, self._nodes[index].whole) for index in stage.nodes),
            *(field.whole for field in initializers),
            *(nested(_INPUT, self._inputs.get(name) or _declared(passed[name])) for name in stage.inputs),
            *(
                nested(_OUTPUT, self._outputs.get(name) or self._value_infos.get(name) or text(1, name))
                for name in stage.outputs
            ),
            *(nested(_VALUE_INFO, info) for name, info in self._value_infos.items() if name in made),
        ]
        rest = (field.whole for field in fields(self._data) if field.number != GRAPH)
        own = {location_of(field.content) for field in initializers if field.number == INITIALIZER}
        weights = {location: weight for location, weight in self._model.weights.items() if location in own}
        return Detached(b"".join((*rest, nested(GRAPH, *graph))), weights)

    def _weigh(self, names: Iterable[str], seen: set[str]) -> int:
        """The bytes of the constants behind these, apart from those that were `seen`, to which they are added."""
        total, unseen = 0, list(names)
        while unseen:
            if (name := unseen.pop()) in seen:
                continue
            seen.add(name)
            if field := self._initializers.get(name):
                weight = self._model.weights.get((field.number == INITIALIZER and location_of(field.content)) or "")
                total += len(weight.data if weight else field.content)
            elif name in self._constant_from:
                node = self._nodes[self._constant_from[name]]
                total += len(node.whole)
                unseen += node.inputs
        return total

    def _widths(self) -> list[int]:
        """How many tensors would cross each place between two steps."""
        last_read = {name: at for at, step in enumerate(self._steps) for name in self._nodes[step].inputs}
        changes = [0] * (len(self._steps) + 1)
        for at, step in enumerate(self._steps):
            for name in (name for name in self._nodes[step].outputs if name in last_read):
                changes[at + 1] += 1
                changes[last_read[name] + 1] -= 1
        widths = list(itertools.accumulate(changes))
        widths[0] = widths[-1] = len(last_read) + 1  # No cut at all is the last resort.
        return widths

    def _stages(self, groups: list[list[int]]) -> list[Stage]:
        computed = {name for step in self._steps for name in self._nodes[step].outputs}
        wanted, stages = set(self._outputs), []
        # The last stage takes what no step makes or reads.
        last = max((number for number, steps in enumerate(groups) if steps), default=0)
        unread = set(self._inputs).difference(name for node in self._nodes for name in node.inputs)
        for number, steps in reversed(list(enumerate(groups))):
            made = [name for step in steps for name in self._nodes[step].outputs]
            loose = [name for name in self._outputs if name not in computed] if number == last else []
            reads: set[str] = set()
            self._weigh([*loose, *(name for step in steps for name in self._nodes[step].inputs)], reads)
            reads |= unread if number == last else set()
            nodes = sorted({*steps, *(self._constant_from[name] for name in reads if name in self._constant_from)})
            passed = sorted(reads.intersection(computed).difference(made))
            inputs = [name for name in self._inputs if name in reads] + passed
            stages.append(Stage(nodes, reads, inputs, [name for name in made if name in wanted] + loose))
            wanted.update(passed)
        return stages[::-1]


def _node(node: memoryview) -> _Node:
    inputs, outputs = ([field.text for field in having(node, number) if field.content] for number in (1, 2))
    for attribute in having(node, 5):
        for graph in (field.content for field in fields(attribute.content) if field.number in (6, 11)):
            inner = [_node(field.content) for field in having(graph, _NODE)]
            own = {*_initializers(graph), *(text_of(field.content, 1) for field in having(graph, _INPUT))}
            own.update(name for node in inner for name in node.outputs)
            read = [name for node in inner for name in node.inputs]
            read += [text_of(field.content, 1) for field in having(graph, _OUTPUT)]
            inputs += [name for name in read if name not in own]
    return _Node(node, inputs, outputs)


def _initializers(graph: memoryview) -> dict[str, protobuf.Field]:
    sparse = {text_of(having(field.content, 1)[0].content, NAME): field for field in having(graph, _SPARSE)}
    return {text_of(field.content, NAME): field for field in having(graph, INITIALIZER)} | sparse


def _sorted(nodes: list[_Node]) -> list[_Node]:
    """ONNX asks for this order, but ONNX Runtime does not insist. A file's own order keeps its layers together."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.outputs}
    needs = {index: {makers[name] for name in node.inputs if name in makers} for index, node in enumerate(nodes)}
    if all(need < index for index, own in needs.items() for need in own):
        return nodes
    return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]


def _declared(output: Document) -> bytes:
    """With its rank alone, since an inferred size may be wrong, and an input's is enforced."""
    return text(1, output["name"]) + nested(2, _type(output["type"], len(output["shape"])))


def _type(declared: str, rank: int) -> bytes:
    kind, _, inner = declared[:-1].partition("(")
    if kind in ("seq", "optional"):
        return nested(4 if kind == "seq" else 9, nested(1, _type(inner, 0)))
    if declared not in BY_DECLARATION:
        raise BadInput(f"The model cannot be split where a {declared} would pass between its stages.")
    shape = nested(2, nested(1) * rank) if rank else b""  # No rank is also how an unknown one is told.
    return nested(1, protobuf.integer(1, BY_DECLARATION[declared].number), shape)
