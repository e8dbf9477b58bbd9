"""Concept attention: weights over the propositions of a State and its recorded ancestors.

Only words and recorded edges enter a weight. No tensor is read, and nothing outside the lineage is,
so neither a near vector nor what a sibling said can move one.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from manifold.propositions import terms
from manifold.recall import query_terms, scope
from manifold.recall.query_terms import PHRASE, QueryTerms
from manifold.recall.scope import Caller
from manifold.schemas import folding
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
    wanted = query_terms.parse(query.text, lambda term: any(term in s.terms for s in sentences))
    for sentence in sentences:
        if wanted.has_phrase(sentence.proposition.text):
            sentence.terms.add(PHRASE)
    by_state: dict[str, list[tuple[_Sentence, AttentionWeight]]] = {}
    for sentence, weight in sorted(_weigh(sentences, wanted), key=lambda pair: -pair[1].weight):
        by_state.setdefault(sentence.state.id, []).append((sentence, weight))
    words = set(wanted.words)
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
    turns = _filtered(storage.turns.by_keys(keys), query)
    bound = storage.turns.states_of(keys)
    propositions = storage.text_index.propositions({turn.key: turn.text for turn in turns})
    for turn in turns:
        holders = (lineage[state_id] for _, state_id in bound[turn.key] if state_id in lineage)
        state, distance = min(holders, key=lambda holder: holder[1])
        for each in reversed(propositions[turn.key]):
            if each.kind in (query.kind or [each.kind]):
                yield _Sentence(state, distance, turn, each, terms.terms_of(each))


def _filtered(turns: list[TurnRow], query: RecallQuery) -> list[TurnRow]:
    speakers = {turn.speaker for turn in turns}
    if query.speaker is not None:
        speakers = folding.closest(query.speaker, speakers)
    return [
        t for t in turns if t.speaker in speakers and query.conversation in (None, t.conversation)
    ]


def _weigh(
    sentences: list[_Sentence], wanted: QueryTerms
) -> list[tuple[_Sentence, AttentionWeight]]:
    """Weigh each sentence that holds a query term by relevance, kind and nearness, to sum to 1."""
    frequency = Counter(term for sentence in sentences for term in sentence.terms)
    term_weights = {
        term: weight
        * math.log1p((len(sentences) - frequency[term] + 0.5) / (frequency[term] + 0.5))
        for term, weight in wanted.weights().items()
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
