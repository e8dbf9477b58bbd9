"""Know erased words and traces when they come again, so that they are not stored again.

An erasure leaves hashes of what it took, and the ids of the requests that said or read it. Call all
of these inside a write.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Protocol

import numpy as np

from manifold.codecs import text_rows
from manifold.lineage import edge_sync
from manifold.schemas import hashing, names
from manifold.schemas.exchanges import ASSISTANT
from manifold.schemas.literals import MEMORY_TIER
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import State, StateDraft
from manifold.schemas.tensors import Array
from manifold.storage import Storage, checkpoints
from manifold.storage.catalog.erasures import Outline, Reach
from manifold.storage.catalog.states import Tombstone
from manifold.storage.catalog.turns import TurnRow
from manifold.storage.history_digests import is_instruction, normalized

DISTINCTIVE_BYTES = 32
"""A text of this length is known by itself. Anyone might say a shorter one."""
ORIGINAL_KEY = "exported_id"
"""The metadata key by which a State from an exported table names the one that it copies."""


class Said(Protocol):
    """A message, or a turn before or after it is stored."""

    @property
    def speaker(self) -> str: ...

    @property
    def text(self) -> str: ...


# Words


def text_digest(text: str) -> str:
    """Hash a text, without the blank space that clients change."""
    return hashing.content_hash(b"text " + normalized(text).encode())


def place_digest(conversation: str, position: int, text: str) -> str:
    """Hash a text with its place, which tells even a short one from its equals elsewhere."""
    return hashing.content_hash(f"place {position} {conversation!r} {text}".encode())


def tokens_digest(tokens: bytes) -> str:
    return hashing.content_hash(b"tokens " + tokens)


def own_bytes(messages: Iterable[Said]) -> list[int]:
    """Measure each message, leaving out system prompts, which all of a program's users send."""
    return [len(m.text.encode()) for m in messages if not is_system_prompt(m)]


def is_system_prompt(message: Said) -> bool:
    return is_instruction(message.speaker)


def passages(
    messages: Sequence[Said],
    equal: Collection[int],
    certain: Collection[int] = (),
    *,
    pairs_count: bool,
) -> set[int]:
    """Pick the messages that repeat erased turns, and not just a phrase such as "Yes."

    Neighbours are judged together: they go if one is certain, or if they are distinctive.

    Args:
        messages: A history.
        equal: The indexes of those whose text is that of an erased turn.
        certain: The indexes of those that are known to be erased turns.
        pairs_count: Take two neighbours as distinctive, however short they are.
    """
    found: set[int] = set()
    for is_suspect, group in groupby(range(len(messages)), lambda i: i in equal or i in certain):
        run = list(group)
        sizes = own_bytes(messages[index] for index in run) if is_suspect else []
        is_distinctive = sum(sizes) >= DISTINCTIVE_BYTES or (pairs_count and len(sizes) > 1)
        if is_distinctive or any(index in certain for index in run):
            found.update(run)
    return found


def barred_indexes(storage: Storage, digests: Mapping[int, str], viewer: Viewer | None) -> set[int]:
    """Return the keys of those digests that an erasure keeps out."""
    barred = storage.erasures.barred_digests(digests.values(), viewer)
    return {index for index, digest in digests.items() if digest in barred}


def mark_left_out(storage: Storage, digests: Mapping[int, Iterable[str]]) -> None:
    """Record that turns were stored without their words, given the digests of each turn's."""
    storage.erasures.mark_turns(digests)
    storage.erasures.add_digests((each, turn) for turn, own in digests.items() for each in own)


