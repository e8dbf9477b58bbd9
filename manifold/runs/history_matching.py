"""Find the conversation that an exchange continues, and which of its messages are stored already.

A history is compared verbatim, then without its system prompts, and then, under a conversation's
name, as the end of a longer one. The first way in which anything fits decides, unless the history
is also the end of a later exchange's. Only exchanges of the same scope fit.

A history that fits one exchange continues its conversation, or branches if that was already
continued. One that fits several, or none, starts a conversation whose ancestry is `unknown`. Two
unscoped chats that open alike can be joined if only one opening was recorded.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice, takewhile

from manifold.errors import Conflict, NotFound
from manifold.ingest import erased
from manifold.runs import history_lookup, prompts, resuming
from manifold.runs.history_lookup import MOST_CANDIDATES, Lookup, Prefixes, history_end
from manifold.runs.prompts import StoredMessage
from manifold.runs.resuming import Resumed
from manifold.schemas import names
from manifold.schemas.exchanges import ASSISTANT, AWAITED, Exchange, Message
from manifold.schemas.scopes import Viewer
from manifold.storage import Storage, conversations, refs
from manifold.storage.catalog.prompts import Piece
from manifold.storage.catalog.turns import ExchangeRow, History, TurnRow
from manifold.storage.history_digests import comparable, is_instruction

Source = Piece | int
"""Where a message's text is: in the store, or only in the exchange's messages, at this index."""


@dataclass(frozen=True, slots=True)
class PromptDraft:
    """A row of `prompts`, before the new messages have turns."""

    earlier: int | None
    added: Sequence[Source]
    pinned: dict[int, Source] | None = None
    implied: int = 0
    """How many messages of dialogue the engine itself put before the exchange's."""
    extends: int | None = None

    def new(self) -> list[int]:
        """Return the indexes of the messages that the store does not hold yet."""
        sources = chain(self.added, (self.pinned or {}).values())
        return sorted(source for source in sources if isinstance(source, int))

    def reusing(self, held: Iterable[StoredMessage], messages: Sequence[Message]) -> "PromptDraft":
        """Return a draft that points at these stored messages wherever a new one repeats them."""
        pieces = {comparable(each.turn.speaker, each.turn.text): each.piece for each in held}

        def reuse(source: Source) -> Source:
            if isinstance(source, Piece):
                return source
            said = [comparable(messages[source].speaker, text) for text in messages[source].texts]
            return next((pieces[each] for each in said if each in pieces), source)

        pinned = self.pinned and {index: reuse(source) for index, source in self.pinned.items()}
        return replace(self, added=list(map(reuse, self.added)), pinned=pinned)


@dataclass(frozen=True, slots=True)
class HistoryMatch:
    """Where an exchange's new turns go, and what they follow."""

    conversation: str
    position: int
    prompt: PromptDraft
    label: str | None
    """The name that the caller gave the conversation, without any `~2`."""
    previous: int | None = None
    """The key of the previous reply in the same conversation."""
    branches_from: str | None = None
    """The request that it follows, where that is in another conversation."""
    earlier_passes: Sequence[ExchangeRow] = ()
    """An agent's previous calls for the same reply, newest first."""
    is_unmatched: bool = False
    """Its history holds replies, and matches no exchange or several."""
    follows: int | None = None
    """The key of the turn that its new turns come after, here or in another conversation."""
    known_as: str | None = None
    """For a new conversation: the name that was asked for, if another scope has that."""


@dataclass(frozen=True, slots=True)
class _Link:
    """The exchange that a request follows, and the request's prompt in terms of that."""

    parent: ExchangeRow
    prompt: PromptDraft


def position(storage: Storage, exchange: Exchange) -> int | None:
    """Return the key of the turn that a request would go on from, or None in a new chat."""
    with storage.read():
        whole, resumed = resuming.expand(storage, exchange)
        return match_history(storage, whole, Prefixes(whole), resumed).follows


