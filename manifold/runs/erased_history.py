"""Find the erased words in an exchange, which a client's own copy of the history still holds.

The messages after a request's last reply are taken as said anew, and are stored, unless something
shows that the request is an erased one again: its id, its time, its history or its name.
"""

from collections.abc import Iterator
from datetime import datetime
from itertools import chain

from manifold.ingest import erased
from manifold.runs import history_lookup, resuming
from manifold.runs.history_lookup import Lookup, Prefixes
from manifold.schemas import names
from manifold.schemas.exchanges import ASSISTANT, Exchange, Message
from manifold.schemas.scopes import Viewer
from manifold.storage import Storage, conversations
from manifold.storage.catalog.erasures import Reach
from manifold.storage.catalog.turns import ExchangeRow

_OPENING_BYTES = 20
"""A whole history that is shorter than this, such as "Hello.", is anyone's."""
_BEFORE = -1
"""Stands for the history that came before an exchange's own messages."""


def find(storage: Storage, exchange: Exchange) -> set[int]:
    """Return the indexes of an exchange's erased messages. One past the last means its reply."""
    if not storage.erasures.exist():
        return set()
    found = _Finder(storage, exchange.joined()).find()
    if (prefill := exchange.prefill) is not None:
        # The two are one turn, and go together. A prefill may be an erased reply, or its start.
        last = len(exchange.messages) - 1
        is_start = last - 1 in found and len(prefill.encode()) >= erased.DISTINCTIVE_BYTES
        if is_start or last in found or last in _Finder(storage, exchange).find():
            found |= {last, last + 1}
    is_erased = storage.erasures.reach(exchange.previous_request)
    if is_erased or resuming.may_have_read_erased(storage, exchange):
        found.add(_BEFORE)
    return found


