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

    def put(self, name: str, deposit: str, *, waiting: bool, scope: str | None = None) -> None:
        """Record an entry, of an exchange's scope. It is `waiting` until its deposit arrives."""
        key = names.name_key(name)
        # A name that never found its deposit follows the newest alias file.
        sql = "DELETE FROM aliases WHERE name_key = ? AND waiting AND deposit != ? AND scope IS ?"
        self._db.run(sql, key, deposit, scope)
        self._db.run(
            "INSERT OR REPLACE INTO aliases VALUES (?, ?, ?, ?, ?)",
            *(key, deposit, name, waiting, scope),
        )

    def waiting(self) -> list[tuple[str, str, str | None]]:
        """Return (name, deposit, scope) for each waiting entry, oldest first."""
        return self._db.all("SELECT name, deposit, scope FROM aliases WHERE waiting ORDER BY rowid")

    def is_waiting(self, name: str, scope: str | None) -> bool:
        """Return whether a name of this scope waits for its deposit."""
        sql = "SELECT 1 FROM aliases WHERE name_key = ? AND waiting AND scope IS ?"
        return bool(self._db.value(sql, names.name_key(name), scope))

    def mark_renamed(self, state_id: str) -> None:
        """Record that the user set or cleared a State's name, so alias files leave it alone."""
        self._db.run("INSERT OR IGNORE INTO renamed VALUES (?)", state_id)

    def was_renamed(self, state_id: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM renamed WHERE state = ?", state_id))
