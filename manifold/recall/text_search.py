"""Text search over propositions and whole turns together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from manifold.propositions import indexing, terms
from manifold.recall import bm25, scope
from manifold.recall.bm25 import TurnLayout
from manifold.recall.semantic import TurnEmbeddings
from manifold.schemas.recall import TextHit, TextQuery
from manifold.schemas.tensors import Array
from manifold.storage import Storage, conversations

_NEAR_IN_MEANING = 0.4
"""From this cosine up, a turn matches even if it shares no word with the query."""
_COSINE_FLOOR = 0.15
_NEIGHBOUR_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class Ranking:
    """The turns that match, with their scores, in no order."""

    turns: Array
    scores: Array
    direct: Array
    matches: bm25.Matches

    def best(self, count: int) -> Array:
        """Places in these arrays, best first. Ties go to the earlier turn."""
        leaders = np.arange(len(self.turns))
        if len(leaders) > count:
            leaders = np.flatnonzero(self.scores >= np.partition(self.scores, -count)[-count])
        return np.asarray(leaders[np.argsort(-self.scores[leaders], kind="stable")[:count]])


class TextSearch:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._outline = TurnLayout()
        self._embeddings = TurnEmbeddings(storage)

    def search(self, question: TextQuery) -> list[TextHit]:
        indexing.index_pending(self._storage)
        with self._storage.read():
            family = scope.family(self._storage, question.within)
            ranking = self.rank(question, family)
            return list(self.hits(question, ranking, ranking.best(question.k)))

    def rank(self, question: TextQuery, family: list[str] | None) -> Ranking:
        """Inside a read. `family` holds the States whose turns may be seen."""
        outline = self._outline = self._outline.updated(self._storage)
        visible = None
        if family is not None:
            visible = np.zeros(len(outline), bool)
            visible[self._storage.turns.bound_to(family)] = True
        wanted = terms.terms_of(question.text)
        found = bm25.match(self._storage, outline, wanted, question.kind, visible)
        allowed = self._allowed(outline, question, visible)
        scores, direct = found.scores, found.held > 0
        if question.kind:
            allowed &= direct  # A neighbour need not hold a proposition of that kind at all.
        if question.semantic and found.words and outline.state and outline.turns:
            cosines = self._embeddings.cosines(question.text, outline.state)
            cosines *= outline.exists if visible is None else visible
            direct |= cosines >= _NEAR_IN_MEANING
            if direct[allowed].any():
                scores = _blended(outline, scores, cosines)
        turns = np.flatnonzero(allowed & (scores > 0))
        favoured = scores[turns] * bm25.favour(outline, wanted, turns)
        return Ranking(turns, favoured, direct[turns], found)

    def hits(self, question: TextQuery, ranking: Ranking, places: Array) -> Iterator[TextHit]:
        storage, keys, matches = self._storage, ranking.turns[places].tolist(), ranking.matches
        turns, bound = storage.turns.by_keys(keys), storage.turns.states_of(keys)
        propositions = storage.text_index.propositions({turn.key: turn.text for turn in turns})
        for place, turn in zip(places, turns, strict=True):
            own = [p for p in propositions[turn.key] if p.kind in (question.kind or [p.kind])]
            # A turn that matches only by meaning does so as a whole.
            by_meaning = ranking.direct[place] and not matches.held[turn.key]
            seqs = [seq for seq, _ in bound[turn.key]]
            yield TextHit(
                turn=turn.record(),
                propositions=own if by_meaning else terms.matching(own, matches.weights),
                states=storage.states.by_seqs(seqs) if seqs else [],
                score=ranking.scores[place],
                coverage=matches.held[turn.key] / matches.words,
                direct=ranking.direct[place],
            )

    def _allowed(self, outline: TurnLayout, question: TextQuery, visible: Array | None) -> Array:
        allowed = np.array(outline.exists if visible is None else visible)
        if question.conversation is not None:
            if question.conversation not in outline.conversation_codes:
                raise conversations.not_found(question.conversation)
            allowed &= outline.conversation == outline.conversation_codes[question.conversation]
        if question.speaker is not None:
            allowed &= outline.speaker == outline.speaker_codes.get(question.speaker.casefold(), -1)
        return np.asarray(allowed)


def _blended(outline: TurnLayout, by_words: Array, cosines: Array) -> Array:
    """Each kind of score over its own best, summed; a turn borrows from its better neighbour."""
    meaning = np.maximum(cosines - _COSINE_FLOOR, 0) ** 2
    meaning += _NEIGHBOUR_SHARE * np.maximum(meaning[outline.before], meaning[outline.after])
    return np.asarray(by_words / (by_words.max() or 1) + meaning / (meaning.max() or 1))
