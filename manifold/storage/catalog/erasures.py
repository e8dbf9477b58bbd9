"""Catalog tables for what was erased or forgotten, and the statements that erase."""

import json
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

from manifold.schemas import hashing, names
from manifold.schemas.scopes import Viewer
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.text_index import TextIndex

Holder = Literal["turn", "tokens", "metadata", "trace", "experiment", "artifact"]
"""The kinds of row in which the catalog can hold someone's words."""

_CONTENTS: dict[Holder, str] = {
    "turn": "SELECT key, CAST(text AS BLOB) FROM turns WHERE text != ''",
    "tokens": "SELECT key, content FROM token_chunks",
    "metadata": "SELECT seq, CAST(metadata AS BLOB) FROM details WHERE metadata != '{}' "
    "UNION ALL SELECT seq, CAST(text AS BLOB) FROM texts",
    "trace": "SELECT seq, token_ids FROM details WHERE token_ids NOT NULL",
    "experiment": "SELECT hash, CAST(plan AS BLOB) FROM experiments UNION ALL "
    "SELECT hash, CAST(runs AS BLOB) FROM trials CROSS JOIN experiments ON key = experiment",
    "artifact": "SELECT kind || ' ' || id, CAST(record AS BLOB) FROM artifacts UNION ALL "
    "SELECT kind || ' ' || id, content FROM artifacts",
}
_SCOPE_OF = (
    "coalesce((SELECT c.scope FROM main.turns t CROSS JOIN conversations c "
    "ON c.name = t.conversation WHERE t.key = {0}), "
    "(SELECT f.scope FROM forgotten_turns f WHERE f.turn = {0}))"
)
"""SQL for the scope of a turn, which may have been forgotten."""


class Reach(IntEnum):
    """How much of a request an erasure takes. Each includes those before it."""

    PROMPT = 1
    """It read erased words, so its prompt's tokens go, and the traces that span its prompt."""
    WORDS = 2
    """Its own turns were erased, so all its traces go."""
    EVERYTHING = 3
    """Its conversation was erased, so all its States go."""


class Outline(NamedTuple):
    """A turn's place in the lineage and the hashes of its words, which outlive `forget`."""

    turn: int
    reply: int | None
    previous: int | None
    requests: list[str]
    parents: list[str | int]
    """The refs, requests and turns that it branches from."""
    text_digest: str | None
    other_digests: list[str]
    """Those of its place in its conversation, and of the histories that end with it."""
    opening: str | None
    """On a recorded reply, the digest of the messages that it answers."""
    is_resent: bool
    """A client sent it as history, so it may be a copy of another turn."""


