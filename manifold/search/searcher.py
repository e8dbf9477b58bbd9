"""The questions that can be asked of a space."""

import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from manifold.schemas import checks, limits
from manifold.schemas.errors import Incompatible, InvalidInput, NotFound, TooLarge
from manifold.schemas.search import Comparison, Hits, Pair, Score, Selection
from manifold.schemas.states import Ref, Space, State
from manifold.schemas.tensors import Array
from manifold.schemas.words import Conversation, Metric, Site
from manifold.search import metrics
from manifold.search.filters import pool_of
from manifold.search.index import SpaceIndex, View
from manifold.search.rows import chunks
from manifold.storage import Storage, refs
from manifold.storage.catalog.models import ModelRow, SpaceRow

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

        self._lock = threading.Lock()
        self._indexes: dict[int, SpaceIndex] = {}  # the most recently used last

    def close(self) -> None:
        with self._lock:
            indexes, self._indexes = self._indexes, {}
        for index in indexes.values():
            index.close()

    @_on_one_snapshot
    def neighbors(
        self, ref: Ref, k: int, metric: Metric, among: Selection, conversation: Conversation | None
    ) -> Hits:
        k, state = _checked(k, metric), self._searchable(ref)
        index, view = self._open(state.space)
        own = self._row(view, state)
        pool = pool_of(index, view, among)
        if conversation is not None:
            pool &= self._conversation_mask(view, state, conversation)
        pool[own] = False
        vectors = view.rows.vectors(np.array([own])).astype(np.float64)
        return self._hits(index, view, vectors, pool, k, metric)[0]

    @_on_one_snapshot
    def search(
        self, queries: Array, space: Space, k: int, metric: Metric, among: Selection
    ) -> list[Hits]:
        k, model = _checked(k, metric), self._storage.models.get(space.model)
        model.require_fit(queries.shape[1], checks.layer_number(space.layer))
        row = self._storage.models.space(
            model, int(space.layer), checks.one_of(space.site, Site, "site")
        )
        if row is None:
            return [Hits(metric=metric) for _ in queries]
        index, view = self._view(model, row)
        return self._hits(index, view, queries, pool_of(index, view, among), k, metric)

    @_on_one_snapshot
    def mutual_neighbors(
        self, space: Space, k: int, metric: Metric, among: Selection
    ) -> list[Pair]:
        k = _checked(k, metric)
        index, view = self._open(space)
        pool = pool_of(index, view, among)
        members = np.flatnonzero(pool)
        if len(members) * k > limits.MUTUAL:
            raise TooLarge(
                f"{len(members):,} States times k = {k} is over the limit of {limits.MUTUAL:,}. "
                "Lower k, or narrow the pool with a filter such as named only."
            )
        nearest: dict[tuple[str, str], float] = {}
        for part in chunks(members, view.rows.width):
            queries = [index.query(view, v, metric) for v in view.rows.vectors(part).astype(float)]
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
        index, view = self._open(first.space)
        rows = np.array([self._row(view, first), self._row(view, second)])
        vectors = view.rows.vectors(rows).astype(np.float64)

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

    def only_space(self, model: str | None, layer: int | None, site: Site) -> Space:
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

    def _open(self, space: Space) -> tuple[SpaceIndex, View]:
        model = self._storage.models.get(space.model)
        row = self._storage.models.space(model, int(space.layer), space.site)
        if row is None:
            raise NotFound(f"No States are in {space}. `manifold model list` shows the layers.")
        return self._view(model, row)

    def _view(self, model: ModelRow, space: SpaceRow) -> tuple[SpaceIndex, View]:
        with self._lock:
            index = self._indexes.pop(space.key, None) or SpaceIndex(
                self._storage, model, space.key
            )
            self._indexes[space.key] = index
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

    def _row(self, view: View, state: State) -> int:
        return int(view.rows.numbers([self._storage.place(state).seq])[0])

    def _conversation_mask(self, view: View, state: State, which: Conversation) -> Array:
        checks.one_of(which, Conversation, "conversation filter")
        if state.conversation is None:
            raise InvalidInput(
                f"{state} is in no recorded conversation, so there is no same or other. "
                "Ingest its transcript first."
            )
        same = np.zeros(len(view.rows.live), bool)
        seqs = self._storage.members.in_conversation_with(state.id, view.space.key)
        same[view.rows.numbers(seqs)] = True
        return same if which == "same" else ~same

    def _hits(
        self, index: SpaceIndex, view: View, vectors: Array, pool: Array, k: int, metric: Metric
    ) -> list[Hits]:
        queries = [index.query(view, vector, metric) for vector in vectors]
        size, results = int(np.count_nonzero(pool)), []
        for rows, scores in index.top(view, queries, pool, k):
            states = self._storage.states.by_ids([view.rows.state_id(row) for row in rows])
            places = index.percentiles(view, scores, metric)
            results.append(Hits.of(states, scores.tolist(), places, pool=size, metric=metric))
        return results


def _checked(k: int, metric: Metric) -> int:
    checks.one_of(metric, Metric, "metric")
    return checks.whole_number(k, "k", 1, limits.NEIGHBORS)
