"""Entries of alias files, and which States the user has named by hand."""

from manifold.schemas import names
from manifold.storage.catalog.database import Database


class Aliases:
    def __init__(self, db: Database) -> None:
        self._db = db

    def is_applied(self, name: str, deposit: str) -> bool:
        sql = "SELECT NOT waiting FROM aliases WHERE name_key = ? AND deposit = ?"
        return bool(self._db.value(sql, names.name_key(name), deposit))

    def put(self, name: str, deposit: str, *, waiting: bool) -> None:
        key = names.name_key(name)
        # A name that never found its deposit follows the newest alias file.
        sql = "DELETE FROM aliases WHERE name_key = ? AND waiting AND deposit != ?"
        self._db.run(sql, key, deposit)
        self._db.run(
            "INSERT OR REPLACE INTO aliases VALUES (?, ?, ?, ?)", key, deposit, name, waiting
        )

    def waiting(self) -> list[tuple[str, str]]:
        """(name, deposit), oldest first."""
        return self._db.all("SELECT name, deposit FROM aliases WHERE waiting ORDER BY rowid")

    def mark_renamed(self, state_id: str) -> None:
        self._db.run("INSERT OR IGNORE INTO renamed VALUES (?)", state_id)

    def was_renamed(self, state_id: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM renamed WHERE state = ?", state_id))
