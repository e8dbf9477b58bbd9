"""Catalog tables for conversations: turns and recorded exchanges.

A turn is given by its catalog key. A reply lists the requests that produced it, and is bound to
their States. Each prompt points at the reply that it led to. Where a reply took several passes, a
State is bound only to those of its turns that its own pass read or wrote.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from manifold.schemas import names
from manifold.schemas.exchanges import REASONING
from manifold.schemas.literals import MEMORY_TIER
from manifold.schemas.turns import SamplingSettings, Turn, TurnDraft
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.prompts import Piece, Prompts, decode_pieces, encode_pieces
from manifold.storage.catalog.tokens import TokenChunks

IS_BOUND = (
    "b.turn = t.reply AND (b.seen IS NULL OR EXISTS (SELECT 1 FROM json_each(b.seen) span "
    "WHERE t.key BETWEEN json_extract(span.value, '$[0]') AND json_extract(span.value, '$[1]')))"
)
_TURN_STATES_JOIN = (
    f"turns t CROSS JOIN bindings b ON {IS_BOUND} CROSS JOIN states s ON s.id = b.state "
    "CROSS JOIN spaces p ON p.key = s.space"
)
OWN_TURN = "coalesce(json_extract(b.seen, '$[#-1][1]'), b.turn)"
"""The turn that the State of a binding `b` was captured on, which may be an early pass."""
_IS_IN_SCOPE = (
    "EXISTS (SELECT 1 FROM main.turns t CROSS JOIN conversations c ON c.name = t.conversation "
    "WHERE t.key = {} AND c.scope IS {})"
)
_IS_UNRESOLVED = "b.request IS NULL AND b.state IS NULL"
_TABLES_BY_TURN = (
    "turn_requests",
    "branches",
    "bindings",
    "exchanges",
    "histories",
    "prompts",
    "recalls",
    "resumes",
)
_HISTORIES_PER_READ = 64


class TurnRow(NamedTuple):
    """A row of `turns`. Its `position` counts from 0, and `schema.sql` explains its columns."""

    key: int
    conversation: str
    position: int
    id: str | None
    speaker: str
    text: str
    time: str | None
    parent: str | None
    tokenizer: str | None
    token_root: int | None
    token_count: int | None
    reply: int | None
    previous: int | None
    sampling: str | None
    finish: str | None

    def record(self) -> Turn:
        """Build the public record, whose position counts from 1."""
        return Turn(
            conversation=self.conversation,
            position=self.position + 1,
            id=self.id or f"{self.conversation}#{self.position + 1}",
            speaker=self.speaker,
            text=self.text,
            time=self.time,
            tokenizer=self.tokenizer,
            token_count=self.token_count,
            sampling=SamplingSettings.model_validate_json(self.sampling) if self.sampling else None,
            finish_reason=self.finish,
            parent=self.parent,
        )


class CapturedState(NamedTuple):
    """A State that a request produced. It is `present` unless it has been removed."""

    id: str
    space: int
    model: int
    request_id: str
    present: bool
    layer: int
    site: str
    is_memory: bool | None
    """Whether it is a memory trace. That is not known once it is removed."""

    def is_like(self, other: "CapturedState") -> bool:
        """Return whether both are in one space, and may both be memory traces or both not."""
        return self.space == other.space and {self.is_memory, other.is_memory} != {True, False}


class Branch(NamedTuple):
    """A turn's `parent` ref, with the request and State that it resolved to, if it has."""

    ref: str
    request: str | None
    state: str | None
    is_named: bool


class ExchangeRow(NamedTuple):
    """A row of `exchanges`, whose columns `schema.sql` explains."""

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
    resumes: int | None = None


class History(NamedTuple):
    """What a digest stands for: a recorded prompt, and an exchange's reply after it."""

    exchange: ExchangeRow
    prompt: int
    reply: list[Piece]


_EXCHANGE_COLUMNS = ", ".join(f"e.{column}" for column in ExchangeRow._fields)


