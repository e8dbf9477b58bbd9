"""Storing a transcript's turns, and the lineage that their order records, inside a write."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress, pairwise, zip_longest
from operator import ne

from manifold import validation
from manifold.codecs import chat, text, transcript
from manifold.errors import Conflict, InvalidInput, NotFound
from manifold.ingest import erased_turns
from manifold.ingest.sources import Skip, SourceFile, add_notice
from manifold.lineage import edge_sync
from manifold.schemas import names
from manifold.schemas.exchanges import REASONING
from manifold.schemas.ingest import IngestOptions, IngestReport, Notice
from manifold.schemas.scopes import Viewer
from manifold.schemas.turns import TurnDraft
from manifold.storage import Storage, conversations, refs, scopes
from manifold.storage.catalog.turns import TurnRow
from manifold.storage.conversations import NewName

Requests = tuple[str, ...]

_OTHER_SPEAKERS = {"user", "human", "system", "developer", "tool", "function", "observation"}
_OTHER_SPEAKERS |= {REASONING, chat.TITLE}
_COMPARED_FIELDS = ("speaker", "text", "id", "time", "parent", "tokenizer")


def store(
    storage: Storage, source: SourceFile, options: IngestOptions, report: IngestReport
) -> None:
    """Merge a transcript into the stored conversations, and bring their turn edges up to date.

    A turn is identified by its position, so a bad line refuses the file: nothing after it could be
    placed.
    """
    by_name = _turns_by_conversation(storage, source, options, report)
    in_file = [(n, own) for n, turns in by_name.items() for own in _by_scope(turns, options.scope)]
    added, changed, old_replies, old_requests = 0, [], [], []
    new_requests: set[str] = set()
    left_out = 0
    omitted: list[str] = []
    outdated: list[str] = []
    with storage.savepoint():
        for given_name, written in in_file:
            _require_distinct(written)
            name = _stored_name(storage, given_name, written[0].format1_conversation, by_name)
            (name, label), given = _place(storage, name, written)
            stored = storage.turns.of_conversation(name)
            turns = _as_stored(given, stored)
            outdated += [name] if turns != given else []
            requests = [tuple(storage.turns.requests(turn.key)) for turn in stored]
            revived = options.restore and erased_turns.restore(storage, stored, turns)
            stored = storage.turns.of_conversation(name) if revived else stored
            kept, blank = turns, set[int]()
            if not options.restore and storage.erasures.exist():
                groups = _replies_with_prompts(turns, [bool(turn.request_ids) for turn in turns])
                blank = erased_turns.find(storage, name, stored, turns, groups)
                kept = erased_turns.without(storage, turns, blank)
            if _merge(storage, name, list(zip(stored, requests, strict=True)), kept) or revived:
                changed += _link_turns(storage, name)
                old_requests += [request for passes in requests for request in passes]
            if not stored:
                _add_conversation(storage, NewName(name, label), turns[0])
            omitted += [kind for turn in turns[len(stored) :] for kind in turn.omitted]
            erased_turns.mark_left_out(storage, name, turns, blank - {*range(len(stored))})
            left_out += sum(map(ne, kept[len(stored) :], turns[len(stored) :]))
            new_requests.update(r for turn in turns[len(stored) :] for r in turn.request_ids)
            added += max(0, len(turns) - len(stored))
            old_replies += [turn.key for turn in stored if turn.reply == turn.key]
    report.turns += added
    report.omitted_parts += len(omitted)
    for code, remark in (
        ("left_out", chat.omitted_warning(omitted)),
        ("outdated", _outdated(outdated)),
    ):
        if remark:
            report.warnings.append(Notice(path=source.path, code=code, reason=remark))

    bound = storage.turns.bound_states(old_replies)
    cuts = len(storage.edges.cuts(bound))
    if cuts and options.restore:
        storage.edges.forget_cuts(bound)
        report.restored_edges += cuts
        changed += old_replies
    edge_sync.resolve_branches(storage)
    edge_sync.relink_replies(storage, changed)
    edge_sync.relink_requests(storage, old_requests)
    if changed or added:
        edge_sync.join_forks(storage, storage.turns.with_parents())
    if left_out:
        reason = (
            f"Words that were erased are left out of {validation.counted(left_out, 'turn')}. "
            "--restore brings them back."
        )
        add_notice(report, source.path, Skip("removed", reason))
    if new_requests and not options.restore and storage.erasures.exist():
        for notice in erased_turns.remove_later_traces(storage, changed, new_requests):
            add_notice(report, source.path, notice)
    if added:
        for notice in _notices(storage, [t for turns in by_name.values() for t in turns]):
            add_notice(report, source.path, notice)
    if cuts and not options.restore:
        edges = validation.counted(cuts, "edge")
        raise Skip("cut", f"{edges} that it records had been cut. --restore brings them back.")
    if not changed and not added:
        raise Skip("present", "It is already in the store.")


def _turns_by_conversation(
    storage: Storage, source: SourceFile, options: IngestOptions, report: IngestReport
) -> dict[str, list[TurnDraft]]:
    prefix = options.conversation_prefix

    def stored_id(name: str, position: int) -> str | None:
        known = storage.conversations.known_as(prefix + name, Viewer(options.scope))
        turn = storage.turns.at(known or prefix + name, position)
        return turn.id if turn else None

    by_name: defaultdict[str, list[TurnDraft]] = defaultdict(list)
    try:
        for turn in transcript.decode(source.data, stored_id):
            by_name[prefix + turn.conversation].append(_with_prefix(turn, prefix))
    except text.UnfinishedRecord as unfinished:
        if not by_name:
            raise
        add_notice(report, source.path, unfinished)  # The lines before it are whole.
    return by_name


def _by_scope(turns: list[TurnDraft], default: str | None) -> list[list[TurnDraft]]:
    """Split the turns that share a conversation's name by scope, which one of them may give."""
    named = dict.fromkeys(filter(None, [default, *(turn.scope for turn in turns)]))
    if len(named) < 2:
        return [[replace(turn, scope=scope) for turn in turns] for scope in named] or [turns]
    for turn in turns:
        if default and turn.scope not in (None, default):
            raise InvalidInput(
                f"Line {turn.line} has the scope {validation.quoted(turn.scope)}, and the option "
                f"says {validation.quoted(default)}. Leave the option out."
            )
        if not default and turn.scope is None:
            raise InvalidInput(
                f"Line {turn.line} has no scope, and its conversation's name is used in several. "
                "Give each line its `scope`."
            )
    groups: dict[str | None, list[TurnDraft]] = {scope: [] for scope in named}
    for turn in turns:
        groups[turn.scope].append(turn)
    return list(groups.values())


