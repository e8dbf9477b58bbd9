"""Every turn's place, speaker and length, as arrays indexed by the turn's key."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from manifold.propositions import terms
from manifold.schemas.tensors import Array
from manifold.storage import Storage
from manifold.storage.catalog.text_index import IndexState

_LENGTH_POWER = 0.1
_ROLES = {"user", "human", "assistant", "model", "system", "tool"}


def _nothing() -> Array:
    return np.zeros(1, np.int64)


@dataclass(frozen=True, eq=False)
class TurnLayout:
    """Immutable. Key 0 is no turn: it stands before each first turn and after each last."""

    state: IndexState | None = None
    before: Array = field(default_factory=_nothing)
    after: Array = field(default_factory=_nothing)
    conversation: Array = field(default_factory=_nothing)
    speaker: Array = field(default_factory=_nothing)
    words: Array = field(default_factory=_nothing)
    conversation_codes: dict[str, int] = field(default_factory=dict)
    speaker_codes: dict[str, int] = field(default_factory=dict)
    last_turns: dict[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def turns(self) -> int:
        return int(np.count_nonzero(self.conversation))

    @cached_property
    def length_favour(self) -> Array:
        """Longer turns hold more to be asked about."""
        relative = (self.words + 1) / (self.words.sum() / max(self.turns, 1) + 1)
        return np.asarray(relative**_LENGTH_POWER, np.float32)

    @cached_property
    def exists(self) -> Array:
        return np.asarray(self.conversation > 0)

    @cached_property
    def postings(self) -> dict[str, tuple[Array, Array]]:
        """The turns that state and that ask about each common term that has been looked up."""
        return {}

    @cached_property
    def speakers_by_term(self) -> dict[str, list[int]]:
        """Which speakers a word in a query may be naming. "The model" names nobody."""
        named: dict[str, list[int]] = {}
        for speaker, code in self.speaker_codes.items():
            for term in [] if speaker in _ROLES else terms.terms_of(speaker):
                named.setdefault(term, []).append(code)
        return named

    def updated(self, storage: Storage) -> "TurnLayout":
        """As the catalog is now. Inside a read."""
        now, old = storage.text_index.state(), self.state
        if old is not None and old[1:4] == now[1:4]:
            return self
        if old is not None and not (
            old.deletions == now.deletions
            and old.last_turn <= now.last_turn
            and old.last_serial <= now.last_serial
        ):
            return TurnLayout().updated(storage)
        arrays = ("before", "after", "conversation", "speaker", "words")
        grown = replace(
            self,
            state=now,
            conversation_codes=dict(self.conversation_codes),
            speaker_codes=dict(self.speaker_codes),
            last_turns=dict(self.last_turns),
            **{
                name: np.pad(getattr(self, name), (0, now.last_turn + 1 - len(self)))
                for name in arrays
            },
        )
        for turn, conversation, speaker in storage.text_index.speakers_after(
            old.last_turn if old else 0
        ):
            grown._append(turn, conversation, speaker.casefold())
        for turn, words in storage.text_index.word_counts_after(old.last_serial if old else 0):
            grown.words[turn] = words
        return grown

    def _append(self, turn: int, conversation: str, speaker: str) -> None:
        code = self.conversation_codes.setdefault(conversation, len(self.conversation_codes) + 1)
        self.conversation[turn] = code
        self.speaker[turn] = self.speaker_codes.setdefault(speaker, len(self.speaker_codes) + 1)
        if last := self.last_turns.get(code):
            self.before[turn], self.after[last] = last, turn
        self.last_turns[code] = turn


# MERGED: Ranking turns by their words: BM25F, where the turns around a turn count as weaker fields.
# MERGED:
# MERGED: In a conversation, the subject is named once and then spoken of as "it", and a question's words
# MERGED: are answered by a turn that does not repeat them. FTS5 finds the turns that hold each term, but
# MERGED: its own ranking sees one row at a time, so the weighing is done here.


Reach = tuple[float, Sequence[float], Sequence[float]]
"""What a term counts for in the turn that holds it, in the ones after, and in the ones before."""

_STATED: Reach = (1.0, (0.3, 0.3, 0.1), (0.2, 0.15))
_ASKED: Reach = (0.3, (0.7, 0.1, 0.1), (0.2, 0.1))
_ALONE: Reach = (1.0, (), ())
_SATURATION = 1.0
PAIR_WEIGHT = 0.25
_NAME_WEIGHT = 0.1
"""A speaker's name is mostly said to them, by someone else."""
_SPEAKER_BOOST = 1.6
_HOLDERS_WORTH_KEEPING = 200


