"""Look up the exchanges that a request's messages repeat, from the strictest way to the loosest."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Literal, NamedTuple

from manifold.errors import Conflict
from manifold.schemas.exchanges import ASSISTANT, Exchange, Message
from manifold.schemas.scopes import Viewer
from manifold.storage import Storage
from manifold.storage.catalog.turns import ExchangeRow, History
from manifold.storage.history_digests import Digests, Line

MOST_CANDIDATES = 32
"""If more histories than this have a digest, they count as several that fit, and are not read."""


class Lookup(NamedTuple):
    """One way to find a history: by all its messages, by its dialogue, or by the end of that."""

    kind: Literal["verbatim", "dialogue", "tail"]
    digests: set[str]
    tail_length: int = 0


class Prefixes:
    """The digests of every start of an exchange's messages."""

    def __init__(self, exchange: Exchange) -> None:
        self._label = exchange.conversation
        # After a previous request the messages are only part of a history, and must pass for none.
        previous = exchange.previous_request
        start = (
            Digests(previous, f"dialogue {previous}", format1=previous) if previous else Digests()
        )
        messages = exchange.messages
        renderings: list[list[Line]] = [[(each.speaker, each.text) for each in messages]]
        if any(each.format1_text is not None for each in messages):
            renderings.append([(each.speaker, each.texts[-1]) for each in messages])
        self._digests = [
            list(accumulate(lines, lambda digests, line: digests.extended([line]), initial=start))
            for lines in renderings
        ]

    def digests(self, end: int) -> Digests:
        """Return the digests under which the first `end` messages are stored."""
        return self._digests[0][end]

    def lookups(self, end: int) -> list[Lookup]:
        """List the ways to find the first `end` messages, strictest first."""
        renderings = [digests[end] for digests in self._digests]
        tails = [each.tails(self._label) for each in renderings]
        return [
            Lookup("verbatim", {renderings[-1].format1, *(each.verbatim for each in renderings)}),
            Lookup("dialogue", {each.dialogue for each in renderings}),
            *(Lookup("tail", {each[length] for each in tails}, length) for length in tails[0]),
        ]


def histories(
    storage: Storage, exchange: Exchange, lookup: Lookup, after: int = 0
) -> Iterator[History]:
    """Yield the stored histories that a lookup finds, and that this exchange could follow.

    Only those are read that end after the turn with the key `after`.
    """
    seen: set[str] = set()  # An exchange of format 1 is under its old digest too.
    label, scope = exchange.conversation, exchange.scope
    for digest in sorted(lookup.digests):
        for history in storage.exchanges.with_history(digest, label, scope, after):
            if (row := history.exchange).id not in seen and is_same_model(storage, row, exchange):
                seen.add(row.id)
                yield history


def history_end(messages: Sequence[Message]) -> int:
    """Count the messages up to the last reply."""
    return max((n for n, each in enumerate(messages, 1) if each.speaker == ASSISTANT), default=0)


def exchanges_of(storage: Storage, request: str, viewer: Viewer | None = None) -> list[ExchangeRow]:
    """Return the exchanges that a client knows by this id."""
    ids = {request, *(state.request_id for state in storage.turns.captured_states(request))}
    rows = storage.exchanges.of_requests(ids)
    scope_of = storage.conversations.scopes_of(row.turn for row in rows)
    return [row for row in rows if not viewer or scope_of.get(row.turn, "") == viewer.scope]


def is_same_model(storage: Storage, row: ExchangeRow, exchange: Exchange) -> bool:
    with suppress(Conflict):
        return row.model == exchange.model or (
            (known := storage.models.find(row.model)) is not None
            and known == storage.models.find(exchange.model)
        )
    return False
