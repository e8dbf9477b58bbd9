"""Read what is left of a damaged catalog, even if SQLite refuses its header or its schema.

Another process does the plain reads and writes of the store's own file, because closing it in this
one would release SQLite's locks.
"""

import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from manifold.storage.catalog import checksums
from manifold.storage.catalog.checksums import SCHEMA, Table, Value
from manifold.storage.catalog.inspection import READ_ERRORS, is_outage

Fields = dict[str, Value]
"""A row's values, by column."""

# Offsets are those of https://www.sqlite.org/fileformat.html#the_database_header.
_CONSTANT_FIELDS = ((0, 24), (44, 60), (64, 92))
_PAGE_COUNT_AND_FREE_LIST = slice(28, 40)
_HEADER_BYTES = 100
_LEAF_PAGE = b"\x0d"

# The log goes first, since a checkpoint meanwhile only moves its pages into the file.
_COPY_SCRIPT = """
import contextlib, shutil, sys
with contextlib.suppress(FileNotFoundError):
    shutil.copyfile(sys.argv[1] + "-wal", sys.argv[2] + "-wal")
shutil.copyfile(sys.argv[1], sys.argv[2])
"""

_HEADER_SCRIPT = f"""
import sys
with open(sys.argv[1], "rb") as sound, open(sys.argv[2], "r+b") as damaged:
    header = sound.read({_HEADER_BYTES})
    for start, end in {_CONSTANT_FIELDS}:
        damaged.seek(start)
        damaged.write(header[start:end])
"""


def copy_files(catalog: Path, copy: Path) -> None:
    """Copy a catalog and its log, byte for byte. The caller must hold the write lock."""
    _run(_COPY_SCRIPT, catalog, copy)


def mend_header(sound: Path, damaged: Path) -> None:
    """Give a catalog those fields of the header that are the same in every catalog."""
    _run(_HEADER_SCRIPT, sound, damaged)


class Salvage:
    """A copy of a damaged catalog, which is given the header and the schema of a sound one.

    Attributes:
        format: The format that its header claims.
        unreadable: The tables of which some part could not be read so far.
        has_unknown_tables: Whether it has tables that the sound one lacks.
    """

    def __init__(self, copy: Path, sound: Path) -> None:
        self._path = copy
        self.unreadable: set[str] = set()
        with closing(sqlite3.connect(sound)) as reference:
            sql = "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND rootpage"
            schema: dict[str, str] = dict(reference.execute(sql))
        mend_header(sound, copy)
        with copy.open("r+b") as file:  # Without a count of pages, SQLite goes by the file's size.
            file.seek(_PAGE_COUNT_AND_FREE_LIST.start)
            file.write(bytes(4))
        with closing(self._connect()) as self._connection:
            ((self.format,),) = self._connection.execute("PRAGMA user_version").fetchall()
            roots = self._find_roots(schema)
        self._blank_schema()
        with closing(self._connect()) as connection:
            connection.executemany(
                "INSERT INTO sqlite_master VALUES ('table', ?, ?, ?, ?)",
                [(name, name, root, schema[name]) for name, root in roots.items()],
            )
        self._connection = self._connect()

    def rows(self, table: Table) -> Iterator[tuple[int, Fields]]:
        """Yield each readable row with a number that gives its order, from both ends if need be."""
        yield from zip(count(), self._scan(table, "ASC"))
        if table.name in self.unreadable:
            yield from zip(count(2**48, -1), self._scan(table, "DESC"))

    def has_whole_tree(self, table: str) -> bool:
        """Return whether a table that has no indexes passes SQLite's check."""
        with suppress(*READ_ERRORS):
            return self._connection.execute(f"PRAGMA quick_check({table})").fetchall() == [("ok",)]
        return False

    def close(self) -> None:
        self._connection.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, isolation_level=None)
        connection.text_factory = checksums.text
        connection.execute("PRAGMA writable_schema = ON")  # It also forgives a malformed one.
        return connection

    def _find_roots(self, schema: dict[str, str]) -> dict[str, int]:
        """Find each table's first page, by its name or else by its SQL."""
        names = {sql: name for name, sql in schema.items()}
        listing = Table(SCHEMA.name, SCHEMA.types | {"rootpage": "INTEGER"}, SCHEMA.key)
        roots, self.has_unknown_tables = {}, False
        for _, row in self.rows(listing):
            name, root = names.get(str(row["sql"]), str(row["name"])), row["rootpage"]
            if name in schema and isinstance(root, int) and root > 1:
                roots[name] = root
            elif row["type"] == "table" and root and not name.startswith(checksums.UNCHECKED):
                self.has_unknown_tables = True
        return roots

    def _blank_schema(self) -> None:
        """Empty the first page. With no free list, what is written next can overwrite nothing."""
        with self._path.open("r+b") as file:
            header = bytearray(file.read(_HEADER_BYTES))
            header[_PAGE_COUNT_AND_FREE_LIST] = bytes(12)
            page_size = header[16:18]
            file.seek(0)
            file.write(header + _LEAF_PAGE + bytes(4) + page_size + bytes(1))

    def _scan(self, table: Table, direction: str) -> Iterator[Fields]:
        columns = ", ".join(f'"{column}"' for column in table.types)
        sql = f"SELECT {columns} FROM {table.name} NOT INDEXED {table.order_sql(direction)}"
        done = 0
        try:
            for row in self._connection.execute(sql):
                done += 1
                yield dict(zip(table.types, row, strict=True))
        except READ_ERRORS as error:
            if is_outage(error):
                raise
            self.unreadable.add(table.name)
            with suppress(*READ_ERRORS):  # Python reads ahead, and so drops the last good row.
                for row in self._connection.execute(f"{sql} LIMIT 1 OFFSET {done}"):
                    yield dict(zip(table.types, row, strict=True))


def _run(script: str, *paths: Path) -> None:
    command = [sys.executable, "-I", "-S", "-c", script, *map(str, paths)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(done.stderr.strip().rpartition("\n")[2])
