"""Catalog tables for propositions, the full-text index, and the turns that wait to be indexed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pydantic_core

from manifold.schemas.tensors import Array
from manifold.schemas.turns import Proposition
from manifold.storage.catalog.database import EACH, Database, each


class IndexState(NamedTuple):
    """The counters that tell a cache of the text index, in one read, whether it is current."""

    recipe: str
    deletions: int
    last_turn: int
    last_serial: int
    has_pending: bool


class TextIndex:
    """Each turn's propositions and FTS5 terms. Turns are given by their catalog keys."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def state(self) -> IndexState:
        (row,) = self._db.all(
            "SELECT recipe, deletions, (SELECT coalesce(max(key), 0) FROM main.turns), "
            "(SELECT coalesce(max(serial), 0) FROM main.indexed_turns), "
            "EXISTS (SELECT 1 FROM pending_turns) FROM text_index"
        )
        return IndexState(*row)

    def queue_everything(self, recipe: str, *, imported_too: bool = False) -> None:
        """Queue every turn to be indexed again under `recipe`.

        With `imported_too`, extraction will also replace imported propositions.
        """
        self._db.run("INSERT OR IGNORE INTO pending_turns SELECT key FROM turns")
        self._db.run("UPDATE text_index SET recipe = ?", recipe)
        if imported_too:
            self._db.run("DELETE FROM imported_turns")

    def pending(self, after: int, limit: int) -> list[tuple[int, str, bool]]:
        """Return (turn, text, whether its propositions were imported) for queued turns."""
        return self._db.all(
            "SELECT turn, text, turn IN imported_turns FROM pending_turns "
            "CROSS JOIN turns ON key = turn WHERE turn > ? ORDER BY turn LIMIT ?",
            after,
            limit,
        )

    def queue(self, turns: Iterable[int]) -> None:
        """Queue these turns to be indexed."""
        sql = "INSERT OR IGNORE INTO pending_turns SELECT value FROM json_each(?)"
        self._db.run(sql, each(turns))

    def still_pending(self, turns: Iterable[int]) -> list[tuple[int, str, bool]]:
        """Like `pending`, for those of these turns that are queued."""
        return self._db.all(
            "SELECT turn, text, turn IN imported_turns FROM pending_turns "
            f"CROSS JOIN turns ON key = turn WHERE turn IN {EACH} ORDER BY turn",
            each(turns),
        )

    def put(self, turn: int, propositions: Sequence[Proposition], terms: str, words: int) -> None:
        """Replace a turn's propositions, terms and word count, and take it off the queue."""
        self._db.run("DELETE FROM propositions WHERE turn = ?", turn)
        self._db.run_many(
            "INSERT INTO propositions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (
                    turn,
                    number,
                    *p.span,
                    p.kind,
                    p.negated,
                    _json(p.keys),
                    p.binds and _json(p.binds),
                    p.extractor,
                    p.extractor_version,
                )
                for number, p in enumerate(propositions)
            ],
        )
        self._db.run("INSERT OR REPLACE INTO turn_terms (rowid, terms) VALUES (?, ?)", turn, terms)
        self._db.run("DELETE FROM indexed_turns WHERE turn = ?", turn)
        sql = "INSERT INTO indexed_turns VALUES (NULL, ?, ?, xxh3(?))"
        self._db.run(sql, turn, words, terms.encode())
        self._db.run("DELETE FROM pending_turns WHERE turn = ?", turn)

    def mark_imported(self, turn: int) -> None:
        """Record that a turn's propositions were imported, so that extraction leaves them alone."""
        self._db.run("INSERT OR IGNORE INTO imported_turns VALUES (?)", turn)

    def delete(self, turns: Sequence[int]) -> None:
        for table in ("propositions", "imported_turns", "pending_turns", "indexed_turns"):
            self._db.run(f"DELETE FROM {table} WHERE turn IN {EACH}", each(turns))
        self._db.run(f"DELETE FROM turn_terms WHERE rowid IN {EACH}", each(turns))
        self._db.run("UPDATE text_index SET deletions = deletions + 1")

    def purge(self) -> None:
        """Rebuild the full-text index, which otherwise keeps the terms of deleted rows."""
        self._db.run("INSERT INTO turn_terms (turn_terms) VALUES ('rebuild')")

    def propositions(self, texts: dict[int, str]) -> defaultdict[int, list[Proposition]]:
        """Return the propositions of these turns, given each one's text."""
        found: defaultdict[int, list[Proposition]] = defaultdict(list)
        sql = f"SELECT * FROM propositions WHERE turn IN {EACH} ORDER BY turn, start, number"
        for turn, _, start, end, kind, negated, keys, binds, *by in self._db.all(sql, each(texts)):
            found[turn].append(
                Proposition(
                    text=texts[turn][start:end],
                    kind=kind,
                    negated=negated,
                    keys=pydantic_core.from_json(keys),
                    span=(start, end),
                    binds=binds and pydantic_core.from_json(binds),
                    extractor=by[0],
                    extractor_version=by[1],
                )
            )
        return found

    def turns_with(self, terms: Iterable[str], *, all_of: bool = False, after: int = 0) -> Array:
        """Return the turns past `after` that hold any of these terms, or all, in key order.

        No term is read as FTS5 syntax.
        """
        quoted = ('"' + term.replace('"', '""') + '"' for term in terms)
        query = (" AND " if all_of else " OR ").join(quoted)
        sql = "SELECT group_concat(rowid) FROM turn_terms WHERE turn_terms MATCH ? AND rowid > ?"
        return np.fromstring(self._db.value(sql, query, after) or "", np.int64, sep=",")

    def sentences(self, turns: Iterable[int], kinds: Iterable[str]) -> list[tuple[int, str]]:
        """Return (turn, text) for these turns' propositions of these kinds."""
        rows = self._db.all(
            'SELECT turn, text, start, "end" FROM propositions CROSS JOIN turns ON key = turn '
            f"WHERE turn IN {EACH} AND kind IN {EACH}",
            *(each(turns), each(kinds)),
        )
        return [(turn, text[start:end]) for turn, text, start, end in rows]

    def speakers_after(self, after: int) -> list[tuple[int, str, str]]:
        """Return (turn, conversation, speaker) for the turns after this one."""
        sql = "SELECT key, conversation, speaker FROM turns WHERE key > ? ORDER BY key"
        return self._db.all(sql, after)

    def word_counts_after(self, after_serial: int) -> list[tuple[int, int]]:
        """Return (turn, word count) for the turns that were indexed after this serial number."""
        return self._db.all("SELECT turn, words FROM indexed_turns WHERE serial > ?", after_serial)

    def texts_after(self, after: int, limit: int) -> list[tuple[int, str, str, str]]:
        """Return (turn, speaker, text, the end of the turn before) for `limit` later turns."""
        sql = (
            "SELECT t.key, t.speaker, t.text, coalesce((SELECT substr(p.text, -400) "
            "FROM main.turns p WHERE p.conversation = t.conversation "
            "AND p.position = t.position - 1), '') FROM turns t WHERE t.key > ? ORDER BY 1 LIMIT ?"
        )
        return self._db.all(sql, after, limit)


def _json(values: Sequence[str]) -> str:
    return pydantic_core.to_json(values).decode()