@dataclass(frozen=True, eq=False)
class Matches:
    scores: Array
    """For every turn; 0 where nothing matches."""
    held: Array
    """How many of the query's `words` the turn itself holds."""
    words: int
    weights: dict[str, float]


def match(
    storage: Storage,
    outline: TurnLayout,
    wanted: list[str],
    kinds: Sequence[str] | None,
    visible: Array | None,
) -> Matches:
    """A turn that is not `visible` lends nothing to its neighbours."""
    scores, counts = np.zeros((2, len(outline)), np.float32)
    held, weights = np.zeros(len(outline), np.int16), {}
    words = sum(not terms.is_pair(term) for term in wanted)
    for term in wanted:
        found = _holders(storage, outline, term, kinds)
        if not (holders := sum(len(turns) for turns, _ in found)):
            continue
        rarity = np.log1p((outline.turns - holders + 0.5) / (holders + 0.5))
        weights[term] = _importance(outline, term) * rarity
        reached, is_name = [], term in outline.speakers_by_term
        for turns, reach in found:
            turns = turns if visible is None else turns[visible[turns]]
            held[turns] += not terms.is_pair(term)
            reached += _spread(outline, counts, turns, _ALONE if is_name else reach)
        touched = np.concatenate(reached)
        count = counts[touched]
        scores[touched] += weights[term] * count / (count + _SATURATION)  # once for each turn
        counts[touched] = 0
    scores[0] = 0
    return Matches(scores, held, words, weights)


def _holders(
    storage: Storage, outline: TurnLayout, term: str, kinds: Sequence[str] | None
) -> list[tuple[Array, Reach]]:
    if kinds:
        return [
            (storage.text_index.turns_with(terms.of_kind(term, kind) for kind in kinds), _STATED)
        ]
    if (found := outline.postings.get(term)) is None:
        found = (
            storage.text_index.turns_with([term]),
            storage.text_index.turns_with([terms.asked(term)]),
        )
        if sum(map(len, found)) >= _HOLDERS_WORTH_KEEPING:
            outline.postings[term] = found
    return [
        (turns, reach) for turns, reach in zip(found, (_STATED, _ASKED), strict=True) if len(turns)
    ]


def favour(outline: TurnLayout, wanted: list[str], turns: Array) -> Array:
    """A factor for each turn: for its length, and for a speaker whom the query names."""
    named = np.ones(len(outline.speaker_codes) + 1, np.float32)
    for term in wanted:
        named[outline.speakers_by_term.get(term, [])] = _SPEAKER_BOOST
    return np.asarray(named[outline.speaker[turns]] * outline.length_favour[turns])


def _importance(outline: TurnLayout, term: str) -> float:
    if terms.is_pair(term):
        return PAIR_WEIGHT
    return _NAME_WEIGHT if term in outline.speakers_by_term else 1


def _spread(outline: TurnLayout, counts: Array, turns: Array, reach: Reach) -> list[Array]:
    own, later, earlier = reach
    counts[turns] += own
    reached = [turns]
    for step, shares in ((outline.after, later), (outline.before, earlier)):
        around = turns
        for share in shares:
            around = step[around]
            counts[around] += share
            reached.append(around)
    return reached
