"""The catalog's SQLite file: pooled connections, transactions, and whole-file operations."""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from manifold.errors import Damaged, Incompatible, ManifoldError, Unavailable
from manifold.storage.catalog import checksums, inspection
from manifold.storage.catalog.checked_connection import CACHED_STATEMENTS, CheckedConnection
from manifold.storage.catalog.fork_guard import GUARD
from manifold.storage.catalog.inspection import Flaw, damaged_error, error_name

Row = tuple[Any, ...]

EACH = "(SELECT value FROM json_each(?))"
"""SQL for a list of any length in one parameter: `id IN {EACH}`, with `each(ids)` as its value."""

PAGE_BYTES = 4096
INSPECTED_AT_OPEN = 4 * 2**20
"""The size in bytes up to which a store's catalog is read whole before its first query."""

SYMPTOMS = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)
"""What code may raise when a row that it counts on is missing."""

_BUSY_TIMEOUT = 60
_ROWS_PER_INSERT = 64
_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",  # macOS's plain fsync stops at the drive's cache.
    "cache_size = -65536",
    "temp_store = MEMORY",  # Or each page that an insert touches is first copied to a file.
)
_FEWEST_LOG_PAGES, _MOST_LOG_PAGES = 1000, 2**16
_SECONDS_BETWEEN_DIAGNOSES = 600


def each(values: Iterable[str | int]) -> str:
    """Encode a list as the parameter of `EACH`."""
    return json.dumps(list(values))


class _ThreadState(threading.local):
    connection: CheckedConnection | None = None


class _FullDiskConnection(CheckedConnection):
    """A read-only connection that keeps its index of the write-ahead log in memory."""


