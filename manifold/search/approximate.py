"""Search on LanceDB's own index, for a space whose caches would not fit on the disk.

The index only nominates. Each nominee is checked against the catalog and scored exactly, so what
is approximate is which States are found, never their scores.
"""

import threading

import numpy as np

from manifold.errors import InvalidInput
from manifold.schemas.literals import Metric
from manifold.schemas.search import Hits
from manifold.schemas.states import Space
from manifold.schemas.tensors import Array
from manifold.search import distribution, metrics, rows
from manifold.search.distribution import PairScores
from manifold.search.rows import RowSnapshot
from manifold.storage import Storage
from manifold.storage.catalog.models import ModelRow
from manifold.storage.catalog.search_pool import PoolFilter, PoolMember


class ApproximateSearch:
    """`hits` runs inside a read of the catalog, and `prepare` before it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        self._backgrounds: dict[int, tuple[list[int], Array]] = {}

    def prepare(self, model: str, metric: Metric) -> None:
        if metric != "cosine":
            raise InvalidInput(
                f"Approximate search ranks by cosine only. For `{metric}`, search exactly."
            )
        self._storage.ensure_vector_index(self._storage.models.get(model))

    def hits(self, vectors: Array, space: Space, k: int, scope: PoolFilter) -> list[Hits]:
        model, members = self._storage.models.get(space.model), self._storage.members
        pool, pairs = members.count(scope), self._pair_scores(model, scope.space)
        results = []
        for vector in vectors:
            query = metrics.Cosine(vector)
            # Twice k leaves room for rows that the catalog does not know, or that rank lower.
            nominees = self._storage.approximate_neighbors(
                model, space, query.direction, 2 * k + 1, scope
            )
            found = self._rows(model, members.among(scope, nominees))
            best, scores = metrics.best(query, found, np.arange(found.size), k)
            places = distribution.percentiles(pairs, scores)
            states = self._storage.states.by_seqs(found.seq[best].tolist())
            hits = Hits.of(states, scores.tolist(), places, pool=pool, metric="cosine")
            hits.approximate = True
            results.append(hits)
        return results

    def _rows(self, model: ModelRow, members: list[PoolMember]) -> RowSnapshot:
        vectors = (
            self._storage.vectors(model, members) if members else np.empty((0, model.width), "f4")
        )
        return RowSnapshot("", np.ones(len(members), bool), **rows.encode_rows(members, vectors))

    def _pair_scores(self, model: ModelRow, space: int) -> Array:
        seqs = self._storage.members.with_lowest_ids(space, distribution.SAMPLE_SIZE)
        with self._lock:
            if space not in self._backgrounds or self._backgrounds[space][0] != seqs:
                sample = self._rows(model, self._storage.members.among(PoolFilter(space), seqs))
                pairs = PairScores(sample).pair_scores(sample, np.arange(len(seqs)), "cosine")
                self._backgrounds[space] = seqs, pairs
            return self._backgrounds[space][1]
