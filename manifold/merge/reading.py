"""The source's second step: read a part of a plan as a bundle. It changes nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from manifold import limits
from manifold.errors import Damaged, TooLarge
from manifold.merge import histories
from manifold.merge.records import (
    Bundle,
    BundleQuery,
    PortableConversation,
    PortableState,
    PortableTurn,
    TurnDetails,
)
from manifold.schemas.metadata import without_words
from manifold.schemas.states import State
from manifold.schemas.tensors import Array
from manifold.storage import Storage, scopes
from manifold.storage.catalog.portable import Portable
from manifold.storage.catalog.states import Tombstone, pack_array
from manifold.storage.catalog.tensor_locations import TensorLocation
from manifold.storage.token_trees import TOKEN_BYTES


def read(storage: Storage, query: BundleQuery) -> Bundle:
    """Read a bundle from one snapshot, leaving out what has been removed since the plan.

    Raises:
        Damaged: One of its catalog rows is damaged.
        TooLarge: Several tensors, or turns' tokens, are asked for that exceed one reply.
    """

    def reader() -> Bundle:
        states = storage.states.by_ids(query.states)
        tensors = dict(_tensors(storage, states, query.with_tensor))
        damaged = [state_id for state_id, tensor in tensors.items() if tensor is None]
        states = [state for state in states if tensors.get(state.id, True) is not None]
        models = map(storage.models.get, {state.model for state in states})
        asked = (_conversation(storage, *each) for each in query.conversations.items())
        conversations = list(filter(None, asked))
        portable = list(_states(storage, states, tensors, set(query.without_text)))
        traces = {state.id for state in states if state.rows > 1 and state.id in tensors}
        readers = _readers(conversations, [each for each in portable if each.id in traces])
        return Bundle(
            models=list(map(storage.models.describe, models)),
            conversations=conversations,
            turns=list(_turn_details(storage, query.turns)),
            receipts=list(filter(None, map(storage.receipts.by_id, query.receipts))),
            states=portable,
            histories=histories.outline(storage, readers),
            damaged=damaged,
        )

    return storage.read_tensors(reader)


def _readers(conversations: list[PortableConversation], traces: list[PortableState]) -> set[str]:
    """Return the requests whose tokens or rows may spell turns that are not in the bundle."""
    requests = [request for each in traces for request in (each.request_id, *each.copies.values())]
    for each in conversations:
        if each.origin is not None or any(turn.parent for turn in each.turns):
            requests += (request for turn in each.turns for request in turn.requests)
    return set(filter(None, requests))


def _conversation(storage: Storage, name: str, count: int) -> PortableConversation | None:
    rows, turns = Portable(storage.db), storage.turns.of_conversation(name)
    if not turns or (row := storage.conversations.get(name)) is None:
        return None
    last = turns[:count][-1]
    is_in_exchange = last.reply and storage.exchanges.of_turn(last.reply)  # Which comes whole.
    turns = [t for t in turns if t.position < count or (is_in_exchange and t.reply == last.reply)]
    keys = {turn.key for turn in turns}
    requests, branches, exchanges = rows.requests(keys), rows.branches(keys), rows.exchanges(keys)
    erased, recalls, imported = (
        storage.erasures.among(keys),
        rows.recall_counts(keys),
        rows.imported(keys),
    )
    propositions = storage.text_index.propositions(
        {turn.key: turn.text for turn in turns if turn.key in imported}
    )
    marked = set(storage.experiments.marked_turns(keys))
    sharing = storage.turns.replies_for_requests(r for own in requests.values() for r in own)
    others = storage.conversations.scopes_of(turn for turn, _ in sharing if turn not in keys)
    return PortableConversation(
        name=name,
        scope=row.scope,
        label=row.label,
        origin=row.origin and (row.origin if storage.turns.by_keys([row.origin]) else 0),
        shares_requests_with=list({*others.values()}),
        turns=[
            PortableTurn(
                **_with(turn._asdict(), sampling=turn.sampling and turn.record().sampling),
                is_experiment=turn.key in marked,
                is_erased=turn.key in erased,
                requests=requests[turn.key],
                branch=branches.get(turn.key),
                exchange=exchanges.get(turn.key),
                resumed=storage.checkpoints.receipt(turn.key) if turn.key in exchanges else None,
                recalls=recalls.get(turn.key, 0),
                imported=propositions[turn.key] if turn.key in imported else None,
            )
            for turn in turns
        ],
    )


def _turn_details(storage: Storage, keys: Sequence[int]) -> Iterator[TurnDetails]:
    turns = storage.turns.by_keys(keys)
    _require_one_reply([TOKEN_BYTES * (turn.token_count or 0) for turn in turns])
    for turn in turns:
        recalls = storage.recalls.of_reply(turn.key)
        yield TurnDetails(key=turn.key, tokens=storage.turns.tokens(turn), recalls=recalls)


def _tensors(
    storage: Storage, states: list[State], wanted: list[str]
) -> Iterator[tuple[str, Array | None]]:
    """Yield the id and the tensor of each wanted State, or None for a tensor that is damaged."""
    sizes = Portable(storage.db).state_sizes(wanted)
    _require_one_reply(list(sizes.values()))
    ids = [state.id for state in sorted(states, key=lambda state: state.model) if state.id in sizes]
    for batch in storage.tensor_locations.batches_of(ids):
        found: Sequence[bytes | None]
        try:
            found = storage.tensor_bytes(batch)
        except Damaged:
            found = _sound_bytes(storage, batch)
        for location, data in zip(batch, found, strict=True):
            yield location.id, None if data is None else location.tensor_from(data)


def _sound_bytes(storage: Storage, batch: list[TensorLocation]) -> list[bytes | None]:
    """Read what is intact of one model's tensors, in one scan, since each failed read is slow."""
    from manifold.storage import recovery  # It imports Lance.

    found = {each.seq: storage.tensor_files.read(each.hash) for each in batch if each.is_file}
    in_table = {each.seq: each for each in batch if not each.is_file}
    table = storage.table(storage.models.by_key(batch[0].model))
    for rows in recovery.scan(table) if in_table else ():
        if isinstance(rows, recovery.RowBatch):
            for seq, state_id, vector in zip(*rows, strict=True):
                if seq in in_table and in_table[seq].id == state_id:
                    found[seq] = in_table[seq].bytes_from_vector(vector)
    return [found[each.seq] if each.matches(found.get(each.seq, b"")) else None for each in batch]


