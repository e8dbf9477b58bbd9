"""All that a process keeps in order to search one space."""

import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from manifold.schemas.literals import Metric
from manifold.schemas.tensors import Array
from manifold.search import distribution, metrics
from manifold.search.distribution import PairScores
from manifold.search.metrics import Moments, Scorer
from manifold.search.rows import RowCache, RowSnapshot
from manifold.storage import Storage, layout
from manifold.storage.catalog.models import ModelRow, SpaceRow

if TYPE_CHECKING:
    from manifold.search.sketch.cache import SketchCache
    from manifold.search.sketch.encoding import Sketch

# Loading the sketch's compiled kernels takes about a second. A small space is quicker without
# them, and so is a middling one for a command that asks a single question.
_VALUES_WORTH_A_SKETCH = 2**21
_VALUES_FOR_ONE_QUERY = 2**25


@dataclass(eq=False)
class SpaceView:
    """A space at one moment, with what has been worked out about it so far."""

    rows: RowSnapshot
    moments: Moments | None = None
    pairs: dict[Metric, Array] = field(default_factory=dict)

    @cached_property
    def every_row(self) -> Array:
        return np.arange(len(self.rows.live))


class SpaceIndex:
    """Thread-safe: the lock covers catching up, and searches run outside it."""

    def __init__(self, storage: Storage, model: ModelRow, space: int) -> None:
        self._storage = storage
        self._model = model
        self._space = space
        self._lock = threading.RLock()
        self._folder = storage.cache_folder(space)
        self._cache = RowCache(storage, model, self._folder)
        self._keeper: SketchCache | None = None
        self._asked = 0
        self._spare_folder: tempfile.TemporaryDirectory[str] | None = None
        self._view: SpaceView | None = None
        self._background: PairScores | None = None

    def view(self, space: SpaceRow) -> SpaceView:
        with self._lock:
            rows, view = self._rows(space), self._view
            if view is None or view.rows is not rows:
                view = self._view = SpaceView(rows)
            return view

    def query(self, view: SpaceView, vector: Array, metric: Metric) -> Scorer:
        if metric == "standardized":
            return metrics.Standardized(vector, self._moments(view))
        return metrics.Cosine(vector) if metric == "cosine" else metrics.Dot(vector)

    def top(
        self, view: SpaceView, queries: Sequence[Scorer], pool: Array, k: int
    ) -> list[tuple[Array, Array]]:
        """For each query, the best k rows among those that `pool` marks, and their scores."""
        rows = view.rows
        allowed = view.every_row if pool.all() else np.flatnonzero(pool)
        sketch = self._sketch(rows, len(queries)) if len(allowed) > 2 * k else None
        if sketch is None:
            return [metrics.best(query, rows, allowed, k) for query in queries]
        from manifold.search.sketch import pruning

        found = pruning.candidates(sketch, [query.linear(rows) for query in queries], allowed, k)
        pairs = zip(queries, found, strict=True)
        return [metrics.best(query, rows, few, k, pruning.widen) for query, few in pairs]

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.close()

    def percentiles(
        self, view: SpaceView, scores: Array, metric: Metric
    ) -> list[float] | list[None]:
        return distribution.percentiles(self.pairs(view, metric), scores)

    def pairs(self, view: SpaceView, metric: Metric) -> Array:
        """The background's scores, sorted."""
        if metric not in view.pairs:
            with self._lock:
                view.pairs[metric] = self._pair_scores(view, metric)
        return view.pairs[metric]

    def _rows(self, space: SpaceRow) -> RowSnapshot:
        try:
            return self._cache.current(space)
        except OSError:
            # The store's disk is full or read-only, which must not keep anyone from searching.
            with layout.disk_errors(self._storage.root):
                self._spare_folder = tempfile.TemporaryDirectory(prefix="manifold-cache-")
                self._folder, self._keeper = Path(self._spare_folder.name), None
                self._cache = RowCache(self._storage, self._model, self._folder)
                return self._cache.current(space)

    def _sketch(self, rows: RowSnapshot, queries: int) -> "Sketch | None":
        values, self._asked = rows.size * rows.width, self._asked + queries
        if values < _VALUES_WORTH_A_SKETCH or (self._asked == 1 and values < _VALUES_FOR_ONE_QUERY):
            return None
        with self._lock:
            if self._keeper is None:
                from manifold.search.sketch.cache import SketchCache

                self._keeper = SketchCache(self._folder)
            try:
                return self._keeper.sketch(rows, wait=values >= 2 * _VALUES_WORTH_A_SKETCH)
            except OSError:
                return None  # No room for a sketch: slower, and just as exact.

    def _moments(self, view: SpaceView) -> Moments:
        with self._lock:
            view.moments = view.moments or Moments.of(view.rows)
            return view.moments

    def _pair_scores(self, view: SpaceView, metric: Metric) -> Array:
        rows = view.rows
        seqs = self._storage.members.with_lowest_ids(self._space, distribution.SAMPLE_SIZE)
        sample = rows.numbers(seqs)
        if metric == "standardized":
            return distribution.standardized_pair_scores(rows, sample, self._moments(view))
        if self._background is None or self._background.generation != rows.generation:
            self._background = PairScores(rows)
        return self._background.pair_scores(rows, sample, metric)
