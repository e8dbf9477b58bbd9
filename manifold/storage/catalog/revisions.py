"""The store's revisions: which moments of its history have been backed up, and where.

A push gives the store's content a random name, its revision, and triggers delete that name at the
next change. Equal revisions therefore mean equal content, even between copies of a folder, which a
counter could not promise. A migration keeps the revision, since it changes only the format.
"""

import json
import secrets
from typing import NamedTuple

from manifold.schemas.backup import Snapshot
from manifold.storage.catalog.database import Database

_TRIGGER_PREFIX = "watch_"
IS_REVISION_TRIGGER = f"type = 'trigger' AND name GLOB '{_TRIGGER_PREFIX}*'"
"""A condition on `sqlite_master`."""

# How the names begin of tables that can be made again, or are about the backup itself. Any other
# table holds the user's work. A migration that adds a table of the first kind names it `derived_*`.
_UNWATCHED = (
    *("propositions", "pending_turns", "indexed_turns", "turn_terms", "text_index", "spaces"),
    *("checksums", "derived_", "revision", "past_revisions", "remotes", "partial_pull", "sqlite_"),
)


class Extent(NamedTuple):
    """How much a catalog holds. Keys only grow, so whatever lies past the last ones is newer."""

    states: int
    turns: int
    last_seq: int
    last_turn: int


class Remote(NamedTuple):
    """A backup that the store has used, and the last snapshot that the two had in common."""

    url: str
    endpoint_url: str | None
    snapshot: Snapshot | None = None
    """None while the first push is unfinished."""
    revision: str | None = None
    last_seq: int = 0
    last_turn: int = 0

    def without_snapshot(self) -> "Remote":
        return Remote(self.url, self.endpoint_url)


class PartialPull(NamedTuple):
    """A pull that left out the States whose tensors the backup had lost."""

    url: str
    source_revision: str
    """The snapshot's."""
    revision: str
    """The store's own, just after the pull."""
    lost: list[str]


