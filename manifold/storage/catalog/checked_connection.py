"""A connection that keeps the checksums as it writes, and compares them as it reads.

Writes go through temporary triggers. Other programs lack those, so their changes show as damage.
An update first checks the row that it replaces, so damage never gets a fresh checksum.

In a query, each `FROM table` and `JOIN table` becomes a subquery that checks the rows which it
gives. SQLite merges it into the query, so the plan stays the same. A query that only counts or
picks rows, which a later one reads, says `FROM main.table` to go unchecked.
"""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NoReturn

from manifold.schemas import folding
from manifold.storage.catalog import checksums, inspection
from manifold.storage.catalog.checksums import COUNTERS, SCHEMA, Table
from manifold.storage.catalog.inspection import Flaw, damaged_error

CACHED_STATEMENTS = 512

_IS_QUERY = re.compile(r"\s*(SELECT|WITH|INSERT|UPDATE|DELETE)\b")
_IS_CHANGE = re.compile(r"\b(INSERT|UPDATE|DELETE|REPLACE)\b", re.IGNORECASE)
_TABLE_READ = re.compile(
    r"(?<!DELETE )(?P<count>count\(\*\) )?\b(?P<keyword>FROM|JOIN)\s+(?P<main>main\.)?"
    r"(?P<table>\w+)(?: (?:AS )?(?P<alias>[a-z]\w*))?(?P<index> INDEXED BY \w+| NOT INDEXED)?"
)


class CheckedConnection(sqlite3.Connection):
    """A connection to a catalog. It checks nothing until `protect`, nor in format 1.

    Attributes:
        damage: What is wrong with each row that has stopped a statement.
        is_protected: Whether `protect` has run, and no migration since.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.damage: list[str] = []
        self.is_protected = self._has_triggers = False
        self._use({})
        self._schema_version = 0
        checksums.add_functions(self)
        self.create_function("damaged", 2, partial(_stop_at_row, self.damage))
        self.create_function("fold", 1, folding.fold, deterministic=True)

    def protect(self) -> None:
        """Check the schema, and begin to check rows. Call it outside a transaction."""
        self.unprotect()
        self.execute("BEGIN")
        try:
            self._require_sound_schema()
            if checksums.sealed_format(self) is not None:
                self._use(checksums.checked_tables(self))
        finally:
            self.rollback()
        self.is_protected = True

    def unprotect(self) -> None:
        """Stop checking and keeping checksums, for a migration."""
        self.is_protected = self._has_triggers = False
        self._use({})
        for (name,) in self.execute("SELECT name FROM sqlite_temp_master").fetchall():
            self.execute(f"DROP TRIGGER temp.{name}")

    def prepare_to_write(self) -> None:
        """Create the triggers, which take too long to compile for a connection that only reads."""
        if not self._has_triggers:
            for table in self._tables.values():
                for trigger in _triggers(table):
                    self.execute(trigger)
            self._has_triggers = not self.in_transaction  # A rollback would take them away.

    def checked(self, sql: str, flaws: Sequence[Flaw] | None) -> str:
        """Add the checks to a statement. Raises Damaged if a known flaw could falsify it."""
        if not self._has_triggers and _may_change(sql):
            self.prepare_to_write()
        if not flaws:
            return self._checked(sql)
        for flaw in flaws:
            if flaw.hides_rows and flaw.table in re.findall(r"\w+", sql):
                raise damaged_error(flaw.problem)
        return _with_checks(self._tables, sql, flaws)

    @contextmanager
    def sealing(self, *, write: bool) -> Iterator[None]:
        """Around a transaction's work, keep the checksums of the counters and the schema."""
        changes = self.total_changes
        if write and self._tables:
            if self.schema_version() != self._schema_version:
                self._require_sound_schema()
            for flaw in inspection.counter_flaws(self):
                raise damaged_error(flaw.problem)
        yield
        if self._tables and self.total_changes != changes:
            checksums.seal(self, COUNTERS)
        if self._tables and write and self.schema_version() != self._schema_version:
            checksums.seal(self, SCHEMA)

    def schema_version(self) -> int:
        """Return a number that changes with the schema, and when the catalog is replaced."""
        return int(self.execute("PRAGMA schema_version").fetchall()[0][0])

    def _use(self, tables: dict[str, Table]) -> None:
        self._tables = tables
        self._checked = lru_cache(CACHED_STATEMENTS)(partial(_with_checks, tables))

    def _require_sound_schema(self) -> None:
        for flaw in inspection.schema_flaws(self):
            raise damaged_error(f"{flaw.problem} The store's tables have been left alone.")
        self._schema_version = self.schema_version()


@lru_cache(CACHED_STATEMENTS)
def _may_change(sql: str) -> bool:
    """Remember the answer, since the search of a long statement costs more than running it."""
    return bool(_IS_CHANGE.search(sql))


def _with_checks(tables: dict[str, Table], sql: str, flaws: Sequence[Flaw] = ()) -> str:
    def subquery(match: re.Match[str]) -> str:
        name = match["table"]
        changed = [f"x'{f.checksum.hex()}'" for f in flaws if f.table == name and f.checksum]
        if name not in tables or ((match["main"] or match["count"]) and not changed):
            return match[0]
        table = tables[name]
        check = _require_match(table, name)
        if changed:
            # SQLite leaves `check` until last, when a changed value may have failed a filter.
            is_changed = f"{table.checksum_sql(name)} IN ({', '.join(changed)})"
            check = f"iif({is_changed}, {_stop(table, name)}, true) AND {check}"
        columns = "*, rowid AS rowid" if table.has_rowid and "rowid" in sql else "*"
        rows = f"SELECT {columns} FROM main.{name}{match['index'] or ''} WHERE {check}"
        return f"{match['count'] or ''}{match['keyword']} ({rows}) AS {match['alias'] or name}"

    return _TABLE_READ.sub(subquery, sql) if _IS_QUERY.match(sql) else sql


def _triggers(table: Table) -> Iterator[str]:
    forget = f"DELETE FROM checksums WHERE {table.own_entry_sql('old')}"
    record = checksums.upsert_sql(table, "new")
    bodies = {
        "INSERT": record,
        "UPDATE": f"SELECT {_require_match(table, 'old')}; "
        f"{forget} AND key IS NOT {table.key_sql('new')}; {record}",
        "DELETE": forget,
    }
    for event, body in bodies.items():
        yield (
            f"CREATE TEMP TRIGGER IF NOT EXISTS {table.name}_{event.lower()} "
            f"AFTER {event} ON main.{table.name} BEGIN {body}; END"
        )


def _require_match(table: Table, row: str) -> str:
    return f"coalesce({table.match_sql(row)}, {_stop(table, row)})"


def _stop(table: Table, row: str) -> str:
    return f"damaged('{table.name}', CAST({table.key_sql(row)} AS BLOB))"


def _stop_at_row(damage: list[str], table: str, key: bytes) -> NoReturn:
    """Fail the statement. SQLite drops the exception, so the problem is left in `damage`."""
    damage.append(inspection.row_problem(table, checksums.key_label(key)))
    raise ValueError(damage[-1])
