"""Taking the text out of turns. The turns stay, and with them the lineage."""

from collections.abc import Sequence

from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.texts import Texts


class Erasures:
    def __init__(self, db: Database, texts: Texts) -> None:
        self._db = db
        self._texts = texts

    def among(self, turns: Sequence[int]) -> set[int]:
        sql = f"SELECT turn FROM erased_turns WHERE turn IN {EACH}"
        return set(self._db.column(sql, each(turns)))

    def blank(self, turns: Sequence[int]) -> None:
        self._db.run(
            "INSERT OR IGNORE INTO erased_turns SELECT value FROM json_each(?)", each(turns)
        )
        self._set_text(turns, "")
        without_stop = "json_remove(sampling, '$.stop')"  # Which is the user's text too.
        self._db.run(f"UPDATE turns SET sampling = {without_stop} WHERE key IN {EACH}", each(turns))
        # Until its segments are merged, FTS5 keeps a deleted row's terms.
        self._db.run("INSERT INTO turn_terms (turn_terms) VALUES ('rebuild')")

    def revive(self, turn: int, text: str) -> None:
        self._db.run("DELETE FROM erased_turns WHERE turn = ?", turn)
        self._set_text([turn], text)

    def drop_prompt_tokens(self, replies: Sequence[int]) -> None:
        """A recorded prompt's tokens spell out its whole history."""
        self._db.run(
            f"UPDATE turns SET tokens = NULL WHERE reply IN {EACH} AND key != reply "
            "AND reply IN (SELECT turn FROM exchanges)",
            each(replies),
        )

    def turns_quoting(self, text: str) -> list[int]:
        return self._db.column("SELECT key FROM turns WHERE instr(text, ?) ORDER BY key", text)

    def _set_text(self, turns: Sequence[int], text: str) -> None:
        self._db.run(
            f"UPDATE turns SET text = ?, tokens = NULL WHERE key IN {EACH}", text, each(turns)
        )
        self._texts.delete(turns)
        self._db.run("INSERT INTO pending_turns SELECT value FROM json_each(?)", each(turns))
