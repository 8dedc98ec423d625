"""One client of a worker: its model, the tensors that it keeps on the device, and the answers to its requests."""

import itertools
import json
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vnpu.card import engine, memory
from vnpu.card.backend import Backend
from vnpu.card.client_channel import ClientChannel
from vnpu.card.launch_gate import Launch, LaunchGate, Preempted
from vnpu.card.relief import Relief
from vnpu.card.routine import Reply, Routine
from vnpu.card.shipment import Shipment
from vnpu.card.stopwatch import Request
from vnpu.card.tracer import PROFILED_CALLS, Tracer
from vnpu.types.errors import CANCELLED, BadInput, NotFound, ProtocolError, VnpuError
from vnpu.wire import documents, tensors, values
from vnpu.wire.documents import Document, field, list_of, optional
from vnpu.wire.heap import LARGE, Groups, lent_field
from vnpu.wire.pattern import Pattern, is_plain_call

T = TypeVar("T")
_NOTHING = memoryview(b"")
_LONGEST_NAME = 60
_Input = tuple[str, Document, int | None, Any]  # Its name, description, handle, and array in the heap.


class Shared:
    """What a worker's clients have in common."""

    def __init__(self, backend: Backend, gate: LaunchGate, relief: Relief, tracer: Tracer) -> None:
        self.backend, self.gate, self.relief, self.tracer = backend, gate, relief, tracer
        self.memory = 0
        self.models: weakref.WeakValueDictionary[str, engine.Model] = weakref.WeakValueDictionary()

    def launch(self, launch: Launch, call: Callable[[], T], may_restart: bool = True) -> T:
        return self.relief.during(lambda: self.gate.launch(launch, call, may_restart))


class _Kept(NamedTuple):
    value: Any
    narrow_type: str | None


class _Call(NamedTuple):
    """A request to run or move tensors, once it is checked."""

    document: Document
    inputs: list[_Input]
    lent: dict[str, tensors.Tensor]  # The other inputs.
    outputs: list[str]
    keep: list[str]
    into: dict[str, int]
    staged: int


