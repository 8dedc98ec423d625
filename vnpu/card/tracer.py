"""What a worker and the scheduler write down while a slice is profiled: a JSON object for each line."""

import contextlib
import itertools
import json
import os
import time
from typing import Any

CALLS, TURNS = "calls.jsonl", "turns.jsonl"
PROFILED_CALLS = 10  # Of each model, for ONNX Runtime's profiler, whose records take the slice's memory.
_MOST_LINES = 100_000


class Tracer:
    def __init__(self, folder: str, name: str) -> None:
        self.until = 0  # By time.monotonic_ns, so that it ends even if nobody says so.
        self.wants_operators = False
        self._folder, self._name = folder, name
        self._file: int | None = None
        self._lines = 0
        self._numbers = itertools.count()

    @property
    def is_on(self) -> bool:
        return time.monotonic_ns() < self.until

    def start(self, until: int, wants_operators: bool = False) -> None:
        self.end()
        with contextlib.suppress(OSError):
            self._file = os.open(f"{self._folder}/{self._name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            self.until, self.wants_operators, self._lines = until, wants_operators, 0

    def end(self) -> None:
        if self._file is not None:
            self.write({"done": True, "cut_short": self._lines >= _MOST_LINES})
            os.close(self._file)
        self._file, self.until = None, 0

    def span(self, **facts: Any) -> None:
        if self._lines < _MOST_LINES:
            self._lines += 1
            self.write(facts)

    def write(self, facts: dict[str, Any]) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # A full disk must fail no tenant's call.
                os.write(self._file, json.dumps(facts).encode() + b"\n")

    def operators_prefix(self) -> str | None:
        """For a model that loads now, if ONNX Runtime is to profile it."""
        return f"{self._folder}/operators-{next(self._numbers)}" if self.is_on and self.wants_operators else None
