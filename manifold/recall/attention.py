"""Concept attention: weights over the propositions of a State and its recorded ancestors.

Only words and recorded edges enter a weight. No tensor is read, and nothing outside the lineage is,
so neither a near vector nor what a sibling said can move one.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from manifold.propositions import terms
from manifold.recall import bm25, scope
from manifold.recall.scope import Caller
from manifold.schemas.recall import AttentionWeight, Evidence, RecallQuery, RecallScores
from manifold.schemas.states import State
from manifold.schemas.turns import Proposition
from manifold.storage import Storage, browse
from manifold.storage.catalog.turns import TurnRow

# These are judgements, and were fitted to nothing. What settles or corrects outweighs what merely
# reports, and a question holds no answer.
_KIND_FACTORS = {"decision": 1.25, "realization": 1.25, "unresolved_question": 0.3}
_DISTANCE_POWER = 0.25
"""A power of the distance and not a rate, so that a hundred turns do not bury an exact match."""


class _Sentence(NamedTuple):
    """A proposition in the lineage, with its terms, its turn and the nearest State of that turn."""

    state: State
    distance: int
    turn: TurnRow
    proposition: Proposition
    terms: set[str]


def attend(storage: Storage, query: RecallQuery, caller: Caller) -> list[tuple[State, Evidence]]:
    """Rank the States that have any weight by their heaviest proposition.

    Call it inside a catalog read.
    """
    assert query.text is not None
    if query.conversation is not None:
        browse.conversation_rows(storage, query.conversation)  # Raises on a typo.
    sentences = list(_sentences(storage, query, caller))
    query_terms = terms.terms_of(query.text)
    by_state: dict[str, list[tuple[_Sentence, AttentionWeight]]] = {}
    for sentence, weight in sorted(
        _weigh(sentences, query_terms), key=lambda pair: -pair[1].weight
    ):
        by_state.setdefault(sentence.state.id, []).append((sentence, weight))
    words = {term for term in query_terms if not terms.is_pair(term)}
    return [(own[0][0].state, _evidence(own, words)) for own in by_state.values()]


def _sentences(storage: Storage, query: RecallQuery, caller: Caller) -> Iterator[_Sentence]:
    """Yield the lineage's propositions, newest first. A shared turn goes to its nearest State."""
    assert query.within is not None
    lineage = {
        s.id: (s, distance)
        for s, distance in scope.lineage_distances(storage, query.within)
        if caller.can_mount(s)
    }
    keys = sorted(set(storage.turns.bound_to(lineage)), reverse=True)
    turns = [turn for turn in storage.turns.by_keys(keys) if _passes_filters(turn, query)]
    bound = storage.turns.states_of(keys)
    propositions = storage.text_index.propositions({turn.key: turn.text for turn in turns})
    for turn in turns:
        holders = (lineage[state_id] for _, state_id in bound[turn.key] if state_id in lineage)
        state, distance = min(holders, key=lambda holder: holder[1])
        for each in reversed(propositions[turn.key]):
            if each.kind in (query.kind or [each.kind]):
                # An imported pair may come without its two words.
                held = {terms.term(word) for key in each.keys for word in (key, *key.split())}
                yield _Sentence(state, distance, turn, each, held)


def _passes_filters(turn: TurnRow, query: RecallQuery) -> bool:
    by_speaker = query.speaker is None or query.speaker.casefold() == turn.speaker.casefold()
    return by_speaker and query.conversation in (None, turn.conversation)


def _weigh(
    sentences: list[_Sentence], query_terms: list[str]
) -> list[tuple[_Sentence, AttentionWeight]]:
    """Weigh each sentence that holds a query term by relevance, kind and nearness, to sum to 1."""
    frequency = Counter(term for sentence in sentences for term in sentence.terms)
    term_weights = {
        term: (bm25.PAIR_WEIGHT if terms.is_pair(term) else 1)
        * math.log1p((len(sentences) - frequency[term] + 0.5) / (frequency[term] + 0.5))
        for term in query_terms
        if frequency[term]
    }
    query_weight = sum(term_weights.values())
    factors = [
        (
            each,
            held / query_weight,
            _KIND_FACTORS.get(each.proposition.kind, 1),
            (1 + each.distance) ** -_DISTANCE_POWER,
        )
        for each in sentences
        if (held := sum(value for term, value in term_weights.items() if term in each.terms))
    ]
    total = sum(relevance * kind * nearness for _, relevance, kind, nearness in factors)
    return [
        (
            each,
            AttentionWeight(
                weight=relevance * kind * nearness / total,
                relevance=relevance,
                kind=kind,
                nearness=nearness,
                distance=each.distance,
                turn=each.turn.record().id,
            ),
        )
        for each, relevance, kind, nearness in factors
    ]


def _evidence(own: list[tuple[_Sentence, AttentionWeight]], words: set[str]) -> Evidence:
    """Build one State's evidence from its sentences, which come heaviest first."""
    best, heaviest = own[0]
    held = set().union(*(sentence.terms for sentence, _ in own if sentence.turn == best.turn))
    return Evidence(
        turn=best.turn.record(),
        propositions=[sentence.proposition for sentence, _ in own],
        weights=[weight for _, weight in own],
        scores=RecallScores(
            text=heaviest.relevance,
            coverage=len(words & held) / len(words),
            attention=heaviest.weight,
        ),
    )
