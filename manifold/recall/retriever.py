"""Answer a recall query: rank States by text, by vector or by both, and make an offer of each."""

from collections.abc import Iterator

import numpy as np

from manifold.errors import InvalidInput
from manifold.propositions import stored
from manifold.recall import attention, mount_plans, scope
from manifold.recall.scope import Caller
from manifold.recall.text_search import TextSearch
from manifold.schemas.recall import Evidence, Offer, RecallQuery, RecallScores, TextHit, TextQuery
from manifold.schemas.search import Hit, SearchFilters, SearchQuery
from manifold.schemas.states import Space, State
from manifold.search.searcher import Searcher
from manifold.storage import Storage, browse, refs

_FUSION_DEPTH = 50
_FUSION_OFFSET = 60  # The usual constant of reciprocal-rank fusion.
_TURNS_PER_BATCH = 500


class Retriever:
    """Answers a store's recall queries."""

    def __init__(self, storage: Storage, searcher: Searcher, text_search: TextSearch) -> None:
        self._storage = storage
        self._searcher = searcher
        self._text_search = text_search

    def offers(self, query: RecallQuery) -> list[Offer]:
        """Return the offers for a query, best first, after indexing any turns that are waiting."""
        _check_query(query)
        mount_plans.check_options(query)
        stored.index_pending(self._storage)
        return self._storage.read_tensors(lambda: self._offers(query))

    def _offers(self, query: RecallQuery) -> list[Offer]:
        caller = scope.resolve_caller(self._storage, query)
        if caller is None:
            return []
        if query.attend:
            found = attention.attend(self._storage, query, caller)[: query.k]
        else:
            found = self._ranked(query, caller)
        allocation: dict[str, list[int]] = {}
        if query.max_rows is not None:
            usable = [each for each in found if not mount_plans.refusal_reason(each[0], query)]
            allocation = mount_plans.allocate_rows(usable, query.max_rows)
            # With nothing to mount, the best offer stays, to say why.
            by_id = {each[0].id: each for each in usable}
            found = [by_id[state_id] for state_id in allocation] or found[:1]
        return [
            mount_plans.make_offer(
                state,
                evidence,
                query,
                caller.model.blocks,
                ran_under=self._storage.receipts.for_request(state.request_id),
                rows=allocation.get(state.id),
                is_control=scope.is_control(self._storage, state),
                is_mapped=any(e.kind == "mapped" for e in self._storage.edges.into(state.id)),
            )
            for state, evidence in found
        ]

    def _ranked(self, query: RecallQuery, caller: Caller) -> list[tuple[State, Evidence]]:
        """Rank by text and by vector, and fuse the two rankings by reciprocal rank."""
        lineage = scope.lineage_ids(self._storage, query.within)
        by_vector = query.ref is not None or query.vector is not None
        fused = by_vector and query.text is not None
        depth = max(query.k, _FUSION_DEPTH) if fused else query.k
        text_hits = self._by_text(query, caller, lineage, depth) if query.text is not None else {}
        vector_hits = self._by_vector(query, caller, lineage, depth) if by_vector else {}
        if query.ref is not None:
            text_hits.pop(refs.resolve(self._storage, query.ref).id, None)
        if fused and text_hits.keys() - vector_hits.keys():
            # What the text found is ranked by its cosine too, however far it is.
            vector_hits |= self._by_vector(query, caller, list(text_hits), depth)
            vector_hits = dict(
                sorted(vector_hits.items(), key=lambda item: (-item[1].score, item[0]))
            )

        fusion = dict.fromkeys([*text_hits, *vector_hits], 0.0)
        for ranking in (text_hits, vector_hits):
            for rank, state_id in enumerate(ranking, 1):
                fusion[state_id] += 1 / (_FUSION_OFFSET + rank)
        found = []
        for state_id in sorted(fusion, key=lambda state_id: -fusion[state_id])[: query.k]:
            text, vector = text_hits.get(state_id), vector_hits.get(state_id)
            scores = RecallScores(
                text=text[1].score if text else None,
                coverage=text[1].coverage if text else 0 if fused else None,
                cosine=vector.score if vector else None,
                percentile=vector.percentile if vector else None,
                fused=fusion[state_id] if fused else None,
            )
            state = text[0] if text else vector_hits[state_id].state
            found.append((state, self._evidence(state, text[1] if text else None, scores)))
        return found

    def _by_text(
        self, query: RecallQuery, caller: Caller, lineage: list[str] | None, count: int
    ) -> dict[str, tuple[State, TextHit]]:
        """Return each matching State with its best turn, by id, best first."""
        shared = {name: getattr(query, name) for name in TextQuery.model_fields}
        text_query, allowed = TextQuery.model_construct(**shared), lineage and set(lineage)
        found: dict[str, tuple[State, TextHit]] = {}
        for hit in self._direct_hits(text_query, lineage, caller):
            fitting = [
                s for s in hit.states if caller.can_mount(s) and (not allowed or s.id in allowed)
            ]
            for state in refs.deepest(mount_plans.preferred_states(fitting, query)):
                if state.id not in found and not scope.is_control(self._storage, state):
                    found[state.id] = state, hit
            if len(found) >= count:
                break
        return found

    def _direct_hits(
        self, query: TextQuery, lineage: list[str] | None, caller: Caller
    ) -> Iterator[TextHit]:
        """Yield the turns that match directly and have a State in the caller's space, best first.

        A turn that only stands beside a match is no evidence for its State.
        """
        ranking = self._text_search.rank(query, lineage)
        order = ranking.top(len(ranking.turns))
        order = order[ranking.direct[order]]
        for start in range(0, len(order), _TURNS_PER_BATCH):
            indices = order[start : start + _TURNS_PER_BATCH]
            keys = ranking.turns[indices].tolist()
            bound = self._storage.turns.with_states_in(keys, caller.model.key, caller.layer)
            for index in indices[np.isin(keys, bound)]:
                yield from self._text_search.hits(query, ranking, np.array([index]))

    def _by_vector(
        self, query: RecallQuery, caller: Caller, only: list[str] | None, count: int
    ) -> dict[str, Hit]:
        """Return the nearest States by cosine, by id, among `only` if it is given."""
        assert caller.layer is not None
        seqs = None if only is None else self._storage.states.seqs_of(only)
        space = Space(caller.model.name, caller.layer)
        if query.conversation is not None:
            in_conversation = self._storage.search_pool.in_conversation(query.conversation)
            if not in_conversation:
                browse.conversation_rows(self._storage, query.conversation)  # Raises on a typo.
            seqs = in_conversation if seqs is None else sorted(set(seqs) & set(in_conversation))
        search_query = SearchQuery(count, "cosine", SearchFilters(), approximate=False, only=seqs)
        if query.ref is not None:
            hits = self._searcher.neighbors(query.ref, search_query, None)
        else:
            (hits,) = self._searcher.search(np.array([query.vector]), space, search_query)
        return {hit.state.id: hit for hit in hits}

    def _evidence(self, state: State, hit: TextHit | None, scores: RecallScores) -> Evidence:
        if hit is not None:
            return Evidence(turn=hit.turn, propositions=hit.propositions, scores=scores)
        reply = self._storage.turns.reply_of(state.id)
        # With a text query, sentences that did not match it would pass for ones that did.
        if reply is None or scores.coverage is not None:
            return Evidence(turn=reply.record() if reply else None, propositions=[], scores=scores)
        propositions = self._storage.text_index.propositions({reply.key: reply.text})[reply.key]
        return Evidence(turn=reply.record(), propositions=propositions, scores=scores)


def _check_query(query: RecallQuery) -> None:
    """Reject a query that asks for nothing, or combines options that do not go together."""
    by_vector = [given for given in (query.ref, query.vector) if given is not None]
    if len(by_vector) > 1 or not (by_vector or query.text is not None):
        raise InvalidInput("Ask by text, by ref or by vector, or by text and one of the others.")
    about_text = query.kind or query.speaker is not None or query.semantic
    if about_text and query.text is None:
        raise InvalidInput("`kind`, `speaker` and `semantic` act on text. Give some, or drop them.")
    if query.attend and (query.within is None or by_vector or query.semantic):
        raise InvalidInput(
            "`attend` weighs the words of a State's recorded ancestors, and nothing by similarity. "
            "Give text and `within`, without `ref`, `vector` or `semantic`."
        )
