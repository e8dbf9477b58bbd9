"""Catalog tables for each conversation's scope, and for the turn that it branches from.

A conversation and its branches make a tree, which lies in one scope. A turn's *line* is the turn
and all that came before it, across forks.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from manifold.schemas.display import one_line
from manifold.schemas.scopes import Viewer
from manifold.schemas.turns import Conversation
from manifold.storage.catalog.database import EACH, Database, each

_TURNS_JOIN = "turns t CROSS JOIN conversations c ON c.name = t.conversation"
_LAST_TURN = "(SELECT key FROM main.turns WHERE conversation = name ORDER BY position DESC LIMIT 1)"
_OPENING_LENGTH = 120
_FIELDS = {
    "name": "c.name",
    "scope": "c.scope",
    "turns": "t.position + 1",
    "states": "(SELECT count(DISTINCT s.id) FROM main.turns r CROSS JOIN main.bindings b "
    "ON b.turn = r.key CROSS JOIN main.states s ON s.id = b.state WHERE r.conversation = c.name)",
    "started": "(SELECT time FROM turns WHERE conversation = c.name AND position = 0)",
    "updated": "t.time",
    "branched_from": "(SELECT conversation || '#' || (position + 1) FROM turns "
    "WHERE key = c.origin)",
    "opening": "(SELECT substr(text, 1, 1000) FROM turns WHERE conversation = c.name "
    "AND position < 8 AND text != '' AND speaker NOT IN ('system', 'developer') "
    "ORDER BY position LIMIT 1)",
    "erased": "(SELECT count(*) FROM main.turns r CROSS JOIN main.erased_turns x "
    "ON x.turn = r.key WHERE r.conversation = c.name)",
}


class ConversationRow(NamedTuple):
    """A row of `conversations`, whose columns `format_002/scopes.py` explains."""

    name: str
    scope: str | None
    label: str | None
    origin: int | None
    tree: int


class Conversations:
    """Whose each conversation is, and how its branches join. Turns are given by their keys."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def get(self, name: str) -> ConversationRow | None:
        return next(iter(self._select("name = ?", name)), None)

    def of_turn(self, turn: int) -> ConversationRow | None:
        rows = self._db.all(f"SELECT c.* FROM {_TURNS_JOIN} WHERE t.key = ?", turn)
        return ConversationRow(*rows[0]) if rows else None

    def known_as(self, label: str, viewer: Viewer) -> str | None:
        """Return the name of the conversation that a label means in a scope, if there is one."""
        found = self._select("scope IS ? AND label = ?", viewer.scope, label)
        found = found or self._select("name = ? AND +scope IS ?", label, viewer.scope)
        return found[0].name if found else None

    def with_label(self, label: str) -> list[ConversationRow]:
        """Return the conversations that are stored under another name than this, their own."""
        return self._select("label = ?", label)

    def in_scope(self, scope: str) -> list[ConversationRow]:
        return self._select("scope = ?", scope)

    def scope_of(self, name: str) -> str | None:
        return row.scope if (row := self.get(name)) else None

    def in_trees(self, trees: Iterable[int]) -> list[ConversationRow]:
        return self._select(f"tree IN {EACH}", each(trees))

    def newest(self, viewer: Viewer | None, before: int, limit: int) -> list[int]:
        """Return the last turns of the conversations that grew last, below the key `before`."""
        where = "1" if viewer is None else "scope IS ?"
        return self._db.column(
            f"SELECT {_LAST_TURN} AS last FROM main.conversations WHERE {where} AND last < ? "
            "ORDER BY last DESC LIMIT ?",
            *(*(viewer or ()), before, limit),
        )

    def describe(self, last_turns: Iterable[int]) -> list[Conversation]:
        """Build the public records of the conversations that end with these turns, in order."""
        sql = f"SELECT {', '.join(_FIELDS.values())} FROM json_each(?) CROSS JOIN {_TURNS_JOIN}"
        rows = self._db.all(f"{sql} WHERE t.key = value", each(last_turns))
        records = [dict(zip(_FIELDS, row, strict=True)) for row in rows]
        for record in records:
            record["opening"] = one_line(record["opening"] or "", _OPENING_LENGTH) or None
        return [Conversation(**record) for record in records]

    def turn_keys(self, name: str) -> list[int]:
        """Return a conversation's turns, in order."""
        sql = "SELECT key FROM main.turns WHERE conversation = ? ORDER BY position"
        return self._db.column(sql, name)

    def count(self, viewer: Viewer | None) -> int:
        where = "1" if viewer is None else "scope IS ?"
        sql = f"SELECT count(*) FROM conversations WHERE {where}"
        return int(self._db.value(sql, *(viewer or ())))

    def add(self, name: str, first_turn: int, scope: str | None, label: str | None = None) -> None:
        """Record a conversation, as a tree of its own."""
        sql = "INSERT INTO conversations VALUES (?, ?, ?, NULL, ?)"
        self._db.run(sql, name, scope, label, first_turn)

    def delete(self, name: str) -> None:
        self._db.run("DELETE FROM conversations WHERE name = ?", name)

    # Scopes

    def scopes_after(self, after: int) -> list[tuple[int, str | None]]:
        """Return (turn, scope) for the turns after this one. A turn that is left out is nobody's.

        The answer for a turn holds until the text index's count of deletions changes.
        """
        return self._db.all(f"SELECT t.key, c.scope FROM {_TURNS_JOIN} WHERE t.key > ?", after)

    def counts_by_scope(self) -> dict[str | None, int]:
        """Return how many conversations each scope has, largest first."""
        sql = "SELECT scope, count(*) AS n FROM main.conversations GROUP BY 1 ORDER BY n DESC, 1"
        return dict(self._db.all(sql))

    def scopes_of(self, turns: Iterable[int]) -> dict[int, str | None]:
        """Return the scope of each of these turns."""
        sql = f"SELECT t.key, c.scope FROM {_TURNS_JOIN} WHERE t.key IN {EACH}"
        return dict(self._db.all(sql, each(turns)))

    def set_scope(self, names: Iterable[str], scope: str) -> None:
        sql = f"UPDATE conversations SET scope = ? WHERE name IN {EACH}"
        if self._db.run(sql, scope, each(names)):
            self._db.run("UPDATE text_index SET deletions = deletions + 1")  # For every cache.

    def marks(self, subjects: Iterable[str]) -> set[str | None]:
        """Return the scopes that are marked on these States and requests."""
        sql = f"SELECT nullif(scope, '') FROM scope_marks WHERE subject IN {EACH}"
        return set(self._db.column(sql, each(subjects)))

    def marked_as(self, scope: str) -> list[str]:
        """Return the States and requests that are marked as one scope's."""
        return self._db.column("SELECT subject FROM scope_marks WHERE scope = ?", scope)

    def has_scopes(self) -> bool:
        """Return whether anything in the store has a scope."""
        sql = "SELECT EXISTS (SELECT 1 FROM main.{} WHERE scope > '')"
        return any(self._db.value(sql.format(table)) for table in ("conversations", "scope_marks"))

    def mark(self, subjects: Iterable[str], scopes: Iterable[str | None]) -> None:
        """Keep these States and requests in these scopes, though they have no conversation."""
        listed = list(subjects)
        self._db.run(f"DELETE FROM scope_marks WHERE subject IN {EACH}", each(listed))
        self._db.run_many(
            "INSERT OR IGNORE INTO scope_marks VALUES (?, ?)",
            [(subject, scope or "") for scope in scopes for subject in listed],
        )

    # Branches

    def set_origin(self, name: str, origin: int) -> None:
        """Make a conversation a branch that goes on from a turn.

        Nothing changes if it is a branch already, or if that would join scopes or close a cycle.
        """
        own, other = self.get(name), self.of_turn(origin)
        is_free = own is not None and own.origin is None
        if own and other and is_free and own.scope == other.scope and own.tree != other.tree:
            self._db.run("UPDATE conversations SET origin = ? WHERE name = ?", origin, name)
            self._db.run("UPDATE conversations SET tree = ? WHERE tree = ?", other.tree, own.tree)

    def branches(self, turns: Sequence[int]) -> defaultdict[int, list[int]]:
        """Return the last turn of each branch off these turns of one tree, newest first."""
        own = self.of_turn(turns[0]) if turns else None
        found: defaultdict[int, list[int]] = defaultdict(list)
        for origin, last in self._db.all(
            f"SELECT origin, {_LAST_TURN} AS last FROM main.conversations "
            f"WHERE tree = ? AND origin IN {EACH} ORDER BY last DESC",
            *(own and own.tree, each(turns)),
        ):
            found[origin].append(last)
        return found

    def loose_forks(self, turns: Iterable[int]) -> list[tuple[str, str, str | None]]:
        """Return (conversation, ref, State) for those of these turns whose `parent` is an origin.

        That is a transcript's `parent` up to its first reply, if it has not been joined yet.
        """
        return self._db.all(
            "SELECT c.name, t.parent, b.state FROM branches b CROSS JOIN turns t ON t.key = b.turn "
            "CROSS JOIN conversations c ON c.name = t.conversation "
            f"LEFT JOIN turns r ON r.key = t.reply WHERE b.turn IN {EACH} AND NOT b.named "
            "AND c.origin IS NULL AND (t.position = 0 OR (r.key NOT NULL AND r.previous IS NULL))",
            each(turns),
        )

    def with_exported_branches(self, name: str) -> list[str]:
        """List a conversation and all that its export branches off it, forgotten or not.

        Such a branch has a `~` in its name, and a turn such as `chat#4` for its `parent`.
        """
        forks = self._db.all(
            "SELECT conversation, parent FROM (SELECT t.conversation, t.parent FROM branches b "
            "CROSS JOIN turns t ON t.key = b.turn WHERE t.position = 0 AND b.request = t.parent "
            "UNION SELECT f.conversation, p.value FROM forgotten_turns f, "
            "json_each(f.outline, '$[3]') p) WHERE instr(conversation, '~') AND instr(parent, '#')"
        )
        branches: defaultdict[str, list[str]] = defaultdict(list)
        for branch, parent in forks:
            branches[parent.rpartition("#")[0]].append(branch)
        found = [name]
        for known in found:
            found += branches.pop(known, [])
        return list(dict.fromkeys(found))

    def line(self, turn: int) -> dict[str, int]:
        """Return the last position in each conversation of a turn's line, newest first."""
        ends: dict[str, int] = {}
        sql = f"SELECT c.name, t.position, c.origin FROM {_TURNS_JOIN} WHERE t.key = ?"
        while (rows := self._db.all(sql, turn)) and rows[0][0] not in ends:
            name, ends[name], turn = rows[0]
        return ends

    def abandoned(self, turn: int) -> list[int]:
        """Return the turns that whatever goes on from this one has left behind.

        They are all those of its tree that are not in its line: what was said after it, after each
        fork above it, and in the other branches.
        """
        with self._db.transaction():
            own, ends = self.of_turn(turn), self.line(turn)
            return [
                key
                for row in self.in_trees([own.tree] if own else [])
                for key in self.turn_keys(row.name)[ends.get(row.name, -1) + 1 :]
            ]

    def _select(self, where: str, *parameters: object) -> list[ConversationRow]:
        rows = self._db.all(f"SELECT * FROM conversations WHERE {where}", *parameters)
        return [ConversationRow(*row) for row in rows]
