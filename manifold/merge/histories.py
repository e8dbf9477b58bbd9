"""Tell whether a request read erased words, where the turns that would show it do not come.

The source may have forgotten those turns, or they may be an ancestor's, whose text stays behind. So
it sends an outline of each history, with hashes in place of words, and the destination stores none
of it.

A hash does not tell how long a forgotten turn was, so even a short one that equals an erased turn
keeps the later traces out. A trace whose turns the source never had cannot be checked, and comes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import pairwise

from manifold.ingest import erased
from manifold.merge.matching import spellings
from manifold.merge.records import Outcome, OutlinedTurn
from manifold.schemas.exchanges import AWAITED
from manifold.schemas.scopes import Viewer
from manifold.storage import Storage
from manifold.storage.catalog.erasures import Outline, Reach
from manifold.storage.catalog.portable import Portable


def outline(storage: Storage, requests: Collection[str]) -> list[OutlinedTurn]:
    """Outline the source's turns that these requests read or wrote, forgotten ones too."""
    if not requests:
        return []
    turns, found = _Turns(storage), dict[int, OutlinedTurn]()
    queue = turns.replies(requests)
    while queue:
        if (key := queue.pop()) not in found and (turn := turns.get(key)):
            found[key] = turn
            queue += turn.earlier
    return list(found.values())


def bar_readers(storage: Storage, turns: list[OutlinedTurn], outcome: Outcome) -> None:
    """Keep out the traces and prompt tokens of the requests that may hold words erased here."""
    erasures = storage.erasures
    if not erasures.exist():
        return
    repeating, after = _repeating(storage, turns), defaultdict(list)
    for turn in turns:
        for key in turn.earlier:
            after[key].append(turn.key)
    readers = set[int]()
    queue = [t.key for t in turns if t.key in repeating or any(map(erasures.reach, t.requests))]
    while queue:
        if (key := queue.pop()) not in readers:
            readers.add(key)
            queue += after[key]
    saying = {turn.reply for turn in turns if turn.key in repeating}
    for turn in (each for each in turns if each.key in readers):
        reach = Reach.WORDS if turn.key in saying else Reach.PROMPT
        for request in turn.requests:
            if (erasures.reach(request) or 0) < reach:
                erased.bar(storage, {request, request.removesuffix(AWAITED)}, reach)
                reason = (
                    "Its history may hold words that were erased here, so its prompt's tokens and "
                    "the traces that could spell them stay out."
                )
                outcome.note(f"The request {request}", "erased", reason)


def _repeating(storage: Storage, turns: list[OutlinedTurn]) -> set[int]:
    """Find the turns that have an erased turn's text. Those that came were judged as they did."""
    here = {t.key for t in turns if storage.turns.replies_for_requests(spellings(t.requests))}
    equal = {
        turn.key: turn
        for turn in turns
        if turn.digest
        and turn.reply not in here
        and storage.erasures.barred_digests([turn.digest], Viewer.parse(turn.scope))
    }
    pairs = [(key, other) for key, turn in equal.items() for other in equal.keys() & turn.earlier]
    return {key for key, turn in equal.items() if not turn.is_common}.union(*pairs)


class _Turns:
    """The source's turns as outlines. The stored ones are read a conversation at a time."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._outlines: dict[int, tuple[Outline, str | None]] = {}
        self._preceding: dict[int, int] = {}
        self._common: set[int] = set()
        self._forgotten_replies = defaultdict[str, list[int]](list)
        owners = {turn: (name, scope) for turn, name, scope in Portable(storage.db).forgotten()}
        lines = defaultdict[tuple[str, str | None], list[Outline]](list)
        for each in storage.erasures.forgotten():
            lines[owners[each.turn]].append(each)
            for request in each.requests:
                self._forgotten_replies[request].append(each.turn)
        for (_, scope), line in lines.items():
            self._add(line, scope)

    def replies(self, requests: Iterable[str]) -> list[int]:
        forms = spellings(requests)
        stored = [turn for turn, _ in self._storage.turns.replies_for_requests(forms)]
        return stored + [turn for form in forms for turn in self._forgotten_replies.get(form, ())]

    def get(self, key: int) -> OutlinedTurn | None:
        if key not in self._outlines:
            self._read_conversation_of(key)
        if key not in self._outlines:
            return None
        own, scope = self._outlines[key]
        refs = [each for each in own.parents if isinstance(each, str)]
        earlier = {self._preceding.get(key), own.previous, *own.parents}
        return OutlinedTurn(
            key=key,
            reply=own.reply,
            earlier=[*(each for each in earlier if isinstance(each, int)), *self.replies(refs)],
            requests=own.requests,
            scope=scope,
            digest=own.text_digest,
            is_common=key in self._common,
        )

    def _read_conversation_of(self, key: int) -> None:
        storage = self._storage
        for turn in storage.turns.by_keys([key]):
            rows = storage.turns.of_conversation(turn.conversation)
            scope = storage.conversations.scope_of(turn.conversation)
            self._add(erased.outlines(storage, rows), scope)
            self._common.update(
                row.key for row in rows if sum(erased.own_bytes([row])) < erased.DISTINCTIVE_BYTES
            )

    def _add(self, line: list[Outline], scope: str | None) -> None:
        self._outlines |= {each.turn: (each, scope) for each in line}
        self._preceding |= {later.turn: each.turn for each, later in pairwise(line)}
