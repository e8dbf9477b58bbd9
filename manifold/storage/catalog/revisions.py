"""Which moments of the store's history have been backed up, and where.

A push gives the store's content a random name, its revision, and triggers take the name away at
the next change. Equal revisions therefore mean equal content, even between copies of a folder,
which a counter could not promise.
"""

import secrets
from typing import NamedTuple

from manifold.schemas.backup import Snapshot
from manifold.storage.catalog.database import Database

WATCHER = "watch_"
"""How the names of those triggers begin."""

# What can be made again, or is about the backup itself. Any other table holds the user's work.
_UNWATCHED = (
    *("propositions", "pending_turns", "indexed_turns", "turn_terms", "text_index", "spaces"),
    *("revision", "past_revisions", "remotes", "sqlite_"),
)


class Extent(NamedTuple):
    """How much a catalog holds. Keys only grow, so whatever lies past these two is newer."""

    states: int
    turns: int
    last_seq: int
    last_turn: int


class Remote(NamedTuple):
    url: str
    endpoint_url: str | None
    snapshot: Snapshot | None = None
    """None while the first push is unfinished."""
    revision: str | None = None
    last_seq: int = 0
    last_turn: int = 0

    def emptied(self) -> "Remote":
        return Remote(self.url, self.endpoint_url)


class Revisions:
    def __init__(self, db: Database) -> None:
        self._db = db

    def current(self) -> str | None:
        """None if the store has changed since it was last pushed or pulled."""
        return self._db.value("SELECT name FROM revision")  # type: ignore[no-any-return]

    def descends_from(self, revision: str | None) -> bool:
        return bool(self._db.value("SELECT 1 FROM past_revisions WHERE name = ?", revision))

    def is_blank(self) -> bool:
        """Whether nothing was ever stored."""
        tables = ["sqlite_sequence", *self._watched()]
        return not any(self._db.all(f"SELECT 1 FROM {table} LIMIT 1") for table in tables)

    def seal(self) -> str:
        """Name the present content, inside a write."""
        if (name := self.current()) is None:
            self.watch()
            self._db.run("INSERT INTO revision VALUES (?)", name := secrets.token_hex(16))
            self._db.run("INSERT INTO past_revisions VALUES (?)", name)
        return name

    def watch(self) -> None:
        """Made at the first push, so that a store without a backup does not pay for them."""
        for table in self._watched():
            for name, (event, condition) in self._changes(table).items():
                self._db.run(
                    f"CREATE TRIGGER IF NOT EXISTS {WATCHER}{table}_{name} {event} ON {table} "
                    f"WHEN EXISTS (SELECT 1 FROM revision) AND {condition} "
                    "BEGIN DELETE FROM revision; END"
                )

    def extent(self) -> Extent:
        last = "(SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = ?)"
        sql = f"SELECT (SELECT count(*) FROM states), (SELECT count(*) FROM turns), {last}, {last}"
        return Extent(*self._db.all(sql, "states", "turns")[0])

    def added_since(self, last_seq: int, last_turn: int) -> tuple[int, int]:
        """How many States and turns."""
        return (
            self._db.value("SELECT count(*) FROM states WHERE seq > ?", last_seq),
            self._db.value("SELECT count(*) FROM turns WHERE key > ?", last_turn),
        )

    def remotes(self) -> list[Remote]:
        """Every bucket that may hold some of this store, the last one used first."""
        return [
            Remote(url, endpoint, snapshot and Snapshot.model_validate_json(snapshot), *rest)
            for url, endpoint, snapshot, *rest in self._db.all(
                "SELECT * FROM remotes ORDER BY rowid DESC"
            )
        ]

    def note(self, remote: Remote) -> None:
        row = remote._asdict() | {"snapshot": remote.snapshot and remote.snapshot.model_dump_json()}
        self._db.run("INSERT OR REPLACE INTO remotes VALUES (?, ?, ?, ?, ?, ?)", *row.values())

    def _watched(self) -> list[str]:
        tables = self._db.column("SELECT name FROM sqlite_master WHERE type = 'table'")
        return [table for table in tables if not table.startswith(_UNWATCHED)]

    def _changes(self, table: str) -> dict[str, tuple[str, str]]:
        """Each kind of change, and when it is a real one: a repeated ingest rewrites some rows."""
        columns = self._db.column(
            "SELECT name FROM pragma_table_info(?) WHERE name != 'table_version'", table
        )
        same = " AND ".join(f'old."{column}" IS new."{column}"' for column in columns)
        changes = {
            "insert": ("AFTER INSERT", "true"),
            "update": ("AFTER UPDATE", f"NOT ({same})"),
            "delete": ("AFTER DELETE", "true"),
        }
        if table == "aliases":
            changes["insert"] = (
                "BEFORE INSERT",
                f"NOT EXISTS (SELECT 1 FROM aliases old WHERE {same})",
            )
        if table == "imported_turns":  # A second import leaves the row, and changes propositions.
            changes["insert"] = ("BEFORE INSERT", "true")
        return changes