def _states(
    storage: Storage, states: list[State], tensors: dict[str, Array | None], without_text: set[str]
) -> Iterator[PortableState]:
    rows, ids = Portable(storage.db), [state.id for state in states]
    edges, roots = rows.edges(ids), rows.roots(ids)
    marked_or_cut = rows.marked(ids).union(rows.cuts(ids))
    designs = storage.experiments.marks(ids)
    for state in states:
        payload = storage.states.payload(storage.vector_ref(state).seq, np.empty(0))
        text, metadata = payload.text, payload.metadata
        arrays = {"token_ids": payload.token_ids}
        if state.id in without_text:
            text, metadata, arrays = None, without_words(metadata), {}
        if state.id in tensors:
            arrays |= {
                "tensor": tensors[state.id],
                "positions": payload.positions,
                "logits": payload.logits,
                "logit_positions": payload.logit_positions,
            }
        may_have_owner = state.request_id or edges[state.id] or state.id in marked_or_cut
        turn_edges = [edge for edge in edges[state.id] if edge.kind == "turn"]
        before = _stored_or_removed(storage, [edge.parent for edge in turn_edges])
        yield PortableState(
            **_with(vars(state), created_at=state.created_at.timestamp()),
            origin=payload.origin,
            source_model=payload.source_model,
            text=text,
            metadata=metadata,
            arrays={name: pack_array(a) for name, a in arrays.items() if a is not None},  # type: ignore[misc]
            experiment=designs.get(state.id),
            edges=edges[state.id],
            roots=roots[state.id],
            scopes=list(scopes.owners(storage, state)) if may_have_owner else [],
            follows=[
                *(parent.request_id for parent in before if parent.request_id),
                *(edge.parent for edge in turn_edges if edge.gap == "late"),
            ],
            copies=_copied_traces(storage, state) if state.rows > 1 else {},
        )


def _copied_traces(storage: Storage, trace: State) -> dict[str, str | None]:
    """Return what a trace was derived or mapped from, through any number of other traces."""
    found: dict[str, str | None] = {}
    queue = [] if trace.request_id else [trace.id]
    while queue:
        ids = [source for source in storage.edges.sources(queue.pop()) if source not in found]
        found |= dict.fromkeys(ids)
        for source in _stored_or_removed(storage, ids):
            found[source.id] = source.request_id
            if not source.request_id and (isinstance(source, Tombstone) or source.rows > 1):
                queue.append(source.id)
    return found


def _stored_or_removed(storage: Storage, ids: list[str]) -> list[State | Tombstone]:
    return [*storage.states.by_ids(ids), *storage.states.tombstones(ids)] if ids else []


def _with(fields: dict[str, Any], **changed: object) -> dict[str, Any]:
    return fields | changed


def _require_one_reply(sizes: list[int]) -> None:
    if len(sizes) > 1 and sum(sizes) > limits.FETCHED_BYTES:
        raise TooLarge(f"Those hold over {limits.FETCHED_BYTES:,} bytes. Ask for fewer.")
