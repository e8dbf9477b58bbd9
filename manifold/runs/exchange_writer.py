"""Store one exchange: its new turns, its prompt, and the digests by which it can be continued."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby, islice

from manifold.codecs import u24
from manifold.ingest import erased
from manifold.runs import erased_history, history_matching, prompts
from manifold.runs.history_lookup import Prefixes
from manifold.runs.history_matching import HistoryMatch, PromptDraft, Source
from manifold.runs.resuming import Resumed
from manifold.schemas.exchanges import ASSISTANT, REASONING, Exchange
from manifold.schemas.turns import TurnDraft
from manifold.storage import Storage
from manifold.storage.catalog.prompts import Piece, PromptRow
from manifold.storage.catalog.turns import ExchangeRow, History
from manifold.storage.history_digests import TAIL_LENGTHS, Digests, is_instruction


def store(
    storage: Storage,
    exchange: Exchange,
    resumed: Resumed | None,
    left_out: set[int],
    *,
    reported: bool,
) -> int:
    """Store an exchange, unless it is stored, and return the key of its reply.

    `exchange` and `resumed` come from `resuming.expand`. `left_out` holds the indexes of its erased
    messages, as `erased_history.find` gives them.
    """
    if earlier := storage.exchanges.by_id(exchange.id):
        return earlier.turn
    prefixes, whole = Prefixes(exchange), exchange.joined()
    match = history_matching.match_history(storage, exchange, prefixes, resumed)
    kept = erased_history.without(exchange, left_out).joined()
    keys, message_keys = _store_turns(storage, kept, match)
    reply, passes, given = keys[-1], match.earlier_passes, prefixes.digests(len(whole.messages))
    storage.exchanges.prompts.put(_prompt_row(exchange, match.prompt, message_keys, reply, given))
    row = ExchangeRow(
        exchange.id,
        reply,
        exchange.model,
        match.label,
        exchange.reply_key,
        opening=passes[0].opening if passes else given.verbatim,
        rootless=match.is_unmatched or exchange.tainted,
        request=exchange.request_id,
        own_turn=reply,
        witnessed=not (reported or exchange.tainted),
        resumes=resumed.turn.key if resumed else None,
    )
    histories = dict(_histories(storage, exchange, match, row, given))
    if resumed:
        histories = dict(_own_histories(exchange, resumed, match, row)) | histories
    storage.exchanges.put(row, histories, _seen_spans(storage, keys) if passes else None)

    gone = {
        key: [erased.text_digest(exchange.messages[index].text)]
        for index, key in message_keys.items()
        if index in left_out
    }
    if len(exchange.messages) in left_out:
        said = [] if whole.reply is None else [erased.text_digest(whole.reply)]
        gone[reply] = [*gone.get(reply, ()), *said, *histories]
    if gone:
        erased.mark_left_out(storage, gone)
    if exchange.name:
        deposit = f"{exchange.request_id}.safetensors"
        storage.aliases.put(exchange.name, deposit, waiting=True, scope=exchange.scope)
    return reply


def _store_turns(
    storage: Storage, exchange: Exchange, match: HistoryMatch
) -> tuple[list[int], dict[int, int]]:
    """Store the new turns. Returns all their keys, and those of the messages by index."""
    indexes, drafts = _turn_drafts(exchange, match)
    keys = [
        storage.turns.put(match.conversation, position, turn)
        for position, turn in enumerate(drafts, match.position)
    ]
    if match.position == 0:
        storage.conversations.add(match.conversation, keys[0], exchange.scope, match.known_as)
        if match.follows:
            storage.conversations.set_origin(match.conversation, match.follows)
    reply = keys[-1]
    for key in keys:
        storage.turns.set_order(key, reply, match.previous if key == reply else None)
    storage.turns.set_sampling(reply, exchange.sampling, exchange.finish_reason)
    if exchange.parent:
        storage.turns.mark_branch_named(reply)
    if match.earlier_passes:
        storage.turns.replace_reply(match.earlier_passes[0].turn, reply)
    return keys, {index: keys[number] for index, number in indexes.items()}


def _turn_drafts(exchange: Exchange, match: HistoryMatch) -> tuple[dict[int, int], list[TurnDraft]]:
    """Draft the turns to add, and say which of them each new message is.

    The prompt's last turn holds the tokens of the whole prompt.
    """
    moment = datetime.fromtimestamp(exchange.time, UTC).isoformat(timespec="milliseconds")
    indexes: dict[int, int] = {}
    turns: list[TurnDraft] = []

    def add(speaker: str, text: str, reasoning: str | None, token_ids: list[int] | None) -> None:
        if reasoning:
            turns.append(TurnDraft(0, match.conversation, REASONING, reasoning, time=moment))
        draft = TurnDraft(0, match.conversation, speaker, text, time=moment)
        if token_ids is not None:
            draft = replace(draft, tokens=u24.encode(token_ids), tokenizer=exchange.tokenizer)
        turns.append(draft)

    for index in (new := match.prompt.new()):
        message = exchange.messages[index]
        tokens = exchange.prompt_token_ids if index == new[-1] else None
        add(message.speaker, message.text, message.reasoning, tokens)
        indexes[index] = len(turns) - 1
    if exchange.reply is not None or exchange.reasoning or not turns:
        add(ASSISTANT, exchange.reply or "", exchange.reasoning, exchange.token_ids)
    turns[0] = replace(turns[0], parent=match.branches_from)
    parent = exchange.parent or turns[-1].parent
    turns[-1] = replace(turns[-1], request_ids=(exchange.request_id,), parent=parent)
    return indexes, turns


def _prompt_row(
    exchange: Exchange, draft: PromptDraft, keys: Mapping[int, int], reply: int, given: Digests
) -> PromptRow:
    """Complete a prompt's draft, given the keys of its new messages by index."""

    def piece(source: Source) -> Piece:
        return source if isinstance(source, Piece) else Piece(keys[source])

    pinned = None if draft.pinned is None else {at: piece(s) for at, s in draft.pinned.items()}
    dialogue = sum(not is_instruction(each.speaker) for each in exchange.joined().messages)
    return PromptRow(
        reply,
        draft.earlier,
        list(map(piece, draft.added)),
        pinned,
        length=draft.implied + dialogue,
        digest=given.dialogue,
        prefill=len(exchange.prefill or ""),
        extends=draft.extends,
    )


