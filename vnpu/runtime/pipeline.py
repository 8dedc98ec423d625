"""One model over several slices. A call goes through the stages in turn, so several calls keep all at work."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vnpu.runtime.connection import describe
from vnpu.runtime.model_source import ModelSource
from vnpu.runtime.replica import DeviceTensor, Replica
from vnpu.runtime.stages import Graph, Stage
from vnpu.runtime.weights import Detached
from vnpu.types.errors import BadInput
from vnpu.wire.documents import Document


class Pipeline:
    def __init__(self, sockets: Sequence[Path], source: ModelSource) -> None:
        graph = Graph(source.read())
        self.replicas: list[Replica] = []
        self._stages: list[Stage] = []
        passed: dict[str, Document] = {}
        rooms = [max(describe(socket)["free"], 0) for socket in sockets]
        with contextlib.ExitStack() as on_failure:
            for socket, stage in zip(sockets, graph.cut(rooms), strict=True):
                if stage.outputs:
                    replica = Replica(socket, source.stage(functools.partial(_write, stage, dict(passed))))
                    on_failure.callback(replica.close)
                    replica.load()
                    passed |= {output["name"]: output for output in replica.description["outputs"]}
                    self.replicas.append(replica)
                    self._stages.append(stage)
            on_failure.pop_all()
        self.description: Document = {"outputs": [passed[name] for name in graph.output_names]}
        for side in ("inputs", "initializers"):
            args = {arg["name"]: arg for replica in self.replicas for arg in replica.description[side]}
            self.description[side] = [args[name] for name in graph.input_names if name in args]
        self._input_names, self._output_names = graph.input_names, graph.output_names

    def exchange(self, request: Document, feed: Mapping[str, Any], run_options: object) -> list[Any]:
        names, keep = request["outputs"] or self._output_names, request["keep"]
        for kind, unknown in (
            ("input", set(feed).difference(self._input_names)),
            ("output", set(names).difference(self._output_names)),
            ("output that is asked for", set(keep).difference(names)),
        ):
            if unknown:
                raise BadInput(f"The model has no {kind} '{min(unknown)}'. See get_inputs() and get_outputs().")
        wanted, plans = set(names), []
        for replica, stage in zip(reversed(self.replicas), reversed(self._stages), strict=True):
            if outputs := [name for name in stage.outputs if name in wanted]:
                plans.append((replica, stage.inputs, outputs))
                wanted.update(name for name in stage.inputs if name not in self._input_names)
        values = dict(feed)
        for replica, inputs, outputs in reversed(plans):
            own = {name: _for(replica, values[name]) for name in inputs if name in values}
            call = {"op": "run", "outputs": outputs, "keep": [name for name in keep if name in outputs]}
            values.update(zip(outputs, replica.exchange(call, own, run_options), strict=True))
        return [values[name] for name in names]


def _write(stage: Stage, passed: Mapping[str, Document], model: Detached) -> Detached:
    return Graph(model).write(stage, passed)


def _for(replica: Replica, value: Any) -> Any:
    return value.numpy() if isinstance(value, DeviceTensor) and value._replica is not replica else value
