"""The call that an engine makes before it mounts."""

from collections.abc import Iterator

import numpy as np

from manifold.errors import InvalidInput
from manifold.propositions import indexing
from manifold.recall import attention, mount_plans, scope
from manifold.recall.scope import Caller
from manifold.recall.text_search import TextSearch
from manifold.schemas.recall import Evidence, Offer, RecallQuery, RecallScores, TextHit, TextQuery
from manifold.schemas.search import Hit, SearchFilters, SearchQuery
from manifold.schemas.states import Space, State
from manifold.search.searcher import Searcher
from manifold.storage import Storage, conversations, refs

_FUSION_DEPTH = 50
_FUSION_OFFSET = 60  # The usual constant of reciprocal-rank fusion.
_TURNS_AT_A_TIME = 500


class Retriever:
    def __init__(self, storage: Storage, searcher: Searcher, texts: TextSearch) -> None:
        self._storage = storage
        self._searcher = searcher
        self._texts = texts

    def offers(self, question: RecallQuery) -> list[Offer]:
        _require_one_question(question)
        mount_plans.require_possible(question)
        indexing.index_pending(self._storage)
        return self._storage.read_tensors(lambda: self._offers(question))

    def _offers(self, question: RecallQuery) -> list[Offer]:
        caller = scope.caller(self._storage, question)
        if caller is None:
            return []
        if question.attend:
            found = attention.attend(self._storage, question, caller)[: question.k]
        else:
            found = self._ranked(question, caller)
        shares: dict[str, list[int]] = {}
        if question.max_rows is not None:
            usable = [each for each in found if not mount_plans.obstacle(each[0], question)]
            shares = mount_plans.share(usable, question.max_rows)
            # With nothing to mount, the best offer stays, to say why.
            by_id = {each[0].id: each for each in usable}
            found = [by_id[state_id] for state_id in shares] or found[:1]
        return [
            mount_plans.offer(
                state,
                evidence,
                question,
                caller.model.blocks,
                ran_under=self._storage.receipts.for_request(state.request_id),
                rows=shares.get(state.id),
                is_control=scope.is_control(self._storage, state),
                is_mapped=any(e.kind == "mapped" for e in self._storage.edges.into(state.id)),
            )
            for state, evidence in found
        ]

    def _ranked(self, question: RecallQuery, caller: Caller) -> list[tuple[State, Evidence]]:
        family = scope.family(self._storage, question.within)
        by_vector = question.ref is not None or question.vector is not None
        fused = by_vector and question.text is not None
        depth = max(question.k, _FUSION_DEPTH) if fused else question.k
        said = self._by_text(question, caller, family, depth) if question.text is not None else {}
        near = self._by_vector(question, caller, family, depth) if by_vector else {}
        if question.ref is not None:
            said.pop(refs.resolve(self._storage, question.ref).id, None)
        if fused and said.keys() - near.keys():
            # What the text found is ranked by its cosine too, however far it is.
            near |= self._by_vector(question, caller, list(said), depth)
            near = dict(sorted(near.items(), key=lambda item: (-item[1].score, item[0])))

        fusion = dict.fromkeys([*said, *near], 0.0)
        for ranking in (said, near):
            for rank, state_id in enumerate(ranking, 1):
                fusion[state_id] += 1 / (_FUSION_OFFSET + rank)
        found = []
        for state_id in sorted(fusion, key=lambda state_id: -fusion[state_id])[: question.k]:
            text, vector = said.get(state_id), near.get(state_id)
            scores = RecallScores(
                text=text[1].score if text else None,
                coverage=text[1].coverage if text else 0 if fused else None,
                cosine=vector.score if vector else None,
                percentile=vector.percentile if vector else None,
                fused=fusion[state_id] if fused else None,
            )
            state = text[0] if text else near[state_id].state
            found.append((state, self._evidence(state, text[1] if text else None, scores)))
        return found

    def _by_text(
        self, question: RecallQuery, caller: Caller, family: list[str] | None, count: int
    ) -> dict[str, tuple[State, TextHit]]:
        """Each State with its best turn, best first."""
        shared = {name: getattr(question, name) for name in TextQuery.model_fields}
        asked, allowed = TextQuery.model_construct(**shared), family and set(family)
        found: dict[str, tuple[State, TextHit]] = {}
        for hit in self._direct_hits(asked, family, caller):
            fitting = [
                s for s in hit.states if caller.can_mount(s) and (not allowed or s.id in allowed)
            ]
            for state in refs.deepest(mount_plans.suited(fitting, question)):
                if state.id not in found and not scope.is_control(self._storage, state):
                    found[state.id] = state, hit
            if len(found) >= count:
                break
        return found

    def _direct_hits(
        self, question: TextQuery, family: list[str] | None, caller: Caller
    ) -> Iterator[TextHit]:
        """A turn that only stands beside a match is no evidence for its State."""
        ranking = self._texts.rank(question, family)
        order = ranking.best(len(ranking.turns))
        order = order[ranking.direct[order]]
        for start in range(0, len(order), _TURNS_AT_A_TIME):
            places = order[start : start + _TURNS_AT_A_TIME]
            keys = ranking.turns[places].tolist()
            bound = self._storage.turns.with_states_in(keys, caller.model.key, caller.layer)
            for place in places[np.isin(keys, bound)]:
                yield from self._texts.hits(question, ranking, np.array([place]))

    def _by_vector(
        self, question: RecallQuery, caller: Caller, only: list[str] | None, count: int
    ) -> dict[str, Hit]:
        assert caller.layer is not None
        seqs = None if only is None else self._storage.states.seqs_of(only)
        space = Space(caller.model.name, caller.layer)
        if question.conversation is not None:
            spoken = self._storage.members.in_conversation(question.conversation)
            if not spoken:
                conversations.rows(self._storage, question.conversation)  # Raises on a typo.
            seqs = spoken if seqs is None else sorted(set(seqs) & set(spoken))
        ask = SearchQuery(count, "cosine", SearchFilters(), approximate=False, only=seqs)
        if question.ref is not None:
            hits = self._searcher.neighbors(question.ref, ask, None)
        else:
            (hits,) = self._searcher.search(np.array([question.vector]), space, ask)
        return {hit.state.id: hit for hit in hits}

    def _evidence(self, state: State, hit: TextHit | None, scores: RecallScores) -> Evidence:
        if hit is not None:
            return Evidence(turn=hit.turn, propositions=hit.propositions, scores=scores)
        reply = self._storage.turns.reply_of(state.id)
        # Beside a text question, sentences that did not match it would pass for ones that did.
        if reply is None or scores.coverage is not None:
            return Evidence(turn=reply.record() if reply else None, propositions=[], scores=scores)
        propositions = self._storage.text_index.propositions({reply.key: reply.text})[reply.key]
        return Evidence(turn=reply.record(), propositions=propositions, scores=scores)


def _require_one_question(question: RecallQuery) -> None:
    by_vector = [asked for asked in (question.ref, question.vector) if asked is not None]
    if len(by_vector) > 1 or not (by_vector or question.text is not None):
        raise InvalidInput("Ask by text, by ref or by vector, or by text and one of the others.")
    about_text = question.kind or question.speaker is not None or question.semantic
    if about_text and question.text is None:
        raise InvalidInput("`kind`, `speaker` and `semantic` act on text. Give some, or drop them.")
    if question.attend and (question.within is None or by_vector or question.semantic):
        raise InvalidInput(
            "`attend` weighs the words of a State's recorded ancestors, and nothing by similarity. "
            "Give text and `within`, without `ref`, `vector` or `semantic`."
        )
