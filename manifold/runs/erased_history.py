"""Find the erased words in an exchange, which a client's own copy of the history still holds."""

from itertools import accumulate

from manifold.ingest import erased
from manifold.runs import history_matching
from manifold.schemas import names
from manifold.schemas.exchanges import ASSISTANT, Exchange, Message
from manifold.storage import Storage
from manifold.storage.catalog.erasures import Reach

_OPENING_BYTES = 20
"""A whole history that is shorter than this, such as "Hello.", is anyone's."""


def find(storage: Storage, exchange: Exchange) -> set[int]:
    """Return the indexes of an exchange's erased messages. One past the last means its reply."""
    if not storage.erasures.exist():
        return set()
    messages, reply = exchange.messages, len(exchange.messages)
    # Each part is a reply with the prompts before it. The last is the prompts yet to be answered.
    ends = [number for number, message in enumerate(messages, 1) if message.speaker == ASSISTANT]
    parts = [range(*bounds) for bounds in zip([0, *ends], [*ends, reply], strict=True)]
    is_own_erased = _was_erased_first(storage, exchange)
    if exchange.deliberate and not is_own_erased:
        return set()

    chain = list(accumulate(messages, lambda d, m: history_matching.digest([m], d), initial=""))
    sizes = list(accumulate((sum(erased.own_bytes([m])) for m in messages), initial=0))
    equal = erased.barred_indexes(
        storage, {index: erased.text_digest(m.text) for index, m in enumerate(messages)}
    )
    known = erased.barred_indexes(storage, {part.stop: chain[part.stop] for part in parts})
    label = exchange.conversation
    is_erased_label = label is not None and storage.erasures.has_touched(label)
    certain: set[int] = set()
    for part in parts:
        is_answered = part is not parts[-1]
        is_known = part.stop in known and (
            is_answered or is_erased_label or sizes[part.stop] >= _OPENING_BYTES
        )
        if not is_known and equal.isdisjoint(part):
            continue
        if is_answered:
            is_said_anew = _is_stored_whole(storage, exchange, chain[part.stop])
        elif part.start:
            # Two clients with the same history so far differ only by their conversations' names.
            is_distinct = label is not None or not is_known
            is_said_anew = is_distinct and _is_untouched(storage, exchange, chain[part.start])
        else:  # Only its name can tell a newcomer's opening from one that is sent again.
            is_said_anew = label is not None and not is_erased_label
        if is_said_anew:
            equal.difference_update(part)
        elif is_known:
            certain.update(
                i for i in part if i in equal or not erased.is_system_prompt(messages[i])
            )
    found = erased.passages(messages, equal, certain, pairs_count=True)

    if is_own_erased:
        return found | {*parts[-1], reply}
    says_it_again = storage.erasures.barred_digests([erased.text_digest(exchange.reply or "")])
    return found | {reply} if says_it_again and reply - 1 in found else found


def without(exchange: Exchange, indexes: set[int]) -> Exchange:
    """Return an exchange without the messages that `find` gave, or the tokens that spell them."""
    if not indexes:
        return exchange
    messages = [
        Message(speaker=message.speaker, text="") if index in indexes else message
        for index, message in enumerate(exchange.messages)
    ]
    update: dict[str, object] = {"messages": messages, "prompt_token_ids": None}
    if len(messages) in indexes:
        sampling = exchange.sampling
        update |= {
            "reply": exchange.reply and "",
            "reasoning": None,
            "token_ids": None,
            "sampling": sampling and sampling.model_copy(update={"stop": None, "forced": None}),
        }
    return exchange.model_copy(update=update)


def _was_erased_first(storage: Storage, exchange: Exchange) -> bool:
    """Return whether the exchange's State was erased before the exchange itself arrived."""
    if (storage.erasures.reach(exchange.request_id) or 0) < Reach.WORDS:
        return False
    others = storage.exchanges.of_requests(names.request_id_forms(exchange.request_id))
    return all(row.id == exchange.id for row in others)  # Or else a client has reused an id.


def _is_untouched(storage: Storage, exchange: Exchange, history: str) -> bool:
    """Return whether this history is that of a stored conversation of which nothing was erased."""
    rows = history_matching.exchanges_with_history(storage, exchange, history)
    replies = storage.turns.by_keys([row.turn for row in rows])
    return bool(replies) and not any(storage.erasures.has_touched(t.conversation) for t in replies)


def _is_stored_whole(storage: Storage, exchange: Exchange, history: str) -> bool:
    """Return whether this history ends with an exchange that was not erased, as greetings may."""
    return any(
        not storage.erasures.among(turn.key for turn in storage.turns.with_prompts(row.turn))
        for row in history_matching.exchanges_with_history(storage, exchange, history)
    )