def match_history(
    storage: Storage, exchange: Exchange, prefixes: Prefixes, resumed: Resumed | None
) -> HistoryMatch:
    """Decide where an exchange goes. Without a match, it starts a new conversation.

    `exchange` and `resumed` are as `resuming.expand` gives them.
    """
    messages, label = exchange.joined().messages, exchange.conversation
    viewer = Viewer(exchange.scope)
    name = label and exchange.continues and storage.conversations.known_as(label, viewer)
    if name and (last := storage.turns.at(name, exchange.continues - 1)):
        turns = storage.turns.of_conversation(name)[: exchange.continues]
        earlier, _, since, _ = prompts.continuation(storage, turns)
        added: list[Source] = [*(each.piece for each in since), *range(len(messages))[-1:]]
        return _continue_from(storage, exchange, last, PromptDraft(earlier, added), label)

    if exchange.previous_request:
        link = _link_to_previous_request(storage, exchange, messages)
    elif resumed and not resuming.has_own_replies(resumed):
        link = None
    else:
        link = _link_by_prefill(storage, exchange, prefixes) or _link_by_history(
            storage, exchange, prefixes, messages
        )
    if passes := _earlier_passes(storage, exchange, link):
        return _further_pass(storage, exchange, messages, passes, link)
    if link is None and resumed:
        return _resume(storage, exchange, resumed, messages)
    if link is None:
        stem = label or names.completion_id(exchange.request_id.removesuffix(AWAITED))
        prompt = PromptDraft(_unknown_start(exchange), range(len(messages)))
        is_unmatched = bool(exchange.previous_request or history_end(messages))
        match = _new_conversation(storage, exchange, stem, prompt, label)
        return replace(match, is_unmatched=is_unmatched)
    parent, label = link.parent, label or link.parent.label
    (turn,) = storage.turns.by_keys([parent.own_turn])
    if parent.own_turn == parent.turn and label == parent.label:
        return _continue_from(storage, exchange, turn, link.prompt, label)
    # It takes another name, or goes on from a pass, and so has seen none of the later ones.
    return _branch(storage, exchange, turn, parent.request, link.prompt, label)


# What a request follows


def _link_by_history(
    storage: Storage, exchange: Exchange, prefixes: Prefixes, messages: Sequence[Message]
) -> _Link | None:
    """Find the one exchange that a history repeats. A declared parent chooses among several."""
    end = history_end(messages)
    lookups = prefixes.lookups(end) if end else []

    def links(lookup: Lookup, candidates: Iterable[History]) -> list[_Link]:
        drafts = ((each, _draft(storage, lookup, each, messages, end)) for each in candidates)
        return [_Link(history.exchange, draft) for history, draft in drafts if draft]

    def has_rival(fit: _Link) -> bool:
        tail, later = _later_endings(storage, exchange, lookups, fit.parent)
        return len(later) > MOST_CANDIDATES or bool(tail and links(tail, later))

    for lookup in lookups:
        candidates = list(islice(_histories(storage, exchange, lookup), MOST_CANDIDATES + 1))
        if len(candidates) > MOST_CANDIDATES:
            break
        if fits := links(lookup, candidates):
            if len(fits) == 1 and not has_rival(fits[0]):
                return fits[0]
            break
    for lookup in lookups:
        declared = _declared(storage, exchange, _histories(storage, exchange, lookup))
        if fits := links(lookup, declared):
            return fits[0] if len(fits) == 1 else None
    return None


def _histories(
    storage: Storage, exchange: Exchange, lookup: Lookup, after: int = 0
) -> Iterator[History]:
    found = history_lookup.histories(storage, exchange, lookup, after)
    return (each for each in found if exchange.resumes in (None, each.exchange.resumes))


