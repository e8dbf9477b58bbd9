"""Concept attention: weights over the propositions of a State and its recorded ancestors.

Only words and recorded edges enter a weight. No tensor is read, and nothing outside the lineage
is, so neither a near vector nor what a sibling said can move one.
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
from manifold.storage import Storage, conversations
from manifold.storage.catalog.turns import TurnRow

# These are judgements, and were fitted to nothing. What settles or corrects outweighs what merely
# reports, and a question holds no answer.
_BY_KIND = {"decision": 1.25, "realization": 1.25, "unresolved_question": 0.3}
_FADING = 0.25
"""A power of the distance and not a rate, so that a hundred turns do not bury an exact match."""


class _Sentence(NamedTuple):
    state: State
    distance: int
    turn: TurnRow
    proposition: Proposition
    terms: set[str]


def attend(storage: Storage, question: RecallQuery, caller: Caller) -> list[tuple[State, Evidence]]:
    """The States that have any weight, by their heaviest proposition. Inside a read."""
    assert question.text is not None
    if question.conversation is not None:
        conversations.rows(storage, question.conversation)  # Raises on a typo.
    sentences = list(_sentences(storage, question, caller))
    wanted = terms.terms_of(question.text)
    by_state: dict[str, list[tuple[_Sentence, AttentionWeight]]] = {}
    for sentence, weight in sorted(_weigh(sentences, wanted), key=lambda pair: -pair[1].weight):
        by_state.setdefault(sentence.state.id, []).append((sentence, weight))
    words = {term for term in wanted if not terms.is_pair(term)}
    return [(own[0][0].state, _evidence(own, words)) for own in by_state.values()]


def _sentences(storage: Storage, question: RecallQuery, caller: Caller) -> Iterator[_Sentence]:
    """Newest first. A turn that several of the States share goes to the nearest."""
    assert question.within is not None
    line = {
        s.id: (s, far) for s, far in scope.line(storage, question.within) if caller.can_mount(s)
    }
    keys = sorted(set(storage.turns.bound_to(line)), reverse=True)
    turns = [turn for turn in storage.turns.by_keys(keys) if _is_wanted(turn, question)]
    bound = storage.turns.states_of(keys)
    propositions = storage.text_index.propositions({turn.key: turn.text for turn in turns})
    for turn in turns:
        holders = (line[state_id] for _, state_id in bound[turn.key] if state_id in line)
        state, distance = min(holders, key=lambda holder: holder[1])
        for each in reversed(propositions[turn.key]):
            if each.kind in (question.kind or [each.kind]):
                # An imported pair may come without its two words.
                held = {terms.term(word) for key in each.keys for word in (key, *key.split())}
                yield _Sentence(state, distance, turn, each, held)


def _is_wanted(turn: TurnRow, question: RecallQuery) -> bool:
    by_speaker = question.speaker is None or question.speaker.casefold() == turn.speaker.casefold()
    return by_speaker and question.conversation in (None, turn.conversation)


def _weigh(
    sentences: list[_Sentence], wanted: list[str]
) -> list[tuple[_Sentence, AttentionWeight]]:
    holders = Counter(term for sentence in sentences for term in sentence.terms)
    worth = {
        term: (bm25.PAIR_WEIGHT if terms.is_pair(term) else 1)
        * math.log1p((len(sentences) - holders[term] + 0.5) / (holders[term] + 0.5))
        for term in wanted
        if holders[term]
    }
    whole = sum(worth.values())
    factors = [
        (
            each,
            held / whole,
            _BY_KIND.get(each.proposition.kind, 1),
            (1 + each.distance) ** -_FADING,
        )
        for each in sentences
        if (held := sum(value for term, value in worth.items() if term in each.terms))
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
