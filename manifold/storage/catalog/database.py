"""The catalog's SQLite file: pooled connections, transactions, and whole-file operations."""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from manifold.errors import Damaged, Incompatible, ManifoldError, Unavailable
from manifold.storage.catalog.fork_guard import GUARD

Row = tuple[Any, ...]

EACH = "(SELECT value FROM json_each(?))"
"""SQL for a list of any length in one parameter: `id IN {EACH}`, with `each(ids)` as its value."""

_BUSY_TIMEOUT = 60


def each(values: Iterable[str | int]) -> str:
    """Encode a list as the parameter of `EACH`."""
    return json.dumps(list(values))


class _ThreadState(threading.local):
    connection: sqlite3.Connection | None = None


class _FullDiskConnection(sqlite3.Connection):
    """A read-only connection that keeps its index of the write-ahead log in memory."""


class Database:
    """One SQLite file, for any thread. A transaction belongs to the thread that began it.

    SQLite's failures come out as Damaged or Unavailable.

    Args:
        path: The file, which must exist by the first query.
        max_format: Raise Incompatible if a new connection finds a newer format than this.
    """

    def __init__(self, path: Path, *, max_format: int | None = None) -> None:
        self.path = path
        self._max_format = max_format
        self._thread = _ThreadState()
        self._idle: list[sqlite3.Connection] = []
        GUARD.watch(self)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Run the block on one snapshot, and commit it. A nested call joins the outer one."""
        if self._thread.connection is not None:
            yield self._thread.connection
            return
        with self._guarded():
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect() if write else self._connect_to_read()
            self._thread.connection = connection
            try:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
                connection.commit()
            finally:
                self._thread.connection = None
                connection.rollback()
                if isinstance(connection, _FullDiskConnection):
                    connection.close()  # While it is open, the whole process can only read.
                else:
                    self._idle.append(connection)

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Inside a write, undo only this block if it raises a ManifoldError."""
        self.run("SAVEPOINT part")
        try:
            yield
        except ManifoldError:
            self.run("ROLLBACK TO part")
            self.run("RELEASE part")
            raise
        self.run("RELEASE part")

    def all(self, sql: str, *parameters: object) -> list[Row]:
        """Return every row of a query."""
        if (connection := self._thread.connection) is not None:
            return connection.execute(sql, parameters).fetchall()
        with self.transaction():
            return self.all(sql, *parameters)

    def column(self, sql: str, *parameters: object) -> list[Any]:
        """Return the first column of a query."""
        return [row[0] for row in self.all(sql, *parameters)]

    def value(self, sql: str, *parameters: object) -> Any:
        """Return the first value of a query, or None if it has no rows."""
        rows = self.all(sql, *parameters)
        return rows[0][0] if rows else None

    def run(self, sql: str, *parameters: object) -> int:
        """Execute a change inside a write, and count the rows that it touched."""
        assert self._thread.connection is not None, "changes belong inside Storage.write()"
        return self._thread.connection.execute(sql, parameters).rowcount

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        """Execute a change inside a write, once for each row of parameters."""
        assert self._thread.connection is not None, "changes belong inside Storage.write()"
        self._thread.connection.executemany(sql, rows)

    def run_script(self, script: str) -> None:
        """Execute several statements inside a write, which `executescript` would commit first."""
        statement = ""
        for part in script.split(";"):
            statement += f"{part};"
            if sqlite3.complete_statement(statement):
                self.run(statement)
                statement = ""
        self.run(statement)  # A closing comment, or else something for SQLite to refuse.

    def format(self) -> int:
        """Return the number of the store's format, which is 0 for an empty file."""
        return int(self.value("PRAGMA user_version"))

    def integrity_errors(self) -> list[str]:
        """Run SQLite's full check. It finds broken structure, but not a changed value."""
        return [line for line in self.column("PRAGMA integrity_check(10)") if line != "ok"]

    def require_sound(self) -> None:
        """Check the whole catalog, in whatever format it is, and raise Damaged at any fault."""
        if errors := self.integrity_errors():
            raise Damaged(f"The catalog is damaged: {errors[0]}. Run `manifold verify --repair`.")

    def passes_quick_check(self) -> bool:
        """Run SQLite's quick check, which does not compare indexes with their tables."""
        return bool(self.value("PRAGMA quick_check(1)") == "ok")

    def copy_to(self, path: Path) -> None:
        """Write the current snapshot to a new file."""
        with self.transaction() as connection, closing(sqlite3.connect(path)) as copy:
            connection.backup(copy)

    def replace_with(self, other: "Database") -> None:
        """Take on all of `other`'s content in one commit, which readers see like any other."""
        with self._own_connection() as target, other.transaction() as source:
            source.backup(target)

    def vacuum(self) -> bool:
        """Rewrite the file without its deleted content. False if a reader kept the log alive."""
        with self._own_connection() as connection:
            connection.execute("VACUUM")
            return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    def enable_wal(self) -> None:
        """Switch the file to write-ahead logging for good."""
        with self._own_connection() as connection:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()

    def lock_exclusively(self, timeout: float) -> bool:
        """Shut out every other connection until `close`. Only one thread may then use the file.

        Returns False if another is still open after `timeout` seconds. An idle one counts, since
        with write-ahead logging it keeps a shared lock for as long as it lives.
        """
        self.close()
        try:
            with self.transaction() as connection:  # It stays in the pool, and keeps the lock.
                connection.execute(f"PRAGMA busy_timeout = {round(timeout * 1000)}")
                connection.execute("PRAGMA locking_mode = EXCLUSIVE").fetchall()
            with self.transaction(write=True):
                return True
        except Unavailable as error:
            self.close()
            if _error_name(error.__cause__).startswith("BUSY"):
                return False
            raise

    def close(self) -> None:
        """Close the idle connections. A later query opens a new one."""
        with suppress(IndexError):
            while True:  # One at a time, since another thread may take one meanwhile.
                self._idle.pop().close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Hold off forks while the block uses a connection, and translate SQLite's errors."""
        try:
            with GUARD.using(self.path):
                yield
        except sqlite3.DatabaseError as error:
            raise self._translate(error) from error

    @contextmanager
    def _own_connection(self) -> Iterator[sqlite3.Connection]:
        """Open a connection outside the pool, for what cannot run inside a transaction."""
        with self._guarded(), closing(self._connect()) as connection:
            yield connection

    def _connect(self) -> sqlite3.Connection:
        return self._open(
            "mode=rw",
            sqlite3.Connection,
            "synchronous = FULL",
            "fullfsync = ON",  # macOS's plain fsync stops at the drive's cache.
            "cache_size = -65536",
        )

    def _connect_to_read(self) -> sqlite3.Connection:
        """Connect, even if the disk lacks the 32 KB that the log's index wants."""
        try:
            return self._connect()
        except sqlite3.OperationalError as error:
            if _error_name(error) != "IOERR_SHMSIZE":
                raise
        return self._open("mode=ro&readonly_shm=1", _FullDiskConnection)

    def _open(
        self, mode: str, factory: type[sqlite3.Connection], *pragmas: str
    ) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?{mode}",
            uri=True,
            timeout=_BUSY_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            factory=factory,
        )
        try:
            for pragma in pragmas:
                connection.execute(f"PRAGMA {pragma}")
            self._check_format(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _check_format(self, connection: sqlite3.Connection) -> None:
        # Once is enough, because no migration can begin while this connection is open.
        if self._max_format is None:
            return
        ((found,),) = connection.execute("PRAGMA user_version").fetchall()
        if found > self._max_format:
            raise Incompatible(
                f"The store at {self.path.parent} has format {found}, and this Manifold reads up "
                f"to {self._max_format}. Upgrade Manifold; the store has not been touched."
            )

    def _translate(self, error: sqlite3.DatabaseError) -> Exception:
        name = _error_name(error)
        if name.startswith(("CORRUPT", "NOTADB")) or not self.path.exists():
            return Damaged(
                f"The catalog {self.path} is damaged or missing ({error}). Pull your backup "
                "into a new folder; its tables have been left alone."
            )
        if name.startswith(("FULL", "IOERR", "BUSY", "READONLY", "CANTOPEN")):
            return Unavailable(
                f"The catalog {self.path} cannot be used now ({error}). Check free space and "
                "permissions, then try again; nothing acknowledged is lost."
            )
        return error


def _error_name(error: BaseException | None) -> str:
    return str(getattr(error, "sqlite_errorname", "")).removeprefix("SQLITE_")
