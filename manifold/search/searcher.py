"""The questions that can be asked of a space."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from manifold import limits, validation
from manifold.errors import Incompatible, InvalidInput, NotFound, TooLarge
from manifold.schemas.literals import ConversationFilter, Metric, Site
from manifold.schemas.search import Comparison, Hits, Pair, Score, SearchQuery
from manifold.schemas.states import Ref, Space, State
from manifold.schemas.tensors import Array
from manifold.schemas.views import Histogram
from manifold.search import metrics
from manifold.search.approximate import ApproximateSearch
from manifold.search.distribution import histogram
from manifold.search.filters import pool_mask
from manifold.search.index import SpaceIndex, SpaceView
from manifold.search.rows import chunks
from manifold.storage import Storage, refs
from manifold.storage.catalog.models import ModelRow, SpaceRow
from manifold.storage.catalog.search_pool import PoolFilter

P = ParamSpec("P")
T = TypeVar("T")

_SPACES_KEPT_OPEN = 16


def _on_one_snapshot(
    method: Callable[Concatenate["Searcher", P], T],
) -> Callable[Concatenate["Searcher", P], T]:
    def wrapper(self: "Searcher", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._storage.read_tensors(lambda: method(self, *args, **kwargs))

    return wrapper


class Searcher:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._approximate = ApproximateSearch(storage)
        self._lock = threading.Lock()
        self._indexes: dict[int, SpaceIndex] = {}  # the most recently used last

        @functools.lru_cache(maxsize=_SPACES_KEPT_OPEN)
        def named(space: int, *changes: int) -> Array:
            return np.sort(np.array(storage.members.named(space), np.int64))

        self._named = named

    def close(self) -> None:
        with self._lock:
            indexes, self._indexes = self._indexes, {}
        for index in indexes.values():
            index.close()

    def neighbors(
        self, ref: Ref, ask: SearchQuery, conversation: ConversationFilter | None
    ) -> Hits:
        if ask.approximate:
            self._approximate.prepare(refs.resolve(self._storage, ref).model, ask.metric)
        return self._neighbors(ref, ask, conversation)

    def search(self, queries: Array, space: Space, ask: SearchQuery) -> list[Hits]:
        validation.one_of(space.site, Site, "site")
        space = space._replace(layer=validation.layer_number(space.layer))
        if ask.approximate:
            self._approximate.prepare(space.model, ask.metric)
        return self._search(queries, space, ask)

    @_on_one_snapshot
    def _neighbors(
        self, ref: Ref, ask: SearchQuery, conversation: ConversationFilter | None
    ) -> Hits:
        state = self._searchable(ref)
        model, row = self._locate(state.space)
        place = self._storage.vector_ref(state)
        same = None if conversation is None else self._conversation(state, row, conversation)
        only = np.array(same, np.int64) if conversation == "same" else None
        but = [place.seq, *(same if same and conversation == "other" else [])]
        scope = self._scope(row, ask, only, but)
        if ask.approximate:
            vectors = self._storage.vectors(model, [place]).astype(np.float64)
            return self._approximate.hits(vectors, state.space, ask.k, scope)[0]
        index, view = self._view(model, row)
        vectors = view.rows.wide(view.rows.numbers([place.seq]))
        return self._hits(index, view, vectors, ask, scope)[0]

    @_on_one_snapshot
    def _search(self, queries: Array, space: Space, ask: SearchQuery) -> list[Hits]:
        model = self._storage.models.get(space.model)
        model.require_fit(queries.shape[1], space.layer)
        row = self._storage.models.space(model, space.layer, space.site)
        if row is None:
            return [Hits(metric=ask.metric) for _ in queries]
        scope = self._scope(row, ask)
        if ask.approximate:
            return self._approximate.hits(queries, space, ask.k, scope)
        return self._hits(*self._view(model, row), queries, ask, scope)

    @_on_one_snapshot
    def mutual_neighbors(self, space: Space, ask: SearchQuery) -> list[Pair]:
        k, metric = ask.k, ask.metric
        model, located = self._locate(space)
        index, view = self._view(model, located)
        pool = pool_mask(view.rows, self._scope(located, ask))
        members = np.flatnonzero(pool)
        if len(members) * k > limits.MUTUAL:
            raise TooLarge(
                f"{len(members):,} States times k = {k} is over the limit of {limits.MUTUAL:,}. "
                "Lower k, or narrow the pool with a filter such as named only."
            )
        nearest: dict[tuple[str, str], float] = {}
        for part in chunks(members, view.rows.width):
            queries = [index.query(view, v, metric) for v in view.rows.wide(part)]
            for row, found in zip(part, index.top(view, queries, pool, k + 1), strict=True):
                others = [(other, s) for other, s in zip(*found, strict=True) if other != row]
                for other, score in others[:k]:
                    nearest[view.rows.state_id(row), view.rows.state_id(other)] = score
        mutual = sorted((-s, a, b) for (a, b), s in nearest.items() if a < b and (b, a) in nearest)
        ids = [state_id for _, *pair in mutual for state_id in pair]
        states = self._storage.states.by_ids(ids)
        scores = -np.array([score for score, _, _ in mutual])
        places = index.percentiles(view, scores, metric)
        return [
            Pair(a=a, b=b, score=score, percentile=place)
            for a, b, score, place in zip(states[::2], states[1::2], scores, places, strict=True)
        ]

    @_on_one_snapshot
    def compare(self, a: Ref, b: Ref) -> Comparison:
        first, second = self._searchable(a), self._searchable(b)
        if first.space != second.space:
            raise Incompatible(
                f"{first} is in {first.space} and {second} is in {second.space}. States compare "
                "only within one model, layer and site; REF@LAYER picks another layer."
            )
        index, view = self._view(*self._locate(first.space))
        rows = view.rows.numbers([self._storage.vector_ref(state).seq for state in (first, second)])
        vectors = view.rows.wide(rows)

        def score(metric: Metric) -> Score:
            query = index.query(view, vectors[0], metric)
            value = metrics.exact_scores(query, view.rows, rows[1:])
            return Score(score=value[0], percentile=index.percentiles(view, value, metric)[0])

        try:
            standardized = score("standardized")
        except InvalidInput:
            standardized = None
        return Comparison(
            a=first,
            b=second,
            cosine=score("cosine"),
            standardized=standardized,
            dot=score("dot"),
            norms=tuple(view.rows.norm[rows]),
            distance=float(np.linalg.norm(vectors[0] - vectors[1])),
            identical=(first.hash, first.dtype) == (second.hash, second.dtype),
        )

    @_on_one_snapshot
    def background(self, ref: Ref, metric: Metric) -> Histogram:
        """Of the State's space."""
        index, view = self._view(*self._locate(refs.resolve(self._storage, ref).space))
        if view.rows.size < metrics.MIN_STATES_FOR_STATISTICS:
            return Histogram(metric=metric, pairs=0, edges=[], counts=[])
        return histogram(index.pairs(view, metric), metric)

    def resolve_space(self, model: str | None, layer: int | None, site: Site) -> Space:
        """The space that these mean, where what is left out has just one possible value."""
        name = None if model is None else self._storage.models.get(model).name
        occupied = self._storage.models.occupied_spaces()
        fitting = [
            space
            for space in occupied
            if name in (None, space.model) and layer in (None, space.layer) and site == space.site
        ]
        if len(fitting) == 1:
            return fitting[0]
        listed = "; ".join(map(str, (fitting or occupied)[:12])) or "none"
        if fitting:
            raise InvalidInput(f"Several spaces fit: {listed}. Give the model and the layer.")
        raise NotFound(f"No States are in that space. The store's spaces are: {listed}.")

    def _locate(self, space: Space) -> tuple[ModelRow, SpaceRow]:
        model = self._storage.models.get(space.model)
        row = self._storage.models.space(model, int(space.layer), space.site)
        if row is None:
            raise NotFound(f"No States are in {space}. `manifold model ls` shows the layers.")
        return model, row

    def _view(self, model: ModelRow, space: SpaceRow) -> tuple[SpaceIndex, SpaceView]:
        with self._lock:
            held = self._indexes.pop(space.key, None)
            index = self._indexes[space.key] = held or SpaceIndex(self._storage, model, space.key)
            if len(self._indexes) > _SPACES_KEPT_OPEN:
                del self._indexes[next(iter(self._indexes))]
        return index, index.view(space)

    def _searchable(self, ref: Ref) -> State:
        state = refs.resolve(self._storage, ref)
        if state.flag:
            problem = "is all zeros" if state.flag == "zero" else "overflows float32"
            raise InvalidInput(
                f"The vector of {state} {problem}, so it has no scores. Its tensor is kept; ask "
                "about another State."
            )
        return state

    def _conversation(self, state: State, space: SpaceRow, which: ConversationFilter) -> list[int]:
        validation.one_of(which, ConversationFilter, "conversation filter")
        if state.conversation is None:
            raise InvalidInput(
                f"{state} is in no recorded conversation, so there is no same or other. "
                "Ingest its transcript first."
            )
        return self._storage.members.in_conversation_with(state.id, space.key)

    def _scope(
        self, space: SpaceRow, ask: SearchQuery, only: Array | None = None, but: Sequence[int] = ()
    ) -> PoolFilter:
        lists = [] if only is None else [only]
        if ask.only is not None:
            lists.append(np.array(ask.only, np.int64))
        if ask.among.named_only:
            lists.append(self._named(space.key, space.renames, space.removals))
        shared = functools.reduce(np.intersect1d, lists) if lists else None
        return PoolFilter(space.key, ask.among, shared, but)

    def _hits(
        self,
        index: SpaceIndex,
        view: SpaceView,
        vectors: Array,
        ask: SearchQuery,
        scope: PoolFilter,
    ) -> list[Hits]:
        queries = [index.query(view, vector, ask.metric) for vector in vectors]
        pool = pool_mask(view.rows, scope)
        size, results = int(np.count_nonzero(pool)), []
        for rows, scores in index.top(view, queries, pool, ask.k):
            states = self._storage.states.by_seqs(view.rows.seq[rows].tolist())
            places = index.percentiles(view, scores, ask.metric)
            results.append(Hits.of(states, scores.tolist(), places, pool=size, metric=ask.metric))
        return results