def _place(storage: Storage, name: str, turns: list[TurnDraft]) -> tuple[NewName, list[TurnDraft]]:
    """Find or choose a conversation's name in the store, and tell its first turn where it is.

    A file that gives no scope leaves the conversation in the one that it has or inherits.
    """
    first, namesake = turns[0], storage.conversations.get(name)
    known = storage.conversations.known_as(name, Viewer(first.scope))
    if first.branches_from:
        left, shared = first.branches_from
        left = storage.conversations.known_as(left, Viewer(first.scope)) or left
        first = replace(first, parent=f"{left}#{shared}", branches_from=(left, shared))
    if not known and first.scope is None:
        scope = namesake.scope if namesake else _inherited_scope(storage, name, [first, *turns[1:]])
        first, known = replace(first, scope=scope), namesake and name
    if not known and namesake and namesake.scope is None:
        pairs = zip(storage.turns.of_conversation(name), turns, strict=False)
        if all(old.text in ("", new.text, new.format1_text) for old, new in pairs):
            raise Conflict(
                f"The store has {name!r} without a scope, and a file does not move it. Assign it "
                "with `manifold scope`, and ingest the file again."
            )
    chosen = NewName(known, None) if known else conversations.new_name(storage, name, first.scope)
    return chosen, [first, *turns[1:]]


