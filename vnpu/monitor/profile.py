"""A recording as a timeline in the Trace Event format, and as a summary whose fields are public."""

import bisect
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from vnpu.manager import reports
from vnpu.manager.target import Target
from vnpu.monitor.figures import between
from vnpu.monitor.recording import Operator, Recording, record
from vnpu.monitor.sampler import Sampler
from vnpu.types.codec import Extensible, to_plain
from vnpu.types.errors import BadInput
from vnpu.types.frozen import frozen
from vnpu.types.records import LEASE_SEPARATOR, Card
from vnpu.wire.documents import Document

_PHASES = ("queueing", "input", "compute", "output")
_TURNS_TRACK, _OPERATORS_TRACK, _FIRST_SESSION_TRACK = 1, 2, 2


def timeline(recordings: Mapping[str, Recording], began: int) -> Document:
    """Each slice is a process. Its threads are its turns on the card, its operators, and each session."""
    events = []
    for number, (name, recording) in enumerate(recordings.items(), 1):
        tracks = {_TURNS_TRACK: "scheduler", _OPERATORS_TRACK: "operators"}
        tracks |= {
            _FIRST_SESSION_TRACK + request.session: f"session {request.session}" for request in recording.requests
        }
        own: list[Document] = [{"ph": "M", "name": "process_name", "args": {"name": f"slice {name}"}}]
        own += [{"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": text}} for tid, text in tracks.items()]
        for track, category, label, start, end, facts in _spans(recording):
            times = {"ts": (max(start, began) - began) / 1000, "dur": max(end - max(start, began), 0) / 1000}
            own.append({"ph": "X", "tid": track, "cat": category, "name": label, "args": facts} | times)
        events += [event | {"pid": number} for event in own]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _spans(recording: Recording) -> Iterator[tuple[int, str, str, int, int, Document]]:
    for state, start, end in recording.turns:
        yield _TURNS_TRACK, "scheduler", state, start, end, {}
    for operator in recording.operators:
        facts = {key: getattr(operator, key) for key in ("name", "input_bytes", "weight_bytes", "output_bytes")}
        yield _OPERATORS_TRACK, "operator", operator.type, operator.start, operator.start + operator.duration, facts
    free_from: dict[int, int] = defaultdict(int)
    for request in recording.requests:
        # A client may ring again before the worker has noted its last reply as sent, and spans must not overlap.
        times = [max(moment, free_from[request.session]) for moment in request.times]
        track, free_from[request.session] = _FIRST_SESSION_TRACK + request.session, times[-1]
        facts = {key: getattr(request, key) for key in ("bytes_in", "bytes_out", "failed")}
        yield track, "call", request.op, times[0], times[-1], facts
        for phase, start, end in zip(_PHASES, times, times[1:], strict=False):
            yield track, "phase", phase, start, end, {}


class _Waits:
    """When a worker was stopped. That time would make whatever it was doing look slow."""

    def __init__(self, recording: Recording) -> None:
        self._spans = [(start, end) for state, start, end in recording.turns if state == "waiting"]
        self._sums = [0, *itertools.accumulate(end - start for start, end in self._spans)]
        self.seconds = self._sums[-1] / 1e9

    def seconds_without(self, start: int, end: int) -> float:
        return max(end - start - self._before(end) + self._before(start), 0) / 1e9

    def _before(self, moment: int) -> int:
        begun = bisect.bisect(self._spans, (moment,))
        return self._sums[begun] - (max(self._spans[begun - 1][1] - moment, 0) if begun else 0)


@dataclass
class HotOperator:
    name: str
    type: str
    input_bytes: int
    weight_bytes: int
    output_bytes: int
    count: int = 0
    seconds: float = 0
    percent: float = 0


@frozen
class Summary(Extensible):
    """Its times leave out the waits for a turn, which are given by themselves."""

    calls: int
    failed_calls: int
    queueing_seconds: float
    input_seconds: float
    compute_seconds: float
    output_seconds: float
    input_bytes: int
    input_bytes_per_second: int | None
    output_bytes: int
    output_bytes_per_second: int | None
    turns: int
    waiting_for_turn_seconds: float
    complete: bool
    operators: list[HotOperator]
    seconds: float = 0
    extra: dict[str, object] = field(default_factory=dict)  # Where and when it was recorded.


def summary(recordings: Mapping[str, Recording]) -> Summary:
    own = [(recording, _Waits(recording)) for recording in recordings.values()]
    requests = [(request, waits) for recording, waits in own for request in recording.requests if request.op != "load"]
    queueing, inputs, compute, outputs = (
        sum(waits.seconds_without(*request.times[n : n + 2]) for request, waits in requests) for n in range(4)
    )
    received, sent = sum(request.bytes_in for request, _ in requests), sum(request.bytes_out for request, _ in requests)
    timed = [(run, waits) for recording, waits in own for run in recording.operators]
    runs = [(run, waits.seconds_without(run.start, run.start + run.duration)) for run, waits in timed]
    return Summary(
        sum(request.op == "run" and not request.failed for request, _ in requests),
        sum(request.failed for request, _ in requests),
        *(queueing, inputs, compute, outputs),
        *(received, round(received / inputs) if inputs else None, sent, round(sent / outputs) if outputs else None),
        turns=sum(state == "turn" for recording, _ in own for state, _, _ in recording.turns),
        waiting_for_turn_seconds=sum(waits.seconds for _, waits in own),
        complete=all(recording.is_whole for recording, _ in own),
        operators=_hottest(runs),
    )


def _hottest(runs: list[tuple[Operator, float]]) -> list[HotOperator]:
    found: dict[tuple[str, str], HotOperator] = {}
    total = sum(seconds for _, seconds in runs) or 1
    for run, seconds in runs:
        hot = found.setdefault(
            (run.name, run.type), HotOperator(run.name, run.type, run.input_bytes, run.weight_bytes, run.output_bytes)
        )
        hot.count, hot.seconds = hot.count + 1, hot.seconds + seconds
        hot.percent = round(100 * hot.seconds / total, 1)
    return sorted(found.values(), key=lambda hot: -hot.seconds)


def take(target: Target, name: str, seconds: float, output: Path, operators: bool) -> Summary:
    """Record a slice, and write its timeline."""
    manager = target.manager()
    held = reports.slice(manager, name.partition(LEASE_SEPARATOR)[0])
    card = next((card for card in manager.records(Card) if card.name == held.card), None)
    if card is None:
        where = "Run this on the host." if held.topology.attachment == "socket" else "Use its vendor's profiler."
        raise BadInput(f"Only an emulated card's own host sees inside the calls of '{name}'. {where}")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise BadInput(f"Cannot write {output}. Choose another --output.")
    sampler, started = Sampler(target), datetime.now(UTC).isoformat(timespec="seconds")
    sampler.take()
    began, ended, recordings = record(target.layout.card_folder(card.name), name, seconds, operators)
    output.write_text(json.dumps(timeline(recordings, began)))
    host = {"system": " ".join(os.uname()[::2]), "cpus": sorted(os.sched_getaffinity(0))} | to_plain(
        between(*sampler.take()).host
    )
    about = {"name": card.name, "engine": str(card.platform or card.engine.name), "cpus": card.cpus}
    extra: dict[str, object] = {"slice": name, "timeline": str(output), "started": started, "host": host, "card": about}
    return replace(summary(recordings), seconds=(ended - began) / 1e9, extra=extra)
