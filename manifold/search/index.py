"""The exact index of one space: its row cache, its sketch and its background distribution.

A query takes the quickest exact way that is ready. That is the compiled kernels on a wholly checked
cache, else the sketch in NumPy, and a scan of whatever rows the sketch does not cover yet.
"""

import shutil
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from manifold.schemas.literals import Metric
from manifold.schemas.tensors import Array
from manifold.schemas.where import Condition
from manifold.search import builder, distribution, metrics
from manifold.search.builder import Builder
from manifold.search.distribution import PairScores, StandardizedPairs
from manifold.search.metrics import Moments, Scorer
from manifold.search.rows import RowCache, RowSnapshot
from manifold.search.running_moments import RunningMoments
from manifold.search.sketch import cold
from manifold.search.sketch.cache import CachedSketch, SketchCache
from manifold.storage import Storage, layout
from manifold.storage.catalog.label_columns import Column
from manifold.storage.catalog.models import ModelRow, SpaceRow
from manifold.storage.storage import Arrival

# Loading the sketch's compiled kernels takes about a second. A small space is quicker without
# them, and so is a middling one for a command that asks a single question.
_VALUES_WORTH_A_SKETCH = 2**21
_VALUES_FOR_ONE_QUERY = 2**25
_VALUES_A_QUERY_ENCODES = 2**23
_NONE = CachedSketch(""), False
_kernels_loaded = threading.Event()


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

    def row_numbers(self, pool: Array) -> Array:
        """Return the rows that a mask marks."""
        if pool is self.ordinary:
            return self._ordinary_rows
        return self.all_rows if pool.all() else np.flatnonzero(pool)

    @cached_property
    def _ordinary_rows(self) -> Array:
        return np.flatnonzero(self.ordinary)


