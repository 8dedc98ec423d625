"""The ledger: one SQLite file of resources and their steps. A write transaction is the global lock."""

import contextlib
import hashlib
import json
import os
import sqlite3
from pathlib import Path
from typing import Any

from vnpu.ledger.database import Database
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.plan import STEP_TYPES, Resource, State
from vnpu.types.records import RECORD_TYPES, Record

FORMAT_VERSION = 4
FILE_NAME = "ledger.sqlite"
_LOCK_TIMEOUT = 60
_SCHEMA = (
    """CREATE TABLE resources (
        position INTEGER PRIMARY KEY,  -- The order of creation.
        key      TEXT NOT NULL UNIQUE,
        body     TEXT NOT NULL,        -- JSON: record, steps, needs and origin.
        state    TEXT NOT NULL,
        plan     INTEGER,
        problem  TEXT,
        previous TEXT                  -- The body that an unfinished update replaces.
    )""",
    """CREATE TABLE started_steps (
        key      TEXT NOT NULL REFERENCES resources (key) ON DELETE CASCADE,
        number   INTEGER NOT NULL,
        replaced TEXT NOT NULL,        -- JSON: what the step found, for its undo.
        PRIMARY KEY (key, number)
    )""",
)


def _body(resource: Resource) -> str:
    steps = [{"action": step.action, "args": to_plain(step)} for step in resource.steps]
    return json.dumps(
        {"record": to_plain(resource.record), "steps": steps, "needs": resource.needs, "origin": resource.origin}
    )


def _resource(key: str, body: str, state: str, plan: int | None, problem: str | None) -> Resource:
    plain = json.loads(body)
    record: Record = from_plain(RECORD_TYPES[key.partition("/")[0]], plain["record"])
    steps = tuple(from_plain(STEP_TYPES[step["action"]], step["args"]) for step in plain["steps"])
    return Resource(record, steps, tuple(plain["needs"]), plain["origin"], State(state), plan, problem)


def a_cards_folder(state: Path) -> Path | None:
    """Where an emulated card of this ledger has its daemon. Whoever opens the ledger reports what is wrong with it."""
    query = "SELECT json_extract(body, '$.steps[0].args.folder') FROM resources WHERE key LIKE 'card/%' LIMIT 1"
    address = f"{(state / FILE_NAME).as_uri()}?mode=rw"
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(address, _LOCK_TIMEOUT, uri=True)) as db,
    ):
        for (folder,) in db.execute(query):
            return Path(folder) if folder else None
    return None


class Ledger(Database):
    def __init__(self, folder: Path | None, writable: bool = True) -> None:
        """A ledger that is not `writable` creates nothing on disk. It is empty if there is none, or no folder."""
        self._parsed: dict[tuple[Any, ...], Resource] = {}
        self._resources: dict[str, Resource] = {}
        self._read_at = None
        super().__init__(
            (folder or Path(os.devnull)) / FILE_NAME, "ledger", bool(folder and writable), _SCHEMA, FORMAT_VERSION
        )
        if self._version() < FORMAT_VERSION:
            self._migrate(in_place=writable)

    def resources(self) -> dict[str, Resource]:
        # A command reads the ledger several times. These count the changes of other connections, and of this one.
        now = self._execute("PRAGMA data_version"), self._db.total_changes
        if now != self._read_at:
            rows = self._execute("SELECT key, body, state, plan, problem FROM resources ORDER BY position")
            self._parsed = {row: self._parsed.get(row) or _resource(*row) for row in rows}
            self._resources, self._read_at = {row[0]: resource for row, resource in self._parsed.items()}, now
        return dict(self._resources)

    def version_stamp(self) -> str:
        """Differs whenever the resources do."""
        rows = self._execute("SELECT key, body, state FROM resources ORDER BY position")
        return hashlib.blake2b("".join(map("".join, rows)).encode(errors="replace")).hexdigest()

    def unfinished_plans(self) -> list[int]:
        return [plan for (plan,) in self._execute("SELECT DISTINCT plan FROM resources WHERE plan IS NOT NULL")]

    def previous(self, key: str) -> Resource:
        ((body,),) = self._execute("SELECT previous FROM resources WHERE key = ?", key)
        return _resource(key, body, State.READY, None, None)

    def begin_create(self, resource: Resource, plan: int) -> None:
        insert = "INSERT INTO resources (key, body, state, plan) VALUES (?, ?, ?, ?)"
        self._execute(insert, resource.key, _body(resource), State.CREATING, plan)

    def begin_update(self, resource: Resource, plan: int) -> None:
        update = "UPDATE resources SET previous = body, body = ?, state = ?, plan = ? WHERE key = ?"
        self._execute(update, _body(resource), State.UPDATING, plan, resource.key)

    def revert_update(self, key: str) -> None:
        update = "UPDATE resources SET body = previous, previous = NULL, state = ?, plan = NULL WHERE key = ?"
        self._execute(update, State.READY, key)

    def set_state(self, key: str, state: State, plan: int | None = None, problem: str | None = None) -> None:
        update = "UPDATE resources SET state = ?, plan = ?, problem = ?, previous = NULL WHERE key = ?"
        self._execute(update, state, plan, problem, key)

    def remove(self, key: str) -> None:
        self._execute("DELETE FROM resources WHERE key = ?", key)

    def start_step(self, key: str, number: int, replaced: Any) -> None:
        self._execute("INSERT INTO started_steps VALUES (?, ?, ?)", key, number, json.dumps(replaced))

    def forget_step(self, key: str, number: int) -> None:
        self._execute("DELETE FROM started_steps WHERE key = ? AND number = ?", key, number)

    def started_steps(self, key: str) -> list[tuple[int, Any]]:
        """Each one's number and what it replaced, the latest first."""
        rows = self._execute("SELECT number, replaced FROM started_steps WHERE key = ? ORDER BY number DESC", key)
        return [(number, json.loads(replaced)) for number, replaced in rows]

    def _migrate(self, in_place: bool) -> None:
        from vnpu.ledger.migrations import migrated

        if not in_place:
            with self._explained(), contextlib.closing(self._db) as file:
                self._db = sqlite3.connect(":memory:", isolation_level=None)
                file.backup(self._db)
        with self.transaction():
            rows, version = self._execute("SELECT key, body, previous FROM resources"), self._version()
            for key, body, previous in migrated(rows, version):
                self._execute("UPDATE resources SET body = ?, previous = ? WHERE key = ?", body, previous, key)
            self._execute(f"PRAGMA user_version = {max(version, FORMAT_VERSION)}")