class Database:
    """One SQLite file, for any thread. A transaction belongs to the thread that began it.

    Rows are checked as `checked_connection` describes. SQLite's failures come out as Damaged or
    Unavailable.

    Args:
        path: The file, which must exist by the first query.
        max_format: Given for a store's own catalog. A new connection that finds a newer format
            than this raises Incompatible.
    """

    def __init__(self, path: Path, *, max_format: int | None = None) -> None:
        self.path = path
        self._max_format = max_format
        self._thread = _ThreadState()
        self._idle: list[CheckedConnection] = []
        self._flaws: list[Flaw] | None = None
        self._flaws_version = 0
        self._next_diagnosis = 0.0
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
                self._begin(connection, write=write)
                with connection.sealing(write=write):
                    yield connection
                connection.commit()
            except sqlite3.DatabaseError as error:
                if connection.damage:
                    raise damaged_error(connection.damage[-1]) from error
                raise
            finally:
                self._thread.connection = None
                connection.damage.clear()
                connection.rollback()
                if isinstance(connection, _FullDiskConnection):
                    connection.close()  # While it is open, the whole process can only read.
                else:
                    self._idle.append(connection)

    @contextmanager
    def migrating(self) -> Iterator[None]:
        """Open a write that may change anything, and write every checksum afresh after it.

        Raises Damaged if the catalog has checksums and is not sound.
        """
        with self.transaction(write=True):
            connection = self._writer()
            if self.format() >= checksums.FIRST_FORMAT:
                self.require_sound()
            connection.unprotect()
            yield
            if self.format() >= checksums.FIRST_FORMAT:
                checksums.seal_catalog(connection)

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
            return connection.execute(connection.checked(sql, self._flaws), parameters).fetchall()
        with self.transaction():
            return self.all(sql, *parameters)

    def pick_states(self, sql: str, *parameters: object) -> list[Row]:
        """Like `all`, but pass changed rows of `main.states`, which a later query must read."""
        with self.transaction():
            connection = self._thread.connection
            assert connection is not None
            flaws = [f for f in self._flaws or () if f.hides_rows or f.table != "states"]
            return connection.execute(connection.checked(sql, flaws), parameters).fetchall()

    def column(self, sql: str, *parameters: object) -> list[Any]:
        """Return the first column of a query."""
        return [row[0] for row in self.all(sql, *parameters)]

    def value(self, sql: str, *parameters: object) -> Any:
        """Return the first value of a query, or None if it has no rows."""
        rows = self.all(sql, *parameters)
        return rows[0][0] if rows else None

    def run(self, sql: str, *parameters: object) -> int:
        """Execute a change inside a write, and count the rows that it touched."""
        connection = self._writer()
        return connection.execute(connection.checked(sql, self._flaws), parameters).rowcount

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        """Execute a change inside a write, once for each row of parameters."""
        connection = self._writer()
        connection.executemany(connection.checked(sql, self._flaws), rows)

    def insert(self, into: str, rows: Iterable[Row]) -> None:
        """Insert many rows inside a write. `into` is a table, with or without its columns.

        It puts several in a statement, since triggers make SQLite journal each statement's pages.
        """
        remaining = iter(rows)
        while batch := list(islice(remaining, _ROWS_PER_INSERT)):
            marks = f"({', '.join('?' * len(batch[0]))})"
            if len(batch) < _ROWS_PER_INSERT:
                self.run_many(f"INSERT INTO {into} VALUES {marks}", batch)
            else:
                values = ", ".join([marks] * len(batch))
                self.run(f"INSERT INTO {into} VALUES {values}", *chain.from_iterable(batch))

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

    def find_flaws(self) -> list[Flaw]:
        """Read the whole catalog, and return its damage. Later queries keep clear of that."""
        if (connection := self._thread.connection) is not None:
            return self._inspect(connection)
        with GUARD.using(self.path):
            try:
                with closing(self._connect_to_read()) as connection:
                    if self._is_marked_read_only(connection):
                        return [Flaw("Its header forbids writing.", is_structural=True)]
                    connection.execute("BEGIN")
                    return self._inspect(connection)
            except inspection.READ_ERRORS as error:
                if isinstance(outage := self._translate(error), Unavailable):
                    raise outage from error
                return [Flaw("SQLite cannot read it.", inspection.EVERY_TABLE)]

    def require_sound(self) -> None:
        """Read the whole catalog, in whatever format it is, and raise Damaged at any flaw."""
        for flaw in self.find_flaws():
            raise damaged_error(flaw.problem)

    def diagnose(self, error: Exception) -> None:
        """Raise Damaged if the catalog has a flaw, which may be the cause of an unexpected error.

        Once it is found sound, it is not read again for a while, since a bug may fail many calls.
        """
        if time.monotonic() < self._next_diagnosis:
            return
        self.close()  # An idle connection may hold a migration's lock.
        with suppress(Unavailable, Incompatible):
            for flaw in self.find_flaws():
                raise damaged_error(flaw.problem) from error
        self._next_diagnosis = time.monotonic() + _SECONDS_BETWEEN_DIAGNOSES

    def copy_to(self, path: Path) -> None:
        """Write the current snapshot to a new file."""
        with self.transaction() as connection, closing(sqlite3.connect(path)) as copy:
            connection.backup(copy)

    def replace_with(self, other: "Database") -> None:
        """Take on all of `other`'s content in one commit, which readers see like any other."""
        lenient = ("writable_schema = ON", *_PRAGMAS)  # A repair replaces a malformed schema too.
        with (
            self._guarded(),
            closing(self._open("mode=rw", CheckedConnection, *lenient)) as target,
            other.transaction() as source,
        ):
            source.backup(target)
        if self._flaws:
            self._flaws = None

    def vacuum(self) -> bool:
        """Rewrite the file without its deleted content. False if a reader kept the log alive."""
        with self._own_connection() as connection:
            connection.execute("PRAGMA temp_store = FILE")  # It makes a whole copy.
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
            if error_name(error.__cause__).startswith("BUSY"):
                return False
            raise

    def close(self) -> None:
        """Close the idle connections. A later query opens a new one."""
        self._flaws = None
        with suppress(IndexError):
            while True:  # One at a time, since another thread may take one meanwhile.
                self._idle.pop().close()

    def _begin(self, connection: CheckedConnection, *, write: bool) -> None:
        if not connection.is_protected:
            connection.protect()
        if self._flaws and connection.schema_version() != self._flaws_version:
            self._flaws = None  # Another process may have repaired it.
        if self._flaws is None:
            self._inspect_if_small(connection)
        for flaw in self._flaws or ():
            if flaw.table == inspection.EVERY_TABLE or (write and flaw.is_structural):
                raise damaged_error(flaw.problem)
        if write:
            connection.prepare_to_write()
            _size_log(connection)
        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def _inspect_if_small(self, connection: CheckedConnection) -> None:
        """Look for damage that hides a row, which no check of the rows that are read can find."""
        if self._max_format is None:
            self._flaws = []
            return
        connection.execute("BEGIN")
        ((pages,),) = connection.execute("PRAGMA page_count").fetchall()
        if checksums.sealed_format(connection) is None:
            self._flaws = []
        elif pages * PAGE_BYTES <= INSPECTED_AT_OPEN:
            self._inspect(connection)
        else:
            self._flaws_version = connection.schema_version()
            self._flaws = inspection.counter_flaws(connection)
        connection.rollback()

    def _inspect(self, connection: CheckedConnection) -> list[Flaw]:
        flaws = inspection.find_flaws(connection)
        self._flaws_version, self._flaws = connection.schema_version(), flaws
        return flaws

    def _is_marked_read_only(self, connection: CheckedConnection) -> bool:
        """Return whether SQLite refuses to write to files that could be written."""
        files = [self.path.parent, *self.path.parent.glob(f"{self.path.name}*")]
        if isinstance(connection, _FullDiskConnection) or not all(
            os.access(file, os.W_OK) for file in files
        ):
            return False
        connection.execute("PRAGMA busy_timeout = 0")
        try:
            connection.execute("BEGIN")
            connection.execute("DELETE FROM checksums WHERE false")
        except sqlite3.OperationalError as error:
            return error_name(error) == "READONLY"
        finally:
            connection.rollback()
            connection.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT * 1000}")
        return False

    def _writer(self) -> CheckedConnection:
        assert self._thread.connection is not None, "changes belong inside Storage.write()"
        return self._thread.connection

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Hold off forks while the block uses a connection, and translate SQLite's errors."""
        try:
            with GUARD.using(self.path):
                yield
        except (sqlite3.DatabaseError, *SYMPTOMS) as error:
            translated = self._translate(error)
            if not translated or error_name(error) == "READONLY":  # The header can cause that.
                self.diagnose(error)
            if translated:
                raise translated from error
            raise

    @contextmanager
    def _own_connection(self) -> Iterator[sqlite3.Connection]:
        """Open a connection outside the pool, for what cannot run inside a transaction."""
        with self._guarded(), closing(self._connect()) as connection:
            yield connection

    def _connect(self) -> CheckedConnection:
        return self._open("mode=rw", CheckedConnection, *_PRAGMAS)

    def _connect_to_read(self) -> CheckedConnection:
        """Connect, even if the disk lacks the 32 KB that the log's index wants."""
        try:
            return self._connect()
        except sqlite3.OperationalError as error:
            if error_name(error) != "IOERR_SHMSIZE":
                raise
        return self._open("mode=ro&readonly_shm=1", _FullDiskConnection)

    def _open(
        self, mode: str, factory: type[CheckedConnection], *pragmas: str
    ) -> CheckedConnection:
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?{mode}",
            uri=True,
            timeout=_BUSY_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            factory=factory,
            cached_statements=CACHED_STATEMENTS,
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
        if found > self._max_format and not _has_flipped_format(connection, found):
            raise Incompatible(
                f"The store at {self.path.parent} has format {found}, and this Manifold reads up "
                f"to {self._max_format}. Upgrade Manifold; the store has not been touched."
            )

    def _translate(self, error: Exception) -> ManifoldError | None:
        is_sqlites = isinstance(error, sqlite3.DatabaseError)
        if is_sqlites and (
            error_name(error).startswith(("CORRUPT", "NOTADB")) or not self.path.exists()
        ):
            return Damaged(
                f"The catalog {self.path} is damaged or missing ({error}). Run `manifold verify "
                "--repair`, or pull your backup into a new folder; its tables have been left alone."
            )
        if inspection.is_outage(error):
            return Unavailable(
                f"The catalog {self.path} cannot be used now ({error}). Check free space and "
                "permissions, then try again; nothing acknowledged is lost."
            )
        return None


def _size_log(connection: sqlite3.Connection) -> None:
    """Let the write-ahead log grow to half of the file before SQLite copies it back.

    Ids are random, so each large commit changes much of their index. With a log of fixed size,
    every such commit would write those pages a second time.
    """
    ((pages,),) = connection.execute("PRAGMA page_count").fetchall()
    limit = min(max(pages // 2, _FEWEST_LOG_PAGES), _MOST_LOG_PAGES)
    connection.execute(f"PRAGMA wal_autocheckpoint = {limit}").fetchall()


def _has_flipped_format(connection: sqlite3.Connection, found: int) -> bool:
    """Return whether the header's format is one bit away from the copy among the checksums."""
    try:
        sealed = checksums.sealed_format(connection)
    except sqlite3.DatabaseError:  # A later format may keep them in another way.
        return False
    return isinstance(sealed, int) and (sealed ^ found).bit_count() == 1
