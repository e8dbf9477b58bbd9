"""Answer a recall query: rank States by text, by vector or by both, and make an offer of each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manifold.errors import InvalidInput
from manifold.propositions import stored
from manifold.recall import attention, mount_plans
from manifold.recall.caller import Caller, Lineage, is_control, lineage_of, resolve_caller
from manifold.recall.findings import Memory
from manifold.recall.memories import Memories
from manifold.recall.shortlist import Options
from manifold.recall.text_search import TextSearch
from manifold.schemas.recall import (
    AttentionWeight,
    Evidence,
    Offer,
    RecallQuery,
    RecallScores,
    Successor,
)
from manifold.schemas.search import Hit, SearchFilters, SearchQuery
from manifold.schemas.states import Space, State
from manifold.schemas.tensors import Array
from manifold.schemas.turns import NOTE_NAME
from manifold.schemas.where import parse
from manifold.search.searcher import Searcher
from manifold.storage import Storage, filtering, refs, scopes

_FUSION_DEPTH = 50
_FUSION_OFFSET = 60  # The usual constant of reciprocal-rank fusion.


class _Match(NamedTuple):
    """What one offer is made of. A turn that has no State is a match without one."""

    state: State | None
    evidence: Evidence


class Retriever:
    """Answers a store's recall queries.

    Attributes:
        memories: The ranking of sentences that a query by text starts from.
    """

    def __init__(self, storage: Storage, searcher: Searcher, text_search: TextSearch) -> None:
        self._storage = storage
        self._searcher = searcher
        self._text_search = text_search
        self.memories = Memories(storage, text_search.views)

    def offers(self, query: RecallQuery) -> list[Offer]:
        """Return the offers for a query, best first, after indexing any turns that are waiting."""
        _check_query(query)
        mount_plans.check_options(query)
        stored.index_pending(self._storage)
        return self._storage.read_tensors(lambda: self._offers(query))

    def _offers(self, query: RecallQuery) -> list[Offer]:
        caller = resolve_caller(self._storage, query)
        if caller is None and query.stateless is False:
            return []
        lineage = lineage_of(self._storage, query.within, query.viewer())
        if query.attend and caller and lineage:
            found = self._attended(query, caller, lineage)
        else:
            found = self._ranked(query, caller, lineage)
        found, allocation = _within_max_rows(found[: query.k], query)
        needs_model = not (caller or query.model) and len(self._storage.models.default_models()) > 1
        return [
            mount_plans.make_offer(
                state,
                evidence,
                query,
                caller.model.blocks,
                ran_under=self._storage.receipts.for_request(state.request_id),
                rows=allocation.get(state.id),
                is_control=is_control(self._storage, state),
                is_mapped=any(e.kind == "mapped" for e in self._storage.edges.into(state.id)),
            )
            if state and caller
            else mount_plans.stateless_offer(evidence, needs_model=needs_model)
            for state, evidence in found
        ]

    def _ranked(
        self, query: RecallQuery, caller: Caller | None, lineage: Lineage | None
    ) -> list[_Match]:
        """Rank by text and by vector, and fuse the two rankings by reciprocal rank."""
        is_by_vector = query.ref is not None or query.vector is not None
        is_fused = is_by_vector and query.text is not None
        depth = max(query.k, _FUSION_DEPTH) if is_fused else query.k
        by_text = {} if query.text is None else self._by_text(query, caller, lineage, depth)
        if not (is_by_vector and caller):
            return list(by_text.values())
        by_vector = self._by_vector(query, caller, None if lineage is None else [*lineage], depth)
        if query.ref is not None:
            by_text.pop(refs.resolve(self._storage, query.ref, query.viewer()).id, None)
        if by_text.keys() - by_vector.keys():
            # What the text found is ranked by its cosine too, however far it is.
            by_vector |= self._by_vector(query, caller, list(by_text), depth)
            by_vector = dict(sorted(by_vector.items(), key=lambda item: (-item[1].score, item[0])))

        fusion = dict.fromkeys([*by_text, *by_vector], 0.0)
        for ranking in (by_text, by_vector):
            for rank, key in enumerate(ranking, 1):
                fusion[key] += 1 / (_FUSION_OFFSET + rank)
        stale = {key for key, match in by_text.items() if match.evidence.superseded_by}
        found = []
        for key in sorted(fusion, key=lambda key: (key in stale, -fusion[key]))[: query.k]:
            state, evidence = by_text.get(key) or self._unmatched(by_vector[key].state, is_fused)
            hit = by_vector.get(key)
            more = {"fused": fusion[key] if is_fused else None}
            more |= {"cosine": hit.score, "percentile": hit.percentile} if hit else {}
            scores = evidence.scores.model_copy(update=more)
            found.append(_Match(state, evidence.model_copy(update={"scores": scores})))
        return found

    def _memories(
        self, query: RecallQuery, caller: Caller | None, lineage: Lineage | None, count: int
    ) -> list[Memory]:
        """Return the sentences that answer the query's text, in turns that it may be offered."""
        assert query.text is not None
        view = self._text_search.views.of(
            query.viewer(),
            lineage=lineage,
            conversation=query.conversation,
            speaker=query.speaker,
            states=self._kept(query),
        )

        def with_states(turns: list[int]) -> list[int]:
            if query.wants_stateless():
                return turns
            kept = [turn for turn in turns if view.layout.is_note[turn]]
            if caller is not None:
                kept += self._storage.turns.with_states_in(turns, caller.model.key, caller.layer)
            return kept

        meaning = self._text_search.embeddings.meaning(query.text, view) if query.semantic else None
        options = Options(count, query.kind, with_states, query.speaker is not None, meaning)
        return self.memories.rank(query.text, view, options)

    def _by_text(
        self, query: RecallQuery, caller: Caller | None, lineage: Lineage | None, count: int
    ) -> dict[str, _Match]:
        """Return each matching State with its best turn, by id, best first."""
        by_turn: dict[int, list[Memory]] = {}
        for memory in self._memories(query, caller, lineage, count):
            by_turn.setdefault(memory.turn.key, []).append(memory)
        bound = self._storage.turns.states_of(by_turn)
        found: dict[str, _Match] = {}
        kept = self._kept(query)
        for key, memories in by_turn.items():
            seqs = [seq for seq, each in bound[key] if lineage is None or each in lineage]
            seqs = [seq for seq in seqs if kept is None or seq in kept]
            states = self._storage.states.by_seqs(seqs) if seqs and caller else []
            fitting = [state for state in states if caller and caller.can_mount(state)]
            fitting = scopes.visible(self._storage, fitting, query.viewer())
            for state in refs.deepest(mount_plans.preferred_states(fitting, query)):
                if state.id not in found and not is_control(self._storage, state):
                    found[state.id] = _Match(state, _evidence(_like_the_first(memories)))
            # What `remember` stored can have no State, and was stored only to be recalled.
            is_note = query.stateless is None and NOTE_NAME.fullmatch(memories[0].turn.conversation)
            if not fitting and (is_note or query.wants_stateless()):
                found[f"turn {key}"] = _Match(None, _evidence(_like_the_first(memories)))
            if len(found) >= count:
                break
        return found

    def _attended(self, query: RecallQuery, caller: Caller, lineage: Lineage) -> list[_Match]:
        """Rank the lineage's States by their heaviest sentence."""
        seqs = self._storage.states.residual_seqs(lineage, caller.model.key, caller.layer)
        kept = self._kept(query)
        allowed = set(seqs.values() if kept is None else kept.tolist())
        fitting = {key: lineage[key] for key, seq in seqs.items() if seq in allowed}
        memories = self._memories(query, caller, fitting, _FUSION_DEPTH)
        by_state: dict[str, list[attention.Attended]] = {}
        for each in attention.attend(self._storage, memories, fitting):
            by_state.setdefault(each.state.id, []).append(each)
        found = []
        for own in by_state.values():
            alike = _like_the_first([each.memory for each in own])
            evidence = _evidence(alike, [each.weight for each in own if each.memory in alike])
            found.append(_Match(own[0].state, evidence))
        return found

    def _by_vector(
        self, query: RecallQuery, caller: Caller, only: list[str] | None, count: int
    ) -> dict[str, Hit]:
        """Return the nearest States by cosine, by id, among `only` if it is given."""
        assert caller.layer is not None
        space, viewer = Space(caller.model.name, caller.layer), query.viewer()
        seqs, depth = self._searchable(query, caller, only), count
        if (kept := self._kept(query)) is not None:
            seqs = (kept if seqs is None else kept[np.isin(kept, seqs)]).tolist()
        ref = query.ref and refs.resolve(self._storage, query.ref, viewer)
        among = SearchFilters(experiments=only is not None or query.conversation is not None)
        while True:
            search_query = SearchQuery(depth, "cosine", among, False, only=seqs)
            if ref:
                hits = self._searcher.neighbors(ref, search_query, None)
            else:
                (hits,) = self._searcher.search(np.array([query.vector]), space, search_query)
            # A State without turns may still have been derived from another scope's.
            own = [hit for hit in hits if scopes.visible(self._storage, [hit.state], viewer)]
            if len(own) >= count or len(hits) < depth:
                return {hit.state.id: hit for hit in own[:count]}
            depth *= 4

    def _kept(self, query: RecallQuery) -> Array | None:
        """Return the seqs of the States that the query's `where` keeps, or None for all."""
        return filtering.seqs(self._storage, parse(query.where), viewer=query.viewer())

    def _searchable(
        self, query: RecallQuery, caller: Caller, only: list[str] | None
    ) -> list[int] | None:
        """Return the seqs of the States that a query by vector may reach, or None for all."""
        storage = self._storage
        view = self._text_search.views.of(query.viewer(), conversation=query.conversation)
        if query.conversation is not None:
            ids = storage.turns.bound_states(np.flatnonzero(view.allowed).tolist())
            return storage.states.seqs_of(ids if only is None else {*ids} & {*only})
        if only is not None:
            return storage.states.seqs_of(only)
        others = np.flatnonzero(
            view.layout.seen_by(None) & ~view.layout.seen_by(query.viewer())
        ).tolist()
        assert caller.layer is not None
        space = storage.models.space(caller.model, caller.layer, "residual") if others else None
        if space is None:
            return None
        foreign = storage.states.seqs_of(storage.turns.bound_states(others))
        return sorted({*storage.search_pool.seqs(space.key).tolist()}.difference(foreign))

    def _unmatched(self, state: State, has_text: bool) -> _Match:
        """Return a State that was found by its vector alone, with its reply as the evidence."""
        reply = self._storage.turns.reply_of(state.id)
        propositions = []
        # With a text query, sentences that did not match it would pass for ones that did.
        if reply and not has_text:
            propositions = self._storage.text_index.propositions({reply.key: reply.text})[reply.key]
        turn, scores = (
            reply.record() if reply else None,
            RecallScores(coverage=0 if has_text else None),
        )
        return _Match(state, Evidence(turn=turn, propositions=propositions, scores=scores))


