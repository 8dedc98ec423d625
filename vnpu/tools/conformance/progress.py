"""What a run has measured so far, kept in its output folder so that it can go on after any interruption."""

import json
from datetime import UTC, datetime
from pathlib import Path

from vnpu.linux import files
from vnpu.tools.conformance.results import DONE, FAILED, Measurement, Row
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.errors import BadInput

REPORT_HTML, REPORT_JSON, _PROGRESS = "report.html", "report.json", "progress.json"
_FORMAT = 1
_START_AFRESH = "Add --restart to discard them, or name another --output."


class Progress:
    def __init__(self, folder: Path, conditions: Row, restart: bool) -> None:
        """`conditions` is all that bears on a result. What failed is forgotten, and so is tried again."""
        self._path, self._conditions = folder / _PROGRESS, json.loads(json.dumps(conditions))
        self.started = now()
        self.trials: dict[str, Measurement] = {}
        self.scenarios: dict[str, Row] = {}
        folder.mkdir(parents=True, exist_ok=True)
        if self._path.exists() and not restart:
            try:
                self._resume(json.loads(self._path.read_bytes()))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise BadInput(f"The results in {self._path} cannot be read. {_START_AFRESH}") from None
        for stale in (REPORT_HTML, REPORT_JSON):
            (folder / stale).unlink(missing_ok=True)
        self.save()

    def save(self) -> None:
        trials = {name: to_plain(measurement) for name, measurement in self.trials.items()}
        own = {"format": _FORMAT, "conditions": self._conditions, "started": self.started}
        files.replace(self._path, json.dumps(own | {"trials": trials, "scenarios": self.scenarios}))

    def _resume(self, stored: Row) -> None:
        if stored["format"] != _FORMAT:
            raise ValueError
        trials = {name: from_plain(Measurement, trial) for name, trial in stored["trials"].items()}
        if not any(measurement.status == DONE for measurement in trials.values()):
            return  # There is nothing to mix with, as after a mistyped command.
        for key, value in self._conditions.items():
            if (before := stored["conditions"].get(key)) != value:
                raise BadInput(
                    f"{self._path.parent} has results whose `{key}` is {json.dumps(before)}, and this run's is "
                    f"{json.dumps(value)}. {_START_AFRESH}"
                )
        self.started = stored["started"]
        self.trials = {name: measurement for name, measurement in trials.items() if measurement.status != FAILED}
        if len(self.trials) == len(trials):  # Else their tasks would be drawn from other measurements.
            self.scenarios = {name: row for name, row in stored["scenarios"].items() if row["status"] != FAILED}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
