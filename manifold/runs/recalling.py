"""The store's side of recall for a reply: find the passages, and read what a reply was given."""

from collections.abc import Iterator

from manifold.codecs import memory_frame, text_rows
from manifold.lineage.ancestry import COMPLETE
from manifold.lineage.gc_pause import gc_paused
from manifold.recall import excerpts
from manifold.recall.candidates import Passage
from manifold.recall.memories import Memories
from manifold.runs import delivery, history, history_matching, resuming
from manifold.schemas.exchanges import MemoryQuery
from manifold.schemas.literals import MEMORY_TIER
from manifold.schemas.memories import FoundPassage, FoundPassages, Recalled, RecalledPassage
from manifold.schemas.metadata import Metadata
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import Ref, State, ref_text
from manifold.storage import Storage
from manifold.storage.catalog.turns import TurnRow


def find(storage: Storage, memories: Memories, query: MemoryQuery) -> FoundPassages:
    """Return the passages that answer a request, as far as its scope and its branch see."""
    picked = _search(storage, memories, query) if query.spans is None else []
    with storage.read():
        picked += _still_stored(storage, query.spans or [], Viewer(query.scope))
        return FoundPassages(passages=[_with_rows(storage, each, query.model) for each in picked])


def _search(storage: Storage, memories: Memories, query: MemoryQuery) -> list[Passage]:
    request = query.as_exchange()
    with storage.read(), gc_paused():
        messages = resuming.expand(storage, request)[0].messages
        position = history_matching.position(storage, request)
        abandoned = storage.conversations.abandoned(position) if position else []
    if not (text := delivery.question(messages) if query.text is None else query.text):
        return []
    held = {each for message in messages for each in message.texts}
    return excerpts.pick(memories.find(text, query.scope, abandoned), held=held)


def _still_stored(
    storage: Storage, spans: list[tuple[int, int, int]], viewer: Viewer
) -> list[Passage]:
    """Return those of these passages that the caller sees, and that have not been erased."""
    rows = storage.turns.by_keys([key for key, _, _ in spans])
    turns = {turn.key: turn for turn in history.visible(storage, rows, viewer)}
    return [
        Passage(turns[key], (start, end))
        for key, start, end in spans
        if key in turns and start < end <= len(turns[key].text)
    ]


def read(storage: Storage, ref: Ref, viewer: Viewer | None) -> Recalled:
    """Return what was recalled for the reply that a ref means."""
    with storage.read():
        reply = history.turn_of(storage, ref_text(ref), viewer)
        return of_reply(storage, reply, viewer)


def of_reply(storage: Storage, reply: TurnRow | None, viewer: Viewer | None) -> Recalled:
    """Return what was recalled for a turn. Call it inside a read."""
    if not (rows := storage.recalls.of_reply(reply.key) if reply else []):
        return Recalled(passages=[], delivered=None)
    sources = storage.turns.by_keys([row.source for row in rows])
    turns = {turn.key: turn for turn in history.visible(storage, sources, viewer)}
    passages = [
        _as_record(Passage(turns[row.source], (row.start, row.end)))
        for row in rows
        if row.source in turns
    ]
    delivered = rows[0].delivered
    return Recalled(passages=passages, delivered=delivered, forgotten=len(rows) - len(passages))


def _as_record(passage: Passage) -> RecalledPassage:
    start, end = passage.span
    return RecalledPassage(turn=passage.turn.record(), start=start, end=end, text=passage.text)


def _with_rows(storage: Storage, passage: Passage, model: str) -> FoundPassage:
    """Add the rows of a trace that spells the whole passage, or else the reason that none does."""
    turn, record = passage.turn, _as_record(passage)
    found = FoundPassage(**dict(record), key=turn.key)
    lines = memory_frame.line_spans(turn.text, *passage.span)
    reason = f"{record.turn.id} has no memory trace of {model}."
    for trace, metadata in _traces(storage, turn.key, model):
        rows = [text_rows.rows_of(metadata, turn.text, *line) for line in lines]
        if None in rows:
            reason = f"The memory trace of {record.turn.id} lacks some of the passage's rows."
        elif trace.ancestry not in COMPLETE:
            reason = f"The ancestry of the memory trace of {record.turn.id} is {trace.ancestry}."
        else:
            return found.model_copy(update={"trace": trace.id, "rows": rows})
    return found.model_copy(update={"reason": reason})


def _traces(storage: Storage, turn: int, model: str) -> Iterator[tuple[State, Metadata]]:
    """Yield this model's memory traces of the requests that read or wrote a turn."""
    known = storage.models.find(model)
    for state in storage.states.by_seqs([seq for seq, _ in storage.turns.states_of([turn])[turn]]):
        if state.tier == MEMORY_TIER and known and state.model == known.name:
            _, metadata, _ = storage.states.details([state.id])[state.id]
            yield state, metadata
