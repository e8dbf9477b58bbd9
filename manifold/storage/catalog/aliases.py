"""Catalog tables for the entries of alias files, and for the States that the user renamed."""

from manifold.schemas import names
from manifold.storage.catalog.database import Database


class Aliases:
    """Names that an alias file or an exchange gave to deposits. Each is applied only once."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def is_applied(self, name: str, deposit: str) -> bool:
        """Return whether this name has already been applied to this deposit."""
        sql = "SELECT NOT waiting FROM aliases WHERE name_key = ? AND deposit = ?"
        return bool(self._db.value(sql, names.name_key(name), deposit))

    def put(self, name: str, deposit: str, *, waiting: bool) -> None:
        """Record an entry. It is `waiting` until its deposit arrives."""
        key = names.name_key(name)
        # A name that never found its deposit follows the newest alias file.
        sql = "DELETE FROM aliases WHERE name_key = ? AND waiting AND deposit != ?"
        self._db.run(sql, key, deposit)
        self._db.run(
            "INSERT OR REPLACE INTO aliases VALUES (?, ?, ?, ?)", key, deposit, name, waiting
        )

    def waiting(self) -> list[tuple[str, str]]:
        """Return (name, deposit) for each waiting entry, oldest first."""
        return self._db.all("SELECT name, deposit FROM aliases WHERE waiting ORDER BY rowid")

    def mark_renamed(self, state_id: str) -> None:
        """Record that the user set or cleared a State's name, so alias files leave it alone."""
        self._db.run("INSERT OR IGNORE INTO renamed VALUES (?)", state_id)

    def was_renamed(self, state_id: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM renamed WHERE state = ?", state_id))
