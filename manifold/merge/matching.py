"""Find which of a source conversation's turns a store has, or has forgotten.

Two conversations are one if they share a request and agree up to it, or if they have one name and
one of them is the start of the other. Nothing else joins them.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

from manifold.ingest import erased
from manifold.merge.records import PortableConversation, PortableTurn
from manifold.schemas import names
from manifold.schemas.exchanges import AWAITED
from manifold.storage import Storage
from manifold.storage.catalog.erasures import Outline
from manifold.storage.catalog.portable import Portable
from manifold.storage.catalog.turns import TurnRow
from manifold.storage.conversations import with_scope

_NUMBER = re.compile(r"~\d+$")


def spellings(requests: Iterable[str]) -> set[str]:
    """Return the ids under which these requests may be recorded, before their deposits or after."""
    forms = {f for each in requests for f in names.request_id_forms(each.removesuffix(AWAITED))}
    return forms | {form + AWAITED for form in forms}


def unknown(requests: Iterable[str], known: Collection[str]) -> set[str]:
    """Keep the requests that are not among the known ones, under a fuller or a shorter id."""
    shorter = spellings(known)
    return {
        each for each in requests if each not in shorter and spellings([each]).isdisjoint(known)
    }


class Matcher:
    """Matches conversations against one store. Use it within one write."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._rows = Portable(storage.db)

    def stored(self, theirs: PortableConversation, origin: int | None) -> list[TurnRow]:
        """Return the stored turns that a conversation begins with. They may run across a fork."""
        return self._by_request(theirs) or self._by_name(theirs, origin)

    def forgotten(self, theirs: PortableConversation, start: int) -> dict[int, int]:
        """Return, by their keys in the source, those from `start` on that were forgotten here."""
        by_request, by_name = self._forgotten
        found = {
            turn.key: outline.turn
            for turn in theirs.turns[start:]
            for request in (spellings(turn.requests) if by_request else ())
            for outline, scope in by_request.get(request, ())
            if theirs.scope in (None, scope)
            and (not turn.text or outline.text_digest in (None, erased.text_digest(turn.text)))
        }
        if found or start or not by_name or any(turn.exchange for turn in theirs.turns):
            return found
        for stem in _stems(theirs):
            for (name, scope), outlines in by_name.get(_NUMBER.sub("", stem), {}).items():
                if theirs.scope in (None, scope):
                    found = found or self._by_place(theirs.turns, name, outlines)
        return found

    def is_last(self, turn: TurnRow) -> bool:
        return self._storage.turns.at(turn.conversation, turn.position + 1) is None

    def _by_request(self, theirs: PortableConversation) -> list[TurnRow]:
        """Go by the first turn that has an exchange or a request id."""
        storage = self._storage
        at = next((at for at, t in enumerate(theirs.turns) if t.exchange or t.requests), None)
        if at is None:
            return []
        if exchange := theirs.turns[at].exchange:
            if row := storage.exchanges.by_id(exchange.row.id):
                return self._longest(theirs, at, [row.own_turn])
            requests = [exchange.row.request]
        else:
            requests = theirs.turns[at].requests
        if theirs.shares_requests_with:  # Then the id does not say which of them a turn is.
            return []
        keys = [turn for turn, _ in storage.turns.replies_for_requests(spellings(requests))]
        return self._longest(theirs, at, keys)

    def _longest(self, theirs: PortableConversation, at: int, keys: list[int]) -> list[TurnRow]:
        """Return the longest match in which the turn `at` is one of these."""
        turns = self._storage.turns
        starts = (turns.at(turn.conversation, turn.position - at) for turn in turns.by_keys(keys))
        found = (self._follow(start, theirs.turns) for start in starts if start)
        return max((match for match in found if len(match) > at), key=len, default=[])

    def _by_name(self, theirs: PortableConversation, origin: int | None) -> list[TurnRow]:
        if any(turn.exchange for turn in theirs.turns):
            return []
        storage, best = self._storage, list[TurnRow]()
        grown = [name for stem in _stems(theirs) for name in self._rows.namesakes(stem)]
        # `chat~2` may be this store's own `chat`, which an earlier merge the other way renamed.
        for name in dict.fromkeys([theirs.name, *grown, _NUMBER.sub("", theirs.name)]):
            row, first = storage.conversations.get(name), storage.turns.at(name, 0)
            if not (row and first) or (row.scope != theirs.scope and theirs.scope and row.scope):
                continue
            if row.origin != origin and (name, first.parent) != (
                theirs.name,
                theirs.turns[0].parent,
            ):
                continue
            match = self._follow(first, theirs.turns)
            is_start = (
                name in grown
                and any(turn.text for turn in theirs.turns[: len(match)])
                and self.is_last(match[-1])
            )
            if len(match) > len(best) and (is_start or len(match) == len(theirs.turns)):
                best = match
        return best

    def _follow(self, start: TurnRow, turns: Sequence[PortableTurn]) -> list[TurnRow]:
        """Return the longest line of stored turns from `start` that agrees with these."""
        storage, best = self._storage, list[TurnRow]()
        pending = [(best, start)]
        while pending and len(best) < len(turns):
            before, first = pending.pop()
            line = list(before)
            own = storage.turns.of_conversation(first.conversation)[first.position :]
            for ours, theirs in zip(own, turns[len(before) :], strict=False):
                if not self._agree(ours, theirs):
                    break
                line.append(ours)
            best = max(best, line, key=len)
            if len(before) < len(line) < len(turns):
                pending += [(line, branch) for branch in self._branches(line[-1])]
        return best

    def _branches(self, turn: TurnRow) -> Iterator[TurnRow]:
        if row := self._storage.conversations.get(turn.conversation):
            for name in self._rows.branches_from(row.tree, turn.key):
                yield from filter(None, [self._storage.turns.at(name, 0)])

    def _agree(self, ours: TurnRow, theirs: PortableTurn) -> bool:
        """Return whether two turns contradict each other in nothing."""
        storage = self._storage
        for a, b in (ours.speaker, theirs.speaker), (ours.id, theirs.id), (ours.time, theirs.time):
            if a is not None and b is not None and a != b:
                return False
        known = set(storage.turns.requests(ours.key)) if theirs.requests else None
        if known and unknown(theirs.requests, known) == set(theirs.requests):
            return False
        row = theirs.exchange and storage.exchanges.of_turn(ours.key)
        if row and theirs.exchange and row.id != theirs.exchange.row.id:
            return False
        if ours.text == theirs.text or theirs.is_erased:
            return True
        if not storage.erasures.among([ours.key]):
            return False
        digests = {digest for digest, _ in storage.erasures.digests_of([ours.key])}
        return not digests or erased.text_digest(theirs.text) in digests

    def _by_place(
        self, turns: list[PortableTurn], name: str, outlines: list[Outline]
    ) -> dict[int, int]:
        """Match a forgotten conversation that these turns begin with, or are the start of."""
        places = {digest: each.turn for each in outlines for digest in each.other_digests}
        places.update(self._storage.erasures.digests_of(each.turn for each in outlines))
        found: dict[int, int] = {}
        for position, turn in enumerate(turns):
            if (key := places.get(erased.place_digest(name, position, turn.text))) is None:
                return found if outlines[-1].turn in found.values() else {}
            found[turn.key] = key
        return found

    @cached_property
    def _forgotten(
        self,
    ) -> tuple[
        dict[str, list[tuple[Outline, str | None]]],
        dict[str, dict[tuple[str, str | None], list[Outline]]],
    ]:
        """The outlines of forgotten turns: by request, and by their names without a number."""
        owners = {turn: (name, scope) for turn, name, scope in self._rows.forgotten()}
        by_request = defaultdict(list)
        by_name: defaultdict[str, dict[tuple[str, str | None], list[Outline]]] = defaultdict(dict)
        for outline in self._storage.erasures.forgotten():
            name, scope = owners[outline.turn]
            by_name[_NUMBER.sub("", name)].setdefault((name, scope), []).append(outline)
            for request in outline.requests:
                by_request[request].append((outline, scope))
        return by_request, by_name


def _stems(theirs: PortableConversation) -> list[str]:
    """List the names that an earlier merge may have given a conversation, but for a number."""
    label = theirs.label or theirs.name
    return list(dict.fromkeys([theirs.name, label, with_scope(label, theirs.scope)]))