def outlines(storage: Storage, turns: Sequence[TurnRow]) -> list[Outline]:
    """Reduce turns to what an erasure needs. A reply's prompts must come with it."""
    keys = [turn.key for turn in turns]
    openings, histories = storage.erasures.recorded(keys), defaultdict(list)
    for digest, reply in storage.erasures.histories(keys):
        histories[reply].append(digest)
    resent = {turn.key for group in resent_histories(storage, turns) for turn in group}
    opened = {turn.conversation for turn in turns if turn.position == 0}
    forks = [fork for name in opened for fork in storage.erasures.forks(name)]
    return [
        Outline(
            turn.key,
            turn.reply,
            turn.previous,
            requests=storage.turns.requests(turn.key),
            parents=[
                *(b.request or b.ref for b in storage.turns.branches(turn.key)),
                *([turn.parent] if turn.parent and turn.reply is None else []),
                *(origin for origin, reply in forks if reply == turn.key),
            ],
            text_digest=text_digest(turn.text) if turn.text else None,
            other_digests=[
                *histories[turn.key],
                place_digest(turn.conversation, turn.position, turn.text),
            ],
            opening=openings.get(turn.key),
            is_resent=turn.key in resent,
        )
        for turn in turns
    ]


def resent_histories(storage: Storage, turns: Iterable[TurnRow]) -> Iterator[list[TurnRow]]:
    """Yield the history that each of these turns' exchanges stored because it matched none."""
    for reply in storage.erasures.recorded({turn.reply for turn in turns if turn.reply}):
        prompts = sorted(turn for turn in storage.turns.with_prompts(reply) if turn.key != reply)
        passes = {
            row.own_turn for row in storage.exchanges.of_requests(storage.turns.requests(reply))
        }
        ends = [
            number
            for number, turn in enumerate(prompts, 1)
            if turn.speaker == ASSISTANT and turn.key not in passes
        ]
        if ends:
            yield prompts[: ends[-1]]


# Lineage


def later_replies(
    storage: Storage, replies: Iterable[int], requests: Iterable[str] = ()
) -> tuple[set[int], set[str]]:
    """Return these replies and all that had them or these requests in their history.

    The walk follows turns and not edges, so it needs no State, and neither `rm`, a cut edge nor
    `forget` stops it. The requests of all those replies are returned with them.
    """
    forgotten = {outline.turn: outline for outline in storage.erasures.forgotten()}
    after: defaultdict[int | str | None, list[int]] = defaultdict(list)
    for ref, reply in storage.erasures.branch_points():
        after[ref].append(reply)
    for origin, reply in storage.erasures.forks():
        after[origin].append(reply)
    for outline in forgotten.values():
        for earlier in (outline.previous, outline.reply, *outline.parents, *outline.requests):
            after[earlier].append(outline.turn)

    found, found_requests = set[int](), set[str]()
    new, new_requests = set(replies), set(requests)
    while new or new_requests:
        for reply in new:
            gone = forgotten.get(reply)
            new_requests.update(gone.requests if gone else storage.turns.requests(reply))
        found |= new
        found_requests |= new_requests
        spellings = {form for request in new_requests for form in _spellings(storage, request)}
        linked = {reply for each in new | spellings for reply in after[each]}
        linked.update(turn for turn, _ in storage.turns.replies_for_requests(new_requests))
        new, new_requests = linked.union(storage.turns.following(new)) - found, set()
    return found, found_requests


def _spellings(storage: Storage, request: str) -> set[str]:
    """Return every id by which a branch may name a request."""
    full_ids = {request, *(state.request_id for state in storage.turns.captured_states(request))}
    return {form for full_id in full_ids for form in names.request_id_forms(full_id)}


# States


def bar(storage: Storage, requests: Iterable[str], reach: Reach) -> None:
    """Keep this much of these requests out, by full ids where known, as clients reuse theirs."""
    for request in requests:
        full_ids = {state.request_id for state in storage.turns.captured_states(request)}
        storage.erasures.bar_requests(full_ids or [request], reach)