def _histories(
    storage: Storage, exchange: Exchange, match: HistoryMatch, row: ExchangeRow, given: Digests
) -> Iterator[tuple[str, History]]:
    """Yield each form in which a later request may show this exchange, under each of its digests.

    Where two have the same digest, the later one is meant.
    """
    starts = [(row.turn, given)]
    if match.earlier_passes:
        # An agent's next request may show its passes, or only the question and the last answer.
        starts.insert(0, _first_pass(storage, match.earlier_passes[-1]))
    for prompt, start in starts:
        for form in _reply_forms(exchange, row.turn, is_extension=bool(match.prompt.extends)):
            digests = start.extended((ASSISTANT, text) for text in form.values())
            history = History(row, prompt, list(form))
            yield from ((digest, history) for digest in digests.all(match.label))
    # No history ends like this. By it an erased prompt is known under another system prompt.
    if given.last and given.last[-1][0] != ASSISTANT:
        yield given.dialogue, History(row, row.turn, [])


def _own_histories(
    exchange: Exchange, resumed: Resumed, match: HistoryMatch, row: ExchangeRow
) -> Iterator[tuple[str, History]]:
    """Yield the forms in which a client shows this exchange if it lacks the resumed history."""
    own = resumed.own if exchange.prefill is None else resumed.own[:-1]
    start = Digests().extended((message.speaker, message.text) for message in own)
    for form in _reply_forms(exchange, row.turn, is_extension=bool(match.prompt.extends)):
        digests = start.extended((ASSISTANT, text) for text in form.values())
        yield digests.dialogue, History(row, row.turn, list(form))


def _reply_forms(exchange: Exchange, turn: int, *, is_extension: bool) -> list[dict[Piece, str]]:
    """List the messages in which a client may send a reply back, each with its text."""
    reply, prefill = exchange.reply, exchange.prefill
    if reply is None or prefill is None:
        return [{} if reply is None else {Piece(turn): reply}]
    rest = {Piece(turn, len(prefill)): reply}
    apart, whole = {Piece(turn, 0, len(prefill)): prefill} | rest, {Piece(turn): prefill + reply}
    if reply.strip():
        return [apart, rest, whole]
    return [apart] if is_extension else [apart, whole]  # Or it would be its parent's twin.


def _first_pass(storage: Storage, first: ExchangeRow) -> tuple[int, Digests]:
    """Return the own turn of a reply's first pass, and the digests of its prompt."""
    prompt = storage.exchanges.prompts.get(first.own_turn)
    dialogue = prompts.dialogue_backwards(storage, first.own_turn)
    last = [(each.turn.speaker, each.turn.text) for each in islice(dialogue, TAIL_LENGTHS[0])]
    digest = prompt.digest if prompt else f"dialogue {first.opening}"
    return first.own_turn, Digests(first.opening, digest, tuple(reversed(last)))


def _seen_spans(storage: Storage, own: list[int]) -> list[tuple[int, int]]:
    """Return the ranges of keys of those of a reply's turns that its newest pass read or wrote."""
    keys = sorted(turn.key for turn in storage.turns.with_prompts(own[-1]))
    seen = prompts.turns_since(storage, own[-1], keys[0]).union(own)
    runs = [list(run) for is_seen, run in groupby(keys, seen.__contains__) if is_seen]
    return [(run[0], run[-1]) for run in runs]
