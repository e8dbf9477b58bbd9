"""Build a new catalog from the sound rows of a damaged one, and from rows that fill its gaps.

The damaged catalog's checksums say which rows belong. Since the new one is written from nothing,
its header, schema, trees and indexes are right whatever became of the old ones.
"""

import json
import re
import secrets
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import xxhash

from manifold.errors import Damaged
from manifold.schemas import hashing
from manifold.storage import layout, watermarks
from manifold.storage.catalog import checksums, inspection, salvage
from manifold.storage.catalog.checksums import (
    COUNTERS,
    KEY_SEPARATOR,
    RawText,
    Table,
    Value,
    key_label,
)
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.revisions import Remote, Revisions
from manifold.storage.catalog.salvage import Fields, Salvage
from manifold.storage.migrations import steps

_REPLACEABLE = ("indexed_turns", "pending_turns", "text_index", "revision", "remotes")
"""Tables whose rows are made again, by the next text search or push, if they cannot be restored."""
_INDISPENSABLE = ("models", "spaces")
"""Tables of which a missing row is never given up, since all of its States would go with it."""
_PYTHON_TYPES = {"INTEGER": int, "REAL": float, "TEXT": str, "BLOB": bytes}

_REQUEUE_TURNS = """
DELETE FROM indexed_turns WHERE turn NOT IN (SELECT id FROM turn_terms_content);
INSERT OR IGNORE INTO pending_turns
    SELECT key FROM turns WHERE key NOT IN (SELECT turn FROM indexed_turns);
INSERT INTO text_index SELECT '', 0 WHERE NOT EXISTS (SELECT 1 FROM text_index)
"""

_DROP_ORPHANS = """
DELETE FROM states WHERE seq NOT IN (SELECT seq FROM details);
DELETE FROM details WHERE seq NOT IN (SELECT seq FROM states);
DELETE FROM texts WHERE seq NOT IN (SELECT seq FROM states);
DELETE FROM annotations WHERE seq NOT IN (SELECT seq FROM states);
DELETE FROM turn_terms WHERE rowid NOT IN (SELECT key FROM turns);
DELETE FROM pending_turns WHERE turn NOT IN (SELECT key FROM turns);
INSERT OR IGNORE INTO pending_turns SELECT key FROM turns WHERE key IN temp.accepted_turns;
DELETE FROM revision;
UPDATE models SET table_version = -1
"""


class Gap(NamedTuple):
    """A checksum that no row matches. Its fields are those of the table `checksums`."""

    source: str
    key: Value
    checksum: bytes
    derived: Value


class Doubt(NamedTuple):
    """A row that matches no checksum, and a number that gives its place in its table."""

    table: Table
    position: int | None
    fields: Fields


@contextmanager
def rebuilding(root: Path, folder: Path) -> Iterator["Rebuild"]:
    """Begin to rebuild a store's catalog in an empty folder. The caller must hold the write lock.

    Raises Damaged if too little can be read to tell what is missing.
    """
    draft, copy = folder / layout.CATALOG, folder / "damaged.sqlite"
    steps.create_catalog(draft, steps.current_format())
    salvage.copy_files(root / layout.CATALOG, copy)
    try:
        with (
            closing(Salvage(copy, draft)) as source,
            closing(sqlite3.connect(draft, isolation_level=None)) as connection,
        ):
            yield Rebuild(root, draft, connection, source)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if inspection.is_outage(error):
            raise OSError(str(error)) from error
        raise _beyond_repair() from error


