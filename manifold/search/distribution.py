"""The background distribution of a space: scores between sampled pairs of its States.

Percentiles place a hit's score in this distribution. The sample is the space's lowest ids. Ids are
hashes, so it is a fair sample, every process agrees on it, and it seldom changes.
"""

import math

import numpy as np

from manifold.schemas.literals import Metric
from manifold.schemas.responses import Histogram
from manifold.schemas.tensors import Array
from manifold.search.metrics import MIN_STATES_FOR_STATISTICS, Moments
from manifold.search.rows import RowSnapshot

SAMPLE_SIZE = 1000
_BINS = 60


def percentiles(sorted_pairs: Array, scores: Array) -> list[float] | list[None]:
    """Return each score's percentile among the pair scores, or None if there are too few pairs."""
    if len(sorted_pairs) < math.comb(MIN_STATES_FOR_STATISTICS, 2):
        return [None] * len(scores)
    below = np.searchsorted(sorted_pairs, scores, side="left")
    not_above = np.searchsorted(sorted_pairs, scores, side="right")
    ranks: list[float] = (50 * (below + not_above) / len(sorted_pairs)).round(4).tolist()
    return ranks


def histogram(sorted_pairs: Array, metric: Metric) -> Histogram:
    """Bin the pair scores."""
    low, high = sorted_pairs[[0, -1]]
    # Scores that differ only by rounding leave no room for bins.
    margin = 0.0 if high - low > 1e-9 * abs(high) else 1e-3 * abs(high) or 1e-3
    bins = min(_BINS, math.isqrt(len(sorted_pairs)))
    counts, edges = np.histogram(sorted_pairs, bins, (low - margin, high + margin))
    return Histogram(
        metric=metric, pairs=len(sorted_pairs), edges=edges.tolist(), counts=counts.tolist()
    )


class PairScores:
    """The sample's pair scores, updated as the sample changes. Not thread-safe.

    An instance serves one generation of rows. It keeps unit vectors less their centre. Those
    differences stay precise in float32 even where every cosine is 0.99999, and a new member of the
    sample costs one product, not a thousand.
    """

    def __init__(self, rows: RowSnapshot) -> None:
        self.generation = rows.generation
        self._centre: Array | None = None
        self._members = np.zeros(0, np.int64)
        self._offsets = np.zeros((SAMPLE_SIZE, rows.width), np.float32)
        self._products = np.zeros((SAMPLE_SIZE, SAMPLE_SIZE), np.float32)
        self._sorted: dict[Metric, Array] = {}

    def scores(self, rows: RowSnapshot, sample: Array, metric: Metric) -> Array:
        """Return the sorted cosines or dot products of all pairs of the rows in `sample`."""
        self._resample(rows, sample)
        if metric not in self._sorted:
            count = len(self._members)
            scores = _cosines(self._products[:count, :count])
            if metric == "dot":
                scores *= np.outer(rows.norm[self._members], rows.norm[self._members])
            self._sorted[metric] = _sorted_upper_triangle(scores)
        return self._sorted[metric]

    def _resample(self, rows: RowSnapshot, sample: Array) -> None:
        """Put the sample's new rows into the slots of those that left, and update the products."""
        stays = np.isin(self._members, sample, assume_unique=True)
        if len(sample) < len(self._members):
            self._members, stays = self._members[:0], stays[:0]
        joining = np.setdiff1d(sample, self._members, assume_unique=True)
        if not len(joining):
            return
        count = len(sample)
        slots = np.concatenate([np.flatnonzero(~stays), np.arange(len(stays), count)])
        self._members = np.resize(self._members, count)
        self._members[slots] = joining
        units = rows.vectors(joining) / rows.norm[joining, None]
        if self._centre is None or not stays.any():
            self._centre = units.mean(axis=0)
        self._offsets[slots] = units - self._centre
        products = self._offsets[slots] @ self._offsets[:count].T
        self._products[slots, :count] = products
        self._products[:count, slots] = products.T
        self._sorted = {}


def standardized_pair_scores(rows: RowSnapshot, sample: Array, moments: Moments) -> Array:
    """Return the sorted standardized scores of all pairs of the rows in `sample`."""
    standard = moments.standardize(rows.vectors(sample))
    lengths = np.linalg.norm(standard, axis=1, keepdims=True)
    units = (standard / np.where(lengths > 0, lengths, 1)).astype(np.float32)
    return _sorted_upper_triangle((units @ units.T).astype(np.float64))


def _cosines(products: Array) -> Array:
    """Turn products of centred unit vectors into cosines.

    For unit vectors, cosine = 1 - |a - b|^2 / 2, and a - b does not depend on the centre.
    """
    halves = products.diagonal().astype(np.float64) / 2
    return np.asarray(products + (1 - halves[:, None] - halves))


def _sorted_upper_triangle(scores: Array) -> Array:
    return np.sort(scores[~np.tri(len(scores), dtype=bool)])
