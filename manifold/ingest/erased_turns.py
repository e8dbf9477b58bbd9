"""Keep erased words out of a transcript that is being stored. Call these inside a write."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from manifold.codecs import transcript
from manifold.ingest import erased
from manifold.ingest.sources import Skip
from manifold.schemas.scopes import Viewer
from manifold.schemas.turns import TurnDraft
from manifold.storage import Storage, pending_scrubs, token_trees
from manifold.storage.catalog.erasures import Reach
from manifold.storage.catalog.turns import TurnRow

_RUN_BYTES = 12 * token_trees.TOKEN_BYTES
_TEMPLATE_TOKENS = 16


class ErasedTokens:
    """Erased turns' tokens, to tell whether a later turn's are its own or its whole history's."""

    def __init__(self, sequences: Iterable[bytes | None]) -> None:
        # The middle of each, since a template or the words around it may change its two ends.
        self._runs = {
            tokens[start : start + _RUN_BYTES]
            for tokens in sequences
            if tokens and len(tokens) >= _RUN_BYTES // 3
            for start in [max(0, len(tokens) - _RUN_BYTES) // 6 * token_trees.TOKEN_BYTES]
        }

    def are_in(self, text: str, tokens: bytes) -> bool:
        """Return whether a turn's tokens repeat the erased ones, or are too many for its text."""
        is_too_long = len(tokens) // token_trees.TOKEN_BYTES > len(text.encode()) + _TEMPLATE_TOKENS
        return is_too_long or any(run in tokens for run in self._runs)


def restore(storage: Storage, stored: list[TurnRow], turns: list[TurnDraft]) -> bool:
    """Give erased turns their text back, and return whether there were any."""
    gone = storage.erasures.among(old.key for old in stored[: len(turns)])
    for old in stored:
        if old.key in gone:
            storage.erasures.restore_text(old.key, turns[old.position].text)
    return bool(gone)


def find(
    storage: Storage, name: str, stored: list[TurnRow], turns: list[TurnDraft], groups: list[range]
) -> set[int]:
    """Find the turns that were erased: here, under another name, or before they came.

    `groups` holds the positions of each reply with its prompts.
    """
    gone = storage.erasures.among(old.key for old in stored[: len(turns)])
    certain = set[int]()
    for group in groups:
        reaches = [storage.erasures.reach(request) or 0 for request in turns[group[-1]].request_ids]
        if max(reaches, default=0) >= Reach.WORDS:
            certain.update(group)
    found = certain | _repeated(storage, name, turns, len(stored))
    if (former := transcript.as_format1(turns)) != turns:
        positions = [at for at, turn in enumerate(turns) if not turn.is_split_off]
        start = sum(at < len(stored) for at in positions)
        former_name = turns[0].format1_conversation or name
        found.update(positions[at] for at in _repeated(storage, former_name, former, start))
    found.update([at - 1 for at in found if at and turns[at - 1].is_split_off])
    erased_here = {old.position for old in stored if old.key in gone}
    return {position for position in found if position >= len(stored)} | erased_here


def _repeated(storage: Storage, name: str, turns: list[TurnDraft], start: int) -> set[int]:
    """Find the turns from `start` on whose words are those of erased turns."""
    new, viewer = dict(enumerate(turns[start:], start)), _viewer(turns)
    places = {at: erased.place_digest(name, at, turn.text) for at, turn in new.items()}
    equal = erased.barred_indexes(
        storage, {at: erased.text_digest(turn.text) for at, turn in new.items()}, viewer
    )
    passages = erased.passages(turns, equal, pairs_count=False)
    return erased.barred_indexes(storage, places, viewer) | passages


def _viewer(turns: list[TurnDraft]) -> Viewer | None:
    """Return whose erasures bind a conversation. One with no scope may be anyone's."""
    return Viewer.parse(turns[0].scope)


def without(storage: Storage, turns: list[TurnDraft], blank: set[int]) -> list[TurnDraft]:
    """Empty the turns at these positions, and drop the tokens that would spell erased words."""
    tokens = {position: turn.tokens for position, turn in enumerate(turns) if turn.tokens}
    dropped = erased.barred_indexes(
        storage,
        {position: erased.tokens_digest(own) for position, own in tokens.items()},
        _viewer(turns),
    )
    if blank and tokens:
        history, first = ErasedTokens(tokens.get(position) for position in blank), min(blank)
        dropped.update(
            at for at, own in tokens.items() if at > first and history.are_in(turns[at].text, own)
        )
    kept = [replace(turn, tokens=None) if at in dropped else turn for at, turn in enumerate(turns)]
    return [replace(t, text="", tokens=None) if at in blank else t for at, t in enumerate(kept)]


def mark_left_out(storage: Storage, name: str, turns: list[TurnDraft], blank: set[int]) -> None:
    """Record that new turns were stored without their erased words."""
    for position in blank:
        row, turn = storage.turns.at(name, position), turns[position]
        assert row is not None
        digests = [erased.text_digest(turn.text), erased.place_digest(name, position, turn.text)]
        erased.mark_left_out(storage, {row.key: digests})
        erased.bar(storage, turn.request_ids, Reach.WORDS)


def remove_later_traces(
    storage: Storage, replies: list[int], new_requests: set[str]
) -> Iterator[Skip]:
    """Erase the traces that new turns show to hold erased words, with a notice for each."""
    parents = {b.request or b.ref for reply in replies for b in storage.turns.branches(reply)}
    barred = [request for request in parents if storage.erasures.reach(request)]
    if (gone := storage.erasures.among(replies)) or barred:
        later = erased.later_replies(storage, gone, barred)[1] & new_requests
        erased.bar(storage, later, Reach.PROMPT)
        states = erased.barred_states(storage, later)
        if states:
            pending_scrubs.mark(storage, erased.remove(storage, states))
        for state in states:
            yield Skip("removed", f"{state} held erased words, and is erased too.")