class Rebuild:
    """A new catalog in the making. Offer it rows, and then `settle` and `install` it.

    Attributes:
        path: The new catalog.
        tables: The tables whose rows have checksums.
        gaps: The rows that it still lacks, by their checksums.
        doubts: The old catalog's rows that it has not taken.
        lost_checksums: Whether some of the old checksums could not be read.
        stale_states: After `settle`, the ids of the States whose ancestry must be computed again.
        notes: What was given up.
    """

    def __init__(
        self, root: Path, path: Path, connection: sqlite3.Connection, source: Salvage
    ) -> None:
        self.path = path
        self.gaps: dict[bytes, Gap] = {}
        self.doubts: list[Doubt] = []
        self.stale_states: list[str] = []
        self.notes: list[str] = []
        self.accepted: set[tuple[str, str]] = set()
        self._root = root
        self._db = connection
        self._source = source
        self._counters: dict[Value, Value] = {}
        self._stale_spaces: list[int] = []
        self._restored: Counter[str] = Counter()
        self._leaves_data_behind = source.has_unknown_tables
        checksums.add_functions(connection)
        connection.text_factory = checksums.text
        self._all_tables = checksums.describe_tables(connection)
        self.tables = checksums.checked_tables(connection) | {COUNTERS.name: COUNTERS}
        self._schema: dict[str, str] = dict(self._db.execute("SELECT name, sql FROM sqlite_master"))
        sql = "SELECT name FROM sqlite_master WHERE type = 'trigger'"
        self._triggers = [name for (name,) in connection.execute(sql)]
        connection.execute("BEGIN")
        for name in self._triggers:
            connection.execute(f"DROP TRIGGER {name}")
        self._copy_sound_rows()

    def gap_for(self, table: Table, fields: Fields) -> Gap | None:
        """Return the gap that a row would fill."""
        gap = self.gaps.get(table.checksum_of(fields))
        return gap if gap and _has_its_content(table, fields) else None

    def offer(self, table: Table, fields: Fields, doubt: Doubt | None = None) -> Gap | None:
        """Take a row if it fills a gap, and return that gap. It replaces `doubt`."""
        if gap := self.gap_for(table, fields):
            del self.gaps[gap.checksum]
            self._insert(table, doubt.position if doubt else None, fields, gap.derived)
            if doubt in self.doubts:
                self.doubts.remove(doubt)
            else:
                self._restored[table.name] += 1
        return gap

    def vouch_for(self, doubt: Doubt) -> None:
        """Take a row whose checksum was damaged, and which is known to be right."""
        self.doubts.remove(doubt)
        self._insert(*doubt, None)

    def remotes(self) -> list[Remote]:
        """List the backups whose addresses are sound, the last one used first."""
        rows = self._db.execute("SELECT url, endpoint_url FROM remotes ORDER BY rowid DESC")
        return [Remote(*row) for row in rows]

    def settle(self, broken_tables: Collection[str | None], *, accept: bool) -> None:
        """Stop taking rows, compute what can be derived, and write the checksums.

        The new catalog can be opened after this, and lacks only the rows that stay damaged.

        Args:
            broken_tables: Those whose trees were broken, and so may have given rubbish for rows.
            accept: Take the doubtful rows as they are, and give up the missing ones.
        """
        self._drop_impostors(broken_tables)
        stale_turns = self._drop_replaceable()
        self._copy_terms(stale_turns)
        if accept and (self.gaps or self.doubts):
            self._accept_damage()
        self._run(_REQUEUE_TURNS)
        self._recount()
        for name in self._triggers:
            self._db.execute(self._schema[name])
        checksums.seal_catalog(self._db)
        self._db.execute("COMMIT")

    def install(self, target: Database) -> None:
        """Carry over the damage that remains, for a later repair, and replace the old catalog."""
        self._db.execute("BEGIN")
        for doubt in self.doubts:
            self._leaves_data_behind |= not self._insert_verbatim(*doubt)
        checksums.seal(self._db, self.tables["pending_turns"])  # A trigger may have added to it.
        checksums.seal(self._db, COUNTERS)
        self._db.executemany(
            "INSERT OR IGNORE INTO checksums VALUES (?, ?, ?, ?)", self.gaps.values()
        )
        self._db.execute("COMMIT")
        self._db.close()
        if self._leaves_data_behind or (self.gaps and self._source.unreadable):
            layout.make_folder(
                kept := self._root / layout.DAMAGED / f"catalog-{secrets.token_hex(4)}"
            )
            salvage.copy_files(target.path, kept / layout.CATALOG)
        with closing(Database(self.path)) as new:
            with new.transaction(write=True):
                if new.value("SELECT count(*) FROM revision"):
                    Revisions(new).create_triggers()
            new.close()
            salvage.mend_header(self.path, target.path)
            target.replace_with(new)
        target.close()  # A connection remembers the header that it first saw.

    def _copy_sound_rows(self) -> None:
        db, source = self._db, self._source
        db.execute("CREATE TEMP TABLE wanted (source, key, checksum PRIMARY KEY, derived, found)")
        formats = {source.format}
        for _, entry in source.rows(self._all_tables["checksums"]):
            if entry["source"] == "format":
                formats.add(entry["key"])
            elif len(checksum := checksums.as_bytes(entry["checksum"])) == 8:
                values = (entry | {"checksum": checksum}).values()
                db.execute("INSERT OR IGNORE INTO wanted VALUES (?, ?, ?, ?, false)", [*values])
        for table in self.tables.values():
            db.execute(f"DELETE FROM {table.name}")
        claim = "UPDATE wanted SET found = found + 1 WHERE checksum = ? RETURNING found, derived"
        for table in self.tables.values():
            for position, fields in source.rows(table):
                checksum = table.checksum_of(fields) if _has_its_content(table, fields) else b""
                match db.execute(claim, (checksum,)).fetchall():
                    case [(1, derived)]:
                        self._insert(table, position, fields, derived)
                    case []:
                        self.doubts.append(Doubt(table, position, fields))
        sql = f"SELECT {', '.join(Gap._fields)} FROM wanted WHERE NOT found AND source IN {EACH}"
        self.gaps = {row[2]: Gap(*row) for row in db.execute(sql, (each(self.tables),))}
        self.lost_checksums = not source.has_whole_tree("checksums")
        lost_rows = source.unreadable & self.tables.keys()
        if steps.current_format() not in formats or (self.lost_checksums and lost_rows):
            raise _beyond_repair()

    def _insert(self, table: Table, position: int | None, fields: Fields, derived: Value) -> None:
        """Insert a sound row. Unless its derived columns equal their copy, it gets the defaults."""
        if table is COUNTERS:
            self._counters[fields["name"]] = fields["seq"]
            return
        if table.derived and derived != table.derived_of(fields):
            fields = {name: value for name, value in fields.items() if name not in table.derived}
            if table.name == "states":
                self.stale_states.append(str(fields["id"]))
            elif table.name == "spaces":
                self._stale_spaces.append(int(str(fields["key"])))
        if not self._insert_verbatim(table, position, fields):
            self._leaves_data_behind = True
            key = key_label(table.key_of(fields))
            self.notes.append(
                f"Row {key} of {table.name} was given up, as it clashes with another."
            )

    def _insert_verbatim(self, table: Table, position: int | None, fields: Fields) -> bool:
        """Insert a row as it is, and return whether the table's constraints allowed it."""
        if table.has_rowid and not table.is_keyed_by_rowid:
            fields = fields | {"rowid": position}
        columns = ", ".join(f'"{column}"' for column in fields)
        marks = ("CAST(? AS TEXT)" if isinstance(v, RawText) else "?" for v in fields.values())
        sql = f"INSERT OR IGNORE INTO {table.name} ({columns}) VALUES ({', '.join(marks)})"
        return self._db.execute(sql, [*fields.values()]).rowcount > 0

    def _drop_impostors(self, broken_tables: Collection[str | None]) -> None:
        """Forget the doubtful rows of each table that is whole again without them."""
        if self.lost_checksums:
            return
        whole = {*broken_tables, *self._restored} - {gap.source for gap in self.gaps.values()}
        dropped = Counter(doubt.table.name for doubt in self.doubts if doubt.table.name in whole)
        self._leaves_data_behind |= not dropped <= self._restored
        self.doubts = [doubt for doubt in self.doubts if doubt.table.name not in whole]

    def _drop_replaceable(self) -> set[Value]:
        """Forget the damage that needs no restoring, and return the turns to index again."""
        extracted = "SELECT 1 WHERE ? NOT IN (SELECT turn FROM imported_turns)"
        turns: set[Value] = set()

        def is_replaceable(table: str, key: Value) -> bool:
            turn = str(key).partition(KEY_SEPARATOR)[0]
            if table in ("propositions", "pending_turns") and turn.isdecimal():
                turns.add(number := min(int(turn), 2**62))
                if self._db.execute(extracted, (number,)).fetchall():
                    return True
            if table == "remotes":
                self.notes.append("A backup's address was lost. Give its URL to the next push.")
            return table in (*_REPLACEABLE, COUNTERS.name) or table.startswith("derived_")

        self.gaps = {c: gap for c, gap in self.gaps.items() if not is_replaceable(*gap[:2])}
        self.doubts = [
            doubt
            for doubt in self.doubts
            if not is_replaceable(doubt.table.name, doubt.table.key_of(doubt.fields))
        ]
        return turns

    def _copy_terms(self, stale_turns: set[Value]) -> None:
        """Fill the full-text index with the terms that match their checksums."""
        for _, row in self._source.rows(self._all_tables["turn_terms_content"]):
            if isinstance(terms := row["c0"], str) and row["id"] not in stale_turns:
                self._db.execute(
                    "INSERT OR REPLACE INTO turn_terms (rowid, terms) "
                    "SELECT turn, ? FROM indexed_turns WHERE turn = ? AND terms_checksum = ?",
                    (terms, row["id"], xxhash.xxh3_64_digest(terms.encode())),
                )

    def _accept_damage(self) -> None:
        """Take each doubtful row that is well formed, and give up the other damaged rows."""
        self._db.execute("CREATE TEMP TABLE accepted_turns (turn)")
        kept = set()
        for doubt in [doubt for doubt in self.doubts if self._is_well_formed(doubt)]:
            table, key = doubt.table.name, doubt.table.key_of(doubt.fields)
            self.vouch_for(doubt)
            kept.add((table, key))
            self.notes.append(f"Row {key_label(key)} of {table} was accepted as it is.")
            if table == "turns":
                self._db.execute("INSERT INTO accepted_turns VALUES (?)", (key,))
        given_up = [(doubt.table.name, doubt.table.key_of(doubt.fields)) for doubt in self.doubts]
        given_up += [gap[:2] for gap in self.gaps.values() if gap[:2] not in kept]
        if any(table in _INDISPENSABLE for table, _ in given_up):
            raise _beyond_repair()
        self.notes += [f"Row {key_label(key)} of {table} was given up." for table, key in given_up]
        self.accepted = {(table, key_label(key)) for table, key in (*kept, *given_up)}
        self._leaves_data_behind |= bool(self.doubts or self._source.unreadable)
        self.gaps, self.doubts = {}, []
        self._run(_DROP_ORPHANS)
        self.stale_states = [state for (state,) in self._db.execute("SELECT id FROM states")]
        self._stale_spaces = [key for (key,) in self._db.execute("SELECT key FROM spaces")]

    def _is_well_formed(self, doubt: Doubt) -> bool:
        """Return whether each value has its column's type, and is JSON where the schema says so."""
        table, fields = doubt.table, doubt.fields
        for column in table.summed:
            if (value := fields[column]) is None:
                continue
            if type(value) is not _PYTHON_TYPES.get(table.types[column], type(value)):
                return False
            if re.search(rf"(?m)^\s*{column}\s.*-- JSON", self._schema[table.name]):
                try:
                    json.loads(str(value))
                except ValueError:
                    return False
        return _has_its_content(table, fields)

    def _recount(self) -> None:
        """Set the counters, so that no key is used twice and no cache outlives the repair."""
        db = self._db
        in_space = "FROM states WHERE space = spaces.key"
        db.execute(
            f"UPDATE spaces SET size = (SELECT count(*) {in_space}), "
            f"last_seq = (SELECT ifnull(max(seq), 0) {in_space}) WHERE key IN {EACH}",
            (each(self._stale_spaces),),
        )
        # A cache starts afresh when these go back, and none has seen a random value.
        back = secrets.randbits(40) + 2**40
        db.execute("UPDATE spaces SET removals = removals - ?, renames = renames - ?", (back, back))
        db.execute("UPDATE text_index SET deletions = deletions - ?", (back,))

        ((last_turn,),) = db.execute("SELECT max(last_turn) FROM remotes").fetchall()
        known = {"states": watermarks.highest(self._root), "turns": last_turn} | self._counters
        for name, seq in known.items():
            sql = "UPDATE sqlite_sequence SET seq = max(seq, ?) WHERE name = ?"
            if seq and not db.execute(sql, (seq, name)).rowcount:
                db.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", (name, seq))

    def _run(self, script: str) -> None:
        for statement in script.split(";"):
            self._db.execute(statement)