class SpaceIndex:
    """Finds the exact top k in one space.

    It is thread-safe: the lock covers updates to the caches, and searches run outside it.
    """

    def __init__(self, storage: Storage, model: ModelRow, space: int, builder: Builder) -> None:
        self._storage = storage
        self._builder = builder
        self._model = model
        self._space = space
        self._lock = threading.RLock()
        self._folder = storage.cache_folder(space)
        self._row_cache = RowCache(storage, model, self._folder)
        self._sketch_cache = SketchCache(self._folder)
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
        rows, allowed = view.rows, view.row_numbers(pool)
        found: list[tuple[Array, Array]] = []
        while waiting := scorers[len(found) :]:
            cached, is_warm = self._sketch(rows, len(waiting)) if len(allowed) > 2 * k else _NONE
            if is_warm:
                found += _top_k_compiled(cached, rows, waiting, allowed, k)
            else:  # One at a time, since the rest of a batch may find the sketch ready.
                found.append(_top_k_cold(cached, rows, waiting[0], allowed, k))
        return found

    def build(self, arrival: Arrival) -> None:
        """Have the caches brought up to date in the background, for States that have arrived."""
        self._row_cache.offer(arrival.vectors)
        owed = builder.work(arrival.count, self._model.width)
        self._builder.request(self._space, self._build_step, owed)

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
                self._folder = Path(self._temp_folder.name)
                self._sketch_cache = SketchCache(self._folder)
                self._row_cache = RowCache(self._storage, self._model, self._folder)
                return self._row_cache.current(space)

    def _sketch(self, rows: RowSnapshot, queries: int) -> tuple[CachedSketch, bool]:
        """Return what there is of the sketch, and whether the kernels can use it.

        A little work is done here, and more is left to the builder.
        """
        self._query_count += queries
        values, is_first = rows.size * rows.width, self._query_count == 1
        if values < _VALUES_WORTH_A_SKETCH or (is_first and values < _VALUES_FOR_ONE_QUERY):
            return _NONE
        is_warm = _kernels_loaded.is_set()
        try:
            cached = self._sketch_cache.current(rows)
            if is_warm and 0 < _uncovered(cached, rows) <= _VALUES_A_QUERY_ENCODES:
                with self._lock:
                    self._sketch_cache.extend(rows, len(rows.live))
                cached = self._sketch_cache.current(rows)
        except OSError:
            return _NONE  # No room for a sketch: slower, and just as exact.
        all_checks = (*rows.checks.values(), *cached.checks)
        if is_warm and (pending := max(checks.pending for checks in all_checks)):
            is_warm = pending * rows.width <= builder.STEP
            for checks in all_checks if is_warm else ():
                checks.check_rest()
        uncovered = _uncovered(cached, rows)
        is_lacking = uncovered > _VALUES_FOR_ONE_QUERY if is_first else uncovered or not is_warm
        if is_lacking or self._sketch_cache.is_outdated():
            self._builder.request(self._space, self._build_step)
        return cached, is_warm and cached.count > 0

    def _build_step(self, *, is_ending: bool) -> int:
        """Do the most urgent step of work on the caches, as `builder.Step` describes."""
        width = self._model.width
        limit = builder.rows_in(builder.STEP, width)
        with self._storage.read(), self._lock:
            spaces = self._storage.models.space_rows([self._space])
            if not spaces or not (self._query_count or self._has_room(spaces[0])):
                return 0
            rows = self._row_cache.current(spaces[0], limit)
        if not rows.size:
            return 0
        done = self._sketch_cache.extend(rows, limit)
        if not done and self._query_count > 1 and not is_ending:
            done = self._warm_up(rows, limit)
        if not done and self._sketch_cache.is_outdated():
            done = self._sketch_cache.refit(rows, limit)
        return builder.work(done, width)

    def _has_room(self, space: SpaceRow) -> bool:
        """Return whether the disk has room for caches that no query has asked for.

        After a step, the space's table must still be able to grow by a quarter.
        """
        needed = space.size * self._model.width + 8 * builder.STEP
        return shutil.disk_usage(self._storage.root).free > needed

    def _warm_up(self, rows: RowSnapshot, limit: int) -> int:
        """Check up to `limit` rows of the caches, and return how many. Then load the kernels."""
        cached = self._sketch_cache.current(rows)
        all_checks = (*rows.checks.values(), *cached.checks)
        done = min(limit, max(checks.pending for checks in all_checks))
        for checks in all_checks:
            checks.check_rest(limit)
        if not done and cached.sketch and cached.count and not _kernels_loaded.is_set():
            from manifold.search.sketch import pruning

            pruning.warm_up(cached.sketch, rows)
            _kernels_loaded.set()
        return done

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


def _uncovered(cached: CachedSketch, rows: RowSnapshot) -> int:
    """Count the values of the rows that the sketch lacks."""
    return max(0, len(rows.live) - cached.count) * rows.width


def _split(pool: Array, cached: CachedSketch, k: int) -> tuple[Array, Array]:
    """Split a pool into the rows for the sketch to narrow, and those to score in any case."""
    covered = int(pool.searchsorted(cached.count))
    edge = covered if covered > k else 0
    return pool[:edge], pool[edge:]


def _top_k_cold(
    cached: CachedSketch, rows: RowSnapshot, scorer: Scorer, pool: Array, k: int
) -> tuple[Array, Array]:
    covered, rest = _split(pool, cached, k)
    if cached.sketch and len(covered) and not isinstance(scorer, metrics.Standardized):
        few = cold.candidates(cached.sketch, cached.checks, scorer.linear(rows), covered, k)
        pool = np.concatenate([few, rest])
    return metrics.top_k(scorer, rows, pool, k)


def _top_k_compiled(
    cached: CachedSketch, rows: RowSnapshot, scorers: Sequence[Scorer], pool: Array, k: int
) -> list[tuple[Array, Array]]:
    from manifold.search.sketch import pruning

    covered, rest = _split(pool, cached, k)
    found = [covered] * len(scorers)
    if cached.sketch and len(covered):
        linear = [scorer.linear(rows) for scorer in scorers]
        found = pruning.candidates(cached.sketch, rows, linear, covered, k)
    return [
        metrics.top_k(scorer, rows, np.append(few, rest) if len(rest) else few, k, pruning.widen)
        for scorer, few in zip(scorers, found, strict=True)
    ]
