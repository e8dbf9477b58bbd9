"""Rank turns by their words with BM25F, counting the turns around each as weaker fields.

In a conversation, the subject is named once and then spoken of as "it", and a question's words are
answered by a turn that does not repeat them. FTS5 finds the turns that hold each term, but its own
ranking sees one row at a time, so the scoring is done here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from manifold.propositions import terms, words
from manifold.recall.query_terms import PHRASE, QueryTerms
from manifold.schemas import folding
from manifold.schemas.tensors import Array
from manifold.storage import Storage
from manifold.storage.catalog.text_index import IndexState

FieldWeights = tuple[float, Sequence[float], Sequence[float]]
"""What a term counts for in the turn that holds it, in the ones after, and in the ones before."""

_STATED: FieldWeights = (1.0, (0.3, 0.3, 0.1), (0.2, 0.15))
_ASKED: FieldWeights = (0.3, (0.7, 0.1, 0.1), (0.2, 0.1))
_ALONE: FieldWeights = (1.0, (), ())
_SATURATION = 1.0
_NAME_WEIGHT = 0.1
"""A speaker's name is mostly said to them, by someone else."""
_SPEAKER_BOOST = 1.6
_MIN_CACHED_POSTINGS = 200
_LENGTH_POWER = 0.1
_ROLES = {"user", "human", "assistant", "model", "system", "tool"}


def _no_turns() -> Array:
    return np.zeros(1, np.int64)


def _name_terms(speaker: str) -> set[str]:
    """Return the terms of a speaker's name, in which even a function word is a name."""
    phrases = words.phrases(speaker)
    spelt_alike = [word.function_word for phrase in phrases for word in phrase]
    return {terms.term(key) for key in terms.keys_in(phrases) + spelt_alike if key}


