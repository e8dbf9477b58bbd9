"""Search a store's turns and their propositions by text: by words, and optionally by meaning."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from manifold.propositions import stored
from manifold.recall import bm25, query_terms, scope
from manifold.recall.bm25 import TurnLayout
from manifold.recall.semantic import TurnEmbeddings
from manifold.schemas import folding
from manifold.schemas.recall import TextHit, TextQuery
from manifold.schemas.tensors import Array
from manifold.storage import Storage, browse

_MATCHING_COSINE = 0.4
"""From this cosine up, a turn matches even if it shares no word with the query."""
_COSINE_FLOOR = 0.15
_NEIGHBOUR_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class Ranking:
    """The keys of the turns that match, with their scores, in key order."""

    turns: Array
    scores: Array
    direct: Array
    """Whether the turn matches by itself, and not only through its neighbours."""
    matches: bm25.Matches

    def top(self, count: int) -> Array:
        """Return the indices of the best `count` turns, best first. Ties go to the earlier turn."""
        leaders = np.arange(len(self.turns))
        if len(leaders) > count:
            leaders = np.flatnonzero(self.scores >= np.partition(self.scores, -count)[-count])
        return np.asarray(leaders[np.argsort(-self.scores[leaders], kind="stable")[:count]])


class TextSearch:
    """Answers a store's text queries."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._layout = TurnLayout()
        self._embeddings = TurnEmbeddings(storage)

    def search(self, query: TextQuery) -> list[TextHit]:
        """Return the best turns for a query, after indexing any that are waiting."""
        stored.index_pending(self._storage)
        with self._storage.read():
            lineage = scope.lineage_ids(self._storage, query.within)
            ranking = self.rank(query, lineage)
            return list(self.hits(query, ranking, ranking.top(query.k)))

    def rank(self, query: TextQuery, lineage: list[str] | None) -> Ranking:
        """Score the turns that match. Call it inside a catalog read.

        If `lineage` is given, only the turns of the States with those ids are seen.
        """
        layout = self._layout = self._layout.updated(self._storage)
        visible = None
        if lineage is not None:
            visible = np.zeros(len(layout), bool)
            visible[self._storage.turns.bound_to(lineage)] = True
        allowed = self._allowed(layout, query, visible)
        wanted = query_terms.parse(
            query.text, lambda term: bm25.is_held(self._storage, layout, term, query.kind, allowed)
        )
        found = bm25.match(self._storage, layout, wanted, query.kind, visible)
        scores, direct = found.scores, found.held > 0
        if query.kind:
            allowed &= direct  # A neighbour need not hold a proposition of that kind at all.
        if query.semantic and wanted.words and not wanted.phrase and layout.state and layout.turns:
            cosines = self._embeddings.cosines(query.text, layout.state)
            cosines *= layout.exists if visible is None else visible
            direct |= cosines >= _MATCHING_COSINE
            if direct[allowed].any():
                scores = _blend(layout, scores, cosines)
        turns = np.flatnonzero(allowed & (scores > 0))
        boosted = scores[turns] * bm25.boosts(layout, wanted, turns)
        return Ranking(turns, boosted, direct[turns], found)

    def hits(self, query: TextQuery, ranking: Ranking, indices: Array) -> Iterator[TextHit]:
        """Load the turns at these indices of a ranking, with their propositions and States."""
        storage, keys, matches = self._storage, ranking.turns[indices].tolist(), ranking.matches
        turns, bound = storage.turns.by_keys(keys), storage.turns.states_of(keys)
        propositions = storage.text_index.propositions({turn.key: turn.text for turn in turns})
        for index, turn in zip(indices, turns, strict=True):
            own = [p for p in propositions[turn.key] if p.kind in (query.kind or [p.kind])]
            # A turn that matches only by meaning does so as a whole.
            by_meaning = ranking.direct[index] and not matches.held[turn.key]
            seqs = [seq for seq, _ in bound[turn.key]]
            yield TextHit(
                turn=turn.record(),
                propositions=own if by_meaning else matches.query.matching(own, matches.weights),
                states=storage.states.by_seqs(seqs) if seqs else [],
                score=ranking.scores[index],
                coverage=matches.held[turn.key] / len(matches.query.words),
                direct=ranking.direct[index],
            )

    def _allowed(self, layout: TurnLayout, query: TextQuery, visible: Array | None) -> Array:
        """Return the mask of the turns that pass the conversation and speaker filters."""
        allowed = np.array(layout.exists if visible is None else visible)
        if query.conversation is not None:
            if query.conversation not in layout.conversation_codes:
                raise browse.conversation_not_found(query.conversation)
            allowed &= layout.conversation == layout.conversation_codes[query.conversation]
        if query.speaker is not None:
            speakers = folding.closest(query.speaker, layout.speaker_codes)
            allowed &= np.isin(layout.speaker, [layout.speaker_codes[each] for each in speakers])
        return np.asarray(allowed)


def _blend(layout: TurnLayout, by_words: Array, cosines: Array) -> Array:
    """Add the word and meaning scores, each over its own best.

    For meaning, a turn also borrows from the better of its two neighbours.
    """
    meaning = np.maximum(cosines - _COSINE_FLOOR, 0) ** 2
    meaning += _NEIGHBOUR_SHARE * np.maximum(meaning[layout.before], meaning[layout.after])
    return np.asarray(by_words / (by_words.max() or 1) + meaning / (meaning.max() or 1))