class Revisions:
    """The tables that record revisions and backups, and the triggers on the others."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def current(self) -> str | None:
        """Return the revision, or None if the store has changed since its last push or pull."""
        return self._db.value("SELECT name FROM revision")  # type: ignore[no-any-return]

    def descends_from(self, revision: str | None) -> bool:
        """Return whether the store has had this revision, or has inherited it by a pull."""
        return bool(self._db.value("SELECT 1 FROM past_revisions WHERE name = ?", revision))

    def is_blank(self) -> bool:
        """Return whether nothing was ever stored."""
        tables = ["sqlite_sequence", *self._watched_tables()]
        return not any(self._db.all(f"SELECT 1 FROM {table} LIMIT 1") for table in tables)

    def ensure_revision(self) -> str:
        """Return the revision, after making one if there is none. Call it inside a write."""
        if (name := self.current()) is None:
            self.create_triggers()
            self._db.run("INSERT INTO revision VALUES (?)", name := secrets.token_hex(16))
            self._db.run("INSERT INTO past_revisions VALUES (?)", name)
        return name

    def create_triggers(self) -> None:
        """Have any change to the user's work delete the revision.

        The first push calls this, so that a store without a backup does not pay for the triggers.
        """
        for table in self._watched_tables():
            for name, (event, condition) in self._triggers_for(table).items():
                self._db.run(
                    f"CREATE TRIGGER IF NOT EXISTS {_TRIGGER_PREFIX}{table}_{name} {event} "
                    f"ON {table} WHEN EXISTS (SELECT 1 FROM revision) AND {condition} "
                    "BEGIN DELETE FROM revision; END"
                )

    def drop_triggers(self) -> bool:
        """Drop the revision triggers, and return whether there were any."""
        names = self._db.column(f"SELECT name FROM sqlite_master WHERE {IS_REVISION_TRIGGER}")
        for name in names:  # Quoted, because a pulled catalog may call them anything.
            self._db.run('DROP TRIGGER "{}"'.format(name.replace('"', '""')))
        return bool(names)

    def extent(self) -> Extent:
        """Count the States and turns, and find the last key that each has used."""
        last = "(SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = ?)"
        sql = f"SELECT (SELECT count(*) FROM states), (SELECT count(*) FROM turns), {last}, {last}"
        return Extent(*self._db.all(sql, "states", "turns")[0])

    def added_since(self, last_seq: int, last_turn: int) -> tuple[int, int]:
        """Count the States and the turns that lie past these keys."""
        return (
            self._db.value("SELECT count(*) FROM states WHERE seq > ?", last_seq),
            self._db.value("SELECT count(*) FROM turns WHERE key > ?", last_turn),
        )

    def has_states(self, model: int, first_seq: int, last_seq: int) -> bool:
        """Return whether the model has any State in this range of seqs."""
        sql = (
            "SELECT 1 FROM states CROSS JOIN spaces ON key = space "
            "WHERE seq BETWEEN ? AND ? AND model = ? LIMIT 1"
        )
        return bool(self._db.value(sql, first_seq, last_seq, model))

    def partial_pull(self) -> PartialPull | None:
        """Return the partial pull that the store's history begins with, if it does."""
        rows = self._db.all("SELECT url, source_revision, revision, lost FROM partial_pull")
        return next((PartialPull(u, s, r, json.loads(lost)) for u, s, r, lost in rows), None)

    def begin_partial_history(self, url: str, source_revision: str, lost: list[str]) -> None:
        """Forget every revision, and start a new history. Call it inside a write.

        The store then descends from none of the backup's snapshots, so it can never push there.
        """
        for table in ("revision", "past_revisions", "partial_pull"):
            self._db.run(f"DELETE FROM {table}")
        row = url, source_revision, self.ensure_revision(), json.dumps(lost)
        self._db.run(
            "INSERT INTO partial_pull (url, source_revision, revision, lost) VALUES (?, ?, ?, ?)",
            *row,
        )

    def remotes(self) -> list[Remote]:
        """List every backup that may hold some of this store, the last one used first."""
        return [
            Remote(url, endpoint, snapshot and Snapshot.model_validate_json(snapshot), *rest)
            for url, endpoint, snapshot, *rest in self._db.all(
                "SELECT url, endpoint_url, snapshot, revision, last_seq, last_turn FROM remotes "
                "ORDER BY rowid DESC"
            )
        ]

    def save_remote(self, remote: Remote) -> None:
        """Record a backup as the last one used. Call it inside a write."""
        row = remote._asdict() | {"snapshot": remote.snapshot and remote.snapshot.model_dump_json()}
        self._db.run("INSERT OR REPLACE INTO remotes VALUES (?, ?, ?, ?, ?, ?)", *row.values())

    def _watched_tables(self) -> list[str]:
        tables = self._db.column("SELECT name FROM sqlite_master WHERE type = 'table'")
        return [table for table in tables if not table.startswith(_UNWATCHED)]

    def _triggers_for(self, table: str) -> dict[str, tuple[str, str]]:
        """Give each trigger's event and condition. A repeated ingest rewrites rows unchanged."""
        columns = self._db.column(
            "SELECT name FROM pragma_table_info(?) WHERE name != 'table_version'", table
        )
        same = " AND ".join(f'old."{column}" IS new."{column}"' for column in columns)
        triggers = {
            "insert": ("AFTER INSERT", "true"),
            "update": ("AFTER UPDATE", f"NOT ({same})"),
            "delete": ("AFTER DELETE", "true"),
        }
        if table == "aliases":
            triggers["insert"] = (
                "BEFORE INSERT",
                f"NOT EXISTS (SELECT 1 FROM aliases old WHERE {same})",
            )
        if table == "imported_turns":  # A second import leaves the row, and changes propositions.
            triggers["insert"] = ("BEFORE INSERT", "true")
        return triggers
