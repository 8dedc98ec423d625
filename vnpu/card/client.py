"""One client of a worker: its model, the tensors that it keeps on the device, and the answers to its requests."""

import itertools
import json
import time
from typing import Any, NamedTuple

import numpy as np

from vnpu.card import engine
from vnpu.card.backend import Backend
from vnpu.card.launch_gate import Caller, LaunchGate
from vnpu.card.stopwatch import Stopwatch
from vnpu.card.tracer import PROFILED_CALLS
from vnpu.types.errors import BadInput, DoesNotFit, NotFound, ProtocolError, VnpuError
from vnpu.types.units import format_size
from vnpu.wire import documents, tensors, values
from vnpu.wire.channel import Channel
from vnpu.wire.documents import Document, field, optional
from vnpu.wire.messages import Message, Receiver, Sender

Reply = tuple[Document, list[memoryview]]
_NOTHING = memoryview(b"")


class _Kept(NamedTuple):
    value: Any
    narrow_type: str | None


class _Call(NamedTuple):
    """A request to run or move tensors, once it is checked."""

    request: Document
    inputs: list[tuple[str, Document, int | None]]  # Each one's name, description and handle.
    outputs: list[str]
    keep: list[str]


class Client:
    def __init__(self, channel: Channel, backend: Backend, gate: LaunchGate, stopwatch: Stopwatch) -> None:
        self._stopwatch, self._tracer = stopwatch, stopwatch.tracer
        self._profile_asked_for = 0  # The end of the last profile for which it was asked to load its model again.
        self._profiled_calls = 0
        self.channel, self._backend, self._gate = channel, backend, gate
        self.caller = Caller()
        self._sender = Sender(channel.queue)
        self._receiver = Receiver(channel.queue, 0)
        self._model: engine.Model | None = None
        self._kept: dict[int, _Kept] = {}
        self._handles = itertools.count(1)
        self._call: _Call | None = None

    def serve(self, memory: int) -> bool:
        """Answer at most one request, so that clients take turns. True if there may be more to do."""
        self._receiver.limit = memory
        request = self._next_request() if self._sender.flush() else None
        if request is not None:
            received = time.monotonic_ns()
            reply = self._answer(request, memory)
            self._stopwatch.answered(request, reply, received)
            self._sender.put(*reply)
        if self._sender.flush():
            self._stopwatch.sent()
        self.channel.notify()
        if self._profiled_calls >= PROFILED_CALLS:
            self.end_profile()
        return request is not None and self.channel.queue.unread() > 0

    def end_profile(self) -> None:
        self._profiled_calls = 0
        if self._model is not None and self._model.is_profiled:
            self._tracer.write(self._model.end_profile() | {"session": self._stopwatch.number})

    def _next_request(self) -> Message | None:
        self._stopwatch.sent()
        if self.channel.queue.unread():
            self._stopwatch.receiving(self.channel)
        return self._receiver.poll()

    def _answer(self, message: Message, memory: int) -> Reply:
        request, parts = message
        op = request.get("op")
        # Loading copies the weights several times, and those copies are never needed again.
        engine.keep_freed_blocks(128 << 10 if op == "load" else memory // 16)
        try:
            for handle in _list_of(int, request, "free") if "free" in request else ():
                self._kept.pop(handle, None)
            if parts is None:
                raise MemoryError
            if op in ("run", "move"):
                return (self._run if op == "run" else self._move)(self._checked(request), parts)
            if op in ("load", "describe"):
                return self._load(request, parts) if op == "load" else self._describe()
            raise ProtocolError("Expected a request to load, run, move or describe. Update vnpu on both sides.")
        except MemoryError:
            refusal: VnpuError = DoesNotFit(
                f"{'The model' if op == 'load' else 'This call'} needs more memory than is left of the slice's "
                f"{format_size(memory)}. Use a larger slice, or close the other sessions on this one."
            )
            return documents.failure(refusal), []
        except VnpuError as error:
            return documents.failure(error), []

    def _describe(self) -> Reply:
        """A model's metadata can be larger than a document."""
        metadata = self._model and self._model.metadata()
        return self._backend.describe(), [memoryview(json.dumps(metadata).encode())]

    def _load(self, request: Document, parts: list[bytearray]) -> Reply:
        names, optimization = _list_of(str, request, "external"), optional(request, "optimization", int)
        if len(parts) != 1 + len(names):
            raise ProtocolError("A load request has one part for the model and one for each external file.")
        self.end_profile()
        if not request.get("again"):  # For a profile, which must not cost a tenant its model.
            self._model = None
        model, external = bytes(parts.pop(0)), dict(zip(names, parts, strict=True))
        prefix, self._profile_asked_for = self._tracer.operators_prefix(), self._tracer.until
        self._model = self._gate.launch(
            self.caller, lambda: engine.Model(self._backend, model, external, optimization, prefix)
        )
        return self._model.description, []

    def _checked(self, request: Document) -> _Call:
        if self._call is None or self._call.request is not request:  # A repeated request comes as the same object.
            entries = field(request, "inputs", list)
            inputs = [(field(entry, "name", str), entry, optional(entry, "handle", int)) for entry in entries]
            outputs, keep = _list_of(str, request, "outputs"), _list_of(str, request, "keep")
            self._call = _Call(request, inputs, outputs, keep)
        return self._call

    def _inputs(self, call: _Call, parts: list[bytearray]) -> list[tuple[str, Any, str | None]]:
        """Each one's name, value, and true type if the value holds that as integers."""
        if len(call.inputs) != len(parts):
            raise ProtocolError("A request has a part for each input.")
        found = []
        for (name, description, handle), part in zip(call.inputs, parts, strict=True):
            if handle is None:
                value, dtype = values.unpack(description, part), description["dtype"]
                found.append((name, value, dtype if dtype in tensors.EXTENDED else None))
            elif handle in self._kept:
                found.append((name, *self._kept[handle]))
            else:
                raise NotFound(f"The tensor for '{name[:80]}' is no longer on the device. Upload it again.")
        return found

    def _run(self, call: _Call, parts: list[bytearray]) -> Reply:
        model, feed = self._model, {}
        if model is None:
            raise ProtocolError("Expected a request to load a model first.")
        for name, value, narrow_type in self._inputs(call, parts):
            if narrow_type and narrow_type != model.narrow_types.get(name):
                raise BadInput(f"The model has no {narrow_type} input '{name[:80]}'. See get_inputs().")
            feed[name] = value
        names = call.outputs or model.output_names
        if call.keep and (unknown := set(call.keep).difference(names)):
            raise BadInput(f"'{min(unknown)[:80]}' is not among the outputs asked for, so it cannot be kept.")
        results = self._gate.launch(self.caller, lambda: model.run(names, feed, call.keep))
        self._profiled_calls += model.is_profiled
        reply = self._reply(call, list(zip(names, results, map(model.narrow_types.get, names), strict=True)))
        if self._tracer.until > self._profile_asked_for and self._tracer.wants_operators and self._tracer.is_on:
            # ONNX Runtime profiles only a model that was loaded for it, and only the client has the model's bytes.
            self._profile_asked_for, reply[0]["load_again"] = self._tracer.until, True
        return reply

    def _move(self, call: _Call, parts: list[bytearray]) -> Reply:
        """Inputs to keep go to the device, and the others come back from it."""

        def moved(name: str, value: Any) -> Any:
            if name not in call.keep:
                return engine.from_device(value)
            return self._backend.to_device(value) if isinstance(value, np.ndarray) else value

        inputs = self._inputs(call, parts)
        try:
            return self._reply(call, [(name, moved(name, value), dtype) for name, value, dtype in inputs])
        except VnpuError:
            raise
        except Exception as error:
            raise engine.explained("The tensor cannot be moved", error) from None

    def _reply(self, call: _Call, outputs: list[tuple[str, Any, str | None]]) -> Reply:
        descriptions, parts, kept = [], [], {}
        for name, value, narrow_type in outputs:
            if name in call.keep:
                handle = next(self._handles)
                kept[handle] = _Kept(value, narrow_type)
                description, part = {"name": name, "handle": handle, "shape": _shape(name, value)}, _NOTHING
            else:
                description, part = values.pack(name, value, narrow_type)
            descriptions.append(description)
            parts.append(part)
        self._kept.update(kept)  # Only now, since the client never hears the handles of a call that fails.
        return {"outputs": descriptions}, parts


def _shape(name: str, value: Any) -> list[int]:
    if not hasattr(value, "shape"):
        raise BadInput(f"'{name[:80]}' is not a tensor, so it cannot stay on the device.")
    return list(value.shape if isinstance(value, np.ndarray) else value.shape())


def _list_of(kind: type, request: Document, key: str) -> list[Any]:
    items = optional(request, key, list) or []
    if not all(type(item) is kind for item in items):
        raise BadInput(f"'{key}' must be a list of {'names' if kind is str else 'numbers'}.")
    return items