class Erasures:
    """What has been erased. An erased turn's row stays, empty, and so does its lineage."""

    def __init__(self, db: Database, text_index: TextIndex) -> None:
        self._db = db
        self._text_index = text_index

    def exist(self) -> bool:
        """Return whether anything is to be kept out of the store."""
        sql = "SELECT EXISTS (SELECT 1 FROM erased_turns) OR EXISTS (SELECT 1 FROM erased_requests)"
        return bool(self._db.value(sql))

    def digest(self) -> str:
        """Return a hash that changes with each erasure of something stored, or "" before any.

        Leaving erased words out of a later request does not change it.
        """
        rows = self._db.all(
            "SELECT id FROM erased_states UNION SELECT erased_at FROM erased_digests "
            "WHERE erased_at ORDER BY 1"
        )
        return hashing.content_hash(json.dumps(rows).encode()) if rows else ""

    def may_have_occurred(self) -> bool:
        """Return whether anything was erased, or removed: format 1 did not record which."""
        return self.exist() or bool(self._db.value("SELECT 1 FROM tombstones LIMIT 1"))

    # Turns

    def among(self, turns: Iterable[int]) -> set[int]:
        """Return those of these turns that have been erased."""
        sql = f"SELECT turn FROM erased_turns WHERE turn IN {EACH}"
        return set(self._db.column(sql, each(turns)))

    def mark_turns(self, turns: Iterable[int]) -> None:
        """Record that these turns, which hold no words, are erased."""
        sql = "INSERT OR IGNORE INTO erased_turns (turn) SELECT value FROM json_each(?)"
        self._db.run(sql, each(turns))

    def erase_text(self, turns: Sequence[int]) -> None:
        """Delete these turns' text, tokens, stop strings, propositions and index terms."""
        self.mark_turns(turns)
        self._set_text(turns, "")
        self.drop_tokens(turns)
        self._db.run(
            "UPDATE turns SET sampling = json_remove(sampling, '$.stop', '$.forced') "
            f"WHERE key IN {EACH}",
            each(turns),
        )

    def has_touched(self, conversation: str, scope: str | None) -> bool:
        """Return whether a conversation, even if forgotten, has an erased turn of a scope."""
        turns = "SELECT key FROM turns WHERE conversation = ?1"
        forgotten = "SELECT turn FROM forgotten_turns WHERE conversation = ?1"
        keys = [*self._db.column(turns, conversation), *self._db.column(forgotten, conversation)]
        return scope in self.scopes_of(self.among(keys))

    def scopes_of(self, turns: Iterable[int]) -> set[str | None]:
        """Return the scopes of these turns, which may have been forgotten."""
        sql = f"SELECT DISTINCT {_SCOPE_OF.format('given.value')} FROM json_each(?) given"
        return set(self._db.column(sql, each(turns)))

    def restore_text(self, turn: int, text: str) -> None:
        """Give an erased turn its text back, and queue it for indexing."""
        for table in ("erased_turns", "erased_digests"):
            self._db.run(f"DELETE FROM {table} WHERE turn = ?", turn)
        self._set_text([turn], text)

    def drop_tokens(self, turns: Iterable[int]) -> None:
        """Take these turns' tokens from them. Their chunks stay until they are found unused."""
        sql = f"UPDATE turns SET token_root = NULL, token_count = NULL WHERE key IN {EACH}"
        self._db.run(sql, each(turns))

    # Digests

    def add_digests(self, digests: Iterable[tuple[str, int]], erased_at: float = 0) -> None:
        """Store each (digest, turn), so that the words are kept out."""
        self._db.run_many(
            "INSERT OR IGNORE INTO erased_digests (digest, turn, is_shared, erased_at) "
            "VALUES (?, ?, 0, ?)",
            [(digest, turn, erased_at) for digest, turn in digests],
        )

    def set_shared(self, turns: Iterable[int], shared: Iterable[str]) -> None:
        """Say which of these turns' digests a turn that stays has too. Those keep nothing out."""
        sql = f"UPDATE erased_digests SET is_shared = digest IN {EACH} WHERE turn IN {EACH}"
        self._db.run(sql, each(shared), each(turns))

    def digests_of(self, turns: Iterable[int]) -> list[tuple[str, int]]:
        """Return (digest, turn) for those of these turns that were erased before."""
        sql = f"SELECT digest, turn FROM erased_digests WHERE turn IN {EACH}"
        return self._db.all(sql, each(turns))

    def barred_digests(self, digests: Iterable[str], viewer: Viewer | None) -> set[str]:
        """Return those of these digests whose words are to be kept out of a viewer's scope.

        An erasure binds its own scope. One of unscoped words binds all, as they may be anyone's.
        """
        sql = f"SELECT digest, {_SCOPE_OF.format('d.turn')} FROM erased_digests d"
        rows = self._db.all(f"{sql} WHERE digest IN {EACH} AND NOT is_shared", each(digests))
        return {digest for digest, scope in rows if not viewer or scope in (None, viewer.scope)}

    def last_erased_at(self, digests: Iterable[str], scope: str | None) -> float:
        """Return when words with one of these digests were last erased in a scope, or 0."""
        sql = f"SELECT max(erased_at) FROM erased_digests d WHERE digest IN {EACH}"
        in_scope = f"{_SCOPE_OF.format('d.turn')} IS ?"
        return float(self._db.value(f"{sql} AND {in_scope}", each(digests), scope) or 0)

    def turns_with_digests(self, digests: Iterable[str]) -> list[int]:
        """Return the erased turns that had any of these digests."""
        sql = f"SELECT DISTINCT turn FROM erased_digests WHERE digest IN {EACH}"
        return self._db.column(sql, each(digests))

    # Requests and States

    def bar_requests(self, requests: Iterable[str], reach: Reach) -> None:
        """Record how much of these requests is to be kept out, unless more already is."""
        self._db.run_many(
            "INSERT INTO erased_requests (request, completion_id, reach) VALUES (?, ?, ?) "
            "ON CONFLICT DO UPDATE SET reach = max(reach, excluded.reach)",
            [(request, names.completion_id(request), int(reach)) for request in requests],
        )

    def reach(self, request: str | None) -> Reach | None:
        """Return how much of a request is kept out, under any form of its id."""
        found = self._bars(request) if request else {}
        return Reach(max(found.values())) if found else None

    def admit_request(self, request: str) -> None:
        """Stop keeping anything of a request out."""
        self._db.run(
            f"DELETE FROM erased_requests WHERE request IN {EACH}", each(self._bars(request))
        )

    def mark_states(self, ids: Iterable[str]) -> None:
        """Record that these removed States are erased."""
        self._db.run(
            "INSERT OR IGNORE INTO erased_states (id, space) "
            f"SELECT id, space FROM tombstones WHERE id IN {EACH}",
            each(ids),
        )

    def erased_states(self, ids: Iterable[str]) -> list[str]:
        """Return those of these States that have been erased."""
        return self._db.column(f"SELECT id FROM erased_states WHERE id IN {EACH}", each(ids))

    def made_from(self, ids: Iterable[str]) -> list[str]:
        """Return the States derived or mapped from these, even if removed or cut loose since."""
        requestless = "NOT EXISTS (SELECT 1 FROM {} WHERE id = child AND request_id NOT NULL)"
        given = each(ids)
        return self._db.column(
            f"SELECT child FROM edges WHERE parent IN {EACH} AND kind IN ('derived', 'mapped') "
            f"UNION SELECT child FROM cuts WHERE parent IN {EACH} "
            f"AND {requestless.format('tombstones')} AND NOT EXISTS (SELECT 1 FROM states "
            "CROSS JOIN details USING (seq) WHERE id = child AND NOT instr(metadata, parent))",
            *(given, given),
        )

    # Lineage

    def put_forgotten(
        self, conversation: str, scope: str | None, outlines: Iterable[Outline]
    ) -> None:
        self._db.run_many(
            "INSERT INTO forgotten_turns (turn, conversation, scope, outline) VALUES (?, ?, ?, ?)",
            [(each.turn, conversation, scope, json.dumps(each[1:])) for each in outlines],
        )

    def forgotten(self) -> list[Outline]:
        """Return the outlines of all forgotten turns."""
        return self._outlines("1")

    def forgotten_of(self, conversations: Iterable[str], scope: str | None) -> list[Outline]:
        """Return the outlines of the turns that a scope has forgotten under these names."""
        return self._outlines(f"conversation IN {EACH} AND scope IS ?", each(conversations), scope)

    def forgotten_names(self) -> list[tuple[str, str | None]]:
        """Return (name, scope) for each forgotten conversation."""
        return self._db.all("SELECT DISTINCT conversation, scope FROM forgotten_turns")

    def forgotten_scope(self, conversation: str) -> str | None:
        """Return the scope of the last conversation of this name to be forgotten, if it had one."""
        sql = "SELECT scope FROM forgotten_turns WHERE conversation = ? ORDER BY turn DESC LIMIT 1"
        scope: str | None = self._db.value(sql, conversation)
        return scope

    def forks(self, conversation: str | None = None) -> list[tuple[int, int]]:
        """Return (turn, reply) for each branch's first reply, or this branch's, and what it read.

        Those turns are its origin, the reply that the origin belongs to, and the reply before.
        """
        rows = self._db.all(
            "SELECT coalesce(f.reply, f.key), c.origin, o.reply, (SELECT max(key) FROM main.turns "
            "WHERE conversation = o.conversation AND key = reply AND position < o.position) "
            "FROM conversations c CROSS JOIN turns f ON f.conversation = c.name AND f.position = 0 "
            "LEFT JOIN turns o ON o.key = c.origin "
            f"WHERE c.origin NOT NULL AND {'c.name = ?' if conversation else '? IS NULL'}",
            conversation,
        )
        return [(turn, reply) for reply, *read in rows for turn in set(read) if turn]

    def branch_points(self) -> list[tuple[str, int]]:
        """Return (ref or request, reply) for each reply that branches, with or without a State."""
        rows = self._db.all(
            "SELECT t.parent, b.request, t.reply FROM branches b CROSS JOIN turns t "
            "ON t.key = b.turn WHERE t.reply NOT NULL"
        )
        return [(request or ref, reply) for ref, request, reply in rows]

    def recorded(self, replies: Iterable[int]) -> dict[int, str]:
        """Return the digest of the opening messages, for those replies that Manifold saw."""
        sql = f"SELECT turn, opening FROM exchanges WHERE turn IN {EACH}"
        return dict(self._db.all(sql, each(replies)))

    def recorded_prompts(self, replies: Iterable[int]) -> set[int]:
        """Return the turns of these recorded replies whose tokens, if any, are a whole prompt's.

        A prompt that was only read ends its own history, and stands in place of a reply.
        """
        return set(
            self._db.column(
                f"SELECT key FROM turns t WHERE reply IN {EACH} "
                "AND EXISTS (SELECT 1 FROM exchanges WHERE turn = t.reply) "
                "AND NOT EXISTS (SELECT 1 FROM exchanges e WHERE turn = t.reply "
                "AND own_turn = t.key "
                "AND opening NOT IN (SELECT digest FROM histories WHERE turn = e.turn))",
                each(replies),
            )
        )

    def histories(self, replies: Iterable[int]) -> list[tuple[str, int]]:
        """Return (digest, reply) for each history that ends with one of these replies."""
        return self._db.all(
            f"SELECT digest, turn FROM histories WHERE turn IN {EACH}", each(replies)
        )

    def openings_in_use(self, openings: Iterable[str]) -> list[tuple[int, str]]:
        """Return (reply, digest) where one of these opens an exchange that has nothing erased."""
        return self._db.all(
            f"SELECT e.turn, opening FROM exchanges e WHERE opening IN {EACH} AND NOT EXISTS "
            "(SELECT 1 FROM turns CROSS JOIN erased_turns x ON x.turn = key "
            "WHERE reply = e.turn)",
            each(openings),
        )

    # Copies

    def delete_trials(self, requests: Iterable[str]) -> list[str]:
        """Delete the items whose trials hold these requests' replies. Returns each one's plan."""
        given = each(requests)
        holds = (
            "EXISTS (SELECT 1 FROM json_each(runs) run "
            f"WHERE json_extract(run.value, '$.request_id') IN {EACH})"
        )
        sql = (
            f"SELECT hash FROM trials CROSS JOIN experiments e ON e.key = experiment WHERE {holds}"
        )
        plans = self._db.column(sql, given)
        self._db.run(f"DELETE FROM trials WHERE {holds}", given)
        return plans

    def delete_experiments_with(self, texts: Iterable[str]) -> list[str]:
        """Delete the experiments in whose items one of these texts stands. Returns their hashes."""
        rows = self._db.all(
            "SELECT e.key, hash FROM experiments e WHERE EXISTS (SELECT 1 FROM "
            f"json_tree(e.plan, '$.design.items') WHERE atom IN {EACH})",
            each(texts),
        )
        keys = each(key for key, _ in rows)
        for table, column in (
            ("trials", "experiment"),
            ("ratings", "experiment"),
            ("experiments", "key"),
        ):
            self._db.run(f"DELETE FROM {table} WHERE {column} IN {EACH}", keys)
        return [plan for _, plan in rows]

    def contents(self, holder: Holder) -> Iterator[tuple[int | str, bytes]]:
        """Yield the key and the bytes of every row of one kind. Call it inside a read."""
        with self._db.transaction() as connection:
            yield from connection.execute(_CONTENTS[holder])

    def turns_with_token_roots(self, roots: Iterable[int]) -> list[int]:
        return self._db.column(f"SELECT key FROM turns WHERE token_root IN {EACH}", each(roots))

    def _outlines(self, where: str, *parameters: object) -> list[Outline]:
        sql = f"SELECT turn, outline FROM forgotten_turns WHERE {where} ORDER BY turn"
        return [Outline(turn, *json.loads(text)) for turn, text in self._db.all(sql, *parameters)]

    def _bars(self, request: str) -> dict[str, int]:
        sql = "SELECT request, reach FROM erased_requests WHERE completion_id = ?"
        return {
            barred: reach
            for barred, reach in self._db.all(sql, names.completion_id(request))
            if barred in names.request_id_forms(request)
            or request in names.request_id_forms(barred)
        }

    def _set_text(self, turns: Sequence[int], text: str) -> None:
        self._db.run(f"UPDATE turns SET text = ? WHERE key IN {EACH}", text, each(turns))
        self._text_index.delete(turns)
        self._text_index.queue(turns)
