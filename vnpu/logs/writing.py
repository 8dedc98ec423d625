"""Appending to the log, and rotating it. No writer ever waits for another."""

import contextlib
import fcntl
import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path

from vnpu.logs.events import EVENT

LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "event": EVENT, "warning": logging.WARNING}
LEVELS |= {"error": logging.ERROR}
FILE_NAME = "vnpu.log"
MOST_BYTES, OLD_FILES = 8 << 20, 4
_LONGEST_TEXT = 4000
STATE_VARIABLE = "VNPU_LOG_STATE"
# The state folder on whose behalf daemons are being started. Their own folders do not lead back to it.
serving: ContextVar[Path | None] = ContextVar("serving", default=None)


def folder_of(state: Path) -> Path:
    return state / "logs"


def files_in(folder: Path) -> list[Path]:
    """The newest first."""
    return [folder / FILE_NAME, *(folder / f"{FILE_NAME}.{age}" for age in range(1, OLD_FILES + 1))]


class LogFile(logging.Handler):
    """It makes no state folder, and a log that cannot be written fails nothing."""

    def __init__(self, state: Path, process: str) -> None:
        super().__init__()
        self._folder, self._process = folder_of(state), process

    def emit(self, record: logging.LogRecord) -> None:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": next((name for name, level in reversed(LEVELS.items()) if record.levelno >= level), "debug"),
            "module": record.name.removeprefix("vnpu."),
            "pid": os.getpid(),
            "process": self._process,
            "message": record.getMessage()[:_LONGEST_TEXT],
            "event": getattr(record, "event", None),
            "subject": getattr(record, "subject", {}),
        }
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, exist_ok=True)
            file = os.open(self._folder / FILE_NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(file, json.dumps(entry, default=str).encode() + b"\n")
                if os.fstat(file).st_size >= MOST_BYTES:
                    self._rotate(file)
            finally:
                os.close(file)

    def _rotate(self, full: int) -> None:
        fcntl.flock(full, fcntl.LOCK_EX | fcntl.LOCK_NB)
        files = files_in(self._folder)
        if os.path.samestat(os.fstat(full), files[0].stat()):  # Else another writer has just done it.
            for older, newer in reversed(list(zip(files[1:], files, strict=False))):
                with contextlib.suppress(FileNotFoundError):
                    newer.replace(older)


def keep_in(state: Path, process: str) -> None:
    """Write all that this process logs. For vnpu's own programs: a library leaves its caller's logging alone."""
    package = logging.getLogger("vnpu")
    package.handlers = [LogFile(state, process)]
    package.setLevel(logging.DEBUG if os.environ.get("VNPU_DEBUG") else logging.INFO)
    serving.set(state)


def logger_for(state: Path, name: str) -> logging.Logger:
    """One that writes to this state folder's log and nowhere else, whatever program it is in."""
    own = [file._process for file in logging.getLogger("vnpu").handlers if isinstance(file, LogFile)]
    log = logging.Logger(name)
    log.addHandler(LogFile(state, own[0] if own else Path("/proc/self/comm").read_text().strip()))
    return log


def daemon_environment() -> dict[str, str]:
    state = serving.get()
    return {**os.environ, STATE_VARIABLE: str(state or "")}


def keep_as_daemon(process: str, also_in_journal: bool) -> None:
    if state := os.environ.pop(STATE_VARIABLE, None):
        keep_in(Path(state), process)
    if also_in_journal:
        logging.getLogger("vnpu").addHandler(logging.StreamHandler())
