"""The pool's tasks, in a SQLite file beside the ledger. Its format is its `PRAGMA user_version`."""

import functools
import json
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from vnpu.ledger.database import Database
from vnpu.tasks.task import RUNNING, WAITING, Held, Request, Task
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.errors import BadInput, NotFound

FORMAT_VERSION = 1
FILE_NAME = "tasks.sqlite"
_TABLE = """CREATE TABLE IF NOT EXISTS tasks (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,  -- Never used again, since slices and folders are named for it.
    name        TEXT,           -- NULL is task-ID.
    request     TEXT NOT NULL,  -- JSON.
    environment TEXT,           -- JSON. It may hold secrets, so it goes when the task ends.
    submitted   REAL NOT NULL,
    state       TEXT NOT NULL,
    started     REAL,
    ended       REAL,
    slices      TEXT NOT NULL DEFAULT '[]',
    exit_code   INTEGER,
    reason      TEXT,
    overtaken   REAL,
    grace       REAL
)"""
_COLUMNS = [field.name for field in fields(Task)]
_IS_OPEN = f"state IN ('{WAITING}', '{RUNNING}')"


@functools.lru_cache(4096)
def _request(text: str) -> Request:
    return from_plain(Request, json.loads(text))


def _task(row: Mapping[str, Any]) -> Task:
    slices = tuple(from_plain(Held, load) for load in json.loads(row["slices"]))
    return Task(**{**row, "request": _request(row["request"]), "slices": slices})


class Store(Database):
    def __init__(self, folder: Path, create: bool = False) -> None:
        super().__init__(folder / FILE_NAME, "task pool", create, [_TABLE], FORMAT_VERSION)

    def version_stamp(self) -> object:
        """Differs once another process has changed something."""
        return self._execute("PRAGMA data_version")

    def tasks(self) -> list[Task]:
        return self._where("TRUE")

    def open_tasks(self) -> list[Task]:
        return self._where(_IS_OPEN)

    def has_open_tasks(self) -> bool:
        return bool(self._execute(f"SELECT 1 FROM tasks WHERE {_IS_OPEN} LIMIT 1"))

    def for_the_queue(self) -> list[Task]:
        """Those that wait or run, and the one that each owner started last."""
        latest = "SELECT id, max(started) FROM tasks GROUP BY json_extract(request, '$.owner')"
        return self._where(f"{_IS_OPEN} OR id IN (SELECT id FROM ({latest}))")

    def find(self, name: str | int) -> Task:
        """By its id, or the latest of that name."""
        number = str(name).removeprefix("task-")
        found = self._where("id = ?" if number.isdigit() else "name = ?", number if number.isdigit() else _text(name))
        if not found:
            raise NotFound(f"There is no task '{name}'. See `vnpu task-list --all`.")
        return found[-1]

    def environment(self, task: Task) -> dict[str, str]:
        ((text,),) = self._execute("SELECT environment FROM tasks WHERE id = ?", task.id)
        return dict(json.loads(text))

    def next_id(self) -> int:
        return int(self._execute("SELECT coalesce(max(seq), 0) + 1 FROM sqlite_sequence")[0][0])

    def check_name_is_free(self, name: str) -> None:
        for task in self._where(f"{_IS_OPEN} AND name = ?", name):
            raise BadInput(f"A task named '{name}' is {task.state} already. Choose another name, or cancel it.")

    def add(self, request: Request, now: float) -> Task:
        texts = json.dumps(to_plain(replace(request, env={}))), json.dumps(request.env)
        insert = "INSERT INTO tasks (name, request, environment, submitted, state) VALUES (?, ?, ?, ?, ?)"
        with self.transaction():
            self.check_name_is_free(request.name)
            self._execute(insert, request.name or None, *texts, now, WAITING)
            return self.find(self._execute("SELECT last_insert_rowid()")[0][0])

    def change(self, task: Task, **changes: Any) -> Task | None:
        """None, and no change, if another process has moved it to another state since `task` was read."""
        changed = replace(task, **changes)
        values = changes | ({"environment": None} if changed.has_ended else {})
        if "slices" in values:
            values["slices"] = json.dumps(to_plain(values["slices"]))
        if values.get("reason"):
            values["reason"] = _text(values["reason"])
        settings = ", ".join(f"{column} = ?" for column in values)
        self._execute(f"UPDATE tasks SET {settings} WHERE id = ? AND state = ?", *values.values(), task.id, task.state)
        return changed if self._execute("SELECT changes()")[0][0] else None

    def ended_before_the_last(self, count: int) -> list[int]:
        query = f"SELECT id FROM tasks WHERE NOT {_IS_OPEN} ORDER BY ended DESC, id DESC LIMIT -1 OFFSET ?"
        return [number for (number,) in self._execute(query, count)]

    def remove(self, number: int) -> None:
        self._execute("DELETE FROM tasks WHERE id = ?", number)

    def _where(self, condition: str, *values: object) -> list[Task]:
        rows = self._execute(f"SELECT {', '.join(_COLUMNS)} FROM tasks WHERE {condition} ORDER BY id", *values)
        return [_task(dict(zip(_COLUMNS, row, strict=True))) for row in rows]


def _text(value: object) -> str:
    """SQLite refuses what an argument that was not UTF-8 leaves in a string."""
    return str(value).encode(errors="replace").decode()