class _Finder:
    """Judges each part of an exchange, which is a reply with the prompts before it."""

    def __init__(self, storage: Storage, exchange: Exchange) -> None:
        self._storage = storage
        self._exchange = exchange
        self._viewer = Viewer(exchange.scope)
        self._messages = messages = exchange.messages
        ends = [n for n, message in enumerate(messages, 1) if message.speaker == ASSISTANT]
        self._parts = list(map(range, [0, *ends], [*ends, len(messages)]))
        """The last is the prompts yet to be answered."""
        prefixes = Prefixes(exchange)
        self._lookups = {part.stop: prefixes.lookups(part.stop) for part in self._parts}
        texts = [{*map(erased.text_digest, message.texts)} for message in messages]
        self._thoughts = {
            index: erased.text_digest(message.reasoning)
            for index, message in enumerate(messages)
            if message.reasoning and len(message.reasoning.encode()) >= erased.DISTINCTIVE_BYTES
        }
        wanted = [lookup.digests for lookups in self._lookups.values() for lookup in lookups]
        self._barred = storage.erasures.barred_digests(chain(*texts, *wanted), self._viewer)
        self._equal = {index for index, digests in enumerate(texts) if digests & self._barred}
        """The messages that have the text of an erased turn, and are not known to be others."""
        self._certain: set[int] = set()

    def find(self) -> set[int]:
        storage, exchange, messages = self._storage, self._exchange, self._messages
        is_own_erased, reply = _was_erased_first(storage, exchange), len(messages)
        if exchange.deliberate and not is_own_erased:
            return set()
        instructions = {index for index in self._equal if erased.is_system_prompt(messages[index])}
        *answered, unanswered = self._parts
        for part in answered:
            self._judge_answered(part)
        self._judge_unanswered(unanswered)
        found = erased.passages(messages, self._equal, self._certain, pairs_count=True)
        found |= erased.barred_indexes(storage, self._thoughts, self._viewer)
        # A system prompt is stored with the exchange that first had it, wherever it stands.
        if instructions and (found or self._follows_an_erasure()):
            found |= instructions

        if is_own_erased:
            return found | {*unanswered, reply}
        said = erased.text_digest(exchange.reply or "")
        says_it_again = storage.erasures.barred_digests([said], self._viewer)
        return found | {reply} if says_it_again and reply - 1 in found else found

    def _judge_answered(self, part: range) -> None:
        """Go by the strictest way in which the history up to here is known, as matching does."""
        lookups = self._lookups[part.stop]
        if self._equal.isdisjoint(part) and not any(map(self._is_barred, lookups)):
            return
        dialogue = [index for index in part if not erased.is_system_prompt(self._messages[index])]
        for lookup in lookups:
            covered = dialogue[-lookup.tail_length :] if lookup.kind == "tail" else part
            if any(map(self._is_whole, self._exchanges(lookup))):  # As greetings may be.
                self._equal.difference_update(covered)
                return
            if self._is_barred(lookup) or any(self._exchanges(lookup)):
                self._certain.update(self._equal.intersection(covered))
                if self._is_barred(lookup):
                    self._certain.update(set(dialogue).intersection(covered))
                return

    def _judge_unanswered(self, part: range) -> None:
        messages, label = self._messages, self._exchange.conversation
        is_erased_label = label is not None and self._is_erased_label(label)
        verbatim, dialogue, *_ = self._lookups[part.stop]
        is_known = self._is_barred(verbatim) or (
            self._is_barred(dialogue) and not any(map(self._is_whole, self._exchanges(dialogue)))
        )
        is_known &= is_erased_label or sum(erased.own_bytes(messages)) >= _OPENING_BYTES
        if not is_known and self._equal.isdisjoint(part):
            return
        if not self._is_sent_again(part, is_known, is_erased_label):
            self._equal.difference_update(part)
        elif is_known:
            self._certain.update(
                i for i in part if i in self._equal or not erased.is_system_prompt(messages[i])
            )

    def _is_sent_again(self, part: range, is_known: bool, is_erased_label: bool) -> bool:
        """Return whether the last messages retry an erased request, and are not said anew.

        `is_known` says that an erased request had all the same messages.
        """
        storage, exchange = self._storage, self._exchange
        is_named = exchange.conversation is not None
        # A name tells two chats with the same words apart. Without one, only time does.
        erased_at = 0 if is_named else storage.erasures.last_erased_at(self._barred, exchange.scope)
        if parents := self._parents():
            if not is_known:
                return all(map(self._is_next_reply_erased, parents))
            return all(
                self._is_in_erased_conversation(row) or self._time_of(row) < erased_at
                for row in parents
            )
        if is_erased_label or exchange.time < erased_at:
            return True
        if is_known:
            return bool(part.start or exchange.previous_request)
        history = exchange.messages[: part.start]
        return bool(erased.passages(history, self._equal, self._certain, pairs_count=True))

    def _follows_an_erasure(self) -> bool:
        """Return whether the history may be an erased chat's, and no whole chat has it too."""
        if not any(map(self._is_touched, self._parents())):
            return False
        verbatim, *_ = self._lookups[self._parts[-1].start]
        return all(map(self._is_touched, self._exchanges(verbatim)))

    def _parents(self) -> list[ExchangeRow]:
        """Return the exchanges that the whole history may repeat."""
        lookups = self._lookups.get(self._parts[-1].start, ()) if len(self._parts) > 1 else ()
        return next(filter(None, (list(self._exchanges(lookup)) for lookup in lookups)), [])

    def _exchanges(self, lookup: Lookup) -> Iterator[ExchangeRow]:
        found = history_lookup.histories(self._storage, self._exchange, lookup)
        return (history.exchange for history in found)

    def _is_barred(self, lookup: Lookup) -> bool:
        return not self._barred.isdisjoint(lookup.digests)

    def _is_whole(self, row: ExchangeRow) -> bool:
        turns = self._storage.turns.with_prompts(row.turn)
        return not self._storage.erasures.among(turn.key for turn in turns)

    def _is_next_reply_erased(self, row: ExchangeRow) -> bool:
        return bool(self._storage.erasures.among(self._storage.turns.following([row.turn])))

    def _time_of(self, row: ExchangeRow) -> float:
        (turn,) = self._storage.turns.by_keys([row.own_turn])
        return datetime.fromisoformat(turn.time).timestamp() if turn.time else 0

    def _is_in_erased_conversation(self, row: ExchangeRow) -> bool:
        (turn,) = self._storage.turns.by_keys([row.turn])
        return self._storage.erasures.has_touched(turn.conversation, self._viewer.scope)

    def _is_erased_label(self, label: str) -> bool:
        storage, scope = self._storage, self._viewer.scope
        own = storage.conversations.known_as(label, self._viewer)
        own = own or conversations.new_name(storage, label, scope).name  # It may be forgotten.
        return any(storage.erasures.has_touched(name, scope) for name in {label, own})

    def _is_touched(self, row: ExchangeRow) -> bool:
        """Return whether an exchange read erased words, or any of its conversation was erased."""
        is_barred = self._storage.erasures.reach(row.request) is not None
        return is_barred or self._is_in_erased_conversation(row)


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
