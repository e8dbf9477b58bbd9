"""The catalog table that says which turns each recorded request was given.

A row lists only what its prompt adds to an earlier one, so a history is stored once.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

from manifold.storage.catalog.database import EACH, Database, each


class Piece(NamedTuple):
    """The text of one message: a turn, or the part of a prefilled reply that a client sent back."""

    turn: int
    start: int = 0
    stop: int | None = None


class PromptRow(NamedTuple):
    """A row of `prompts`, whose columns `format_002/prompts.py` explains."""

    turn: int
    earlier: int | None
    added: list[Piece]
    pinned: dict[int, Piece] | None
    length: int
    digest: str
    prefill: int
    extends: int | None


def encode_pieces(pieces: Iterable[Piece]) -> str:
    return json.dumps(list(map(_short, pieces)))


def decode_pieces(text: str) -> list[Piece]:
    return list(map(_piece, json.loads(text)))


class Prompts:
    """The prompts of recorded exchanges, each under the key of its exchange's own turn."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def get(self, turn: int) -> PromptRow | None:
        for _, earlier, added, pinned, *rest in self._db.all(
            "SELECT * FROM prompts WHERE turn = ?", turn
        ):
            pins = None if pinned is None else {at: _piece(p) for at, p in json.loads(pinned)}
            return PromptRow(turn, earlier, decode_pieces(added), pins, *rest)
        return None

    def newest(self, turns: Iterable[int]) -> int | None:
        """Return the last of these turns that has a prompt."""
        sql = f"SELECT max(turn) FROM prompts WHERE turn IN {EACH}"
        turn: int | None = self._db.value(sql, each(turns))
        return turn

    def extending(self, turns: Iterable[int]) -> list[int]:
        """Return the replies that begin with the text of these, because it was their prefill."""
        return self._db.column(
            f"WITH RECURSIVE found(turn) AS (SELECT turn FROM prompts WHERE extends IN {EACH} "
            "UNION SELECT p.turn FROM found CROSS JOIN prompts p ON p.extends = found.turn) "
            "SELECT turn FROM found",
            each(turns),
        )

    def put(self, row: PromptRow) -> None:
        pins = row.pinned
        self._db.run(
            "INSERT INTO prompts VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            *(row.turn, row.earlier, encode_pieces(row.added)),
            None if pins is None else json.dumps([[at, _short(p)] for at, p in pins.items()]),
            *(row.length, row.digest, row.prefill, row.extends),
        )


def _short(piece: Piece) -> int | Piece:
    return piece.turn if piece == Piece(piece.turn) else piece


def _piece(stored: int | list[int]) -> Piece:
    return Piece(stored) if isinstance(stored, int) else Piece(*stored)
