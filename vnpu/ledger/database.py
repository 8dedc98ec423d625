"""A private SQLite file, whose format is its `PRAGMA user_version`."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vnpu.types.errors import NotReady

_LOCK_TIMEOUT = 60


class Database:
    def __init__(self, path: Path, what: str, create: bool, schema: Iterable[str], version: int) -> None:
        """Without `create`, a file that is missing is an empty one, and stays missing."""
        self.path, self._what = path, what
        with self._explained():
            if create and not path.exists():
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                path.touch(0o600)  # It holds environments, and so secrets.
            self._db = sqlite3.connect(path if path.exists() else ":memory:", _LOCK_TIMEOUT, isolation_level=None)
        if (found := self._version()) > version:
            self.close()
            raise NotReady(f"The {what} {path} has format {found}, and this vnpu knows up to {version}. Upgrade vnpu.")
        self._execute("PRAGMA foreign_keys = ON")
        self._execute("PRAGMA secure_delete = ON")
        if found == 0:
            with self.transaction():
                for statement in (*schema, f"PRAGMA user_version = {version}") if self._version() == 0 else ():
                    self._execute(statement)

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self._execute("BEGIN IMMEDIATE")
            yield
            self._execute("COMMIT")
        finally:
            self._read_at: object = None  # A rollback moves none of SQLite's counters.
            self._db.rollback()

    def _version(self) -> int:
        return int(self._execute("PRAGMA user_version")[0][0])

    def _execute(self, statement: str, *values: object) -> list[Any]:
        with self._explained():
            return self._db.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            raise NotReady(
                f"Cannot use the {self._what} {self.path}: {getattr(error, 'strerror', error)}. Check its "
                "permissions and its disk, or restore it from a backup."
            ) from error
