"""The searchable States of a space, in the forms that search asks for."""

from typing import NamedTuple

import numpy as np

from manifold.schemas.tensors import Array
from manifold.storage.catalog.database import Database


class Member(NamedTuple):
    seq: int
    id: str
    vector_checksum: int
    policy: str
    session: str | None
    created_at: float


class Members:
    def __init__(self, db: Database) -> None:
        self._db = db

    def after(self, space: int, seq: int, limit: int) -> list[Member]:
        rows = self._db.all(
            f"SELECT {', '.join(Member._fields)} FROM states INDEXED BY states_by_space "
            "WHERE space = ? AND seq > ? AND flag IS NULL ORDER BY seq LIMIT ?",
            space,
            seq,
            limit,
        )
        return [Member(*row) for row in rows]

    def seqs(self, space: int) -> Array:
        # One string crosses into Python many times faster than a row for each State.
        sql = "SELECT group_concat(seq) FROM states WHERE space = ? AND flag IS NULL"
        return np.fromstring(self._db.value(sql, space) or "", np.int64, sep=",")

    def with_lowest_ids(self, space: int, limit: int) -> list[int]:
        sql = "SELECT seq FROM states WHERE space = ? AND flag IS NULL ORDER BY id LIMIT ?"
        return self._db.column(sql, space, limit)

    def named(self, space: int) -> list[int]:
        return self._db.column(
            "SELECT seq FROM states INDEXED BY states_by_name "
            "WHERE name_key IS NOT NULL AND space = ?",
            space,
        )

    def in_conversation_with(self, state_id: str, space: int) -> list[int]:
        return self._db.column(
            "SELECT s.seq FROM bindings own "
            "CROSS JOIN turns own_turn ON own_turn.key = own.turn "
            "CROSS JOIN turns t ON t.conversation = own_turn.conversation "
            "CROSS JOIN bindings b ON b.turn = t.key AND b.space = ? "
            "CROSS JOIN states s ON s.id = b.state WHERE own.state = ?",
            space,
            state_id,
        )
