"""The exact index of one space: its row cache, its sketch and its background distribution."""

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
from manifold.schemas.where import Condition
from manifold.search import distribution, metrics
from manifold.search.distribution import PairScores, StandardizedPairs
from manifold.search.metrics import Moments, Scorer
from manifold.search.rows import RowCache, RowSnapshot
from manifold.search.running_moments import RunningMoments
from manifold.storage import Storage, layout
from manifold.storage.catalog.label_columns import Column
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
    """A snapshot of a space's rows, with the statistics computed from it so far."""

    rows: RowSnapshot
    edits: int
    """The space's count of changes to names, metadata and experiments' marks."""
    ordinary: Array
    """The mask of the live rows that no experiment made. The statistics are of these alone."""
    moments: Moments | None = None
    pairs: dict[Metric, Array] = field(default_factory=dict)
    _ranks: dict[str, tuple[Column, Array]] = field(default_factory=dict)

    def meets(self, condition: Condition, column: Column) -> Array:
        """Return the mask of the rows whose States meet a condition on this column's key."""
        held = self._ranks.get(condition.key)
        if held is None or held[0] is not column:
            held = self._ranks[condition.key] = column, column.ranks_of(self.rows.seq)
        return column.meets(condition, held[1])

    @cached_property
    def sample(self) -> Array:
        """The rows whose pairs make the background distribution."""
        return distribution.sample_of(self.rows, self.ordinary)

    @cached_property
    def all_rows(self) -> Array:
        return np.arange(len(self.rows.live))


class SpaceIndex:
    """Finds the exact top k in one space.

    It is thread-safe: the lock covers updates to the caches, and searches run outside it.
    """

    def __init__(self, storage: Storage, model: ModelRow, space: int) -> None:
        self._storage = storage
        self._model = model
        self._space = space
        self._lock = threading.RLock()
        self._folder = storage.cache_folder(space)
        self._row_cache = RowCache(storage, model, self._folder)
        self._sketch_cache: SketchCache | None = None
        self._query_count = 0
        self._temp_folder: tempfile.TemporaryDirectory[str] | None = None
        self._view: SpaceView | None = None
        self._background: PairScores | None = None
        self._running_moments: RunningMoments | None = None
        self._standardized_pairs: StandardizedPairs | None = None

    def view(self, space: SpaceRow) -> SpaceView:
        """Return the space as the catalog has it now. Call it inside a catalog read."""
        with self._lock:
            rows, view = self._rows(space), self._view
            if view is None or view.rows is not rows or view.edits != space.renames:
                ordinary = np.array(rows.live)
                ordinary[rows.row_numbers(self._storage.search_pool.of_experiments(space.key))] = 0
                if view and view.rows is rows and np.array_equal(ordinary, view.ordinary):
                    view.edits = space.renames  # Its statistics still hold.
                else:
                    view = self._view = SpaceView(rows, space.renames, ordinary)
            return view

    def scorer(self, view: SpaceView, vector: Array, metric: Metric) -> Scorer:
        """Prepare a query vector for a metric."""
        if metric == "standardized":
            return metrics.Standardized(vector, self._moments(view))
        return metrics.Cosine(vector) if metric == "cosine" else metrics.Dot(vector)

    def top_k(
        self, view: SpaceView, scorers: Sequence[Scorer], pool: Array, k: int
    ) -> list[tuple[Array, Array]]:
        """Return each query's best k rows among those that `pool` marks, and their scores."""
        rows = view.rows
        allowed = view.all_rows if pool.all() else np.flatnonzero(pool)
        sketch = self._sketch(rows, len(scorers)) if len(allowed) > 2 * k else None
        if sketch is None:
            return [metrics.top_k(scorer, rows, allowed, k) for scorer in scorers]
        from manifold.search.sketch import pruning

        linear = [scorer.linear(rows) for scorer in scorers]
        found = pruning.candidates(sketch, rows, linear, allowed, k)
        pairs = zip(scorers, found, strict=True)
        return [metrics.top_k(scorer, rows, few, k, pruning.widen) for scorer, few in pairs]

    def close(self) -> None:
        """Stop any refit of the sketch, and wait for its thread."""
        if self._sketch_cache is not None:
            self._sketch_cache.close()

    def percentiles(
        self, view: SpaceView, scores: Array, metric: Metric
    ) -> list[float] | list[None]:
        """Place scores in the space's background distribution."""
        if metric == "standardized" and metric not in view.pairs:
            with self._lock:
                if earlier := self._standardized_pairs:
                    ranks = earlier.percentiles(scores, view.sample, self._moments(view))
                    if ranks is not None:
                        return ranks
        return distribution.percentiles(self.pair_scores(view, metric), scores)

    def pair_scores(self, view: SpaceView, metric: Metric) -> Array:
        """Return the background distribution, as sorted scores."""
        if metric not in view.pairs:
            with self._lock:
                view.pairs[metric] = self._compute_pair_scores(view, metric)
        return view.pairs[metric]

    def _rows(self, space: SpaceRow) -> RowSnapshot:
        try:
            return self._row_cache.current(space)
        except OSError:
            # The store's disk is full or read-only, which must not keep anyone from searching.
            with layout.disk_errors(self._storage.root):
                self._temp_folder = tempfile.TemporaryDirectory(prefix="manifold-cache-")
                self._folder, self._sketch_cache = Path(self._temp_folder.name), None
                self._row_cache = RowCache(self._storage, self._model, self._folder)
                return self._row_cache.current(space)

    def _sketch(self, rows: RowSnapshot, queries: int) -> "Sketch | None":
        """Return a sketch of these rows, or None if none is ready or worth loading."""
        values = rows.size * rows.width
        self._query_count += queries
        is_first = self._query_count == 1
        if values < _VALUES_WORTH_A_SKETCH or (is_first and values < _VALUES_FOR_ONE_QUERY):
            return None
        with self._lock:
            if self._sketch_cache is None:
                from manifold.search.sketch.cache import SketchCache

                self._sketch_cache = SketchCache(self._folder)
            try:
                return self._sketch_cache.sketch(rows, wait=values >= 2 * _VALUES_WORTH_A_SKETCH)
            except OSError:
                return None  # No room for a sketch: slower, and just as exact.

    def _moments(self, view: SpaceView) -> Moments:
        with self._lock:
            running = self._running_moments
            if running is None or running.generation != view.rows.generation:
                running = self._running_moments = RunningMoments(view.rows)
            view.moments = view.moments or running.of(view.rows, view.ordinary)
            return view.moments

    def _compute_pair_scores(self, view: SpaceView, metric: Metric) -> Array:
        rows, sample = view.rows, view.sample
        if metric == "standardized":
            self._standardized_pairs = StandardizedPairs(sample, self._moments(view))
            return self._standardized_pairs.sorted
        if self._background is None or self._background.generation != rows.generation:
            self._background = PairScores(rows)
        return self._background.scores(rows, sample, metric)
