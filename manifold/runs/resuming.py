"""Put a stored history before a caller's own messages, for the engine and for the record.

An exchange carries only its caller's messages and the key of the turn that it resumes, so the
history is copied neither into the spool nor over HTTP.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple, TypeVar

from manifold.codecs import chat
from manifold.runs import history, history_lookup, prompts
from manifold.runs.history_lookup import Prefixes
from manifold.runs.prompts import Continuation
from manifold.schemas.exchanges import ASSISTANT, Exchange, Message
from manifold.storage import Storage
from manifold.storage.catalog.turns import TurnRow
from manifold.storage.history_digests import comparable, is_instruction

T = TypeVar("T")
ChatMessage = Mapping[str, Any]


class Resumed(NamedTuple):
    """The turn that an exchange goes on from, that turn's history, and the caller's messages."""

    turn: TurnRow
    history: Continuation
    own: list[Message]


# For the engine


def splice(earlier: Sequence[T], own: Sequence[T], role: Callable[[T], str]) -> list[T]:
    """Put a history before a caller's messages. System prompts that open those replace its own."""
    front = list(takewhile(lambda each: is_instruction(role(each)), own))
    kept = [each for each in earlier if not (front and is_instruction(role(each)))]
    return [*front, *kept, *own[len(front) :]]


def role_of(message: object) -> str:
    """Return the role of a chat message as a client sent it, or "" if it has none."""
    return str(message.get("role") or "") if isinstance(message, Mapping) else ""


def without_repeat(
    earlier: Sequence[ChatMessage], own: list[Message]
) -> tuple[list[ChatMessage], list[Message]]:
    """Return what to put before a caller's messages, and which of those to record as its own.

    A caller that sends the whole history after all does not get it twice.
    """
    held = [m for m in chat.parse_messages(earlier) if _is_dialogue(m)] if earlier else []
    sent = [index for index, message in enumerate(own) if _is_dialogue(message)]
    pairs = zip(held, (own[index] for index in sent), strict=False)
    differs = (comparable(a.speaker, a.text) != comparable(b.speaker, b.text) for a, b in pairs)
    if len(sent) <= len(held) or any(differs):
        return list(earlier), own
    repeated = set(sent[: len(held)])
    instructions = [each for each in earlier if is_instruction(role_of(each))]
    return instructions, [message for index, message in enumerate(own) if index not in repeated]


def resumed_turns(storage: Storage, exchange: Exchange) -> set[int | None]:
    """Return the turn that each exchange which a request's history fits was resumed from.

    None stands for one that was not resumed. A client that was never given the earlier messages
    sends only its own, and its branch is found by those.
    """
    prefixes = Prefixes(exchange)
    ends = {history_lookup.history_end(each.messages) for each in (exchange, exchange.joined())}
    for end in sorted(ends - {0}, reverse=True):
        _, dialogue, *_ = prefixes.lookups(end)
        found = history_lookup.histories(storage, exchange, dialogue)
        if fits := list(islice(found, history_lookup.MOST_CANDIDATES + 1)):
            return {each.exchange.resumes for each in fits}
    return set()


# For the record


def expand(storage: Storage, exchange: Exchange) -> tuple[Exchange, Resumed | None]:
    """Return an exchange with all the messages that the model was given, and what it resumed.

    If that history has left the store since, the exchange follows something unknown.
    """
    if exchange.resumes is None:
        return exchange, None
    if (resumed := _read(storage, exchange)) is None:
        return exchange.model_copy(update={"previous_request": f"turn {exchange.resumes}"}), None
    earlier = [
        Message(speaker=history.role(each.turn), text=each.turn.text)
        for each in resumed.history.messages
    ]
    messages = splice(earlier, exchange.messages, lambda message: message.speaker)
    return exchange.model_copy(update={"messages": messages}), resumed


def may_have_read_erased(storage: Storage, exchange: Exchange) -> bool:
    """Return whether the history that an exchange resumed was erased, or lost, while it ran."""
    if exchange.resumes is None:
        return False
    resumed = _read(storage, exchange)
    return resumed is None or history.is_erased(storage, resumed.history)


def has_own_replies(resumed: Resumed) -> bool:
    """Return whether the caller's messages have a history of their own, in the branch."""
    return any(message.speaker == ASSISTANT for message in resumed.own)


def _read(storage: Storage, exchange: Exchange) -> Resumed | None:
    keys = [exchange.resumes or 0]
    if list(storage.conversations.scopes_of(keys).values()) != [exchange.scope]:
        return None
    (turn,) = storage.turns.by_keys(keys)
    found = prompts.up_to(storage, turn)
    return Resumed(turn, found, exchange.messages) if found.is_whole else None


def _is_dialogue(message: Message) -> bool:
    return not is_instruction(message.speaker)
