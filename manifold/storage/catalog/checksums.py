"""A checksum for every row of the catalog, and the SQL that writes and compares it.

The checksums have a table of their own, so a row that vanishes leaves its checksum behind, and a
page that is lost does not take both. Tables are found in the schema, so a new one is covered
without being named here. Stored checksums depend on every byte of this recipe.
"""

import sqlite3
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import xxhash

FIRST_FORMAT = 2
"""The first format that has checksums."""

KEY_SEPARATOR = "\x1f"

UNCHECKED = ("checksums", "sqlite_", "turn_terms")
"""How the names begin of the tables that `inspection` checks in other ways."""

DERIVED_COLUMNS = {
    "models": ("table_version",),
    "spaces": ("size", "last_seq", "removals", "renames"),
    "states": ("ancestry",),
}
"""Columns that a repair computes again. A copy of them stands beside the checksum, which leaves
them out so that a backup's row still matches after they have moved on."""

HASHED_COLUMNS = {"artifacts": ("content", "hash")}
"""A column too large to read with its row, and the column that holds its content hash."""

_FLOAT = struct.Struct("<d")


class RawText(bytes):
    """A text value as bytes, because it may not be UTF-8."""


Value = int | float | str | bytes | None


@dataclass(frozen=True)
class Table:
    """A table's columns. In each method that gives SQL, `row` is a table's name, `old` or `new`."""

    name: str
    types: dict[str, str]
    """The declared type of each column, in order."""
    key: tuple[str, ...]
    """The columns that name a row. Without any, its checksum names it."""
    has_rowid: bool = True

    @property
    def derived(self) -> tuple[str, ...]:
        return DERIVED_COLUMNS.get(self.name, ())

    @cached_property
    def summed(self) -> list[str]:
        """The columns that the checksum covers."""
        left_out = (*self.derived, *HASHED_COLUMNS.get(self.name, ())[:1])
        return [column for column in self.types if column not in left_out]

    @property
    def is_keyed_by_rowid(self) -> bool:
        return self.has_rowid and [self.types[column] for column in self.key] == ["INTEGER"]

    def order_sql(self, direction: str = "ASC") -> str:
        """Give the order of the table's own tree, so that a scan does not read an index instead."""
        columns = ("rowid",) if self.has_rowid else self.key
        return "ORDER BY " + ", ".join(f'"{column}" {direction}' for column in columns)

    def key_sql(self, row: str) -> str:
        parts = [f"""ifnull({row}."{column}", '')""" for column in self.key]
        return f" || char({ord(KEY_SEPARATOR)}) || ".join(parts) or self.checksum_sql(row)

    def key_of(self, row: dict[str, Value]) -> Value:
        """Compute in Python what `key_sql` does."""
        if len(self.key) == 1:
            return row[self.key[0]]
        return KEY_SEPARATOR.join(str(row[column]) for column in self.key) or self.checksum_of(row)

    def checksum_sql(self, row: str) -> str:
        """Hash the table's name, and then each column's type and value."""
        parts = [f"'{self.name}'"]
        for column in self.summed:
            value = f'{row}."{column}"'
            parts.append(kind := f"typeof({value})")
            if self.types[column] not in ("INTEGER", "TEXT", "BLOB"):
                # As text, a float loses digits. The sum turns -0.0 into the 0.0 that is stored.
                value = f"iif({kind} = 'real', float_bytes({value} + 0.0), {value})"
            parts.append(f"ifnull({value}, '')")
        return f"xxh3(CAST({' || '.join(parts)} AS BLOB))"

    def checksum_of(self, row: dict[str, Value]) -> bytes:
        """Compute in Python what `checksum_sql` does."""
        parts = [_encode(row[column]) for column in self.summed]
        return xxhash.xxh3_64_digest(b"".join([self.name.encode(), *parts]))

    def derived_sql(self, row: str) -> str:
        return " || ' ' || ".join(f'quote({row}."{column}")' for column in self.derived) or "NULL"

    def derived_of(self, row: dict[str, Value]) -> str:
        """Compute in Python what `derived_sql` does, for the numbers and words that it is for."""
        return " ".join(repr(row[column]) for column in self.derived)

    def entry_sql(self, row: str) -> str:
        """Give the values of the row's entry in `checksums`."""
        parts = (self.key_sql(row), self.checksum_sql(row), self.derived_sql(row))
        return f"'{self.name}', {', '.join(parts)}"

    def own_entry_sql(self, row: str) -> str:
        """Give the condition that finds the row's entry in `checksums`."""
        return f"checksums.source = '{self.name}' AND checksums.key = {self.key_sql(row)}"

    def match_sql(self, row: str) -> str:
        """Give 1 if the row matches its checksum, and otherwise NULL."""
        return (
            f"(SELECT 1 FROM main.checksums WHERE {self.own_entry_sql(row)} "
            f"AND checksums.checksum = {self.checksum_sql(row)} "
            f"AND checksums.derived IS {self.derived_sql(row)})"
        )


