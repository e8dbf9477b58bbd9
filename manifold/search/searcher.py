"""The entry point of vector search: neighbours, search by vector, mutual pairs and comparisons."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np

from manifold import limits, validation
from manifold.errors import Conflict, Incompatible, InvalidInput, NotFound, TooLarge
from manifold.schemas.literals import ConversationFilter, Metric, Site
from manifold.schemas.responses import Histogram
from manifold.schemas.search import CaptureSettings, Comparison, Hit, Hits, Pair, Score, SearchQuery
from manifold.schemas.states import Ref, Space, State, describe_spaces, ref_text
from manifold.schemas.tensors import Array
from manifold.search import captured, metrics
from manifold.search.approximate import ApproximateSearch
from manifold.search.distribution import histogram
from manifold.search.index import SpaceIndex, SpaceView
from manifold.search.indexes import MAX_OPEN, Indexes
from manifold.search.rows import RowSnapshot, chunks
from manifold.storage import Storage, filtering, refs
from manifold.storage.catalog.models import ModelRow, SpaceRow
from manifold.storage.catalog.search_pool import PoolFilter

P = ParamSpec("P")
T = TypeVar("T")

_REFUSALS = (Conflict, InvalidInput, NotFound, TooLarge)


def _in_one_read(
    method: Callable[Concatenate["Searcher", P], T],
) -> Callable[Concatenate["Searcher", P], T]:
    """Run a method on one snapshot of the catalog and the tensors."""

    def wrapper(self: "Searcher", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._storage.read_tensors(lambda: method(self, *args, **kwargs))

    return wrapper


class UncachedSearch(Protocol):
    """A way to search that needs none of this store's search caches."""

    def search(
        self, vectors: Array, space: Space, query: SearchQuery, pool_filter: PoolFilter
    ) -> list[Hits]:
        """Return the best States of a pool for each vector. Call it inside a catalog read."""


