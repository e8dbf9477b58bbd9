"""Where an exchange belongs among the stored turns. It is matched verbatim, or not at all."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from manifold.errors import Conflict, NotFound
from manifold.schemas import hashing, names
from manifold.schemas.exchanges import ASSISTANT, AWAITED, Exchange, Message
from manifold.storage import Storage, refs
from manifold.storage.catalog.turns import ExchangeRow, TurnRow


@dataclass(frozen=True, slots=True)
class HistoryMatch:
    conversation: str
    position: int
    messages: list[Message]
    """Those that the store does not hold yet."""
    label: str | None
    previous: int | None = None
    """The reply before it in the same conversation."""
    branches_from: str | None = None
    """The request that it follows, where that is in another conversation."""
    earlier_pass: ExchangeRow | None = None
    is_unplaced: bool = False
    """Its history holds replies, and they fit no one exchange."""


def digest(messages: Iterable[Message], after: str = "") -> str:
    """A chain, so that a history's digest can be extended without its text."""
    for message in messages:
        after = hashing.content_hash(json.dumps([after, message.speaker, message.text]).encode())
    return after


def match_history(storage: Storage, exchange: Exchange) -> HistoryMatch:
    messages, label = exchange.messages, exchange.conversation
    replies = [number for number, message in enumerate(messages, 1) if message.speaker == ASSISTANT]
    known = replies[-1] if replies else 0
    if further := _further_pass(storage, exchange, messages[known:]):
        return further
    if label and (last := storage.turns.at(label, exchange.continues - 1)):
        return _after(storage, last, messages[-1:], label)
    if known and (match := _repeated(storage, exchange, digest(messages[:known]))):
        (parent,) = storage.turns.by_keys([match.turn])
        return _after(storage, parent, messages[known:], match.label)
    name = _unused(storage, label or names.completion_id(exchange.request_id.removesuffix(AWAITED)))
    return HistoryMatch(name, 0, messages, label, is_unplaced=known > 0)


def _after(
    storage: Storage, turn: TurnRow, messages: list[Message], label: str | None
) -> HistoryMatch:
    reply = turn if turn.reply == turn.key else _reply_before(storage, turn)
    if _is_last(storage, turn):
        return HistoryMatch(
            turn.conversation, turn.position + 1, messages, label, reply and reply.key
        )
    request = next(reversed(storage.turns.requests(reply.key)), None) if reply else None
    stem = label or turn.conversation.partition("~")[0]
    name = _unused(storage, stem)
    return HistoryMatch(
        name, 0, messages, label, branches_from=request, is_unplaced=request is None
    )


def _reply_before(storage: Storage, turn: TurnRow) -> TurnRow | None:
    earlier = storage.turns.of_conversation(turn.conversation)[: turn.position]
    return next((each for each in reversed(earlier) if each.reply == each.key), None)


def _further_pass(
    storage: Storage, exchange: Exchange, messages: list[Message]
) -> HistoryMatch | None:
    if exchange.reply_key is None:
        return None
    for earlier in _fitting(
        storage, exchange, storage.exchanges.with_reply_key(exchange.reply_key)
    ):
        (turn,) = storage.turns.by_keys([earlier.turn])
        if _is_last(storage, turn):
            held = {(each.speaker, each.text) for each in storage.turns.with_prompts(turn.key)}
            new = [message for message in messages if (message.speaker, message.text) not in held]
            position = turn.position + 1
            return HistoryMatch(
                turn.conversation, position, new, earlier.label, earlier_pass=earlier
            )
    return None


def _repeated(storage: Storage, exchange: Exchange, history: str) -> ExchangeRow | None:
    """The one exchange that a history repeats. A declared parent may choose among several."""
    fitting = _fitting(storage, exchange, storage.exchanges.with_history(history))
    if len(fitting) > 1 and exchange.parent:
        declared = _spellings_of(storage, exchange.parent)
        fitting = [row for row in fitting if declared & set(storage.turns.requests(row.turn))]
    return fitting[0] if len(fitting) == 1 else None


def _spellings_of(storage: Storage, ref: str) -> set[str]:
    with suppress(Conflict, NotFound):
        return names.request_id_forms(refs.resolve(storage, ref).request_id or "")
    return {ref}


def _fitting(storage: Storage, exchange: Exchange, rows: list[ExchangeRow]) -> list[ExchangeRow]:
    return [
        row
        for row in rows
        if exchange.conversation in (None, row.label)
        and _is_one_model(storage, row.model, exchange.model)
    ]


def _is_one_model(storage: Storage, a: str, b: str) -> bool:
    with suppress(Conflict):
        return a == b or (
            (known := storage.models.find(a)) is not None and known == storage.models.find(b)
        )
    return False


def _is_last(storage: Storage, turn: TurnRow) -> bool:
    return storage.turns.at(turn.conversation, turn.position + 1) is None


def _unused(storage: Storage, stem: str) -> str:
    name, number = stem, 1
    while storage.turns.at(name, 0):
        number += 1
        name = f"{stem}~{number}"
    return name