def matching_rows(backup: Path, rebuild: Rebuild) -> Iterator[tuple[Table, Fields]]:
    """Yield the rows of a backup's catalog that have the key or checksum of a gap or a doubt."""
    wanted = [gap[:3] for gap in rebuild.gaps.values()]
    wanted += [(d.table.name, d.table.key_of(d.fields), b"") for d in rebuild.doubts]
    with closing(sqlite3.connect(backup)) as db:
        checksums.add_functions(db)
        db.execute("CREATE TEMP TABLE wanted (source, key, checksum)")
        db.executemany("INSERT INTO wanted VALUES (?, ?, ?)", wanted)
        for name in sorted({source for source, _, _ in wanted}):
            table = rebuild.tables[name]
            rows = db.execute(
                f"SELECT * FROM main.{name} WHERE {table.key_sql(name)} IN "
                f"(SELECT key FROM wanted WHERE source = '{name}') "
                f"OR {table.checksum_sql(name)} IN (SELECT checksum FROM wanted)"
            )
            yield from ((table, dict(zip(table.types, row, strict=True))) for row in rows)


def _has_its_content(table: Table, fields: Fields) -> bool:
    if table.name not in checksums.HASHED_COLUMNS:
        return True
    content, digest = (fields[column] for column in checksums.HASHED_COLUMNS[table.name])
    return type(content) is bytes and hashing.content_hash(content) == digest


def _beyond_repair() -> Damaged:
    return Damaged(
        "Too much of the catalog is lost to mend it, and it has been left as it was. Pull your "
        "backup into a new folder."
    )