class Turns:
    """Turns, the requests that produced them, and the States that they are bound to."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self.chunks = TokenChunks(db)

    def of_conversation(self, conversation: str) -> list[TurnRow]:
        sql = "SELECT * FROM turns WHERE conversation = ? ORDER BY position"
        return [TurnRow(*row) for row in self._db.all(sql, conversation)]

    def conversations(self) -> list[str]:
        return self._db.column("SELECT conversation FROM turns WHERE position = 0 ORDER BY key")

    def at(self, conversation: str, position: int) -> TurnRow | None:
        sql = "SELECT * FROM turns WHERE conversation = ? AND position = ?"
        rows = self._db.all(sql, conversation, position) if 0 <= position < 2**62 else []
        return TurnRow(*rows[0]) if rows else None

    def with_id(self, turn_id: str) -> list[TurnRow]:
        """Return the turns to which a transcript gave this id."""
        return [TurnRow(*row) for row in self._db.all("SELECT * FROM turns WHERE id = ?", turn_id)]

    def with_prompts(self, reply: int) -> list[TurnRow]:
        """Return a reply and the prompts that led to it."""
        return [TurnRow(*row) for row in self._db.all("SELECT * FROM turns WHERE reply = ?", reply)]

    def by_keys(self, keys: Sequence[int]) -> list[TurnRow]:
        sql = "SELECT t.* FROM json_each(?) CROSS JOIN turns t WHERE t.key = value"
        return [TurnRow(*row) for row in self._db.all(sql, each(keys))]

    def tokens(self, turn: TurnRow) -> bytes | None:
        """Return a turn's tokens as U24, if it has any. Call it in the read that gave the row."""
        if turn.token_root is None or turn.token_count is None:
            return None
        return self.chunks.read(turn.token_root, turn.token_count)

    def reply_of(self, state_id: str) -> TurnRow | None:
        """Return the reply that a State was captured on, which may be an early pass, if any."""
        sql = f"SELECT {OWN_TURN} FROM bindings b WHERE state = ? LIMIT 1"
        return next(iter(self.by_keys(self._db.column(sql, state_id))), None)

    def replies_of(self, state_id: str) -> list[int]:
        """Return the replies that a State is bound to."""
        return self._db.column("SELECT turn FROM bindings WHERE state = ?", state_id)

    def of_state(self, state_id: str) -> list[TurnRow]:
        """Return the reply that a State was captured on, after the prompts that led to it."""
        if (reply := self.reply_of(state_id)) is None:
            return []
        turns = self.by_keys(sorted(self.bound_to([state_id])))
        return [turn for turn in turns if turn.reply == reply.reply]

    def prompt_starts(self, states: Iterable[str], length: int) -> dict[str, str]:
        """Return, by State, the start of the last turn before its reply, or else of the reply."""
        sql = (
            "SELECT b.state, substr(t.text, 1, ?) FROM bindings b "
            f"CROSS JOIN turns t ON {IS_BOUND} WHERE b.state IN {EACH} AND t.text != '' "
            f"ORDER BY t.key != {OWN_TURN} AND t.speaker != ?, t.position"
        )
        return dict(self._db.all(sql, length, each(states), REASONING))

    def states_of(self, turns: Iterable[int]) -> defaultdict[int, list[tuple[int, str]]]:
        """Return each turn's States as (seq, id), deepest first. A prompt has its reply's."""
        found: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)
        sql = f"SELECT t.key, s.seq, s.id FROM {_TURN_STATES_JOIN} WHERE t.key IN {EACH}"
        for turn, seq, state_id in self._db.all(f"{sql} ORDER BY layer DESC, s.seq", each(turns)):
            found[turn].append((seq, state_id))
        return found

    def captured_on(self, replies: Iterable[int]) -> defaultdict[int, list[str]]:
        """Return the ids of these replies' States, by the pass that each was captured on."""
        found: defaultdict[int, list[str]] = defaultdict(list)
        sql = f"SELECT {OWN_TURN}, b.state FROM bindings b WHERE b.turn IN {EACH}"
        for turn, state_id in self._db.all(sql, each(replies)):
            found[turn].append(state_id)
        return found

    def deepest_state(self, turn: int, model: int) -> str | None:
        """Return the id of a turn's deepest State of a model. A memory trace comes last."""
        sql = f"SELECT s.id FROM {_TURN_STATES_JOIN} WHERE t.key = ? AND model = ?"
        order = "ORDER BY tier IS ?, layer DESC, s.seq LIMIT 1"
        return next(iter(self._db.column(f"{sql} {order}", turn, model, MEMORY_TIER)), None)

    def with_states_in(self, turns: Iterable[int], model: int, layer: int | None) -> list[int]:
        """Keep the turns that have a State of this model, and of this layer if one is given."""
        sql = f"SELECT t.key FROM {_TURN_STATES_JOIN} WHERE t.key IN {EACH} AND model = ?"
        return self._db.column(f"{sql} AND layer = coalesce(?, layer)", each(turns), model, layer)

    def bound_to(self, states: Iterable[str]) -> list[int]:
        """Return the replies that these States were captured on, and their prompts."""
        sql = f"SELECT t.key FROM bindings b CROSS JOIN turns t ON {IS_BOUND}"
        return self._db.column(f"{sql} WHERE b.state IN {EACH}", each(states))

    def bound_to_seqs(self, seqs: Iterable[int]) -> list[int]:
        """Like `bound_to`, but by seq. The rows go unchecked, as they only pick turns to read."""
        return self._db.column(
            "SELECT t.key FROM main.states s CROSS JOIN main.bindings b ON b.state = s.id "
            f"CROSS JOIN main.turns t ON {IS_BOUND} WHERE s.seq IN {EACH}",
            each(seqs),
        )

    def put(self, conversation: str, position: int, turn: TurnDraft) -> int:
        """Store a turn, or fill in what the stored one lacks. Returns its key."""
        fillable = ("id", "time", "parent", "tokenizer", "token_root", "token_count")
        tokens = turn.tokens
        root, count = (
            (None, None) if tokens is None else (self.chunks.put(tokens), len(tokens) // 3)
        )
        key: int = self._db.value(
            "INSERT INTO turns (conversation, position, speaker, text, "
            f"{', '.join(fillable)}) VALUES ({', '.join('?' * 10)}) ON CONFLICT DO UPDATE SET "
            f"{', '.join(f'{name} = coalesce({name}, excluded.{name})' for name in fillable)} "
            "RETURNING key",
            *(conversation, position, turn.speaker, turn.text),
            *(turn.id, turn.time, turn.parent, turn.tokenizer, root, count),
        )
        self._db.run_many(
            "INSERT OR REPLACE INTO turn_requests VALUES (?, ?, ?)",
            [(key, number, request) for number, request in enumerate(turn.request_ids)],
        )
        if turn.parent is not None:
            self._db.run("INSERT OR IGNORE INTO branches (turn) VALUES (?)", key)
        return key

    def replace_reply(self, old: int, new: int) -> None:
        """Make the later pass `new` the reply, and `old` one of the turns that led to it."""
        passes = self.requests(old) + self.requests(new)
        self._db.run("DELETE FROM turn_requests WHERE turn IN (?, ?)", old, new)
        self._db.run_many(
            "INSERT INTO turn_requests VALUES (?, ?, ?)", [(new, *row) for row in enumerate(passes)]
        )
        self.set_order(new, new, self.previous(old))
        self._db.run("UPDATE turns SET reply = ?, previous = NULL WHERE reply = ?", new, old)
        sql = "UPDATE exchanges SET seen = json_array(json_array(0, own_turn))"
        self._db.run(f"{sql} WHERE turn = ? AND seen IS NULL", old)
        for table in ("exchanges", "histories"):
            self._db.run(f"UPDATE {table} SET turn = ? WHERE turn = ?", new, old)

    def delete(self, turns: Sequence[int]) -> None:
        """Delete turns, and those of their tokens that no other turn shares."""
        sql = f"SELECT 1 FROM turns WHERE key IN {EACH} AND token_root NOT NULL LIMIT 1"
        had_tokens = self._db.value(sql, each(turns))
        for table in _TABLES_BY_TURN:
            self._db.run(f"DELETE FROM {table} WHERE turn IN {EACH}", each(turns))
        self._db.run(f"DELETE FROM turns WHERE key IN {EACH}", each(turns))
        if had_tokens:
            self.chunks.delete_unused()

    def set_order(self, key: int, reply: int | None, previous: int | None) -> None:
        """Set the reply that a turn belongs to and, on a reply, the reply before it."""
        self._db.run("UPDATE turns SET reply = ?, previous = ? WHERE key = ?", reply, previous, key)

    def set_sampling(self, key: int, sampling: SamplingSettings | None, finish: str | None) -> None:
        given = sampling and sampling.model_dump_json(exclude_none=True)
        self._db.run("UPDATE turns SET sampling = ?, finish = ? WHERE key = ?", given, finish, key)

    def mark_branch_named(self, turn: int) -> None:
        """Record that a run's caller named this turn's parent, so that it holds across layers."""
        self._db.run("UPDATE branches SET named = 1 WHERE turn = ?", turn)

    def requests(self, turn: int) -> list[str]:
        """Return the request or completion ids of a reply's passes, in order."""
        sql = "SELECT request FROM turn_requests WHERE turn = ? ORDER BY pass"
        return self._db.column(sql, turn)

    def replies_for_requests(self, requests: Iterable[str]) -> list[tuple[int, str]]:
        """Return (reply, request) for each of these request or completion ids in a reply."""
        sql = f"SELECT turn, request FROM turn_requests WHERE request IN {EACH} ORDER BY turn"
        return self._db.all(sql, each(requests))

    def previous(self, turn: int) -> int | None:
        """Return the reply before this one."""
        previous: int | None = self._db.value("SELECT previous FROM turns WHERE key = ?", turn)
        return previous

    def following(self, turns: Iterable[int]) -> list[int]:
        """Return the replies that come directly after these."""
        return self._db.column(f"SELECT key FROM turns WHERE previous IN {EACH}", each(turns))

    def label(self, turn: int) -> str:
        """Return a turn's label for messages, as in `chat-1#3`."""
        sql = "SELECT conversation || '#' || (position + 1) FROM turns WHERE key = ?"
        return str(self._db.value(sql, turn))

    def captured_states(self, request: str) -> list[CapturedState]:
        """Return the States of a request id, or else of every request under a completion id.

        Removed States are included.
        """
        part = (
            "SELECT id, space, model, request_id, {present}, layer, site, {memory} FROM {table} "
            "CROSS JOIN spaces ON spaces.key = space WHERE completion_id IN (?, ?)"
        )
        stored = part.format(table="states", present=1, memory="tier IS ?")
        removed = part.format(table="tombstones", present=0, memory="NULL")
        keys = (request, names.completion_id(request))
        rows = self._db.all(f"{stored} UNION ALL {removed}", MEMORY_TIER, *keys, *keys)
        captures = [CapturedState(*row) for row in rows]
        meant = names.matching_requests(request, (capture.request_id for capture in captures))
        return [capture for capture in captures if capture.request_id in meant]

    def branches(self, reply: int) -> list[Branch]:
        """Return the `parent` refs on a reply and on the prompts that led to it."""
        rows = self._db.all(
            "SELECT t.parent, b.request, b.state, b.named FROM turns t "
            "CROSS JOIN branches b ON b.turn = t.key WHERE t.reply = ?",
            reply,
        )
        return [Branch(*row) for row in rows]

    def with_parents(self) -> list[int]:
        """Return the turns that have a `parent` ref."""
        return self._db.column("SELECT turn FROM main.branches")

    def unresolved_branches(
        self, among: Iterable[int] | None = None
    ) -> list[tuple[int, int | None, str]]:
        """Return (turn, its reply, ref) for each `parent` that fits no State yet, among turns."""
        sql = "SELECT t.key, t.reply, t.parent FROM {} CROSS JOIN turns t ON t.key = b.turn WHERE"
        if among is None:
            return self._db.all(f"{sql.format('branches b')} {_IS_UNRESOLVED}")
        listed = sql.format("json_each(?) j CROSS JOIN branches b ON b.turn = j.value")
        return self._db.all(f"{listed} {_IS_UNRESOLVED}", each(sorted(set(among))))

    def waiting_for(self, requests: Iterable[str]) -> list[int]:
        """Return the turns whose unresolved `parent` could mean an unnamed State of these requests.

        Such a ref names one of the requests, could begin an id, or has an `@layer`. The rows go
        unchecked, as they only pick turns to read.
        """
        if not self._db.value(f"SELECT 1 FROM main.branches b WHERE {_IS_UNRESOLVED} LIMIT 1"):
            return []
        return self._db.column(
            "SELECT t.key FROM main.branches b CROSS JOIN main.turns t ON t.key = b.turn "
            f"WHERE {_IS_UNRESOLVED} AND (t.parent IN {EACH} "
            "OR t.parent NOT GLOB '*[^0-9a-fA-F]*' OR instr(t.parent, '@'))",
            each(form for request in requests for form in names.request_id_forms(request)),
        )

    def resolve_branch(self, turn: int, request: str | None, state: str | None) -> None:
        sql = "UPDATE branches SET request = ?, state = ? WHERE turn = ?"
        self._db.run(sql, request, state, turn)

    def replies_branching_from(self, requests: Iterable[str]) -> list[int]:
        return self._db.column(
            "SELECT t.reply FROM branches b CROSS JOIN turns t ON t.key = b.turn "
            f"WHERE b.request IN {EACH} AND t.reply NOT NULL",
            each(requests),
        )

    def bind(self, capture: CapturedState, replies: Mapping[int, str]) -> None:
        """Replace the replies that a State is bound to. Each comes with its id for the request."""
        self._db.run("DELETE FROM bindings WHERE state = ?", capture.id)
        self._db.run_many(
            "INSERT INTO bindings VALUES "
            "(?1, ?2, ?3, (SELECT seen FROM exchanges WHERE request = ?4 AND +turn = ?2))",
            [(capture.id, turn, capture.space, request) for turn, request in replies.items()],
        )

    def bound_states(self, turns: Iterable[int]) -> list[str]:
        sql = f"SELECT DISTINCT state FROM bindings WHERE turn IN {EACH}"
        return self._db.column(sql, each(turns))

    def replies_without_state_after(self, states: Iterable[str]) -> list[tuple[str, int]]:
        """Return (State, next reply) where no State of that reply is in its space or its child."""
        return self._db.all(
            "SELECT b.state, t.key FROM json_each(?) CROSS JOIN bindings b ON b.state = value "
            "CROSS JOIN turns t ON t.previous = b.turn WHERE NOT EXISTS "
            "(SELECT 1 FROM bindings next WHERE next.turn = t.key AND "
            "(next.space = b.space OR EXISTS "
            "(SELECT 1 FROM edges WHERE child = next.state AND parent = b.state))) ORDER BY 1, 2",
            each(states),
        )


class Exchanges:
    """The exchanges that Manifold saw, and the history digests by which later ones repeat them."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self.prompts = Prompts(db)

    def by_id(self, exchange_id: str) -> ExchangeRow | None:
        return next(iter(self._select("id = ?", exchange_id)), None)

    def with_history(
        self, digest: str, label: str | None, scope: str | None, after: int = 0
    ) -> Iterator[History]:
        """Yield a scope's histories with this digest, and with this label if one is given.

        They end after the turn `after`. They are read as they are asked for, since any number may
        begin with the same greeting.
        """
        sql = (
            f"SELECT {_EXCHANGE_COLUMNS}, h.prompt, h.reply FROM histories h "
            "CROSS JOIN exchanges e ON e.turn = h.turn AND e.own_turn = h.own_turn "
            "WHERE h.digest = ?1 AND h.turn > ?2 AND (?3 IS NULL OR e.label = ?3) "
            f"AND {_IS_IN_SCOPE.format('h.turn', '?5')} ORDER BY h.turn LIMIT ?4"
        )
        while rows := self._db.all(sql, digest, after, label, _HISTORIES_PER_READ, scope):
            for *row, prompt, reply in rows:
                yield History(exchange := ExchangeRow(*row), prompt, decode_pieces(reply))
            after = exchange.turn

    def with_reply_key(self, reply_key: str, scope: str | None) -> list[ExchangeRow]:
        """Return the passes of one reply in a scope, newest first."""
        where = f"reply_key = ? AND {_IS_IN_SCOPE.format('e.turn', '?')}"
        return self._select(f"{where} ORDER BY turn DESC, own_turn DESC", reply_key, scope)

    def any_resumed(self) -> bool:
        """Return whether any exchange had a stored history put before its own messages."""
        return bool(self._db.value("SELECT 1 FROM main.exchanges WHERE resumes NOT NULL LIMIT 1"))

    def of_turn(self, own_turn: int) -> ExchangeRow | None:
        """Return the exchange that gave this turn, which may be an early pass of a reply."""
        where = "turn = (SELECT reply FROM turns WHERE key = ?1) AND own_turn = ?1"
        return next(iter(self._select(where, own_turn)), None)

    def of_requests(self, requests: Iterable[str]) -> list[ExchangeRow]:
        return self._select(f"request IN {EACH}", each(requests))

    def rename_request(self, old: str, new: str) -> None:
        """Replace a request id, also in the branches and aliases that wait for its deposit."""
        for table in ("exchanges", "turn_requests"):
            self._db.run(f"UPDATE {table} SET request = ? WHERE request = ?", new, old)
        sql = (
            "UPDATE OR REPLACE erased_requests SET request = ?, completion_id = ? WHERE request = ?"
        )
        self._db.run(sql, new, names.completion_id(new), old)
        waiting = "SELECT turn FROM branches WHERE request IS NULL AND state IS NULL"
        sql = f"UPDATE turns SET parent = ? WHERE key IN ({waiting}) AND parent = ?"
        self._db.run(sql, new, old)
        sql = "UPDATE OR REPLACE aliases SET deposit = ? WHERE waiting AND deposit = ?"
        self._db.run(sql, f"{new}.safetensors", f"{old}.safetensors")

    def any_rootless(self, turns: Iterable[int]) -> bool:
        """Return whether something unrecorded came before any of these replies."""
        return bool(self._select(f"rootless AND turn IN {EACH}", each(turns)))

    def put(
        self, row: ExchangeRow, histories: Mapping[str, History], seen: list[tuple[int, int]] | None
    ) -> None:
        """Store an exchange. A further pass gives the ranges of its reply's turns that it saw."""
        spans = seen and json.dumps(seen)
        columns = f"{', '.join(row._fields)}, seen"
        self._db.run(f"INSERT INTO exchanges ({columns}) VALUES ({'?, ' * len(row)}?)", *row, spans)
        self._db.run_many(
            "INSERT OR REPLACE INTO histories VALUES (?, ?, ?, ?, ?)",
            [
                (digest, row.turn, row.own_turn, history.prompt, encode_pieces(history.reply))
                for digest, history in histories.items()
            ],
        )

    def _select(self, where: str, *parameters: object) -> list[ExchangeRow]:
        rows = self._db.all(
            f"SELECT {_EXCHANGE_COLUMNS} FROM exchanges e WHERE {where}", *parameters
        )
        return [ExchangeRow(*row) for row in rows]