def refused_drafts(storage: Storage, drafts: Sequence[StateDraft], *, restore: bool) -> set[str]:
    """Return the ids of the drafts that an erasure keeps out. `restore` lets their requests in."""
    copies = set() if restore else _erased_copies(storage, drafts)
    if not storage.erasures.exist():
        return copies
    requests = {draft.request_id for draft in drafts if draft.request_id}
    reaches = {request: reach for request in requests if (reach := storage.erasures.reach(request))}
    if restore:
        for request in reaches:
            storage.erasures.admit_request(request)
        return set()
    return copies | {
        draft.id
        for draft in drafts
        if (reach := reaches.get(draft.request_id or ""))
        and _takes(
            reach, len(draft.payload.tensor), draft.payload.metadata, draft.payload.positions
        )
    }


def _erased_copies(storage: Storage, drafts: Sequence[StateDraft]) -> set[str]:
    """Return the rows of an exported table that copy an erased State, or an erased turn's text."""
    copies = [(d, str(of)) for d in drafts if (of := d.payload.metadata.get(ORIGINAL_KEY))]
    if not copies:
        return set()
    originals = list({original for _, original in copies})
    gone = set(storage.erasures.erased_states(originals)) - storage.states.present(originals)
    known: list[State | Tombstone] = [*storage.states.by_ids(originals)]
    known += storage.states.tombstones(originals)
    worded = {
        each.id for each in known if (storage.erasures.reach(each.request_id) or 0) >= Reach.WORDS
    }
    return {d.id for d, of in copies if of in gone or (of in worded and d.payload.text)}


def barred_states(storage: Storage, requests: Iterable[str]) -> list[State]:
    """Return the stored States of these requests that must go, with the traces made from them."""
    sources: dict[str, Reach] = {}
    for request in requests:
        for state in storage.turns.captured_states(request):
            if reach := storage.erasures.reach(state.request_id):
                sources[state.id] = reach
    return with_traces_made_from(storage, sources)


def with_traces_made_from(storage: Storage, sources: Mapping[str, Reach]) -> list[State]:
    """Return those of these States that their reach takes, and the traces that copy their rows."""
    found: dict[str, State] = {}
    seen: set[tuple[str, Reach]] = set()
    queue = list(sources.items())
    while queue:
        state_id, reach = queue.pop()
        if (state_id, reach) in seen:
            continue
        seen.add((state_id, reach))
        if state := storage.states.by_id(state_id):
            if not _takes_stored(storage, state, reach):
                continue
            found[state_id], reach = state, Reach.WORDS
            if state.rows == 1:
                continue
        made = storage.erasures.made_from([state_id])
        queue += [(child, min(reach, Reach.WORDS)) for child in made]
    return list(found.values())


def remove(storage: Storage, states: Sequence[State]) -> set[int]:
    """Remove States as erased, and return the spaces that must be scrubbed."""
    ids = [state.id for state in states]
    for model in {state.model for state in states}:
        storage.remove([state for state in states if state.model == model])
    edge_sync.on_states_removed(storage, ids)
    storage.erasures.mark_states(ids)
    checkpoints.remove_readers(storage, mounted=ids)
    return {tombstone.space for tombstone in storage.states.tombstones(ids)}


def _takes_stored(storage: Storage, state: State, reach: Reach) -> bool:
    if state.rows == 1 or reach > Reach.PROMPT:
        return _takes(reach, state.rows, {}, None)
    details = storage.states.payload(storage.vector_ref(state).seq, np.empty(0))
    if state.tier == MEMORY_TIER:  # It has no rows of its history, so it stays with its own turns.
        own = storage.turns.of_state(state.id)
        return not text_rows.is_within(details.metadata, (turn.text for turn in own))
    return _takes(reach, state.rows, details.metadata, details.positions)


def _takes(
    reach: Reach, rows: int, metadata: Mapping[str, object], positions: Array | None
) -> bool:
    """Return whether a State of a request goes. One row spells no words, and a trace does."""
    if reach == Reach.EVERYTHING or rows == 1:
        return reach == Reach.EVERYTHING
    # An engine's deposit counts from the prompt's last token. Any other trace may start anywhere.
    is_reply_only = "token_reduce" in metadata and (positions is None or positions.min() >= 0)
    return reach == Reach.WORDS or not is_reply_only