SCHEMA = Table(
    "sqlite_master", dict.fromkeys(("type", "name", "tbl_name", "sql"), "TEXT"), ("type", "name")
)
COUNTERS = Table("sqlite_sequence", {"name": "TEXT", "seq": "INTEGER"}, ("name",))
"""These two are SQLite's own. They can have no triggers, so a commit calls `seal` for them."""

_UPSERT = (
    "ON CONFLICT DO UPDATE SET checksum = excluded.checksum, derived = excluded.derived "
    "WHERE (checksum, derived) IS NOT (excluded.checksum, excluded.derived)"
)


def add_functions(connection: sqlite3.Connection) -> None:
    """Add the SQL functions. All are written in C, since SQLite would swallow a Ctrl-C."""
    connection.create_function("xxh3", 1, xxhash.xxh3_64_digest, deterministic=True)
    connection.create_function("content_hash", 1, xxhash.xxh3_128_hexdigest, deterministic=True)
    connection.create_function("float_bytes", 1, _FLOAT.pack, deterministic=True)


def describe_tables(connection: sqlite3.Connection) -> dict[str, Table]:
    """Describe every ordinary table. A table's key is its primary key, or else a unique one."""
    rows = connection.execute(
        "SELECT t.name, t.sql, c.name, c.type, c.pk FROM sqlite_master t, "
        "pragma_table_info(t.name) c WHERE t.type = 'table' AND t.rootpage ORDER BY t.name, c.cid"
    )
    found = {}
    for (name, sql), group in groupby(rows, lambda row: row[:2]):
        columns = [row[2:] for row in group]
        key = [column for column, _, pk in sorted(columns, key=lambda c: c[2]) if pk]
        found[name] = Table(
            name,
            {column: kind for column, kind, _ in columns},
            tuple(key or _unique_columns(connection, name)),
            has_rowid=not sql.upper().endswith("WITHOUT ROWID"),
        )
    return found


def checked_tables(connection: sqlite3.Connection) -> dict[str, Table]:
    """Describe the tables whose rows have checksums."""
    tables = describe_tables(connection)
    return {name: table for name, table in tables.items() if not name.startswith(UNCHECKED)}


def rows_sql(table: Table) -> str:
    """Give the FROM and WHERE of a table's rows. ANALYZE's tables are no part of the schema."""
    where = "name NOT GLOB 'sqlite_stat*'" if table is SCHEMA else "true"
    return f"FROM main.{table.name} WHERE {where}"


def upsert_sql(table: Table, row: str) -> str:
    """Give the statement by which a trigger writes a row's checksum."""
    return f"INSERT INTO checksums VALUES ({table.entry_sql(row)}) {_UPSERT}"


def seal(connection: sqlite3.Connection, table: Table) -> None:
    """Make a table's checksums match its rows as they are now."""
    name, rows = table.name, rows_sql(table)
    connection.execute(
        f"DELETE FROM checksums WHERE source = '{name}' "
        f"AND key NOT IN (SELECT {table.key_sql(name)} {rows})"
    )
    connection.execute(
        f"INSERT INTO checksums SELECT {table.entry_sql(name)} {rows} {table.order_sql()} {_UPSERT}"
    )


def seal_catalog(connection: sqlite3.Connection) -> None:
    """Write every checksum afresh, and a second copy of the format's number."""
    connection.execute("DELETE FROM checksums")
    for table in (*checked_tables(connection).values(), SCHEMA, COUNTERS):
        seal(connection, table)
    connection.execute(
        "INSERT INTO checksums SELECT 'format', user_version, x'', NULL FROM pragma_user_version"
    )


def sealed_format(connection: sqlite3.Connection) -> object:
    """Return the second copy of the format's number, or None if there is none."""
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'checksums'").fetchall():
        return None
    rows = connection.execute("SELECT key FROM checksums WHERE source = 'format'").fetchall()
    return rows[0][0] if rows else None


def text(data: bytes) -> str | RawText:
    """Decode a text value if it is UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return RawText(data)


def as_bytes(value: Value) -> bytes:
    """Do what `CAST(value AS BLOB)` does."""
    return bytes(value) if isinstance(value, bytes) else str(value).encode()


def key_label(key: Value) -> str:
    """Write a row's key for a message."""
    data = as_bytes(key)
    label = data.decode(errors="replace").replace(KEY_SEPARATOR, ", ")
    return label[:200] if label.isprintable() and "\ufffd" not in label else data[:32].hex()


def _unique_columns(connection: sqlite3.Connection, table: str) -> Sequence[str]:
    rows = connection.execute(
        "SELECT name FROM pragma_index_info("
        "(SELECT min(name) FROM pragma_index_list(?) WHERE origin = 'u')) ORDER BY seqno",
        (table,),
    )
    return [name for (name,) in rows]


def _encode(value: Value) -> bytes:
    match value:
        case str():
            return b"text" + value.encode()
        case int():
            return b"integer%d" % value
        case float():
            return b"real" + _FLOAT.pack(value + 0.0)
        case RawText():
            return b"text" + value
        case bytes():
            return b"blob" + value
    return b"null"