class Client:
    def __init__(self, shared: Shared, channel: ClientChannel, number: int) -> None:
        self._shared, self._tracer, self._channel, self._number = shared, shared.tracer, channel, number
        self._profile_asked_for = 0  # The end of the last profile for which it was asked to load its model again.
        self._profiled_calls = 0
        self._model: engine.Model | None = None
        self._program = self._model_name = ""
        self._kept: dict[int, _Kept] = {}
        self._handles = itertools.count(1)
        self._call: _Call | None = None
        self._heap: memory.Heap | None = None
        self._has_large_outputs = False

    def answer(self, request: Request, launch: Launch) -> Reply:
        """Raises MemoryError, with the bytes that are needed if it knows them."""
        document, op = request.document, request.op
        # Loading copies the weights, and those copies are never needed again.
        memory.keep_freed_blocks(128 << 10 if op == "load" else self._shared.memory // 16)
        try:
            if ("free" in document or "returned" in document) and not request.is_repeated:
                self._let_go(document)
            if request.parts is None:
                raise MemoryError
            if request.is_cancelled:
                raise Preempted
            if op == "run":
                return self._run(request, request.parts, launch)
            if op == "move":
                return self._move(self._checked(document), request.parts)
            if op == "load":
                return self._load(document, request.parts, launch)
            if op in ("describe", "share"):
                return self._describe() if op == "describe" else self._share(document)
            raise ProtocolError("Expected a request to load, run, move or describe. Update vnpu on both sides.")
        except Preempted:
            return documents.failure(BadInput(CANCELLED).caused_by("Fail")), []
        except VnpuError as error:
            return documents.failure(error), []

    def routine_of(self, request: Request, reply: Document, parts: list[memoryview]) -> Routine | None:
        """For a call that has just been answered, if its like needs nothing but the engine."""
        call, model, queue = self._call, self._model, self._channel.queue
        if call is None or call.document is not request.document or model is None or reply.keys() != {"outputs"}:
            return None
        if not is_plain_call(call.document) or model.narrow_types or model.is_profiled or self._tracer.is_on:
            return None
        there = Pattern.of(queue, call.document, "inputs", self._heap.memory if self._heap else None)
        back = there and Pattern.of(queue, request.numbered(reply) | {"parts": list(map(len, parts))}, "outputs")
        if there is None or back is None:
            return None

        def other_reply(results: list[Any]) -> Reply:
            return self._reply(call, [(*pair, None) for pair in zip(back.names, results, strict=True)], {})

        return Routine(there, back, model.run_unchecked, other_reply)

    def tidy(self) -> None:
        if self._profiled_calls >= PROFILED_CALLS:
            self.end_profile()

    def end_profile(self) -> None:
        self._profiled_calls = 0
        if self._model is not None and self._model.is_profiled:
            self._tracer.write(self._model.end_profile() | {"session": self._number})

    def summary(self) -> Document:
        size = self._model.size if self._model else 0
        return {"program": self._program or None, "model": self._model_name or None, "memory": size}

    def holdings(self) -> dict[tuple[object, str], int]:
        """Sizes, by what has them and by its description. Sessions that share a model give the same key."""
        of = f" of {self._program}" if self._program else ""
        found: dict[tuple[object, str], int] = {
            (self._number, f"the device tensors{of}"): sum(engine.size_of(kept.value) for kept in self._kept.values())
        }
        if self._model is None:
            return found
        return found | {(self._model.key, self._model.title): self._model.size}

    def _let_go(self, document: Document) -> None:
        for handle in list_of(int, document, "free"):
            self._kept.pop(handle, None)
        if self._heap is not None and "returned" in document:
            self._heap.take_back(list_of(int, document, "returned"))

    def _describe(self) -> Reply:
        """A model's metadata can be larger than a document."""
        metadata, free = self._model and self._model.metadata(), self._shared.memory - memory.held.value
        return self._shared.backend.describe() | {"free": free}, [memoryview(json.dumps(metadata).encode())]

    def _share(self, document: Document) -> Reply:
        with self._channel.descriptors(1) as (descriptor,):
            if self._heap is not None:
                raise BadInput("This connection has a heap already.")
            self._heap = memory.Heap(descriptor)
        return {}, []

    def _load(self, document: Document, parts: list[bytearray], launch: Launch) -> Reply:
        names = [(optional(document, key, str) or "")[:_LONGEST_NAME] for key in ("program", "name")]
        program, name = ("".join(filter(str.isprintable, name)) for name in names)
        self.end_profile()
        if (key := optional(document, "same_as", str)) is not None:
            if (model := self._shared.models.get(key)) is None:
                raise NotFound("That model is no longer loaded. Send it.")
        else:
            with self._channel.descriptors(optional(document, "descriptors", int) or 0) as descriptors:
                shipment = Shipment(document, parts, descriptors)
            prefix, self._profile_asked_for = self._tracer.operators_prefix(), self._tracer.until
            key = shipment.key(prefix and self._tracer.until)
            if (model := self._shared.models.get(key)) is None:
                if not document.get("again"):  # For a profile, which must not cost a tenant its model.
                    self._model = None
                arguments = self._shared.backend, shipment, prefix, lambda: memory.held.value
                model = self._shared.launch(launch, lambda: engine.Model(*arguments))
                model.key, model.title = key, f"{name or 'a model'}{f' of {program}' if program else ''}"
                self._shared.models[key] = model
        self._model, self._program, self._model_name = model, program, name
        return model.description | {"model": key, "memory": self._shared.memory}, []

    def _checked(self, document: Document) -> _Call:
        if self._call is None or self._call.document is not document:  # A repeated request comes as the same object.
            inputs: list[_Input] = []
            for entry in field(document, "inputs", list):
                name, handle = field(entry, "name", str), optional(entry, "handle", int)
                in_heap = self._in_heap(document, entry, [entry["at"]])[0] if "at" in entry else None
                inputs.append((name, entry, handle, in_heap))
            staged = sum(in_heap.nbytes for *_, in_heap in inputs if in_heap is not None)
            lent: dict[str, tensors.Tensor] = {}
            for group in optional(document, "lent", list) or ():
                places = field(group, "at", dict)
                lent.update(zip(places, self._in_heap(document, group, places.values()), strict=True))
            outputs, keep = list_of(str, document, "outputs"), list_of(str, document, "keep")
            into = optional(document, "into", dict) or {}
            into = {name: field(into, name, int) for name in into}
            self._call = _Call(document, inputs, lent, outputs, keep, into, staged)
        return self._call

    def _in_heap(self, request: Document, description: Document, places: Collection[int]) -> list[tensors.Tensor]:
        if self._heap is None or request["op"] != "run":
            raise ProtocolError("Only a call on a connection with a heap can have an input there.")
        return tensors.lying_in(self._heap.memory, description, places)

    def _inputs(self, call: _Call, parts: list[bytearray]) -> list[tuple[str, Any, str | None]]:
        """Each one's name, value, and true type if the value holds that as integers."""
        if len(call.inputs) != len(parts):
            raise ProtocolError("A request has a part for each input.")
        found = []
        for (name, description, handle, in_heap), part in zip(call.inputs, parts, strict=True):
            if handle is None:
                value, dtype = values.unpack(description, part) if in_heap is None else in_heap, description["dtype"]
                found.append((name, value, dtype if dtype in tensors.EXTENDED else None))
            else:
                found.append((name, *self._kept_for(name, handle)))
        return found

    def _kept_for(self, name: str, handle: int) -> _Kept:
        if handle not in self._kept:
            raise NotFound(f"The tensor for '{name[:80]}' is no longer on the device. Upload it again.")
        return self._kept[handle]

    def _run(self, request: Request, parts: list[bytearray], launch: Launch) -> Reply:
        call, model = self._checked(request.document), self._model
        feed: dict[str, Any] = dict(call.lent)
        if model is None:
            raise ProtocolError("Expected a request to load a model first.")
        for name, value, narrow_type in self._inputs(call, parts):
            if narrow_type and narrow_type != model.narrow_types.get(name):
                raise BadInput(f"The model has no {narrow_type} input '{name[:80]}'. See get_inputs().")
            feed[name] = value
        names, request.staged = call.outputs or model.output_names, call.staged
        if (call.keep or call.into) and (unknown := {*call.keep, *call.into}.difference(names)):
            raise BadInput(f"'{min(unknown)[:80]}' is not among the outputs asked for, so it cannot be kept.")
        into = call.into and {name: self._kept_for(name, handle).value for name, handle in call.into.items()}
        heap = self._heap if self._has_large_outputs and self._shared.backend.can_lend else None

        def compute() -> tuple[list[Any], dict[int, tuple[int, int]]]:
            if heap is None:
                return model.run(names, feed, call.keep, into, launch.options), {}
            results: list[Any] = []
            heap.begin_call()
            try:
                results = model.run(names, feed, call.keep, into, launch.options)
            finally:
                places = heap.end_call(results)
            return results, places

        results, places = self._shared.launch(launch, compute, not into)
        self._profiled_calls += model.is_profiled
        if call.keep:
            places = {index: place for index, place in places.items() if names[index] not in call.keep}
        lent = heap.lend(results, places, self._shared.memory) if heap and places else {}
        try:
            reply = self._reply(call, list(zip(names, results, map(model.narrow_types.get, names), strict=True)), lent)
        except BaseException:
            if heap and lent:  # The client never hears of them.
                heap.take_back(list(lent.values()))
            raise
        if self._tracer.until > self._profile_asked_for and self._tracer.wants_operators and self._tracer.is_on:
            # ONNX Runtime profiles only a model that was loaded for it, and only the client has the model's bytes.
            self._profile_asked_for, reply[0]["load_again"] = self._tracer.until, True
        return reply

    def _move(self, call: _Call, parts: list[bytearray]) -> Reply:
        """Inputs to keep go to the device, and the others come back from it."""

        def moved(name: str, value: Any) -> Any:
            if name not in call.keep:
                return engine.from_device(value)
            return self._shared.backend.to_device(value) if isinstance(value, np.ndarray) else value

        inputs = self._inputs(call, parts)
        try:
            return self._reply(call, [(name, moved(name, value), dtype) for name, value, dtype in inputs], {})
        except VnpuError:
            raise
        except Exception as error:
            raise engine.explained("The tensor cannot be moved", error) from None

    def _reply(self, call: _Call, outputs: list[tuple[str, Any, str | None]], lent: dict[int, int]) -> Reply:
        descriptions, parts, kept, has_large = [], [], {}, bool(lent)
        groups: Groups = defaultdict(dict)
        for index, (name, value, narrow_type) in enumerate(outputs):
            if index in lent:
                groups[narrow_type or tensors.STANDARD[value.dtype], value.shape][index] = lent[index]
                continue
            is_large, part = type(value) is np.ndarray and value.nbytes >= LARGE and value.dtype != object, _NOTHING
            if name in call.into:
                description, is_large = {"name": name, "into": call.into[name]}, False
            elif name in call.keep or (is_large and "keep_large" in call.document):
                handle, is_large = next(self._handles), is_large and name not in call.keep
                kept[handle] = _Kept(value, narrow_type)
                description = engine.described(name, value, narrow_type) | {"handle": handle}
            else:
                description, part = values.pack(name, value, narrow_type)
            has_large |= is_large
            descriptions.append(description)
            parts.append(part)
        self._kept.update(kept)  # Only now, since the client never hears the handles of a call that fails.
        if call.document["op"] == "run":
            self._has_large_outputs = has_large
        return {"outputs": descriptions, **lent_field(groups), **({"kept": True} if kept else {})}, parts