@dataclass(frozen=True, eq=False)
class TurnLayout:
    """Every turn's neighbours, conversation, speaker and length, in arrays indexed by its key.

    It is immutable. Key 0 is no turn: it stands before each first turn and after each last.
    """

    state: IndexState | None = None
    before: Array = field(default_factory=_no_turns)
    """The key of the previous turn in the conversation; `after` has that of the next."""
    after: Array = field(default_factory=_no_turns)
    conversation: Array = field(default_factory=_no_turns)
    speaker: Array = field(default_factory=_no_turns)
    words: Array = field(default_factory=_no_turns)
    conversation_codes: dict[str, int] = field(default_factory=dict)
    speaker_codes: dict[str, int] = field(default_factory=dict)
    last_turns: dict[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def turns(self) -> int:
        """The number of turns that exist."""
        return int(np.count_nonzero(self.conversation))

    @cached_property
    def length_boost(self) -> Array:
        """A factor for each turn that favours longer ones, which hold more to be asked about."""
        relative = (self.words + 1) / (self.words.sum() / max(self.turns, 1) + 1)
        return np.asarray(relative**_LENGTH_POWER, np.float32)

    @cached_property
    def exists(self) -> Array:
        return np.asarray(self.conversation > 0)

    @cached_property
    def postings(self) -> dict[str, tuple[Array, Array]]:
        """A cache of the turns that state, and that ask about, each common term looked up."""
        return {}

    @cached_property
    def speakers_by_term(self) -> dict[str, list[int]]:
        """The speakers that a query term may name. A role, such as "model", names nobody."""
        named: dict[str, list[int]] = {}
        for speaker, code in self.speaker_codes.items():
            for term in [] if speaker in _ROLES else _name_terms(speaker):
                named.setdefault(term, []).append(code)
        return named

    def updated(self, storage: Storage) -> "TurnLayout":
        """Return the layout as the catalog has it now. Call it inside a catalog read."""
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
        conversations, speakers = grown.conversation_codes, grown.speaker_codes
        new_turns = storage.text_index.speakers_after(old.last_turn if old else 0)
        for turn, conversation, speaker in new_turns:
            code = conversations.setdefault(conversation, len(conversations) + 1)
            grown.conversation[turn] = code
            grown.speaker[turn] = speakers.setdefault(folding.casefold(speaker), len(speakers) + 1)
            if last := grown.last_turns.get(code):
                grown.before[turn], grown.after[last] = last, turn
            grown.last_turns[code] = turn
        for turn, count in storage.text_index.word_counts_after(old.last_serial if old else 0):
            grown.words[turn] = count
        return grown


@dataclass(frozen=True, eq=False)
class Matches:
    """The BM25F scores of one query."""

    scores: Array
    """For every turn, by key; 0 where nothing matches."""
    held: Array
    """How many of the query's `words` the turn itself holds."""
    query: QueryTerms
    weights: dict[str, float]
    """The weight of each query term that some turn holds."""


def match(
    storage: Storage,
    layout: TurnLayout,
    query: QueryTerms,
    kinds: Sequence[str] | None,
    visible: Array | None,
) -> Matches:
    """Score every turn for the query's terms.

    With `kinds`, a term counts only inside propositions of those kinds. A turn that the mask
    `visible` leaves out adds nothing to its neighbours.
    """
    scores, counts = np.zeros((2, len(layout)), np.float32)
    held, weights = np.zeros(len(layout), np.int16), {}
    hints = set(query.hints)
    for term, weight in query.weights().items():
        if term == PHRASE:
            found = [(_phrase_postings(storage, query, kinds), _ALONE)]
        else:
            found = _postings(storage, layout, term, kinds)
        if not (frequency := sum(len(turns) for turns, _ in found)):
            continue
        idf = np.log1p((layout.turns - frequency + 0.5) / (frequency + 0.5))
        reached, is_name = [], term in layout.speakers_by_term
        weights[term] = (_NAME_WEIGHT if is_name and term not in hints else weight) * idf
        for turns, field_weights in found:
            turns = turns if visible is None else turns[visible[turns]]
            held[turns] += term not in hints
            reached += _spread(layout, counts, turns, _ALONE if is_name else field_weights)
        touched = np.concatenate(reached)
        count = counts[touched]
        scores[touched] += weights[term] * count / (count + _SATURATION)  # once for each turn
        counts[touched] = 0
    scores[0] = 0
    return Matches(scores, held, query, weights)


def is_held(
    storage: Storage, layout: TurnLayout, term: str, kinds: Sequence[str] | None, among: Array
) -> bool:
    """Return whether any turn in the mask `among` holds a term."""
    return any(among[turns].any() for turns, _ in _postings(storage, layout, term, kinds))


def _phrase_postings(storage: Storage, query: QueryTerms, kinds: Sequence[str] | None) -> Array:
    """Return the turns that hold the query's phrase."""
    turns = storage.text_index.turns_with(query.phrase, all_of=True)
    if not kinds:
        return turns
    # Function words are not indexed by kind, which would double the index for a rare query.
    sentences = storage.text_index.sentences(turns.tolist(), kinds)
    return np.fromiter({turn for turn, text in sentences if query.has_phrase(text)}, np.int64)


def _postings(
    storage: Storage, layout: TurnLayout, term: str, kinds: Sequence[str] | None
) -> list[tuple[Array, FieldWeights]]:
    """Return the turns that hold a term, in groups that share their field weights."""
    if kinds:
        return [
            (storage.text_index.turns_with(terms.of_kind(term, kind) for kind in kinds), _STATED)
        ]
    if (found := layout.postings.get(term)) is None:
        found = (
            storage.text_index.turns_with([term]),
            storage.text_index.turns_with([terms.asked(term)]),
        )
        if sum(map(len, found)) >= _MIN_CACHED_POSTINGS:
            layout.postings[term] = found
    return [
        (turns, field_weights)
        for turns, field_weights in zip(found, (_STATED, _ASKED), strict=True)
        if len(turns)
    ]


def boosts(layout: TurnLayout, query: QueryTerms, turns: Array) -> Array:
    """Return a factor for each turn: for its length, and for a speaker whom the query names."""
    named = np.ones(len(layout.speaker_codes) + 1, np.float32)
    for term in query.weights():
        named[layout.speakers_by_term.get(term, [])] = _SPEAKER_BOOST
    return np.asarray(named[layout.speaker[turns]] * layout.length_boost[turns])


def _spread(
    layout: TurnLayout, counts: Array, turns: Array, field_weights: FieldWeights
) -> list[Array]:
    """Add a term's count to the turns that hold it and to their neighbours, and return them all."""
    own, later, earlier = field_weights
    counts[turns] += own
    reached = [turns]
    for step, shares in ((layout.after, later), (layout.before, earlier)):
        around = turns
        for share in shares:
            around = step[around]
            counts[around] += share
            reached.append(around)
    return reached