class Searcher:
    """Answers a store's vector queries. Thread-safe."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._approximate = ApproximateSearch(storage)
        self.indexes = Indexes(storage)

        # `changes` is only part of the cache key, so that a rename or a removal misses.
        @functools.lru_cache(maxsize=MAX_OPEN)
        def named_seqs(space: int, *changes: int) -> Array:
            return np.sort(np.array(storage.search_pool.named(space), np.int64))

        self._named_seqs = named_seqs

    def close(self) -> None:
        """Close every open index."""
        self.indexes.close()

    def neighbors(
        self, ref: Ref, query: SearchQuery, conversation: ConversationFilter | None
    ) -> Hits:
        """Return the States nearest to a stored State, without that State itself.

        `conversation` keeps only the States of the same conversation, or only the others.
        """
        if query.approximate:
            self._approximate.prepare(refs.resolve(self._storage, ref).model, query.metric)
        return self._neighbors(ref, query, conversation)

    def search(self, vectors: Array, space: Space, query: SearchQuery) -> list[Hits]:
        """Return the nearest States to each row of `vectors`, a float64 [queries, width] array.

        Raises NotFound if the model's States are all in other spaces.
        """
        validation.one_of(space.site, Site, "site")
        space = space._replace(layer=validation.layer_number(space.layer))
        if query.approximate:
            self._approximate.prepare(space.model, query.metric)
        return self._search(vectors, space, query)

    @_in_one_read
    def _neighbors(
        self, ref: Ref, query: SearchQuery, conversation: ConversationFilter | None
    ) -> Hits:
        state = self._resolve_searchable(ref)
        model, row = self._locate(state.space)
        stored = self._storage.vector_ref(state)
        same = None if conversation is None else self._conversation_seqs(state, row, conversation)
        only = np.array(same, np.int64) if conversation == "same" else None
        but = same if same and conversation == "other" else []
        if uncached := self._uncached(query):
            pool_filter = self._listed_pool(row, query, only, [stored.seq, *but])
            vectors = self._storage.vectors(model, [stored]).astype(np.float64)
            return uncached.search(vectors, state.space, query, pool_filter)[0]
        return self._near_stored(state.space, model, row, [stored.seq], query, only, but)[0]

    @_in_one_read
    def neighbors_together(self, texts: Sequence[str], query: SearchQuery) -> list[Hits | None]:
        """Answer `neighbors` for several refs, with one pass over each of their spaces.

        A ref that this cannot serve gets None. `neighbors` then answers it, or says what is wrong.
        """
        found: list[Hits | None] = [None] * len(texts)
        if self._uncached(query):
            return found
        asked: defaultdict[Space, dict[int, int]] = defaultdict(dict)
        for number, text in enumerate(texts):
            with suppress(*_REFUSALS):
                state = refs.lookup(self._storage, ref_text(text))
                if state and not state.flag:
                    asked[state.space][number] = self._storage.vector_ref(state).seq
        for space, seqs in asked.items():
            with suppress(*_REFUSALS):
                own = self._near_stored(space, *self._locate(space), list(seqs.values()), query)
                for number, hits in zip(seqs, own, strict=True):
                    found[number] = hits
        return found

    @_in_one_read
    def _search(self, vectors: Array, space: Space, query: SearchQuery) -> list[Hits]:
        model = self._storage.models.get(space.model)
        model.require_fit(vectors.shape[1], space.layer)
        row = self._storage.models.space(model, space.layer, space.site)
        if row is None or not row.size:
            if self._spaces_of(model):
                raise self._empty_space_error(model, space)
            return [Hits(metric=query.metric) for _ in vectors]
        if uncached := self._uncached(query):
            return uncached.search(vectors, space, query, self._listed_pool(row, query))
        index, view = self._view(model, row)
        pool = self._mask(view, row, query)
        scorers = [index.scorer(view, vector, query.metric) for vector in vectors]
        found = index.top_k(view, scorers, pool, query.k)
        sizes = [int(np.count_nonzero(pool))] * len(found)
        return self._hits(space, model, index, view, found, query.metric, sizes)

    @_in_one_read
    def capture_settings(self, space: Space, query: SearchQuery) -> CaptureSettings:
        """Say how the States that a search would choose from were captured."""
        pool_filter = self._listed_pool(self._locate(space)[1], query)
        return captured.settings(self._storage, space, pool_filter)

    @_in_one_read
    def mutual_neighbors(self, space: Space, query: SearchQuery) -> list[Pair]:
        """Return the pairs in which each State is among the other's k nearest, best first."""
        k, metric = query.k, query.metric
        model, located = self._locate(space)
        index, view = self._view(model, located)
        pool = self._mask(view, located, query)
        members = np.flatnonzero(pool)
        if len(members) * k > limits.MUTUAL:
            raise TooLarge(
                f"{len(members):,} States times k = {k} is over the limit of {limits.MUTUAL:,}. "
                "Lower k, or narrow the pool with a filter such as named only."
            )
        nearest: dict[tuple[str, str], float] = {}
        for part in chunks(members, view.rows.width):
            scorers = [index.scorer(view, v, metric) for v in view.rows.float64_vectors(part)]
            for row, found in zip(part, index.top_k(view, scorers, pool, k + 1), strict=True):
                others = [(other, s) for other, s in zip(*found, strict=True) if other != row]
                for other, score in others[:k]:
                    nearest[view.rows.state_id(row), view.rows.state_id(other)] = score
        mutual = sorted((-s, a, b) for (a, b), s in nearest.items() if a < b and (b, a) in nearest)
        ids = [state_id for _, *pair in mutual for state_id in pair]
        states = self._storage.states.by_ids(ids)
        scores = -np.array([score for score, _, _ in mutual])
        percentiles = index.percentiles(view, scores, metric)
        return [
            Pair(a=a, b=b, score=score, percentile=rank)
            for a, b, score, rank in zip(
                states[::2], states[1::2], scores, percentiles, strict=True
            )
        ]

    @_in_one_read
    def compare(self, a: Ref, b: Ref) -> Comparison:
        """Score two States under every metric. Raises `Incompatible` if their spaces differ."""
        first, second = self._resolve_pair(a, b)
        index, view = self._view(*self._locate(first.space))
        rows = view.rows.row_numbers(
            [self._storage.vector_ref(state).seq for state in (first, second)]
        )
        vectors = view.rows.float64_vectors(rows)

        def score(metric: Metric) -> Score:
            scorer = index.scorer(view, vectors[0], metric)
            value = metrics.exact_scores(scorer, view.rows, rows[1:])
            return Score(score=value[0], percentile=index.percentiles(view, value, metric)[0])

        return comparison(first, second, view.rows, rows, score)

    @_in_one_read
    def background(self, ref: Ref, metric: Metric) -> Histogram:
        """Return the histogram of pair scores in a State's space, empty if the space is small."""
        index, view = self._view(*self._locate(refs.resolve(self._storage, ref).space))
        if view.ordinary.sum() < metrics.MIN_STATES_FOR_STATISTICS:
            return Histogram(metric=metric, pairs=0, edges=[], counts=[])
        return histogram(index.pair_scores(view, metric), metric)

    def resolve_space(self, model: str | None, layer: int | None, site: Site) -> Space:
        """Return the one occupied space that fits. A model or layer of None matches any.

        Raises:
            InvalidInput: Several spaces fit.
            NotFound: None does.
        """
        name = None if model is None else self._storage.models.get(model).name
        occupied = self._storage.models.occupied_spaces()
        fitting = [
            space
            for space in occupied
            if name in (None, space.model) and layer in (None, space.layer) and site == space.site
        ]
        fitting = self._storage.models.default_spaces(fitting)
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            listed = "; ".join(map(str, fitting[:12]))
            raise InvalidInput(f"Several spaces fit: {listed}. Give the model and the layer.")
        listed = describe_spaces(occupied) or "none"
        raise NotFound(f"No States are in that space. The store's spaces are: {listed}.")

    def _uncached(self, query: SearchQuery) -> UncachedSearch | None:
        """Return what answers this query, unless the store's own indexes do."""
        return self._approximate if query.approximate else None

    def _locate(self, space: Space) -> tuple[ModelRow, SpaceRow]:
        model = self._storage.models.get(space.model)
        row = self._storage.models.space(model, int(space.layer), space.site)
        if row is None:
            raise self._empty_space_error(model, space)
        return model, row

    def _spaces_of(self, model: ModelRow) -> list[Space]:
        return [each for each in self._storage.models.occupied_spaces() if each.model == model.name]

    def _empty_space_error(self, model: ModelRow, space: Space) -> NotFound:
        listed = describe_spaces(self._spaces_of(model)) or "none"
        return NotFound(f"No States are in {space}. Search a layer that has some: {listed}.")

    def _view(self, model: ModelRow, space: SpaceRow) -> tuple[SpaceIndex, SpaceView]:
        index = self.indexes.get(model, space.key)
        return index, index.view(space)

    def _resolve_searchable(self, ref: Ref) -> State:
        state = refs.resolve(self._storage, ref)
        if state.flag:
            problem = "is all zeros" if state.flag == "zero" else "overflows float32"
            raise InvalidInput(
                f"The vector of {state} {problem}, so it has no scores. Its tensor is kept; ask "
                "about another State."
            )
        return state

    def _resolve_pair(self, a: Ref, b: Ref) -> tuple[State, State]:
        first, second = self._resolve_searchable(a), self._resolve_searchable(b)
        if first.space != second.space:
            raise Incompatible(
                f"{first} is in {first.space} and {second} is in {second.space}. States compare "
                "only within one model, layer and site; REF@LAYER picks another layer."
            )
        return first, second

    def _conversation_seqs(
        self, state: State, space: SpaceRow, which: ConversationFilter
    ) -> list[int]:
        validation.one_of(which, ConversationFilter, "conversation filter")
        if state.conversation is None:
            raise InvalidInput(
                f"{state} is in no recorded conversation, so there is no same or other. "
                "Ingest its transcript first."
            )
        return self._storage.search_pool.in_conversation_with(state.id, space.key)

    def _mask(
        self,
        view: SpaceView,
        space: SpaceRow,
        query: SearchQuery,
        only: Array | None = None,
        but: Sequence[int] = (),
    ) -> Array:
        """Return the pool of an exact search, as a mask of the view's rows. Do not change it."""
        pool = view.rows.live if query.among.experiments else view.ordinary
        pool_filter = self._pool_filter(space, query, [only], but)
        if but or not pool_filter.is_unfiltered:
            pool = view.rows.mask(pool, pool_filter)
        for condition in query.among.where:
            (column,) = filtering.columns(self._storage, condition, [space])
            pool = pool & view.meets(condition, column)
        return pool

    def _listed_pool(
        self,
        space: SpaceRow,
        query: SearchQuery,
        only: Array | None = None,
        but: Sequence[int] = (),
    ) -> PoolFilter:
        """Return the same pool as `_mask`, in a form that needs no search cache."""
        if not query.among.experiments:
            but = [*but, *self._storage.search_pool.of_experiments(space.key)]
        kept = filtering.seqs(self._storage, query.among.where, [space.key])
        return self._pool_filter(space, query, [only, kept], but)

    def _pool_filter(
        self, space: SpaceRow, query: SearchQuery, only: list[Array | None], but: Sequence[int]
    ) -> PoolFilter:
        """Combine a query's filters with the seqs to keep (`only`) and to leave out (`but`)."""
        lists = [seqs for seqs in only if seqs is not None]
        if query.only is not None:
            lists.append(np.array(query.only, np.int64))
        if query.among.named_only:
            lists.append(self._named_seqs(space.key, space.renames, space.removals))
        shared = functools.reduce(np.intersect1d, lists) if lists else None
        return PoolFilter(space.key, query.among, shared, but)

    def _near_stored(
        self,
        space: Space,
        model: ModelRow,
        row: SpaceRow,
        seqs: list[int],
        query: SearchQuery,
        only: Array | None = None,
        but: Sequence[int] = (),
    ) -> list[Hits]:
        """Return the neighbours of these States, which share a pool by asking for one hit more."""
        index, view = self._view(model, row)
        own, pool = view.rows.row_numbers(seqs), self._mask(view, row, query, only, but)
        scorers = [index.scorer(view, v, query.metric) for v in view.rows.float64_vectors(own)]
        found = index.top_k(view, scorers, pool, query.k + int(pool[own].any()))
        for number, (rows, scores) in enumerate(found):
            others = np.flatnonzero(rows != own[number])[: query.k]
            found[number] = rows[others], scores[others]
        sizes = (np.count_nonzero(pool) - pool[own].astype(int)).tolist()
        return self._hits(space, model, index, view, found, query.metric, sizes)

    def _hits(
        self,
        space: Space,
        model: ModelRow,
        index: SpaceIndex,
        view: SpaceView,
        found: list[tuple[Array, Array]],
        metric: Metric,
        pool_sizes: list[int],
    ) -> list[Hits]:
        """Turn each query's rows and scores into hits, with one read of the catalog for all."""
        rows, scores = (
            found[0] if len(found) == 1 else map(np.concatenate, zip(*found, strict=True))
        )
        states = self._storage.states.in_space(model, space, view.rows.seq[rows].tolist())
        percentiles = index.percentiles(view, scores, metric)
        columns = zip(states, scores.tolist(), percentiles, strict=True)
        hits = iter([Hit(state=a, score=b, percentile=c) for a, b, c in columns])
        pairs = zip(found, pool_sizes, strict=True)
        return [Hits(islice(hits, len(own)), size, metric) for (own, _), size in pairs]


def comparison(
    first: State, second: State, rows: RowSnapshot, numbers: Array, score: Callable[[Metric], Score]
) -> Comparison:
    """Compare two States, given their rows' numbers and their score under any metric."""
    vectors = rows.float64_vectors(numbers)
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
        norms=tuple(rows.norm[numbers]),
        distance=float(np.linalg.norm(vectors[0] - vectors[1])),
        identical=(first.hash, first.dtype) == (second.hash, second.dtype),
    )
