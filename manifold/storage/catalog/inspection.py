"""Find the damage in a catalog: in its format, schema, trees, rows and full-text index."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from manifold.errors import Damaged
from manifold.storage.catalog import checksums
from manifold.storage.catalog.checksums import COUNTERS, SCHEMA, Table

EVERY_TABLE = "*"
READ_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)
"""What reading a damaged file can raise. SQLite's own message may quote bytes of it."""

_FULL_TEXT = "turn_terms"
_STATE_IDS = {"states": "id", "details": "(SELECT id FROM states WHERE seq = details.seq)"}
_LABELS = {
    "turns": "conversation || '#' || (position + 1)",
    "artifacts": "kind || ' ' || ifnull(name, id)",
    "receipts": "id",
    "models": "name",
}


class Flaw(NamedTuple):
    """One piece of damage."""

    problem: str
    table: str | None = None
    """The table that it is in, or `EVERY_TABLE`."""
    key: str | None = None
    """The damaged row's key, if it is one row."""
    state: str | None = None
    """The State whose record that row is."""
    checksum: bytes | None = None
    """What a changed row hashes to now, by which a query can tell it."""
    hides_rows: bool = True
    """Whether a query of the table could miss a row, and never meet the damage."""
    is_structural: bool = False
    """Whether a tree is broken, so that any write could spread the damage."""


def damaged_error(problem: str) -> Damaged:
    """Build the error for a damaged catalog."""
    return Damaged(f"The catalog is damaged. {problem} Run `manifold verify --repair`.")


def row_problem(table: str, key: str, label: str = "") -> str:
    return f"Row {key} of {table}{label and f' ({label})'} does not match its checksum."


def error_name(error: BaseException | None) -> str:
    """Return SQLite's name for an error, such as `IOERR_WRITE`."""
    return str(getattr(error, "sqlite_errorname", "")).removeprefix("SQLITE_")


def is_outage(error: BaseException) -> bool:
    """Return whether an error comes from the disk or a lock, and says nothing of the content."""
    return error_name(error).startswith(("FULL", "IOERR", "BUSY", "READONLY", "CANTOPEN"))


def find_flaws(connection: sqlite3.Connection) -> list[Flaw]:
    """Read the whole catalog, inside a transaction. Of format 1, only the trees can be checked."""
    if flaws := schema_flaws(connection):
        return flaws
    flaws = _tree_flaws(connection)
    if _pragma(connection, "user_version") >= checksums.FIRST_FORMAT:
        for table in checksums.checked_tables(connection).values():
            flaws += _attempt(table.name, partial(_row_flaws, connection, table))
        flaws += counter_flaws(connection)
        flaws += _attempt(_FULL_TEXT, partial(_full_text_flaws, connection))
    return list(dict.fromkeys(flaws))


def schema_flaws(connection: sqlite3.Connection) -> list[Flaw]:
    """Check the format's number and the schema, on which every query depends."""
    return _attempt(EVERY_TABLE, partial(_schema_flaws, connection))


def counter_flaws(connection: sqlite3.Connection) -> list[Flaw]:
    """Check the counters that new keys come from."""
    flaws = _attempt(COUNTERS.name, partial(_row_flaws, connection, COUNTERS))
    return [flaw._replace(hides_rows=True) for flaw in flaws]


def _attempt(table: str | None, check: Callable[[], Iterable[Flaw]]) -> list[Flaw]:
    """Run a check of a table, and count a failure to read as one more flaw."""
    flaws: list[Flaw] = []
    try:
        flaws.extend(check())
    except READ_ERRORS as error:
        if is_outage(error):
            raise
        what = "it" if table in (None, EVERY_TABLE) else f"the table {table}"
        flaws.append(Flaw(f"SQLite cannot read {what}.", table, is_structural=True))
    return flaws


def _schema_flaws(connection: sqlite3.Connection) -> Iterator[Flaw]:
    found, sealed = _pragma(connection, "user_version"), checksums.sealed_format(connection)
    if sealed is None and found < checksums.FIRST_FORMAT:
        return
    if found != sealed:
        yield Flaw(f"Its two records of its format differ ({found} and {sealed!r}).", EVERY_TABLE)
        return
    for flaw in _row_flaws(connection, SCHEMA):
        yield Flaw(f"Its schema has changed, at {flaw.key}.", EVERY_TABLE)


def _tree_flaws(connection: sqlite3.Connection) -> list[Flaw]:
    """Run SQLite's own check, and if that fails, find out for which tables."""

    def check(table: str | None) -> Iterator[Flaw]:
        what = f'"{table}"' if table else 1
        (verdict,) = connection.execute(f"PRAGMA main.integrity_check({what})").fetchall()[0]
        if verdict != "ok":
            where = f" of {table}" if table else ""
            problem = f"SQLite's check{where} fails: {verdict.splitlines()[-1]}."
            yield Flaw(problem, table, is_structural=True)

    if not (overall := _attempt(None, partial(check, None))):
        return []
    tables = checksums.describe_tables(connection)
    flaws = [flaw for name in tables for flaw in _attempt(name, partial(check, name))]
    return [
        flaw._replace(table=_FULL_TEXT) if str(flaw.table).startswith(_FULL_TEXT) else flaw
        for flaw in flaws or overall
    ]


