"""A recording as a timeline in the Trace Event format, and as a summary whose keys are public JSON fields. Pure."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from vnpu.manager.reports import Row
from vnpu.monitor.recording import Operator, Recording

_PHASES = ("queueing", "input", "compute", "output")
_TURNS_TRACK, _OPERATORS_TRACK, _FIRST_SESSION_TRACK = 1, 2, 2


def timeline(recordings: Mapping[str, Recording], began: int) -> Row:
    """Each slice is a process. Its threads are its turns on the card, its operators, and each session."""
    events = []
    for number, (name, recording) in enumerate(recordings.items(), 1):
        tracks = {_TURNS_TRACK: "scheduler", _OPERATORS_TRACK: "operators"}
        tracks |= {_FIRST_SESSION_TRACK + one.session: f"session {one.session}" for one in recording.requests}
        own: list[Row] = [{"ph": "M", "name": "process_name", "args": {"name": f"slice {name}"}}]
        own += [{"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": text}} for tid, text in tracks.items()]
        for track, category, label, start, end, facts in _spans(recording):
            times = {"ts": (max(start, began) - began) / 1000, "dur": max(end - max(start, began), 0) / 1000}
            own.append({"ph": "X", "tid": track, "cat": category, "name": label, "args": facts} | times)
        events += [event | {"pid": number} for event in own]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _spans(recording: Recording) -> Iterator[tuple[int, str, str, int, int, Row]]:
    for state, start, end in recording.turns:
        yield _TURNS_TRACK, "scheduler", state, start, end, {}
    for one in recording.operators:
        facts = {key: getattr(one, key) for key in ("name", "input_bytes", "weight_bytes", "output_bytes")}
        yield _OPERATORS_TRACK, "operator", one.type, one.start, one.start + one.duration, facts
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


def summary(recordings: Mapping[str, Recording]) -> Row:
    """Its times leave out the waits for a turn, which are given by themselves."""
    own = [(recording, _Waits(recording)) for recording in recordings.values()]
    requests = [(one, waits) for recording, waits in own for one in recording.requests if one.op != "load"]
    row: Row = {"calls": sum(one.op == "run" and not one.failed for one, _ in requests)}
    row["failed_calls"] = sum(one.failed for one, _ in requests)
    for number, phase in enumerate(_PHASES):
        row[f"{phase}_seconds"] = sum(waits.seconds_without(*one.times[number : number + 2]) for one, waits in requests)
    for side, sizes in (
        ("input", [one.bytes_in for one, _ in requests]),
        ("output", [one.bytes_out for one, _ in requests]),
    ):
        seconds = row[f"{side}_seconds"]
        row |= {
            f"{side}_bytes": sum(sizes),
            f"{side}_bytes_per_second": round(sum(sizes) / seconds) if seconds else None,
        }
    row["turns"] = sum(state == "turn" for recording, _ in own for state, _, _ in recording.turns)
    row["waiting_for_turn_seconds"] = sum(waits.seconds for _, waits in own)
    runs = [
        (one, waits.seconds_without(one.start, one.start + one.duration))
        for recording, waits in own
        for one in recording.operators
    ]
    return row | {"complete": all(recording.is_whole for recording, _ in own), "operators": _hottest(runs)}


def _hottest(runs: list[tuple[Operator, float]]) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for one, seconds in runs:
        row = rows.setdefault((one.name, one.type), {"name": one.name, "type": one.type, "count": 0, "seconds": 0.0})
        row |= {"count": row["count"] + 1, "seconds": row["seconds"] + seconds}
        row |= {key: getattr(one, key) for key in ("input_bytes", "weight_bytes", "output_bytes")}
    total = sum(seconds for _, seconds in runs) or 1
    hottest = sorted(rows.values(), key=lambda row: -row["seconds"])
    return [row | {"percent": round(100 * row["seconds"] / total, 1)} for row in hottest]