def _later_endings(
    storage: Storage, exchange: Exchange, lookups: list[Lookup], fit: ExchangeRow
) -> tuple[Lookup | None, list[History]]:
    """Find the longer histories since `fit` that end as the request's does, and that lookup.

    Its last question and reply must both recur. A reply alone, such as "Done.", often does, and
    would keep an edited question from branching.
    """
    tail = next((each for each in lookups if 0 < each.tail_length <= 2), None)
    if tail is None or not any(_histories(storage, exchange, tail, fit.turn)):
        return tail, []
    _, dialogue, *_ = lookups
    whole = {each.exchange.id for each in _histories(storage, exchange, dialogue, fit.turn)}
    later = _histories(storage, exchange, tail, fit.turn)
    longer = (each for each in later if each.exchange.id not in whole)
    return tail, list(islice(longer, MOST_CANDIDATES + 1))


def _link_by_prefill(storage: Storage, exchange: Exchange, prefixes: Prefixes) -> _Link | None:
    """Find the exchange whose reply a client has sent back to be continued."""
    link = exchange.prefill and _link_by_history(storage, exchange, prefixes, exchange.messages)
    if not link or not link.prompt.added:
        return None
    *added, prefill = link.prompt.added
    assert isinstance(prefill, Piece)
    return replace(link, prompt=replace(link.prompt, added=added, extends=prefill.turn))


def _link_to_previous_request(
    storage: Storage, exchange: Exchange, messages: Sequence[Message]
) -> _Link | None:
    """Follow the request that the engine was told to go on from, without its system prompts."""
    request, viewer = str(exchange.previous_request), Viewer(exchange.scope)
    rows = history_lookup.exchanges_of(storage, request, viewer)
    if len(rows) != 1 or not history_lookup.is_same_model(storage, rows[0], exchange):
        return None
    turn = rows[0].own_turn
    implied = 1 + (before.length if (before := storage.exchanges.prompts.get(turn)) else 0)
    held = prompts.pinned_messages(storage, turn)
    instructions, dialogue = _partition(messages)
    front = [index for index in instructions if not dialogue or index < dialogue[0]]
    pinned: dict[int, Source] = dict(
        enumerate([*front, *(each.piece for each in held if not each.is_instruction)])
    )
    pinned |= {index + implied: index for index in instructions[len(front) :]}
    draft = PromptDraft(turn, [Piece(turn), *dialogue], pinned, implied)
    return _Link(rows[0], draft.reusing((m for m in held if m.is_instruction), messages))


def _draft(
    storage: Storage, lookup: Lookup, history: History, messages: Sequence[Message], end: int
) -> PromptDraft | None:
    """Express messages whose first `end` repeat a history, or return None if they do not."""
    if lookup.kind == "verbatim":
        return PromptDraft(history.prompt, [*history.reply, *range(end, len(messages))])
    instructions, dialogue = _partition(messages)
    old = [index for index in dialogue if index < end]
    given = [messages[index] for index in old]
    opening = _kept_opening(storage, history, given) if lookup.kind == "tail" else []
    if opening is None:
        return None
    pinned: dict[int, Source] = {index: index for index in instructions}
    pinned |= zip(old, opening, strict=False)
    added: list[Source] = [*history.reply, *dialogue[len(old) :]]
    draft = PromptDraft(history.prompt, added, dict(sorted(pinned.items())))
    held = prompts.pinned_messages(storage, history.prompt) if instructions else []
    return draft.reusing((each for each in held if each.is_instruction), messages)


def _kept_opening(storage: Storage, history: History, given: list[Message]) -> list[Piece] | None:
    """Check that a dialogue is the end of a history, and return None if it is not.

    Some clients keep the first messages too, such as a task or examples. Those are returned.
    """
    backwards = chain(
        reversed(prompts.load(storage, history.reply)),
        prompts.dialogue_backwards(storage, history.prompt),
    )
    if len(stored := list(islice(backwards, len(given)))) < len(given):
        return None
    pairs = zip(reversed(given), stored, strict=True)
    tail = sum(1 for _ in takewhile(lambda pair: _repeats(storage, *pair), pairs))
    if tail in (0, len(given)):
        return [] if tail else None
    before = [m for m in prompts.rebuild(storage, history.prompt) or [] if not m.is_instruction]
    opening = before[: len(given) - tail]
    return [m.piece for m in opening] if _are_same(storage, given[:-tail], opening) else None


