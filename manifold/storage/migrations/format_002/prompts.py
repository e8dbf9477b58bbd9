"""Record which turns each request was given, and the looser digests by which it is continued.

Format 1 kept only a digest of each history. A prompt is worked out from the order of the turns, and
is accepted only if it has that digest. So one with erased turns stays unknown.
"""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from manifold.schemas import names
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.history_digests import TAIL_LENGTHS, Digests, Line, is_instruction
from manifold.storage.migrations.steps import Migration

_SCRIPT = """
-- The messages of a recorded request. Each is a turn's key, or [key, start, stop] for part of one.
-- Without pins they are those of `earlier`, and then `added`. With pins they are the newest
-- dialogue along the chain of `earlier` rows, with each pinned message put in at its index.
CREATE TABLE prompts (
    turn    INTEGER PRIMARY KEY,  -- the exchange's own turn
    earlier INTEGER,              -- the prompt that it builds on; 0 if that is not recorded
    added   TEXT NOT NULL,        -- JSON: messages
    pinned  TEXT,                 -- JSON: [index, message] for system prompts and a kept opening
    length  INTEGER NOT NULL,     -- how many of its messages are dialogue, and no system prompt
    digest  TEXT NOT NULL,        -- of that dialogue
    prefill INTEGER NOT NULL,     -- how many characters of the reply the client gave
    extends INTEGER               -- the reply that those came from, if it is a stored one
);
CREATE INDEX prompts_by_extended ON prompts (extends) WHERE extends IS NOT NULL;

-- What the history is: the prompt of the row `prompt`, and then the messages `reply` (JSON), which
-- the exchange with this `own_turn` gave.
ALTER TABLE histories ADD COLUMN own_turn INTEGER NOT NULL DEFAULT 0;
ALTER TABLE histories ADD COLUMN prompt INTEGER NOT NULL DEFAULT 0;
ALTER TABLE histories ADD COLUMN reply TEXT NOT NULL DEFAULT '[]';
UPDATE histories SET own_turn = turn, reply = json_array(turn);

-- For one of several passes, JSON: the [first, last] keys of the reply's turns that it saw.
ALTER TABLE exchanges ADD COLUMN seen TEXT;
ALTER TABLE bindings ADD COLUMN seen TEXT;
"""

_PUT_HISTORY = """
INSERT INTO histories VALUES (?, ?, ?, ?, ?) ON CONFLICT (digest, turn)
DO UPDATE SET own_turn = excluded.own_turn, prompt = excluded.prompt, reply = excluded.reply
"""

_BOUND_REQUESTS = """
SELECT state, request_id FROM bindings CROSS JOIN states ON id = state WHERE turn = ?1
UNION SELECT state, request_id FROM bindings CROSS JOIN tombstones ON id = state WHERE turn = ?1
"""

_EARLIER_TURNS = """
SELECT t.key FROM turns r CROSS JOIN turns t USING (conversation) WHERE r.key = ?1
AND t.position < r.position AND t.reply IS NOT ?1 AND t.speaker != 'reasoning' ORDER BY t.position
"""


class _Prompt(NamedTuple):
    """What a later exchange needs of a prompt. It holds no text, as all are kept in memory."""

    verbatim: str
    dialogue: str
    format1: str
    length: int
    last: tuple[int, ...]
    """The keys of the end of its dialogue."""
    reply: tuple[int, ...] = ()
    """The key of its reply, unless it was only read."""


_EMPTY = _Prompt(Digests().verbatim, Digests().dialogue, Digests().format1, 0, ())


def migrate(migration: Migration) -> None:
    """Add the table and the columns, and fill them in for each recorded reply in turn."""
    db = migration.db
    db.run_script(_SCRIPT)
    known: dict[int, _Prompt] = {}
    for reply in db.column("SELECT DISTINCT turn FROM exchanges ORDER BY turn"):
        _migrate_reply(db, reply, known)