def _like_the_first(memories: list[Memory]) -> list[Memory]:
    """Keep the sentences that are current, or if the first is superseded, those that are too."""
    return [m for m in memories if bool(m.superseded_by) == bool(memories[0].superseded_by)]


def _evidence(memories: list[Memory], weights: Sequence[AttentionWeight] = ()) -> Evidence:
    best, later = memories[0], memories[0].superseded_by
    heaviest = weights[0].weight if weights else None
    return Evidence(
        turn=best.turn.record(),
        propositions=[memory.proposition for memory in memories if memory.proposition],
        weights=list(weights),
        scores=RecallScores(text=best.score, coverage=best.coverage, attention=heaviest),
        superseded_by=Successor(turn=later.turn.record(), proposition=later.proposition)
        if later and later.proposition
        else None,
    )


def _within_max_rows(
    found: list[_Match], query: RecallQuery
) -> tuple[list[_Match], dict[str, list[int]]]:
    """Keep the matches that get a share of `max_rows`, and return each State's rows with them."""
    if query.max_rows is None:
        return found, {}
    usable = {
        state.id: (state, evidence)
        for state, evidence in found
        if state and not evidence.superseded_by and not mount_plans.refusal_reason(state, query)
    }
    allocation = mount_plans.allocate_rows(list(usable.values()), query.max_rows)
    # With nothing to mount, the best offer stays, to say why.
    return [_Match(*usable[state_id]) for state_id in allocation] or found[:1], allocation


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