def _declared(storage: Storage, exchange: Exchange, histories: Iterable[History]) -> list[History]:
    """Keep the histories that end with the request of a declared parent."""
    if (ref := exchange.parent) is None:
        return []
    requests = {ref}
    with suppress(Conflict, NotFound):
        parent = refs.resolve(storage, ref, Viewer(exchange.scope))
        requests = names.request_id_forms(parent.request_id or "")
    replies = {turn for turn, _ in storage.turns.replies_for_requests(requests)}
    return [history for history in histories if history.exchange.turn in replies]


# Passes


def _earlier_passes(storage: Storage, exchange: Exchange, link: _Link | None) -> list[ExchangeRow]:
    """Return the calls so far for the reply that this one belongs to, newest first."""
    if exchange.reply_key is None:
        return []
    rows = (
        row
        for row in storage.exchanges.with_reply_key(exchange.reply_key, exchange.scope)
        if exchange.conversation in (None, row.label)
        and exchange.resumes in (None, row.resumes)
        and history_lookup.is_same_model(storage, row, exchange)
    )
    for key, group in groupby(rows, lambda row: row.turn):
        passes, (reply,) = list(group), storage.turns.by_keys([key])
        # A key can be used again, and a history that leads elsewhere is of another reply.
        fits = link is None or link.parent.turn == key or _follows(storage, reply, link.parent)
        if fits and _is_last(storage, reply):
            return passes
    return []


def _follows(storage: Storage, reply: TurnRow, parent: ExchangeRow) -> bool:
    named = {branch.ref for branch in storage.turns.branches(reply.key)}
    return reply.previous == parent.turn or parent.request in named


def _further_pass(
    storage: Storage,
    exchange: Exchange,
    messages: Sequence[Message],
    passes: list[ExchangeRow],
    link: _Link | None,
) -> HistoryMatch:
    """Add a pass to a reply. It shares the turns that it repeats, and stores all else it holds."""
    latest = passes[0]
    turns = sorted(storage.turns.with_prompts(latest.turn))
    held = [StoredMessage(Piece(turn.key), turn) for turn in turns]
    if link:
        prompt = link.prompt
    else:
        before = prompts.rebuild(storage, latest.own_turn) or []
        start = len(before) if _are_same(storage, messages[: len(before)], before) else 0
        earlier = latest.own_turn if start else _unknown_start(exchange)
        prompt = PromptDraft(earlier, range(start, len(messages)))
        held = before + held
    prompt = prompt.reusing(held, messages)
    # Replies after the shared question are the agent's own drafts, and those before it are not.
    has_history = link is None and history_end(messages) > 0
    return HistoryMatch(
        turns[-1].conversation,
        turns[-1].position + 1,
        prompt,
        latest.label,
        earlier_passes=passes,
        follows=turns[-1].key,
        is_unmatched=has_history and _partition(messages)[1][0] in prompt.new(),
    )


# Where its turns go


def _continue_from(
    storage: Storage, exchange: Exchange, turn: TurnRow, prompt: PromptDraft, label: str | None
) -> HistoryMatch:
    """Append to the conversation if `turn` is its last, and otherwise branch into a new one."""
    reply = turn if turn.reply == turn.key else _reply_before(storage, turn)
    if _is_last(storage, turn):
        place = turn.conversation, turn.position + 1
        return HistoryMatch(*place, prompt, label, reply and reply.key, follows=turn.key)
    return _branch(storage, exchange, turn, _last_request(storage, reply), prompt, label)


