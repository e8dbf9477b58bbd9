"""The background distribution of a space: scores between sampled pairs of its States.

Percentiles place a hit's score in this distribution. The sample is the space's lowest ids. Ids are
hashes, so it is a fair sample, every process agrees on it, and it seldom changes.
"""

import math

import numpy as np

from manifold.schemas.literals import Metric
from manifold.schemas.responses import Histogram
from manifold.schemas.tensors import Array
from manifold.search.metrics import MIN_STATES_FOR_STATISTICS, Lengths, Moments, inverse
from manifold.search.rows import RowSnapshot, chunks

SAMPLE_SIZE = 1000
_BINS = 60
_FLOAT32_ERROR = 1e-6


def sample_of(rows: RowSnapshot, members: Array) -> Array:
    """Return the sample of the rows that a mask marks, in order of id."""
    numbers = np.flatnonzero(members)
    if len(numbers) > SAMPLE_SIZE:
        leading = rows.id[:, 0][members].astype(np.uint64)
        numbers = numbers[leading <= np.partition(leading, SAMPLE_SIZE)[SAMPLE_SIZE]]
    ids = rows.id[numbers].astype(np.uint64)
    return np.asarray(numbers[np.lexsort((ids[:, 1], ids[:, 0]))[:SAMPLE_SIZE]])


def percentiles(sorted_pairs: Array, scores: Array) -> list[float] | list[None]:
    """Return each score's percentile among the pair scores, or None if there are too few pairs."""
    if len(sorted_pairs) < math.comb(MIN_STATES_FOR_STATISTICS, 2):
        return [None] * len(scores)
    return _as_percentiles(_twice_ranks(sorted_pairs, scores), len(sorted_pairs))


def _twice_ranks(sorted_pairs: Array, scores: Array) -> Array:
    """Count two for each pair below a score, and one for each that equals it."""
    return np.asarray(
        sorted_pairs.searchsorted(scores) + sorted_pairs.searchsorted(scores, "right")
    )


def _as_percentiles(twice_ranks: Array, pairs: int) -> list[float]:
    ranks: list[float] = (50 * twice_ranks / pairs).round(4).tolist()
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
        self._centre = self._centre if stays.any() else None
        for part in chunks(slots, rows.width):
            units = rows.vectors(self._members[part]) / rows.norm[self._members[part], None]
            self._centre = units.mean(axis=0) if self._centre is None else self._centre
            self._offsets[part] = units - self._centre
        held = self._offsets[:count]
        # NumPy multiplies a matrix by its own transpose in half the time.
        products = (held[slots] if stays.any() else held) @ held.T
        self._products[slots, :count] = products
        self._products[:count, slots] = products.T
        self._sorted = {}


class StandardizedPairs:
    """The sample's standardized pair scores, which stay of use as the moments move.

    Not thread-safe.
    """

    def __init__(self, sample: Array, moments: Moments) -> None:
        units, lengths = _standard_units(moments, sample)
        narrow = units.astype(np.float32)
        self._generation, self._sample = moments.rows.generation, sample
        self._lengths = Lengths(moments.mean, moments.scale, lengths)
        self._scores = narrow @ narrow.T
        self.sorted = _sorted_upper_triangle(self._scores).astype(np.float64)
        self._scores[np.tri(len(sample), dtype=bool)] = np.nan
        self._rescored = 0

    def percentiles(self, scores: Array, sample: Array, moments: Moments) -> list[float] | None:
        """Return percentiles under these moments, or None if it is quicker to start afresh.

        Only the pairs that may have crossed one of the scores are scored again.
        """
        is_same = moments.rows.generation == self._generation
        drift = self._lengths.drift(moments)
        if not (is_same and np.array_equal(sample, self._sample)) or drift >= 1:
            return None
        ranks = _twice_ranks(self.sorted, scores)
        if drift and len(scores):
            # Each row has turned by at most asin(drift), and a cosine moves less than its angle.
            near = self._near(np.sort(scores), 2 * math.asin(drift) + _FLOAT32_ERROR)
            self._rescored += len(near)
            if self._rescored > 2 * len(sample):
                return None
            ranks -= _twice_ranks(np.sort(self._scores.flat[near]), scores)
            for part in chunks(near, 2 * moments.rows.width):
                a, b = (_standard_units(moments, sample[i])[0] for i in divmod(part, len(sample)))
                ranks += _twice_ranks(np.sort(np.vecdot(a, b)), scores)
        return _as_percentiles(ranks, len(self.sorted))

    def _near(self, ascending: Array, margin: float) -> Array:
        """Return the places in the matrix of the pairs that are within a margin of any score."""
        low, high = float(ascending[0] - 2 * margin), float(ascending[-1] + 2 * margin)
        places = np.flatnonzero((self._scores >= low) & (self._scores <= high))
        values = self._scores.flat[places].astype(np.float64)
        first, last = (ascending.searchsorted(values + edge) for edge in (-margin, margin))
        return np.asarray(places[first < last])


def _standard_units(moments: Moments, numbers: Array) -> tuple[Array, Array]:
    """Return these rows standardized and scaled to length 1, and their lengths before that."""
    standard = moments.standardize(moments.rows.vectors(numbers))
    lengths = np.sqrt(np.vecdot(standard, standard))
    standard *= inverse(lengths)[:, None]
    return standard, lengths


def _cosines(products: Array) -> Array:
    """Turn products of centred unit vectors into cosines.

    For unit vectors, cosine = 1 - |a - b|^2 / 2, and a - b does not depend on the centre.
    """
    halves = products.diagonal().astype(np.float64) / 2
    return np.asarray(products + (1 - halves[:, None] - halves))


def _sorted_upper_triangle(scores: Array) -> Array:
    return np.sort(scores[~np.tri(len(scores), dtype=bool)])
