"""The queries by which a merge reads rows in bulk, and stores them under another store's keys."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from manifold.schemas.literals import MEMORY_TIER, EdgeKind
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.edges import EdgeRow
from manifold.storage.catalog.erasures import Reach
from manifold.storage.catalog.experiments import MARKED
from manifold.storage.catalog.prompts import Piece, PromptRow, decode_pieces
from manifold.storage.catalog.recalls import RecallRow
from manifold.storage.catalog.states import escape_glob
from manifold.storage.catalog.turns import ExchangeRow, Exchanges, History

_MARKED_TURNS = "(SELECT turn FROM main.experiment_turns)"
_VALUE_BYTES = "CASE dtype WHEN 'float64' THEN 8 WHEN 'float32' THEN 4 ELSE 2 END"


class BranchRow(NamedTuple):
    """What a turn's `parent` has resolved to."""

    request: str | None
    state: str | None
    named: bool


class PortableExchange(NamedTuple):
    """An exchange with its prompt, and each history as (digest, prompt, reply)."""

    row: ExchangeRow
    seen: list[tuple[int, int]] | None
    prompt: PromptRow | None
    histories: list[tuple[str, int, list[Piece]]]

    def references(self) -> list[int]:
        """List the turns that it refers to."""
        found: list[int] = []

        def collect(key: int) -> int:
            found.append(key)
            return key

        self.rekeyed(collect)
        return found

    def rekeyed(self, new: Callable[[int], int]) -> "PortableExchange":
        """Replace every turn's key."""

        def piece(old: Piece) -> Piece:
            return old._replace(turn=new(old.turn))

        row, seen, prompt, histories = self
        row = row._replace(
            turn=new(row.turn), own_turn=new(row.own_turn), resumes=row.resumes and new(row.resumes)
        )
        prompt = prompt and prompt._replace(
            turn=row.own_turn,
            earlier=prompt.earlier and new(prompt.earlier),
            added=list(map(piece, prompt.added)),
            pinned=prompt.pinned and {at: piece(old) for at, old in prompt.pinned.items()},
            extends=prompt.extends and new(prompt.extends),
        )
        return PortableExchange(
            row,
            seen and [(new(first), new(last)) for first, last in seen],
            prompt,
            [(digest, new(key), list(map(piece, reply))) for digest, key, reply in histories],
        )


