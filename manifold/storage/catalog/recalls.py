"""The catalog table of what was recalled for each reply. It holds spans of turns, and no words."""

from collections.abc import Iterable
from typing import NamedTuple

from manifold.schemas.literals import DeliveryMode
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.turns import OWN_TURN


class RecallRow(NamedTuple):
    """A span of the turn `source`, which was recalled for a reply."""

    source: int
    start: int
    end: int
    delivered: DeliveryMode | None


class Recalls:
    """What each reply was given. A reply is the turn that its own request wrote."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def put(self, reply: int, rows: Iterable[RecallRow]) -> None:
        self._db.run_many(
            "INSERT OR IGNORE INTO recalls VALUES (?, ?, ?, ?, ?, ?)",
            [(reply, number, *row) for number, row in enumerate(rows)],
        )

    def of_reply(self, reply: int) -> list[RecallRow]:
        sql = "SELECT source, start, end, delivered FROM recalls WHERE turn = ? ORDER BY number"
        return [RecallRow(*row) for row in self._db.all(sql, reply)]

    def text_sources(self, state: str) -> list[int]:
        """Return the turns that a State's own request was given as text."""
        return self._db.column(
            f"SELECT DISTINCT source FROM bindings b CROSS JOIN recalls r ON r.turn = {OWN_TURN} "
            "WHERE b.state = ? AND delivered = 'text'",
            state,
        )

    def replies_given(self, sources: Iterable[int]) -> list[int]:
        """Return the replies for which any of these turns was recalled, oldest first."""
        sql = f"SELECT DISTINCT turn FROM recalls WHERE source IN {EACH} ORDER BY turn"
        return self._db.column(sql, each(sources))

    def last_passes_given(self, replies: Iterable[int]) -> list[int]:
        """Return the finished replies for which one of these, or of their prompts, was recalled."""
        return self._db.column(
            "SELECT own.reply FROM turns t CROSS JOIN recalls r ON r.source = t.key "
            f"CROSS JOIN turns own ON own.key = r.turn WHERE t.reply IN {EACH}",
            each(replies),
        )
