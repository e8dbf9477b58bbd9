"""Storing a transcript's turns, and the lineage that their order records. Inside a write."""

from collections import defaultdict

from manifold.codecs import text, transcript
from manifold.ingest.sources import Skip, Source, note
from manifold.lineage import turn_edges
from manifold.schemas import checks
from manifold.schemas.errors import Conflict, InvalidInput
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.turns import TurnDraft
from manifold.storage import Storage
from manifold.storage.catalog.turns import TurnRow

_MODEL_SPEAKERS = {"assistant", "model", "ai", "gpt", "bot"}
_COMPARED = ("speaker", "text", "id", "time", "parent", "tokenizer", "tokens")


def store(storage: Storage, source: Source, options: IngestOptions, report: IngestReport) -> None:
    """A turn is its position, so a bad line refuses the file: nothing after it can be placed."""
    conversations: defaultdict[str, list[TurnDraft]] = defaultdict(list)
    try:
        for turn in transcript.decode(source.data):
            conversations[options.conversation_prefix + turn.conversation].append(turn)
    except text.UnfinishedRecord as unfinished:
        if not conversations:
            raise
        note(report, source.path, unfinished)  # The lines before it are whole.

    added, changed, replies = 0, [], []
    with storage.attempt():
        for name, turns in conversations.items():
            _require_distinct(turns)
            stored = storage.turns.of_conversation(name)
            added += max(0, len(turns) - len(stored))
            if _merge(storage, name, stored, turns):
                changed += _order(storage, name)
            replies += [turn.key for turn in stored if turn.reply == turn.key]
    report.turns += added

    bound = storage.turns.bound_states(replies)
    cuts = storage.edges.cuts(bound)
    if cuts and options.restore:
        storage.edges.forget_cuts(bound)
        changed += replies
    turn_edges.resolve_branches(storage)
    turn_edges.relink_replies(storage, changed)
    if cuts and not options.restore:
        edges = checks.counted(len(cuts), "edge")
        raise Skip("cut", f"{edges} that it records had been cut. --restore brings them back.")
    if not changed and not added:
        raise Skip("present", "It is already in the store.")


def _require_distinct(turns: list[TurnDraft]) -> None:
    first_lines: dict[tuple[str, str], int] = {}
    for turn in turns:
        labels = [("request_id", request) for request in turn.request_ids]
        for key, value in [*labels, ("id", turn.id)] if turn.id else labels:
            if (key, value) in first_lines:
                raise InvalidInput(
                    f"Line {turn.line} repeats the {key} {checks.quoted(value)} of line "
                    f"{first_lines[key, value]}. Within a conversation each belongs to one turn, "
                    "and a request_id goes on the reply alone."
                )
            first_lines[key, value] = turn.line


def _merge(storage: Storage, name: str, stored: list[TurnRow], turns: list[TurnDraft]) -> bool:
    """Store what is new, and say whether anything was."""
    changed = False
    for position, turn in enumerate(turns):
        if position >= len(stored) or _adds_to(storage, stored[position], turn):
            storage.turns.put(name, position, turn)
            changed = True
    return changed


def _adds_to(storage: Storage, stored: TurnRow, turn: TurnDraft) -> bool:
    """Whether the line fills in a field that the stored turn lacks. It may contradict none."""
    pairs = {field: (getattr(stored, field), getattr(turn, field)) for field in _COMPARED}
    requests = tuple(storage.turns.requests(stored.key))
    pairs["request_id"] = (requests or None, turn.request_ids or None)
    for field, (old, new) in pairs.items():
        if old is not None and new is not None and old != new:
            raise Conflict(
                f"Line {turn.line} disagrees in its {field} with turn {stored.position} of "
                f"{stored.conversation!r} in the store. If it is another conversation with the "
                "same name, ingest it with --conversation-prefix."
            )
    return any(old is None and new is not None for old, new in pairs.values())


def _order(storage: Storage, name: str) -> list[int]:
    """Work out which turns are replies and which follows which. Returns those that may differ."""
    turns = storage.turns.of_conversation(name)
    with_request = {turn.key for turn in turns if storage.turns.requests(turn.key)}
    # A reply that has no request id still breaks the chain, so it is known by its speaker.
    speakers = _MODEL_SPEAKERS | {t.speaker.casefold() for t in turns if t.key in with_request}
    replies: list[int] = []
    prompts: list[TurnRow] = []
    for turn in turns:
        if turn.speaker.casefold() not in speakers:
            prompts.append(turn)
            continue
        for member in [*prompts, turn]:
            before = replies[-1] if member is turn and replies else None
            if (member.reply, member.previous) != (turn.key, before):
                storage.turns.set_order(member.key, turn.key, before)
        replies.append(turn.key)
        prompts = []
    return replies
