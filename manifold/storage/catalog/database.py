"""Connections and transactions."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from manifold.errors import Damaged, ManifoldError, Unavailable

Row = tuple[Any, ...]

EACH = "(SELECT value FROM json_each(?))"
"""A list of any length as one parameter; pass `each(values)`."""


def each(values: Iterable[str | int]) -> str:
    return json.dumps(list(values))


class _Current(threading.local):
    connection: sqlite3.Connection | None = None


class _WithoutRoom(sqlite3.Connection):
    """A reader that keeps its index of the log in memory."""


class Database:
    """One SQLite file, for any thread. A transaction belongs to the thread that began it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._current = _Current()
        self._idle: dict[int, list[sqlite3.Connection]] = {}  # by process: none survives a fork

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """One snapshot. Inside another transaction, it is that one."""
        if self._current.connection is not None:
            yield self._current.connection
            return
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            try:
                connection = idle.pop()
            except IndexError:
                connection = self._connect() if write else self._connect_to_read()
            self._current.connection = connection
            try:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
                connection.commit()
            finally:
                self._current.connection = None
                connection.rollback()
                if isinstance(connection, _WithoutRoom):
                    connection.close()  # While it is open, the whole process can only read.
                else:
                    idle.append(connection)
        except sqlite3.DatabaseError as error:
            raise self._explain(error) from error

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """A part of a write that is undone alone if it is refused."""
        self.run("SAVEPOINT part")
        try:
            yield
        except ManifoldError:
            self.run("ROLLBACK TO part")
            self.run("RELEASE part")
            raise
        self.run("RELEASE part")

    def all(self, sql: str, *parameters: object) -> list[Row]:
        if (connection := self._current.connection) is not None:
            return connection.execute(sql, parameters).fetchall()
        with self.transaction():
            return self.all(sql, *parameters)

    def column(self, sql: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.all(sql, *parameters)]

    def value(self, sql: str, *parameters: object) -> Any:
        rows = self.all(sql, *parameters)
        return rows[0][0] if rows else None

    def run(self, sql: str, *parameters: object) -> int:
        """Execute a change inside a write, and count the rows that it touched."""
        assert self._current.connection is not None, "changes belong inside Storage.write()"
        return self._current.connection.execute(sql, parameters).rowcount

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        assert self._current.connection is not None, "changes belong inside Storage.write()"
        self._current.connection.executemany(sql, rows)

    def copy_to(self, path: Path) -> None:
        with self.transaction() as connection, closing(sqlite3.connect(path)) as copy:
            connection.backup(copy)

    def integrity_errors(self) -> list[str]:
        """What SQLite's own check finds. It sees broken structure, and not a changed value."""
        return [line for line in self.column("PRAGMA integrity_check(10)") if line != "ok"]

    def vacuum(self) -> bool:
        """Rewrite the file without its deleted content. False if a reader kept the log alive."""
        try:
            with closing(self._connect()) as connection:
                connection.execute("VACUUM")
                return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        except sqlite3.DatabaseError as error:
            raise self._explain(error) from error

    def close(self) -> None:
        for connection in self._idle.pop(os.getpid(), []):
            connection.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",
            uri=True,
            timeout=60,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            connection.execute("PRAGMA synchronous = FULL")
        except sqlite3.DatabaseError:
            connection.close()
            raise
        connection.execute("PRAGMA fullfsync = ON")  # macOS's plain fsync stops at the drive cache
        connection.execute("PRAGMA cache_size = -65536")
        return connection

    def _connect_to_read(self) -> sqlite3.Connection:
        """The first connection wants 32 KB of disk for the log's index, which may not be there."""
        try:
            return self._connect()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_IOERR_SHMSIZE":
                raise
        uri = f"{self.path.as_uri()}?mode=ro&readonly_shm=1"
        return _WithoutRoom(uri, uri=True, timeout=60, isolation_level=None)

    def _explain(self, error: sqlite3.DatabaseError) -> Exception:
        kind = getattr(error, "sqlite_errorname", "")
        if kind.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or not self.path.exists():
            return Damaged(
                f"The catalog {self.path} is damaged or missing ({error}). Pull your backup "
                "into a new folder; its tables have been left alone."
            )
        outside = ("FULL", "IOERR", "BUSY", "READONLY", "CANTOPEN")
        if kind.removeprefix("SQLITE_").startswith(outside):
            return Unavailable(
                f"The catalog {self.path} cannot be used now ({error}). Check free space and "
                "permissions, then try again; nothing acknowledged is lost."
            )
        return error


def create(path: Path, version: int) -> None:
    """Write an empty catalog."""
    schema = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.executescript(f"BEGIN; {schema}; PRAGMA user_version = {version}; COMMIT;")
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
            raise OSError(error) from error
        raise