def _inherited_scope(storage: Storage, name: str, turns: list[TurnDraft]) -> str | None:
    """Return the scope of what a new conversation branches from, or else of what it corrects."""
    if (fork := turns[0].branches_from) and (left := storage.conversations.get(fork[0])):
        return left.scope
    with suppress(Conflict, NotFound):
        ref = next((turn.parent for turn in turns if turn.parent), None)
        state = ref and refs.lookup(storage, ref)
        if scope := state and scopes.name_scope(storage, state):
            return scope
    return storage.erasures.forgotten_scope(name)


def _with_prefix(turn: TurnDraft, prefix: str) -> TurnDraft:
    """Put the prefix before the other conversations' names that a turn holds."""
    if turn.branches_from:
        name, shared = turn.branches_from
        turn = replace(turn, branches_from=(prefix + name, shared))
    if prefix and turn.format1_conversation:
        turn = replace(turn, format1_conversation=prefix + turn.format1_conversation)
    return turn


def _add_conversation(storage: Storage, new: NewName, opening: TurnDraft) -> None:
    """Record a conversation whose turns were just stored."""
    name, label = new
    first = storage.turns.at(name, 0)
    assert first is not None
    storage.conversations.add(name, first.key, opening.scope, label)
    if opening.branches_from:
        # Its `parent` names a turn, so it waits for no State.
        storage.turns.resolve_branch(first.key, first.parent, None)
        left, shared = opening.branches_from
        if origin := storage.turns.at(left, shared - 1):
            storage.conversations.set_origin(name, origin.key)


def _stored_name(storage: Storage, name: str, former: str | None, in_file: Container[str]) -> str:
    """Return the name under which format 1 stored a conversation, if it did, or else its own."""
    if former and former not in in_file and not storage.turns.at(name, 0):
        return former if storage.turns.at(former, 0) else name
    return name


def _as_stored(turns: list[TurnDraft], stored: list[TurnRow]) -> list[TurnDraft]:
    """Respell the turns that the store holds as format 1 wrote them, or under an earlier title."""
    respelled: list[TurnDraft] = []
    lacks_reasoning = False
    for turn in turns:
        old = stored[len(respelled)] if len(respelled) < len(stored) else None
        if old and turn.is_split_off and old.speaker != REASONING:
            lacks_reasoning = True
            continue
        # An erased turn's text is gone, and `--restore` must bring back any <think> block with it.
        is_format1 = old and (old.text == turn.format1_text or (lacks_reasoning and not old.text))
        if is_format1 and turn.format1_text is not None:
            turn = replace(turn, text=turn.format1_text)
        elif old and old.text and old.speaker == turn.speaker == chat.TITLE:
            turn = replace(turn, text=old.text)
        respelled.append(turn)
        lacks_reasoning = False
    return respelled


def _outdated(conversations: list[str]) -> str | None:
    if not conversations:
        return None
    count = validation.counted(len(conversations), "conversation")
    return (
        f"The store keeps its earlier reading of {count}, such as {conversations[0]!r}, which has "
        "another title, or lacks words from tool use, parts or reasoning. To renew one, `manifold "
        "forget` it and ingest the file again."
    )


def _notices(storage: Storage, turns: list[TurnDraft]) -> Iterator[Skip]:
    if unknown := sorted({name for turn in turns for name in turn.unknown_fields}):
        listed = ", ".join(map(validation.quoted, unknown[:8]))
        yield Skip("unknown_field", f"These fields mean nothing here and were not kept: {listed}.")
    unresolved = {ref for _, _, ref in storage.turns.unresolved_branches()}
    for ref in sorted(unresolved & {turn.parent for turn in turns if turn.parent}):
        yield Skip("waiting", f"The parent {ref!r} waits for a State that fits that ref.")


def _require_distinct(turns: list[TurnDraft]) -> None:
    """Refuse a conversation in which two turns have the same id or request id."""
    first_lines: dict[tuple[str, str], int] = {}
    for turn in turns:
        labels = [("request_id", request) for request in turn.request_ids]
        for key, value in [*labels, ("id", turn.id)] if turn.id else labels:
            if (key, value) in first_lines:
                raise InvalidInput(
                    f"Line {turn.line} repeats the {key} {validation.quoted(value)} of line "
                    f"{first_lines[key, value]}. Within a conversation each belongs to one turn, "
                    "and a request_id goes on the reply alone."
                )
            first_lines[key, value] = turn.line


