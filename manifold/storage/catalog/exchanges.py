"""Exchanges that Manifold saw, and the histories by which later ones repeat them."""

from collections.abc import Iterable
from typing import NamedTuple

from manifold.storage.catalog.database import EACH, Database, each


class ExchangeRow(NamedTuple):
    id: str
    turn: int
    model: str
    label: str | None
    reply_key: str | None
    opening: str
    rootless: bool
    request: str
    own_turn: int
    witnessed: bool


class Exchanges:
    def __init__(self, db: Database) -> None:
        self._db = db

    def by_id(self, exchange_id: str) -> ExchangeRow | None:
        return next(iter(self._select("id = ?", exchange_id)), None)

    def with_history(self, digest: str) -> list[ExchangeRow]:
        """One for each reply that ends this history."""
        return self._select(
            "turn IN (SELECT turn FROM histories WHERE digest = ?) GROUP BY turn", digest
        )

    def with_reply_key(self, reply_key: str) -> list[ExchangeRow]:
        """Newest first."""
        return self._select("reply_key = ? ORDER BY turn DESC", reply_key)

    def of_requests(self, requests: Iterable[str]) -> list[ExchangeRow]:
        return self._select(f"request IN {EACH}", each(requests))

    def rename_request(self, old: str, new: str) -> None:
        """Also in the branches and the name that still wait for its deposit."""
        for table in ("exchanges", "turn_requests"):
            self._db.run(f"UPDATE {table} SET request = ? WHERE request = ?", new, old)
        waiting = "SELECT turn FROM branches WHERE request IS NULL AND state IS NULL"
        sql = f"UPDATE turns SET parent = ? WHERE key IN ({waiting}) AND parent = ?"
        self._db.run(sql, new, old)
        sql = "UPDATE OR REPLACE aliases SET deposit = ? WHERE waiting AND deposit = ?"
        self._db.run(sql, f"{new}.safetensors", f"{old}.safetensors")

    def any_rootless(self, turns: Iterable[int]) -> bool:
        return bool(self._select(f"rootless AND turn IN {EACH}", each(turns)))

    def put(self, row: ExchangeRow, histories: Iterable[str]) -> None:
        self._db.run("INSERT INTO exchanges VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
        self._db.run_many("INSERT INTO histories VALUES (?, ?)", [(h, row.turn) for h in histories])

    def _select(self, where: str, *parameters: object) -> list[ExchangeRow]:
        rows = self._db.all(f"SELECT * FROM exchanges WHERE {where}", *parameters)
        return [ExchangeRow(*row) for row in rows]
