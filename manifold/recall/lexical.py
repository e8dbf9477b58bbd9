"""Ranking turns by their words: BM25F, where the turns around a turn count as weaker fields.

In a conversation, the subject is named once and then spoken of as "it", and a question's words
are answered by a turn that does not repeat them. FTS5 finds the turns that hold each term, but
its own ranking sees one row at a time, so the weighing is done here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from manifold.propositions import terms
from manifold.recall.outline import Outline
from manifold.schemas.tensors import Array
from manifold.storage import Storage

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
    outline: Outline,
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
    storage: Storage, outline: Outline, term: str, kinds: Sequence[str] | None
) -> list[tuple[Array, Reach]]:
    if kinds:
        return [(storage.texts.turns_with(terms.of_kind(term, kind) for kind in kinds), _STATED)]
    if (found := outline.postings.get(term)) is None:
        found = storage.texts.turns_with([term]), storage.texts.turns_with([terms.asked(term)])
        if sum(map(len, found)) >= _HOLDERS_WORTH_KEEPING:
            outline.postings[term] = found
    return [
        (turns, reach) for turns, reach in zip(found, (_STATED, _ASKED), strict=True) if len(turns)
    ]


def favour(outline: Outline, wanted: list[str], turns: Array) -> Array:
    """A factor for each turn: for its length, and for a speaker whom the query names."""
    named = np.ones(len(outline.speaker_codes) + 1, np.float32)
    for term in wanted:
        named[outline.speakers_by_term.get(term, [])] = _SPEAKER_BOOST
    return np.asarray(named[outline.speaker[turns]] * outline.length_favour[turns])


def _importance(outline: Outline, term: str) -> float:
    if terms.is_pair(term):
        return PAIR_WEIGHT
    return _NAME_WEIGHT if term in outline.speakers_by_term else 1


def _spread(outline: Outline, counts: Array, turns: Array, reach: Reach) -> list[Array]:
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