def _merge(
    storage: Storage, name: str, stored: list[tuple[TurnRow, Requests]], turns: list[TurnDraft]
) -> bool:
    """Store the turns and fields that are new, and return whether there were any."""
    changed = False
    for position, turn in enumerate(turns):
        if position < len(stored):
            old, old_requests = stored[position]
            turn = replace(turn, request_ids=_merge_request_ids(old, old_requests, turn))
            if not _adds_to(storage, old, turn) and turn.request_ids == old_requests:
                continue
        storage.turns.put(name, position, turn)
        changed = True
    return changed


def _adds_to(storage: Storage, stored: TurnRow, turn: TurnDraft) -> bool:
    """Whether the line fills in a field that the stored turn lacks. It may contradict none."""
    pairs = {field: (getattr(stored, field), getattr(turn, field)) for field in _COMPARED_FIELDS}
    if turn.tokens is not None:
        pairs["tokens"] = storage.turns.tokens(stored), turn.tokens
    for field, (old, new) in pairs.items():
        if old is not None and new is not None and old != new:
            raise _disagreement(stored, turn, field)
    return any(old is None and new is not None for old, new in pairs.values())


def _merge_request_ids(stored: TurnRow, old_requests: Requests, turn: TurnDraft) -> Requests:
    """Merge a line's request ids with the stored ones.

    A line may add passes, or give the full request id where a completion id was stored.
    """
    merged = []
    for old, new in zip_longest(old_requests, turn.request_ids):
        if old is None or (new is not None and old in (new, names.completion_id(new))):
            merged.append(new)
        elif new is None or new == names.completion_id(old):
            merged.append(old)
        else:
            raise _disagreement(stored, turn, "request_id")
    return tuple(merged)


def _disagreement(stored: TurnRow, turn: TurnDraft, field: str) -> Conflict:
    return Conflict(
        f"Line {turn.line} disagrees in its {field} with turn {stored.position + 1} of "
        f"{stored.conversation!r} in the store. If it is another conversation with the same name, "
        "ingest it with --conversation-prefix. If it is a correction, `manifold forget` the "
        "conversation first."
    )


def _non_model_speakers(speakers: list[str], captured: list[bool]) -> set[str]:
    """Return who is known not to be the model. Anyone else's turn may be an uncaptured reply."""
    opener = next(
        (speaker for speaker in speakers if speaker not in ("system", chat.TITLE)), "system"
    )
    askers = set(compress(speakers, captured[1:]))
    return (
        (_OTHER_SPEAKERS | {opener} | askers)
        - chat.MODEL_SPEAKERS
        - set(compress(speakers, captured))
    )


def _replies_with_prompts(
    turns: Sequence[TurnRow | TurnDraft], captured: list[bool]
) -> list[range]:
    """Return the positions of each reply and the prompts before it.

    `captured` says of each turn whether it has a request.
    """
    speakers = [turn.speaker.casefold() for turn in turns]
    prompters = _non_model_speakers(speakers, captured)
    ends = [number for number, speaker in enumerate(speakers, 1) if speaker not in prompters]
    return [range(*bounds) for bounds in pairwise([0, *ends])]


def _link_turns(storage: Storage, name: str) -> list[int]:
    """Record which turns are replies and which follows which. Returns the replies' keys."""
    turns = storage.turns.of_conversation(name)
    groups = _replies_with_prompts(turns, [bool(storage.turns.requests(t.key)) for t in turns])
    replies: list[int] = []
    for group in groups:
        reply = turns[group[-1]]
        for member in turns[group.start : group.stop]:
            before = replies[-1] if member is reply and replies else None
            if (member.reply, member.previous) != (reply.key, before):
                storage.turns.set_order(member.key, reply.key, before)
        replies.append(reply.key)
    for unanswered in turns[groups[-1].stop if groups else 0 :]:
        if unanswered.reply is not None:
            storage.turns.set_order(unanswered.key, None, None)
    return replies
