"""Approximate search on LanceDB's own index, for a space whose caches would not fit on the disk.

The index only proposes candidates. Each is checked against the catalog and scored exactly, so a
near State may be missed, but no score is approximate.
"""

import threading

import numpy as np

from manifold.errors import InvalidInput
from manifold.schemas.literals import Metric
from manifold.schemas.search import Hits, SearchQuery
from manifold.schemas.states import Space
from manifold.schemas.tensors import Array
from manifold.search import distribution, metrics, rows
from manifold.search.distribution import PairScores
from manifold.search.rows import RowSnapshot
from manifold.storage import Storage
from manifold.storage.catalog.models import ModelRow
from manifold.storage.catalog.search_pool import PoolFilter, PoolMember


class ApproximateSearch:
    """Searches any of a store's spaces through the Lance vector index. Thread-safe."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        self._pairs_by_space: dict[int, tuple[list[int], Array]] = {}

    def prepare(self, model: str, metric: Metric) -> None:
        """Build or extend the model's index. It may write, so call it outside a catalog read."""
        if metric != "cosine":
            raise InvalidInput(
                f"Approximate search ranks by cosine only. For `{metric}`, search exactly."
            )
        self._storage.ensure_vector_index(self._storage.models.get(model))

    def search(
        self, vectors: Array, space: Space, query: SearchQuery, pool_filter: PoolFilter
    ) -> list[Hits]:
        """Return the best k States for each vector. Call it inside a catalog read."""
        model, members = self._storage.models.get(space.model), self._storage.search_pool
        pool, pairs = members.count(pool_filter), self._pair_scores(model, pool_filter.space)
        results = []
        for vector in vectors:
            scorer = metrics.Cosine(vector)
            # Twice k leaves room for rows that the catalog does not know, or that rank lower.
            candidates = self._storage.approximate_neighbors(
                model, space, scorer.direction, 2 * query.k + 1, pool_filter
            )
            found = read_rows(self._storage, model, members.among(pool_filter, candidates))
            best, scores = metrics.top_k(scorer, found, np.arange(found.size), query.k)
            percentiles = distribution.percentiles(pairs, scores)
            states = self._storage.states.by_seqs(found.seq[best].tolist())
            hits = Hits.of(states, scores.tolist(), percentiles, pool=pool, metric="cosine")
            hits.approximate = True
            results.append(hits)
        return results

    def _pair_scores(self, model: ModelRow, space: int) -> Array:
        seqs = self._storage.search_pool.with_lowest_ids(space, distribution.SAMPLE_SIZE)
        with self._lock:
            if space not in self._pairs_by_space or self._pairs_by_space[space][0] != seqs:
                members = self._storage.search_pool.among(PoolFilter(space), seqs)
                sample = read_rows(self._storage, model, members)
                pairs = PairScores(sample).scores(sample, np.arange(len(seqs)), "cosine")
                self._pairs_by_space[space] = seqs, pairs
            return self._pairs_by_space[space][1]


def read_rows(storage: Storage, model: ModelRow, members: list[PoolMember]) -> RowSnapshot:
    """Read these States' vectors into a snapshot that lives only in memory."""
    vectors = storage.vectors(model, members) if members else np.empty((0, model.width), "f4")
    columns = rows.encode_rows(members, vectors)
    return RowSnapshot("", np.ones(len(members), bool), checks={}, **columns)
