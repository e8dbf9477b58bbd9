"""Find the conversation that an exchange continues, by matching its history verbatim."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from manifold.errors import Conflict, NotFound
from manifold.schemas import hashing, names
from manifold.schemas.exchanges import ASSISTANT, AWAITED, Exchange, Message
from manifold.storage import Storage, refs
from manifold.storage.catalog.turns import ExchangeRow, TurnRow


@dataclass(frozen=True, slots=True)
class HistoryMatch:
    """Where an exchange's new turns go, and what they follow."""

    conversation: str
    position: int
    new: Sequence[int]
    """The indexes of the messages that the store does not hold yet."""
    label: str | None
    """The name that the caller gave the conversation, without any `~2`."""
    previous: int | None = None
    """The key of the previous reply in the same conversation."""
    branches_from: str | None = None
    """The request that it follows, where that is in another conversation."""
    earlier_pass: ExchangeRow | None = None
    """An agent's previous call for the same reply."""
    is_unmatched: bool = False
    """Its history holds replies, and matches no exchange or several."""


def digest(messages: Iterable[Message], after: str = "") -> str:
    """Hash messages as a chain, so that the digest `after` can be extended without its text."""
    for message in messages:
        after = hashing.content_hash(json.dumps([after, message.speaker, message.text]).encode())
    return after


def match_history(storage: Storage, exchange: Exchange) -> HistoryMatch:
    """Decide where an exchange goes. Without a match, it starts a new conversation."""
    messages, label = exchange.messages, exchange.conversation
    replies = [number for number, message in enumerate(messages, 1) if message.speaker == ASSISTANT]
    known = replies[-1] if replies else 0
    indexes = range(len(messages))
    if further := _match_earlier_pass(storage, exchange, indexes[known:]):
        return further
    if label and (last := storage.turns.at(label, exchange.continues - 1)):
        return _continue_from(storage, last, indexes[-1:], label)
    if known and (match := _exchange_with_history(storage, exchange, digest(messages[:known]))):
        (parent,) = storage.turns.by_keys([match.turn])
        return _continue_from(storage, parent, indexes[known:], match.label)
    name = _unused_name(
        storage, label or names.completion_id(exchange.request_id.removesuffix(AWAITED))
    )
    return HistoryMatch(name, 0, indexes, label, is_unmatched=known > 0)


def exchanges_with_history(storage: Storage, exchange: Exchange, history: str) -> list[ExchangeRow]:
    """Return the exchanges that end a history with this digest, and that this one could follow."""
    return _same_model_and_label(storage, exchange, storage.exchanges.with_history(history))


def _continue_from(
    storage: Storage, turn: TurnRow, new: Sequence[int], label: str | None
) -> HistoryMatch:
    """Append to the conversation if `turn` is its last, and otherwise branch into a new one."""
    reply = turn if turn.reply == turn.key else _reply_before(storage, turn)
    if _is_last(storage, turn):
        return HistoryMatch(turn.conversation, turn.position + 1, new, label, reply and reply.key)
    request = next(reversed(storage.turns.requests(reply.key)), None) if reply else None
    stem = label or turn.conversation.partition("~")[0]
    name = _unused_name(storage, stem)
    return HistoryMatch(name, 0, new, label, branches_from=request, is_unmatched=request is None)


def _reply_before(storage: Storage, turn: TurnRow) -> TurnRow | None:
    earlier = storage.turns.of_conversation(turn.conversation)[: turn.position]
    return next((each for each in reversed(earlier) if each.reply == each.key), None)


def _match_earlier_pass(
    storage: Storage, exchange: Exchange, indexes: Sequence[int]
) -> HistoryMatch | None:
    if exchange.reply_key is None:
        return None
    passes = storage.exchanges.with_reply_key(exchange.reply_key)
    for earlier in _same_model_and_label(storage, exchange, passes):
        (turn,) = storage.turns.by_keys([earlier.turn])
        if _is_last(storage, turn):
            held = {(each.speaker, each.text) for each in storage.turns.with_prompts(turn.key)}
            said = [(message.speaker, message.text) for message in exchange.messages]
            new = [index for index in indexes if said[index] not in held]
            position = turn.position + 1
            return HistoryMatch(
                turn.conversation, position, new, earlier.label, earlier_pass=earlier
            )
    return None


def _exchange_with_history(
    storage: Storage, exchange: Exchange, history: str
) -> ExchangeRow | None:
    """Find the one exchange that a history repeats. A declared parent chooses among several."""
    candidates = exchanges_with_history(storage, exchange, history)
    if len(candidates) > 1 and exchange.parent:
        declared = _request_ids_of(storage, exchange.parent)
        candidates = [row for row in candidates if declared & set(storage.turns.requests(row.turn))]
    return candidates[0] if len(candidates) == 1 else None


def _request_ids_of(storage: Storage, ref: str) -> set[str]:
    with suppress(Conflict, NotFound):
        return names.request_id_forms(refs.resolve(storage, ref).request_id or "")
    return {ref}


def _same_model_and_label(
    storage: Storage, exchange: Exchange, rows: list[ExchangeRow]
) -> list[ExchangeRow]:
    return [
        row
        for row in rows
        if exchange.conversation in (None, row.label)
        and _is_same_model(storage, row.model, exchange.model)
    ]


def _is_same_model(storage: Storage, a: str, b: str) -> bool:
    with suppress(Conflict):
        return a == b or (
            (known := storage.models.find(a)) is not None and known == storage.models.find(b)
        )
    return False


def _is_last(storage: Storage, turn: TurnRow) -> bool:
    return storage.turns.at(turn.conversation, turn.position + 1) is None


def _unused_name(storage: Storage, stem: str) -> str:
    name, number = stem, 1
    while storage.turns.at(name, 0):
        number += 1
        name = f"{stem}~{number}"
    return name