def _row_flaws(connection: sqlite3.Connection, table: Table) -> Iterator[Flaw]:
    """Yield the rows that differ from their checksums, and the checksums that have no row."""
    name, rows = table.name, checksums.rows_sql(table)
    key = table.key_sql(name)
    has_entry = f"EXISTS (SELECT 1 FROM checksums WHERE {table.own_entry_sql(name)})"
    shown = (key, _STATE_IDS.get(name, "NULL"), _LABELS.get(name, "NULL"))
    naming = ", ".join(f"CAST(ifnull({sql}, '') AS BLOB)" for sql in shown)
    changed = connection.execute(
        f"SELECT {table.checksum_sql(name)}, {has_entry}, {naming} {rows} "
        f"AND {table.match_sql(name)} IS NULL {table.order_sql()}"
    ).fetchall()
    for checksum, is_known, *names in changed:
        row, state, label = map(checksums.key_label, names)
        problem = row_problem(name, row, label)
        yield Flaw(problem, name, row, state or None, checksum, hides_rows=not is_known)

    if name in checksums.HASHED_COLUMNS:
        content, digest = checksums.HASHED_COLUMNS[name]
        wrong = f"typeof({content}) != 'blob' OR content_hash(CAST({content} AS BLOB)) != {digest}"
        for names in connection.execute(f"SELECT {naming} {rows} AND ({wrong})").fetchall():
            row, _, label = map(checksums.key_label, names)
            yield Flaw(row_problem(name, row, label), name, row, hides_rows=False)

    if name == "revision":
        return  # Any program's change to the catalog deletes it, and rightly so.
    entries = f"FROM checksums WHERE source = '{name}'"
    counts = f"SELECT (SELECT count(*) {entries}) = (SELECT count(*) {rows})"
    if changed or not connection.execute(counts).fetchall()[0][0]:
        sql = f"SELECT CAST(key AS BLOB) {entries} AND key NOT IN (SELECT {key} {rows})"
        for (missing,) in connection.execute(sql).fetchall():
            row = checksums.key_label(missing)
            yield Flaw(f"Row {row} of {name} is missing.", name, row)


def _full_text_flaws(connection: sqlite3.Connection) -> Iterator[Flaw]:
    """Check the indexed terms against their checksums, and FTS5's index against the terms."""
    ((is_whole,),) = connection.execute(
        "SELECT count(*) = (SELECT count(*) FROM turn_terms_content) AND count(*) = count("
        "(SELECT 1 FROM turn_terms_content WHERE id = turn AND typeof(c0) = 'text' "
        "AND xxh3(CAST(ifnull(c0, '') AS BLOB)) = terms_checksum)) FROM indexed_turns"
    )
    if not (is_whole and _passes_fts5_check(connection)):
        yield Flaw("The full-text index does not match the turns.", _FULL_TEXT)


def _passes_fts5_check(connection: sqlite3.Connection) -> bool:
    """Run FTS5's check on a temporary copy of the index, because it counts as a write."""
    ((create,),) = connection.execute("SELECT sql FROM sqlite_master WHERE name = ?", (_FULL_TEXT,))
    config = f"SELECT * FROM {_FULL_TEXT}_config"
    with closing(sqlite3.connect("")) as copy:
        copy.execute(create)
        for part, columns in (("content", "?, ?"), ("data", "?, ?"), ("idx", "?, ?, ?")):
            table = f"{_FULL_TEXT}_{part}"
            copy.execute(f"DELETE FROM {table}")
            rows = connection.execute(f"SELECT * FROM {table}")
            copy.executemany(f"INSERT INTO {table} VALUES ({columns})", rows)
        try:
            copy.execute(f"INSERT INTO {_FULL_TEXT} ({_FULL_TEXT}) VALUES ('integrity-check')")
        except READ_ERRORS as error:
            if is_outage(error):
                raise
            return False
        # That check misses the loss of the last rows of the table by which terms are looked up.
        copy.execute(f"CREATE VIRTUAL TABLE words USING fts5vocab({_FULL_TEXT}, row)")
        lookup = f"""SELECT count(*) FROM {_FULL_TEXT}('"' || term || '"')"""
        if copy.execute(f"SELECT 1 FROM words WHERE doc != ({lookup}) LIMIT 1").fetchall():
            return False
        return copy.execute(config).fetchall() == connection.execute(config).fetchall()


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchall()[0][0])
