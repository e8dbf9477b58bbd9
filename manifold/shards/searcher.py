"""Search across shards: merge their best States, and keep the statistics of each whole space."""

import threading
from functools import cached_property

import numpy as np

from manifold.errors import InvalidInput
from manifold.schemas.literals import Metric
from manifold.schemas.responses import Histogram
from manifold.schemas.search import Comparison, Hits, Pair, Score, SearchQuery
from manifold.schemas.states import Ref, Space
from manifold.schemas.tensors import Array
from manifold.search import distribution, metrics
from manifold.search.approximate import read_rows
from manifold.search.metrics import Moments
from manifold.search.rows import RowSnapshot
from manifold.search.searcher import Searcher, UncachedSearch, comparison
from manifold.shards.shard import Shard, Standardization
from manifold.shards.shard_set import ShardSet
from manifold.storage import Storage, refs
from manifold.storage.catalog.models import SpaceRow
from manifold.storage.catalog.search_pool import PoolFilter

_MAX_SPACES_KEPT = 64


class _Statistics:
    """What scores need to know of a whole space, as of one snapshot. Each part is made on use.

    Use it only inside a catalog read in which the space's counters are `row`.
    """

    def __init__(self, storage: Storage, shards: ShardSet, space: Space, row: SpaceRow) -> None:
        self.row = row
        self._storage = storage
        self._shards = shards
        self._space = space
        self._pairs: dict[Metric, Array] = {}

    @cached_property
    def standardization(self) -> Standardization:
        """The moments of the States that no experiment made, in two passes over each shard."""
        pool = PoolFilter(self.row.key, but=self._storage.search_pool.of_experiments(self.row.key))
        count = self._storage.search_pool.count(pool)
        metrics.require_statistics(count)
        mean = np.sum(self._shards.ask(self._space, Shard.sums, pool, None), axis=0) / count
        squares = np.sum(self._shards.ask(self._space, Shard.sums, pool, mean), axis=0)
        return Standardization(mean, metrics.inverse(np.sqrt(squares / count)))

    def pair_scores(self, metric: Metric) -> Array:
        """Return the background distribution, from the sample that one machine would take."""
        if metric not in self._pairs:
            seqs = self._storage.search_pool.with_lowest_ids(self.row.key, distribution.SAMPLE_SIZE)
            rows, sample = self.rows(seqs), np.arange(len(seqs))
            if metric == "standardized":
                moments = Moments(rows, *self.standardization)
                self._pairs[metric] = distribution.StandardizedPairs(sample, moments).sorted
            else:
                self._pairs[metric] = distribution.PairScores(rows).scores(rows, sample, metric)
        return self._pairs[metric]

    def rows(self, seqs: list[int]) -> RowSnapshot:
        """Fetch these States' vectors from their shards, in order of arrival."""
        members = self._storage.search_pool.among(PoolFilter(self.row.key), seqs)
        return read_rows(self._storage, self._storage.models.get(self._space.model), members)


class _ShardSearch:
    """Asks every shard for its best k, and keeps the best k of those. An `UncachedSearch`."""

    def __init__(self, storage: Storage, shards: ShardSet) -> None:
        self._storage = storage
        self._shards = shards
        self._lock = threading.Lock()
        self._statistics: dict[Space, _Statistics] = {}  # the most recently used last

    def statistics(self, space: Space) -> _Statistics:
        """Return a space's statistics. Call it inside a catalog read."""
        row = self._storage.space_row(space)
        with self._lock:
            held = self._statistics.pop(space, None)
            if held is None or held.row != row:
                held = _Statistics(self._storage, self._shards, space, row)
            self._statistics[space] = held
            if len(self._statistics) > _MAX_SPACES_KEPT:
                del self._statistics[next(iter(self._statistics))]
        return held

    def search(
        self, vectors: Array, space: Space, query: SearchQuery, pool_filter: PoolFilter
    ) -> list[Hits]:
        statistics, metric = self.statistics(space), query.metric
        whole = statistics.standardization if metric == "standardized" else None
        answers = self._shards.ask(space, Shard.top_k, pool_filter, vectors, metric, query.k, whole)
        if not answers:
            return [Hits(metric=metric) for _ in vectors]
        pool, pairs, results = sum(size for size, _ in answers), statistics.pair_scores(metric), []
        for candidates in zip(*(best for _, best in answers), strict=True):
            seqs, ids, scores = map(np.concatenate, zip(*candidates, strict=True))
            top = np.lexsort((ids[:, 1], ids[:, 0], -scores))[: query.k]
            states = self._storage.states.by_seqs(seqs[top].tolist())
            ranks = distribution.percentiles(pairs, scores[top])
            results.append(Hits.of(states, scores[top].tolist(), ranks, pool=pool, metric=metric))
        return results


class ShardedSearcher(Searcher):
    """A `Searcher` for a store whose vectors are in shards. It builds no index of its own."""

    def __init__(self, storage: Storage, shards: ShardSet) -> None:
        super().__init__(storage)
        self._sharded = _ShardSearch(storage, shards)

    def mutual_neighbors(self, space: Space, query: SearchQuery) -> list[Pair]:
        raise InvalidInput(
            "Mutual neighbours need the whole space on one machine. Pull the backup, and ask there."
        )

    def compare(self, a: Ref, b: Ref) -> Comparison:
        with self._storage.read():
            first, second = self._resolve_pair(a, b)
            statistics = self._sharded.statistics(first.space)
            seqs = [self._storage.vector_ref(state).seq for state in (first, second)]
            rows = statistics.rows(seqs)
            numbers = rows.row_numbers(seqs)
            vector = rows.float64_vectors(numbers[:1])[0]

            def score(metric: Metric) -> Score:
                scorer: metrics.Scorer
                if metric == "standardized":
                    moments = Moments(rows, *statistics.standardization)
                    scorer = metrics.Standardized(vector, moments)
                else:
                    scorer = metrics.Cosine(vector) if metric == "cosine" else metrics.Dot(vector)
                value = metrics.exact_scores(scorer, rows, numbers[1:])
                ranks = distribution.percentiles(statistics.pair_scores(metric), value)
                return Score(score=value[0], percentile=ranks[0])

            return comparison(first, second, rows, numbers, score)

    def background(self, ref: Ref, metric: Metric) -> Histogram:
        with self._storage.read():
            statistics = self._sharded.statistics(refs.resolve(self._storage, ref).space)
            enough = metrics.MIN_STATES_FOR_STATISTICS
            if len(self._storage.search_pool.with_lowest_ids(statistics.row.key, enough)) < enough:
                return Histogram(metric=metric, pairs=0, edges=[], counts=[])
            return distribution.histogram(statistics.pair_scores(metric), metric)

    def _uncached(self, query: SearchQuery) -> UncachedSearch:
        return self._sharded