class Portable:
    """Queries for both ends of a merge. A plan only picks rows, so it reads them unchecked."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._exchanges = Exchanges(db)

    # Planning

    def own_states(self) -> list[str]:
        """List the States that no experiment made."""
        sql = f"SELECT id FROM main.states WHERE id NOT IN {MARKED}"
        return [state_id for (state_id,) in self._db.pick_states(sql)]

    def state_sizes(self, ids: Iterable[str]) -> dict[str, int]:
        """Return the bytes of these States, in order of arrival."""
        sql = (
            f"SELECT id, ifnull(rows * width * {_VALUE_BYTES}, 0) FROM main.states "
            "LEFT JOIN main.spaces p ON p.key = space LEFT JOIN main.models m ON m.key = p.model"
        )
        return dict(self._db.pick_states(f"{sql} WHERE id IN {EACH} ORDER BY seq", each(ids)))

    def conversation_ends(self, pattern: str) -> dict[str, int]:
        """Return the last turn of each conversation that fits a pattern, and is no experiment's."""
        sql = (
            "SELECT conversation, max(key) FROM main.turns "
            f"WHERE conversation GLOB ? AND key NOT IN {_MARKED_TURNS} GROUP BY 1"
        )
        return dict(self._db.all(sql, escape_glob(pattern)))

    def turn_sizes(self, conversation: str, start: int, stop: int) -> dict[int, int]:
        """Return the bytes of text of each turn in a range of positions."""
        sql = (
            "SELECT key, length(CAST(text AS BLOB)) FROM main.turns "
            "WHERE conversation = ? AND position >= ? AND position < ?"
        )
        return dict(self._db.all(sql, conversation, start, stop))

    def places(self, turns: Iterable[int]) -> list[tuple[str, int, int | None]]:
        """Return (conversation, number of turns up to it, the conversation's origin) for each."""
        return self._db.all(
            "SELECT conversation, position + 1, origin FROM main.turns "
            f"LEFT JOIN main.conversations ON name = conversation WHERE key IN {EACH}",
            each(turns),
        )

    def parents(self, ids: Iterable[str]) -> list[tuple[str, EdgeKind]]:
        """Return the stored parents of these States, each with its edge's kind."""
        return self._db.pick_states(
            "SELECT parent, kind FROM main.edges CROSS JOIN main.states ON id = parent "
            f"WHERE child IN {EACH} AND gap IS NULL",
            each(ids),
        )

    def replies(self, ids: Iterable[str]) -> list[int]:
        sql = f"SELECT DISTINCT turn FROM main.bindings WHERE state IN {EACH}"
        return self._db.column(sql, each(ids))

    def recalled(self, turns: Iterable[int]) -> list[int]:
        return self._db.column(f"SELECT source FROM main.recalls WHERE turn IN {EACH}", each(turns))

    def memory_traces(self, replies: Iterable[int]) -> list[str]:
        return self._db.column(
            "SELECT id FROM main.bindings CROSS JOIN main.states ON id = state "
            f"WHERE turn IN {EACH} AND tier = ?",
            *(each(replies), MEMORY_TIER),
        )

    def summaries(self, ids: Iterable[str]) -> list[tuple[str, str | None, str | None, str | None]]:
        """Return (id, name, tier, request) for these States, in order of arrival."""
        sql = f"SELECT id, name, tier, request_id FROM main.states WHERE id IN {EACH} ORDER BY seq"
        return self._db.pick_states(sql, each(ids))

    def receipt_ids(self, requests: Iterable[str], *, all_own: bool) -> list[str]:
        """List these requests' receipts, oldest first. `all_own` adds all but the experiments'."""
        keys = "SELECT receipt FROM main.receipt_requests WHERE request IN"
        marked = f"SELECT request FROM main.turn_requests WHERE turn IN {_MARKED_TURNS}"
        return self._db.column(
            f"SELECT id FROM main.receipts WHERE key IN ({keys} {EACH}) "
            f"OR (? AND key NOT IN ({keys} ({marked}))) ORDER BY key",
            *(each(requests), all_own),
        )

    def unmerged(self) -> dict[str, int]:
        """Count what no merge brings, by kind."""
        counts = self._db.all(
            "SELECT kind, count(*) FROM main.artifacts GROUP BY kind "
            "UNION ALL SELECT 'checkpoint', count(*) FROM main.checkpoints WHERE NOT is_removed "
            "UNION ALL SELECT 'experiment', count(*) FROM main.experiments "
            "UNION ALL SELECT 'waiting name', count(*) FROM main.aliases WHERE waiting"
        )
        return {kind: count for kind, count in counts if count}

    # Reading

    def requests(self, turns: Iterable[int]) -> defaultdict[int, list[str]]:
        sql = f"SELECT turn, request FROM turn_requests WHERE turn IN {EACH} ORDER BY turn, pass"
        return _grouped(self._db.all(sql, each(turns)))

    def branches(self, turns: Iterable[int]) -> dict[int, BranchRow]:
        rows = self._db.all(f"SELECT * FROM branches WHERE turn IN {EACH}", each(turns))
        return {turn: BranchRow(*row) for turn, *row in rows}

    def exchanges(self, replies: Iterable[int]) -> dict[int, PortableExchange]:
        """Return the exchanges of these replies, each under its own turn."""
        keys = each(replies)
        sql = f"SELECT own_turn, digest, prompt, reply FROM histories WHERE turn IN {EACH}"
        histories = _grouped(
            (own, (digest, prompt, decode_pieces(reply)))
            for own, digest, prompt, reply in self._db.all(sql, keys)
        )
        found = {}
        sql = f"SELECT seen, {', '.join(ExchangeRow._fields)} FROM exchanges WHERE turn IN {EACH}"
        for seen, *values in self._db.all(sql, keys):
            own = (row := ExchangeRow(*values)).own_turn
            prompt = self._exchanges.prompts.get(own)
            found[own] = PortableExchange(row, seen and json.loads(seen), prompt, histories[own])
        return found

    def recall_counts(self, turns: Iterable[int]) -> dict[int, int]:
        """Count the recalled passages of these replies, but for those whose turns never came."""
        sql = f"SELECT turn, count(*) FROM recalls WHERE turn IN {EACH} AND source GROUP BY turn"
        return dict(self._db.all(sql, each(turns)))

    def imported(self, turns: Iterable[int]) -> set[int]:
        sql = f"SELECT turn FROM imported_turns WHERE turn IN {EACH}"
        return set(self._db.column(sql, each(turns)))

    def edges(self, ids: Iterable[str]) -> defaultdict[str, list[EdgeRow]]:
        rows = self._db.all(f"SELECT * FROM edges WHERE child IN {EACH}", each(ids))
        return _grouped((row[0], EdgeRow(*row)) for row in rows)

    def cuts(self, ids: Iterable[str]) -> defaultdict[str, list[str]]:
        return _grouped(self._db.all(f"SELECT * FROM cuts WHERE child IN {EACH}", each(ids)))

    def roots(self, ids: Iterable[str]) -> defaultdict[str, list[Any]]:
        return _grouped(self._db.all(f"SELECT * FROM roots WHERE state IN {EACH}", each(ids)))

    def marked(self, ids: Iterable[str]) -> set[str]:
        """Return those of these States that have a scope marked on them."""
        sql = f"SELECT subject FROM scope_marks WHERE subject IN {EACH}"
        return set(self._db.column(sql, each(ids)))

    # Storing

    def namesakes(self, name: str) -> list[str]:
        """List the conversations that are called `name`, or `name~` and more."""
        sql = "SELECT name FROM conversations WHERE name = ?1 OR (name > ?2 AND name < ?3)"
        return self._db.column(sql, name, f"{name}~", f"{name}\x7f")

    def branches_from(self, tree: int, turn: int) -> list[str]:
        sql = "SELECT name FROM conversations WHERE tree = ? AND origin = ?"
        return self._db.column(sql, tree, turn)

    def forgotten(self) -> Iterator[tuple[int, str, str | None]]:
        """Yield (turn, conversation, scope) for each forgotten turn."""
        yield from self._db.all("SELECT turn, conversation, scope FROM forgotten_turns")

    def erased_here(self) -> tuple[list[int], list[str]]:
        """Return the turns and the requests whose words this store keeps out."""
        return (
            self._db.column("SELECT DISTINCT turn FROM erased_digests"),
            self._db.column("SELECT request FROM erased_requests WHERE reach >= ?", Reach.WORDS),
        )

    def erased_states(self, ids: Iterable[str]) -> set[str]:
        return set(self._db.column(f"SELECT id FROM erased_states WHERE id IN {EACH}", each(ids)))

    def put_exchange(self, exchange: PortableExchange) -> None:
        row, seen, prompt, histories = exchange
        by_digest = {digest: History(row, start, reply) for digest, start, reply in histories}
        self._exchanges.put(row, by_digest, seen)
        if prompt:
            self._exchanges.prompts.put(prompt)

    def set_missing_origin(self, name: str, origin: int) -> None:
        """Make a conversation the branch of a turn that is not here, so its history has a gap."""
        self._db.run("UPDATE conversations SET origin = ? WHERE name = ?", origin, name)

    def set_requests(self, turn: int, requests: Iterable[str]) -> None:
        rows = [(turn, number, request) for number, request in enumerate(requests)]
        self._db.run_many("INSERT OR REPLACE INTO turn_requests VALUES (?, ?, ?)", rows)

    def set_tokens(self, turn: int, root: int, count: int) -> None:
        sql = "UPDATE turns SET token_root = ?, token_count = ? WHERE key = ?"
        self._db.run(sql, root, count, turn)

    def fill_recalls(self, turn: int, rows: Iterable[RecallRow]) -> None:
        """Store a reply's recalls. A source of 0, which the store lacked, may be filled in."""
        self._db.run_many(
            "INSERT INTO recalls VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET source = excluded.source WHERE source = 0",
            [(turn, number, *row) for number, row in enumerate(rows)],
        )

    def fill_token_ids(self, state_id: str, packed: bytes) -> bool:
        """Give a State its token ids if it has none, and return whether it had none."""
        seq = "(SELECT seq FROM states WHERE id = ?)"
        sql = f"UPDATE details SET token_ids = ? WHERE seq = {seq} AND token_ids IS NULL"
        return self._db.run(sql, packed, state_id) > 0


def _grouped(pairs: Iterable[tuple[Any, ...]]) -> defaultdict[Any, list[Any]]:
    found: defaultdict[Any, list[Any]] = defaultdict(list)
    for key, value in pairs:
        found[key].append(value)
    return found
