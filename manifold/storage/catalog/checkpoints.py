"""The catalog tables of checkpoints, and of the receipts of resumed replies."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from manifold.schemas import names
from manifold.schemas.checkpoints import ResumeReceipt, StoredFile
from manifold.storage.catalog.database import EACH, Database, each

_GIVEN = "SELECT value FROM json_each(?)"
_UP = (
    "WITH RECURSIVE found(key) AS ({} UNION SELECT c.parent FROM found CROSS JOIN main.checkpoints "
    "c ON c.key = found.key WHERE c.parent NOT NULL) SELECT key FROM found"
)
_DOWN = (
    "WITH RECURSIVE found(key) AS ({} UNION SELECT c.key FROM found CROSS JOIN main.checkpoints c "
    "ON c.parent = found.key) SELECT key FROM found"
)


class CheckpointRow(NamedTuple):
    """A row of `checkpoints`, whose columns `format_002/checkpoints.py` explains."""

    key: int
    id: str
    turn: int
    model: int
    parent: int | None
    is_exact: bool
    name: str | None
    is_removed: bool
    hash: str
    size: int
    turns: list[int]
    details: dict[str, Any]
    """What no query needs, such as its tokens and the States that were `mounted`."""


class Checkpoints:
    """Checkpoints, which form trees. Every query returns parents before their children."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def exist(self) -> bool:
        return bool(self._db.value("SELECT 1 FROM main.checkpoints LIMIT 1"))

    def all(self, *, with_removed: bool = False) -> list[CheckpointRow]:
        return self._select("? OR NOT is_removed", with_removed)

    def by_id(self, checkpoint_id: str) -> CheckpointRow | None:
        """Return a checkpoint, even a removed one that a child still needs."""
        return next(iter(self._select("id = ?", checkpoint_id)), None)

    def by_prefix(self, prefix: str) -> list[CheckpointRow]:
        return self._select("id >= ? AND id < ? AND NOT is_removed", prefix, f"{prefix}g")

    def by_name(self, name: str) -> list[CheckpointRow]:
        """Return the checkpoints of this name, in any scope."""
        return self._select("name_key = ?", names.name_key(name))

    def of_turns(self, turns: Iterable[int]) -> list[CheckpointRow]:
        """Return the checkpoints that end with one of these turns."""
        return self._select(f"turn IN {EACH} AND NOT is_removed", each(turns))

    def with_parents(self, keys: Iterable[int]) -> list[CheckpointRow]:
        """Return these checkpoints, and all whose bytes they need."""
        return self._select(f"key IN ({_UP.format(_GIVEN)})", each(keys))

    def with_descendants(self, keys: Iterable[int]) -> list[CheckpointRow]:
        """Return these checkpoints, and all that need their bytes."""
        return self._select(f"key IN ({_DOWN.format(_GIVEN)})", each(keys))

    def children(self, key: int) -> list[CheckpointRow]:
        return self._select("parent = ?", key)

    def files(self) -> dict[str, int]:
        """Return the size of every file that a checkpoint needs, by its hash."""
        return dict(self._db.all("SELECT hash, size FROM checkpoints"))

    def put(self, row: CheckpointRow) -> int:
        """Store a new checkpoint, and return the key that it is given."""
        key: int = self._db.value(
            f"INSERT INTO checkpoints VALUES (NULL{', ?' * 12}) RETURNING key",
            *(row.id, row.turn, row.model, row.parent, row.is_exact),
            *(row.name, row.name and names.name_key(row.name), row.is_removed),
            *(row.hash, row.size, each(row.turns), json.dumps(row.details)),
        )
        return key

    def absorb(self, line: list[CheckpointRow], file: StoredFile) -> None:
        """Give the first checkpoint a file that holds the others too, which are its parents."""
        turns = sorted(key for row in line for key in row.turns)
        self._db.run(
            "UPDATE checkpoints SET parent = ?, hash = ?, size = ?, turns = ? WHERE key = ?",
            *(line[-1].parent, file.hash, file.size, each(turns), line[0].key),
        )

    def remove(self, keys: Iterable[int]) -> list[CheckpointRow]:
        """Mark checkpoints as removed. Deletes and returns those that no child needs any more."""
        self._db.run(
            "UPDATE checkpoints SET is_removed = 1, name = NULL, name_key = NULL "
            f"WHERE key IN {EACH}",
            each(keys),
        )
        needed = _UP.format("SELECT key FROM main.checkpoints WHERE NOT is_removed")
        unneeded = self._select(f"is_removed AND key NOT IN ({needed})")
        self._db.run(f"DELETE FROM checkpoints WHERE key IN {EACH}", each(r.key for r in unneeded))
        return unneeded

    def put_receipt(self, reply: int, receipt: ResumeReceipt) -> None:
        sql = "INSERT OR IGNORE INTO resumes VALUES (?, ?)"
        self._db.run(sql, reply, receipt.model_dump_json(exclude_defaults=True))

    def receipt(self, reply: int) -> ResumeReceipt | None:
        document = self._db.value("SELECT document FROM resumes WHERE turn = ?", reply)
        return ResumeReceipt.model_validate_json(document) if document else None

    def _select(self, where: str, *parameters: object) -> list[CheckpointRow]:
        columns = ", ".join(CheckpointRow._fields)
        sql = f"SELECT {columns} FROM checkpoints WHERE {where} ORDER BY key"
        return [
            CheckpointRow._make([*row, json.loads(turns), json.loads(details)])
            for *row, turns, details in self._db.all(sql, *parameters)
        ]