def _migrate_reply(db: Database, reply: int, known: dict[int, _Prompt]) -> None:
    """Work out the prompt of each of a reply's passes, and which of its turns each saw."""
    sql = "SELECT key, speaker FROM turns WHERE reply = ? ORDER BY key"
    turns: dict[int, str] = dict(db.all(sql, reply))
    stored = set(db.column("SELECT digest FROM histories WHERE turn = ?", reply))
    sql = "SELECT own_turn, label, request FROM exchanges WHERE turn = ? ORDER BY own_turn"
    exchanges = db.all(sql, reply)
    passes: list[int] = []
    read: dict[int | None, list[int]] = {}
    for own_turn, label, request in exchanges:
        own = [key for key in turns if max(passes, default=0) < key <= own_turn]
        new = [key for key in own if key != own_turn and turns[key] != "reasoning"]
        for earlier, shown in _starts(db, reply, passes):
            added = [key for key in shown if key not in known or known[key].reply] + new
            if (before := _EMPTY if earlier is None else known.get(earlier)) is None:
                continue
            prompt = _extended(db, before, added)
            if (whole := _extended(db, prompt, [own_turn])).format1 not in stored:
                continue
            if turns.get(own_turn) == "assistant":
                prompt = prompt._replace(reply=(own_turn,))
            else:
                prompt, added = whole, [*added, own_turn]
            known[own_turn], read[own_turn] = prompt, read.get(earlier, []) + added
            row = own_turn, earlier, each(added), prompt.length, prompt.dialogue
            db.run("INSERT INTO prompts VALUES (?, ?, ?, NULL, ?, ?, 0, NULL)", *row)
            _put_histories(db, reply, own_turn, exchanges[0][0], label, known)
            break
        passes.append(own_turn)
        if len(exchanges) > 1:
            _put_seen(db, reply, request, list(turns), {*own, *read.get(own_turn, ())})


def _put_seen(db: Database, reply: int, request: str, turns: list[int], seen: set[int]) -> None:
    runs = [list(run) for is_seen, run in groupby(turns, seen.__contains__) if is_seen]
    spans = json.dumps([[run[0], run[-1]] for run in runs])
    db.run("UPDATE exchanges SET seen = ? WHERE turn = ? AND request = ?", spans, reply, request)
    for state, full_id in db.all(_BOUND_REQUESTS, reply):
        if request in names.request_id_forms(full_id):
            db.run("UPDATE bindings SET seen = ? WHERE turn = ? AND state = ?", spans, reply, state)


def _starts(db: Database, reply: int, passes: list[int]) -> Iterator[tuple[int | None, list[int]]]:
    """Yield each way in which a prompt may have begun: an earlier prompt, and the turns after."""
    for earlier in reversed(passes):
        yield earlier, [earlier]
        yield earlier, []
    parents = db.column(
        "SELECT previous FROM turns WHERE key = ?1 AND previous NOT NULL UNION SELECT r.turn "
        "FROM turns t CROSS JOIN turn_requests r ON r.request = t.parent WHERE t.reply = ?1",
        reply,
    )
    recorded = False
    for parent in parents:
        own = db.column("SELECT own_turn FROM exchanges WHERE turn = ? ORDER BY own_turn", parent)
        recorded |= bool(own)
        for key in reversed(own):
            yield key, [key]
            yield own[0], [key]
    yield None, []
    if not recorded:  # Then `generate` may have gone on from a transcript's turns.
        yield None, db.column(_EARLIER_TURNS, reply)


def _put_histories(
    db: Database,
    reply: int,
    own_turn: int,
    first: int,
    label: str | None,
    known: dict[int, _Prompt],
) -> None:
    prompt, rows = known[own_turn], []
    for start in (key for key in (first, own_turn) if key in known):
        after = _extended(db, known[start], list(prompt.reply))
        digests = Digests(after.verbatim, after.dialogue, tuple(_lines(db, list(after.last))))
        found_by = [after.format1, *digests.all(label)]
        rows += [(digest, reply, own_turn, start, each(prompt.reply)) for digest in found_by]
    if prompt.last and _lines(db, [prompt.last[-1]])[0][0] != "assistant":
        rows.append((prompt.dialogue, reply, own_turn, own_turn, "[]"))
    db.run_many(_PUT_HISTORY, rows)


def _extended(db: Database, prompt: _Prompt, keys: list[int]) -> _Prompt:
    lines = _lines(db, keys)
    digests = Digests(prompt.verbatim, prompt.dialogue, format1=prompt.format1).extended(lines)
    dialogue = [key for key, line in zip(keys, lines, strict=True) if not is_instruction(line[0])]
    last = (*prompt.last, *dialogue)[-TAIL_LENGTHS[0] :]
    length = prompt.length + len(dialogue)
    return _Prompt(digests.verbatim, digests.dialogue, digests.format1, length, last)


def _lines(db: Database, keys: list[int]) -> list[Line]:
    rows = db.all(f"SELECT key, speaker, text FROM turns WHERE key IN {EACH}", each(keys))
    by_key = {key: (speaker, text) for key, speaker, text in rows}
    return [by_key[key] for key in keys]