def _branch(
    storage: Storage,
    exchange: Exchange,
    turn: TurnRow,
    request: str | None,
    prompt: PromptDraft,
    label: str | None,
) -> HistoryMatch:
    stem = label or turn.conversation.partition("~")[0] or turn.conversation
    match = _new_conversation(storage, exchange, stem, prompt, label)
    return replace(match, branches_from=request, is_unmatched=request is None, follows=turn.key)


def _new_conversation(
    storage: Storage, exchange: Exchange, stem: str, prompt: PromptDraft, label: str | None
) -> HistoryMatch:
    name, known_as = conversations.new_name(storage, stem, exchange.scope)
    return HistoryMatch(name, 0, prompt, label, known_as=known_as)


def _resume(
    storage: Storage, exchange: Exchange, resumed: Resumed, messages: Sequence[Message]
) -> HistoryMatch:
    """Begin a branch at the turn that the caller named, even if that ends its conversation."""
    turn, history, _ = resumed
    instructions, dialogue = _partition(messages)
    own = dialogue[sum(not each.is_instruction for each in history.messages) :]
    pins = prompts.pinned_messages(storage, history.earlier) if history.earlier else []
    pinned: dict[int, Source] = {index: index for index in instructions}
    pinned |= zip(dialogue, (each.piece for each in pins if not each.is_instruction), strict=False)
    since = [each.piece for each in history.since if not each.is_instruction]
    draft = PromptDraft(history.earlier, [*since, *own], dict(sorted(pinned.items())))
    prompt = draft.reusing((each for each in history.messages if each.is_instruction), messages)

    row = storage.exchanges.of_turn(turn.key)
    reply = turn if turn.reply == turn.key else _reply_before(storage, turn)
    request = row.request if row else _last_request(storage, reply)
    label = exchange.conversation or (row.label if row else None)
    match = _branch(storage, exchange, turn, request, prompt, label)
    has_unknown_replies = any(messages[index].speaker == ASSISTANT for index in own)
    return replace(match, is_unmatched=match.is_unmatched or has_unknown_replies)


def _last_request(storage: Storage, reply: TurnRow | None) -> str | None:
    return next(reversed(storage.turns.requests(reply.key)), None) if reply else None


def _reply_before(storage: Storage, turn: TurnRow) -> TurnRow | None:
    earlier = storage.turns.of_conversation(turn.conversation)[: turn.position]
    return next((each for each in reversed(earlier) if each.reply == each.key), None)


def _is_last(storage: Storage, turn: TurnRow) -> bool:
    return storage.turns.at(turn.conversation, turn.position + 1) is None


# Messages


def _partition(messages: Sequence[Message]) -> tuple[list[int], list[int]]:
    """Return the indexes of the system prompts, and those of the dialogue."""
    instructions, dialogue = list[int](), list[int]()
    for index, message in enumerate(messages):
        (instructions if is_instruction(message.speaker) else dialogue).append(index)
    return instructions, dialogue


def _unknown_start(exchange: Exchange) -> int | None:
    """Return what an unmatched prompt builds on: nothing, or else a key that no turn has."""
    return 0 if exchange.previous_request else None


def _are_same(storage: Storage, given: Sequence[Message], stored: Sequence[StoredMessage]) -> bool:
    return len(given) == len(stored) and all(
        _repeats(storage, *pair) for pair in zip(given, stored, strict=True)
    )


def _repeats(storage: Storage, message: Message, stored: StoredMessage) -> bool:
    """Return whether a message has a turn's speaker and text, or the text that was erased."""
    turn, texts = stored.turn, message.texts
    if turn.speaker != message.speaker:
        return False
    if turn.text or "" in texts:
        return comparable(turn.speaker, turn.text) in [comparable(turn.speaker, t) for t in texts]
    gone = {digest for digest, _ in storage.erasures.digests_of([turn.key])}
    return not gone.isdisjoint(map(erased.text_digest, texts))
