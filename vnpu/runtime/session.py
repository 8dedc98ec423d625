"""ONNX Runtime's InferenceSession, with the arithmetic done on a slice."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vnpu.runtime.connection import find_slices
from vnpu.runtime.model_source import LoadOptions, ModelSource
from vnpu.runtime.pipeline import Pipeline
from vnpu.runtime.replica import DeviceTensor, Replica, home_of
from vnpu.types.errors import CANCELLED, BadInput, DoesNotFit, NotFound, VnpuError
from vnpu.wire.documents import Document

_NUMPY_NAMES = {"float": "float32", "string": "object"}


class NodeArg(NamedTuple):
    """An input or output of a model. A dimension is a number, a symbol, or None if unknown."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass
class RunOptions:
    """Set `terminate` from another thread, to cancel the calls that were given this."""

    terminate: bool = False


class InferenceSession:
    """A model loaded on one slice or several. Threads may share it, and a forked child may go on using it.

    The slice's card decides how models run, so of `sess_options` only the graph optimization level counts,
    and `providers` and `provider_options` have no effect. `slice` chooses among several slices, by name or by
    the path of a socket. With a list, each call goes to the least busy. A model that does not fit on each is
    cut into stages instead, as any is with `split=True`.

    Every error is a VnpuError, and leaves the session usable.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        slice: str | Sequence[str] | None = None,
        split: bool | None = None,
        **kwargs: object,
    ) -> None:
        level = getattr(sess_options, "graph_optimization_level", None)
        own = LoadOptions({"optimization": None if level is None else int(level)})
        self._load_options = sess_options if isinstance(sess_options, LoadOptions) else own
        source = ModelSource(path_or_bytes, self._load_options)
        sockets = find_slices(slice)
        self._replicas = [Replica(socket, source) for socket in sockets]
        self._calls: list[Replica] = []  # Where each call under way is.
        self._turn = 0
        self._pipeline: Pipeline | None = None
        split = {"0": False, "1": True}.get(os.environ.get("VNPU_SPLIT", "")) if split is None else split
        split = split if len(sockets) > 1 else False
        try:
            for replica in () if split else self._replicas:
                replica.load()
        except DoesNotFit:
            for replica in self._replicas:
                replica.close()
            if split is not None:
                raise
            split = True
        if split:
            self._pipeline = Pipeline(sockets, source)
            self._replicas = self._pipeline.replicas

    def get_inputs(self) -> list[NodeArg]:
        return self._args("inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._args("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._args("initializers")

    def get_modelmeta(self) -> ModelMetadata:
        metadata = json.loads(self._least_busy().call({"op": "describe"})[1][0])
        return ModelMetadata(*(metadata[key] for key in ModelMetadata._fields))

    def get_providers(self) -> list[str]:
        """Those of the slice's card."""
        return list(self._least_busy().call({"op": "describe"})[0]["providers"])

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
        *,
        keep: Iterable[str] = (),
    ) -> list[Any]:
        """Compute the named outputs, or all of them for None. Those to `keep` come as DeviceTensors.

        Setting `run_options.terminate` cancels the call.
        """
        names = list(output_names or ())
        if not keep and (outputs := self._repeat(names, input_feed, run_options)) is not None:
            return outputs
        feed = {
            name: value if isinstance(value, np.ndarray) else self._as_declared(name, value)
            for name, value in input_feed.items()
        }
        return self._run({"op": "run", "outputs": names, "keep": list(keep)}, feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object = None,
        run_options: object = None,
    ) -> None:
        """Return at once. Another thread calls `callback(outputs, user_data, error)`. No error is ''."""
        feed = dict(input_feed)

        def run() -> None:
            try:
                outputs = self.run(output_names, feed, run_options)
            except Exception as error:
                callback([], user_data, str(error))
            else:
                callback(outputs, user_data, "")

        threading.Thread(target=run).start()

    def upload(self, tensor: Any, beside: DeviceTensor | None = None) -> DeviceTensor:
        """Copy a tensor to the slice. Among several, it goes to that of `beside`, or else to the first."""
        replica = home_of({"": beside}) or self._replicas[0]
        uploaded: DeviceTensor = replica.exchange({"op": "move", "keep": ["tensor"]}, {"tensor": np.asarray(tensor)})[0]
        return uploaded

    def swap(self, path_or_bytes: str | bytes | os.PathLike[str]) -> None:
        """Replace the model, between two calls. Device tensors stay. If the new one cannot load, the old one stays."""
        if self._pipeline is not None:
            raise BadInput("A model that is split over several slices cannot be swapped. Make a new session.")
        new, old = ModelSource(path_or_bytes, self._load_options), self._replicas[0].source
        with contextlib.ExitStack() as locks:
            for replica in self._replicas:
                locks.enter_context(replica.lock)
            with contextlib.ExitStack() as undo:
                for replica in self._replicas:
                    undo.callback(_load_again, replica, old)
                    replica.source = new
                    try:
                        replica.load()
                    except NotFound:
                        if not self._can_do_without(replica):
                            raise
                undo.pop_all()

    def close(self) -> None:
        """Give the model's memory back to the slice now. A later `run` loads it again."""
        for replica in self._replicas:
            with replica.lock:
                replica.close()

    def _repeat(self, names: list[str], feed: Mapping[str, Any], run_options: object) -> list[Any] | None:
        if len(self._replicas) > 1 or self._pipeline or (run_options and getattr(run_options, "terminate", False)):
            return None
        return self._replicas[0].repeat(names, feed, run_options)

    def _run(self, request: Document, feed: Mapping[str, Any], run_options: object) -> list[Any]:
        if run_options is not None and getattr(run_options, "terminate", False):
            raise BadInput(CANCELLED).caused_by("Fail")
        if self._pipeline is not None:
            return self._pipeline.exchange(request, feed, run_options)
        if len(self._replicas) == 1:
            return self._replicas[0].exchange(request, feed, run_options)
        return self._on_least_busy(request, feed, run_options)

    def _on_least_busy(self, request: Document, feed: Mapping[str, Any], run_options: object) -> list[Any]:
        home = home_of(feed)
        replica = home if home in self._replicas else self._least_busy()
        self._calls.append(replica)
        try:
            return replica.exchange(request, feed, run_options)
        except NotFound:
            if home is not None or not self._can_do_without(replica):
                raise
        finally:
            self._calls.remove(replica)
        return self._on_least_busy(request, feed, run_options)

    def _least_busy(self) -> Replica:
        """Equals take turns."""
        self._turn = (self._turn + 1) % len(self._replicas)
        in_turn = self._replicas[self._turn :] + self._replicas[: self._turn]
        return min(in_turn, key=lambda replica: (replica.is_gone, self._calls.count(replica)))

    def _can_do_without(self, replica: Replica) -> bool:
        return replica.is_gone and not all(other.is_gone for other in self._replicas)

    def _args(self, side: str) -> list[NodeArg]:
        described = (self._pipeline or min(self._replicas, key=lambda own: own.is_gone)).description.get(side, ())
        return [NodeArg(arg["name"], arg["type"], list(arg["shape"])) for arg in described]

    def _as_declared(self, name: str, value: Any) -> Any:
        """As in ONNX Runtime, a list takes the type that the model declares."""
        args = (*self.get_inputs(), *self.get_overridable_initializers())
        try:
            return _converted(value, next((arg.type for arg in args if arg.name == name), "tensor()"))
        except (TypeError, ValueError, OverflowError) as error:
            raise BadInput(f"'{name}' is not a tensor ({error}). Pass a numpy array.") from error


def _converted(value: Any, declared: str) -> Any:
    kind, _, inner = declared[:-1].partition("(")
    if isinstance(value, (np.ndarray, DeviceTensor)) or kind == "map" or (kind == "optional" and value is None):
        return value
    if kind == "optional":
        return _converted(value, inner)
    if kind == "seq":
        return [_converted(item, inner) for item in value]
    is_list = isinstance(value, (list, tuple))
    tensor = np.asarray(value, _NUMPY_NAMES.get(inner, inner) if is_list and inner else None)
    if tensor.dtype == object and inner != "string":
        raise TypeError(f"it is a {type(value).__name__}")
    return tensor


def _load_again(replica: Replica, source: ModelSource) -> None:
    replica.source = source
    try:
        replica.load()
    except VnpuError:
        replica.close()  # The next call tries again.
