"""Search a store's turns and their propositions by text: by words, and optionally by meaning.

There is no reranker. Blending in the scores of `cross-encoder/ms-marco-MiniLM-L6-v2` for the best
20 turns gained under a point of recall@10 on LoCoMo, and took far longer than the search itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from manifold.propositions import stored
from manifold.recall import bm25, caller, query_terms
from manifold.recall.added_texts import AddedTexts
from manifold.recall.semantic import Meaning, TurnEmbeddings
from manifold.recall.visibility import View, Views
from manifold.schemas.recall import TextHit, TextQuery
from manifold.schemas.scopes import Viewer
from manifold.schemas.tensors import Array
from manifold.schemas.where import parse
from manifold.storage import Storage, filtering

_COSINE_FLOOR = 0.15
_NEIGHBOUR_SHARE = 0.5
_RESCORED = 100
"""So many of the best turns are also compared with the query token by token."""
_TOKEN_FLOOR = 0.3
_TOKEN_WEIGHT = 2.5
_FUNCTION_WORD_WEIGHT = 2.0
"""In context, even "when" has a meaning to match."""
_TOKEN_SHARES = (0.85, 0.7)
"""What a token's match counts for if it is in the turn before, and in the turn after."""
_OWN_TOKEN_SHARE = 0.6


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
        self.views = Views(storage)
        self.embeddings = TurnEmbeddings(storage)
        self._added = AddedTexts(storage)

    def search(self, query: TextQuery) -> list[TextHit]:
        """Return the best turns and added texts for a query, after indexing any that wait."""
        viewer = Viewer.parse(query.scope)
        stored.index_pending(self._storage)
        with self._storage.read():
            lineage = caller.lineage_of(self._storage, query.within, viewer)
            kept = filtering.seqs(self._storage, parse(query.where), viewer=viewer)
            view = self.views.of(
                viewer,
                lineage=lineage,
                conversation=query.conversation,
                speaker=query.speaker,
                states=kept,
                experiments=query.experiments,
            )
            within = None if kept is None else set(kept.tolist())
            ranking = self._rank(query, view)
            hits = list(self._hits(query, ranking, ranking.top(query.k), within))
            if query.kind or query.speaker or query.conversation:
                return hits  # An added text has none of these.
            if query.scope:  # It has one only if it came with it, in an exported table.
                marked = self._storage.conversations.marked_as(query.scope)
                own = set(self._storage.states.seqs_of(marked))
                if not (within := own if within is None else own & within):
                    return hits
            if lineage is not None:
                ancestors = set(self._storage.states.seqs_of(lineage))
                within = ancestors if within is None else ancestors & within
            return _merge(hits, self._added.search(query, viewer, within))[: query.k]

    def _rank(self, query: TextQuery, view: View) -> Ranking:
        wanted = query_terms.parse(query.text, lambda term: view.holds(term, query.kind))
        found = bm25.match(self._storage, view, wanted, query.kind)
        scores, direct = found.scores, found.held > 0
        # A neighbour need not hold a proposition of that kind at all.
        allowed = view.allowed & direct if query.kind else view.allowed
        meaning = None
        if query.semantic and wanted.words and not wanted.phrase and view.count:
            meaning = self.embeddings.meaning(query.text, view)
            direct |= meaning.matches
        if meaning and direct[allowed].any():
            scores = _blend(view, scores, meaning.cosines)
        turns = np.flatnonzero(allowed & (scores > 0))
        boosts = bm25.boosts(view, wanted, turns)
        ranking = Ranking(turns, scores[turns] * boosts, direct[turns], found)
        if meaning and len(turns):
            best = ranking.top(_RESCORED)
            by_tokens = _token_scores(view, meaning, turns[best], found.weights)
            ranking.scores[best] += _TOKEN_WEIGHT * by_tokens * boosts[best]
        return ranking

    def _hits(
        self, query: TextQuery, ranking: Ranking, indices: Array, within: set[int] | None
    ) -> Iterator[TextHit]:
        """Load the turns at these indices of a ranking, with their propositions and States."""
        storage, keys, matches = self._storage, ranking.turns[indices].tolist(), ranking.matches
        turns, bound = storage.turns.by_keys(keys), storage.turns.states_of(keys)
        propositions = storage.text_index.propositions({turn.key: turn.text for turn in turns})
        for index, turn in zip(indices, turns, strict=True):
            own = [p for p in propositions[turn.key] if p.kind in (query.kind or [p.kind])]
            # A turn that matches only by meaning does so as a whole.
            by_meaning = ranking.direct[index] and not matches.held[turn.key]
            seqs = [seq for seq, _ in bound[turn.key] if within is None or seq in within]
            yield TextHit(
                turn=turn.record(),
                propositions=own if by_meaning else matches.query.matching(own, matches.weights),
                states=storage.states.by_seqs(seqs) if seqs else [],
                score=ranking.scores[index],
                coverage=matches.held[turn.key] / len(matches.query.words),
                direct=ranking.direct[index],
            )


def _merge(turns: list[TextHit], added: list[TextHit]) -> list[TextHit]:
    """Rank added texts among turns. The best of each compare by how much of the query they hold."""
    if not (turns and added):
        return turns or added
    coverage = max(hit.coverage for hit in turns) or added[0].coverage
    scale = turns[0].score / coverage * added[0].coverage / added[0].score
    scaled = [hit.model_copy(update={"score": hit.score * scale}) for hit in added]
    return sorted([*turns, *scaled], key=lambda hit: -hit.score)


def _blend(view: View, by_words: Array, cosines: Array) -> Array:
    """Add the word and meaning scores, each over its own best.

    For meaning, a turn also borrows from the better of its two neighbours.
    """
    before, after = view.layout.before, view.layout.after(np.arange(len(cosines)))
    meaning = np.maximum(cosines - _COSINE_FLOOR, 0) ** 2
    meaning += _NEIGHBOUR_SHARE * np.maximum(meaning[before], meaning[after])
    return np.asarray(by_words / (by_words.max() or 1) + meaning / (meaning.max() or 1))


def _token_scores(view: View, meaning: Meaning, turns: Array, weights: dict[str, float]) -> Array:
    """Score turns from 0 to 1 by late interaction: each query token takes its nearest token."""
    own, before, after = (
        np.maximum(meaning.nearest_tokens(keys * view.visible[keys]) - _TOKEN_FLOOR, 0)
        for keys in (turns, view.layout.before[turns], view.layout.after(turns))
    )
    nearby = np.maximum.reduce([own, _TOKEN_SHARES[0] * before, _TOKEN_SHARES[1] * after])
    token_weights = [
        max((weights.get(term, view.rarity(0)) for term in word), default=_FUNCTION_WORD_WEIGHT)
        for word in meaning.token_terms
    ]
    scores = token_weights @ (_OWN_TOKEN_SHARE * own + (1 - _OWN_TOKEN_SHARE) * nearby)
    return np.asarray(scores / (scores.max() or 1))
