"""Rank turns by their words with BM25F, counting the turns around each as weaker fields.

In a conversation, the subject is named once and then spoken of as "it", and a question's words are
answered by a turn that does not repeat them. FTS5 finds the turns that hold each term, but its own
ranking sees one row at a time, so the scoring is done here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from manifold.propositions import terms
from manifold.recall.layout import TurnLayout
from manifold.recall.query_terms import PHRASE, QueryTerms
from manifold.recall.visibility import View
from manifold.schemas.tensors import Array
from manifold.storage import Storage

FieldWeights = tuple[float, Sequence[float], Sequence[float]]
"""What a term counts for in the turn that holds it, in the ones after, and in the ones before."""

_STATED: FieldWeights = (1.0, (0.3, 0.3, 0.1), (0.2, 0.15))
_ASKED: FieldWeights = (0.3, (0.7, 0.1, 0.1), (0.2, 0.1))
_ALONE: FieldWeights = (1.0, (), ())
_SATURATION = 1.0
_NAME_WEIGHT = 0.1
"""A speaker's name is mostly said to them, by someone else."""
_SPEAKER_BOOST = 1.6
_LENGTH_POWER = 0.1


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


def match(storage: Storage, view: View, query: QueryTerms, kinds: Sequence[str] | None) -> Matches:
    """Score the turns of a view for the query's terms.

    With `kinds`, a term counts only inside propositions of those kinds.
    """
    layout = view.layout
    scores, counts = np.zeros((2, len(layout)), np.float32)
    held, weights = np.zeros(len(layout), np.int16), {}
    hints = set(query.hints)
    for term, weight in query.weights().items():
        if term == PHRASE:
            turns = _phrase_postings(storage, query, kinds)
            found = [(turns[view.visible[turns]], _ALONE)]
        else:
            found = _postings(view, term, kinds)
        if not (frequency := sum(len(turns) for turns, _ in found)):
            continue
        idf = view.rarity(frequency)
        reached, is_name = [], view.names_speaker(term)
        weights[term] = (_NAME_WEIGHT if is_name and term not in hints else weight) * idf
        for turns, field_weights in found:
            held[turns] += term not in hints
            reached += _spread(layout, counts, turns, _ALONE if is_name else field_weights)
        touched = np.concatenate(reached)
        count = counts[touched]
        scores[touched] += weights[term] * count / (count + _SATURATION)  # once for each turn
        counts[touched] = 0
    scores[0] = 0
    return Matches(scores, held, query, weights)


def _phrase_postings(storage: Storage, query: QueryTerms, kinds: Sequence[str] | None) -> Array:
    """Return the turns that hold the query's phrase."""
    turns = storage.text_index.turns_with(query.phrase, all_of=True)
    if not kinds:
        return turns
    # Function words are not indexed by kind, which would double the index for a rare query.
    sentences = storage.text_index.sentences(turns.tolist(), kinds)
    return np.fromiter({turn for turn, text in sentences if query.has_phrase(text)}, np.int64)


def _postings(
    view: View, term: str, kinds: Sequence[str] | None
) -> list[tuple[Array, FieldWeights]]:
    """Return the turns that hold a term, in groups that share their field weights."""
    if kinds:
        return [(view.turns_with([terms.of_kind(term, kind) for kind in kinds]), _STATED)]
    found = [(view.turns_with([term]), _STATED), (view.turns_with([terms.asked(term)]), _ASKED)]
    return [(turns, field_weights) for turns, field_weights in found if len(turns)]


def boosts(view: View, query: QueryTerms, turns: Array) -> Array:
    """Return a factor for each turn: for a speaker whom the query names, and for its length.

    A longer turn holds more to be asked about.
    """
    layout = view.layout
    named = [code for term in query.weights() for code in layout.speakers_by_term.get(term, [])]
    by_speaker = np.ones(len(layout.speaker_codes) + 1, np.float32)
    by_speaker[named] = _SPEAKER_BOOST
    mean_length = (layout.words * view.visible).sum() / max(view.count, 1)
    by_length = ((layout.words[turns] + 1) / (mean_length + 1)).astype(np.float32) ** _LENGTH_POWER
    return np.asarray(by_speaker[layout.speaker[turns]] * by_length)


def _spread(
    layout: TurnLayout, counts: Array, turns: Array, field_weights: FieldWeights
) -> list[Array]:
    """Add a term's count to the turns that hold it and to their neighbours, and return them all."""
    own, later, earlier = field_weights
    counts[turns] += own
    reached = [turns]
    for step, shares in ((layout.after, later), (layout.before.take, earlier)):
        around = turns
        for share in shares:
            around = step(around)
            counts[around] += share
            reached.append(around)
    return reached
