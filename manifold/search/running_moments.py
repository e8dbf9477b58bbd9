"""Keep a space's mean and deviation current, reading only the rows near those that changed."""

from typing import NamedTuple

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search import metrics
from manifold.search.metrics import KnownLengths, Moments
from manifold.search.rows import RowSnapshot

_LEAF_VALUES = 2**17
_LEAVES_WORTH_KEEPING = 128


class _Summary(NamedTuple):
    """Some rows' count, mean, and sum of squared distances from that mean."""

    size: int
    mean: Array
    squares: Array

    @classmethod
    def of(cls, vectors: Array) -> "_Summary":
        mean = vectors.sum(axis=0) / max(len(vectors), 1)
        vectors -= mean
        return cls(len(vectors), mean, np.einsum("ij,ij->j", vectors, vectors))

    def merged(self, other: "_Summary") -> "_Summary":
        """Combine two summaries by Chan's formula, in which a large offset cancels nothing."""
        if not (self.size and other.size):
            return self if self.size else other
        size, gap = self.size + other.size, other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * (self.size * other.size / size)
        return _Summary(size, self.mean + gap * (other.size / size), squares)


class RunningMoments:
    """The moments of one generation of rows. Not thread-safe.

    Summaries are merged in a fixed binary tree over the row numbers, so the result does not depend
    on when it was asked for before. Only the large nodes, and those near the end, are kept.
    """

    def __init__(self, rows: RowSnapshot) -> None:
        self.generation = rows.generation
        self._leaf = max(1, _LEAF_VALUES // rows.width)
        self._members = np.zeros(0, bool)
        self._nodes: dict[tuple[int, int], _Summary] = {}
        self._lengths = KnownLengths()

    def of(self, rows: RowSnapshot, members: Array) -> Moments:
        """Return the moments of the rows that a mask marks. Raises `InvalidInput` if too few."""
        metrics.require_statistics(int(np.count_nonzero(members)))
        shared = min(len(members), len(self._members))
        changed = np.flatnonzero(members[:shared] != self._members[:shared])
        self._members = members
        self._nodes = {
            (start, stop): summary
            for (start, stop), summary in self._nodes.items()
            if stop <= shared
            and self._is_kept(start, stop)
            and changed.searchsorted(start) == changed.searchsorted(stop)
        }
        leaves = -(-len(members) // self._leaf)
        whole = self._summary(rows, 0, self._leaf << (leaves - 1).bit_length())
        scale = metrics.inverse(np.sqrt(whole.squares / whole.size))
        return Moments(rows, whole.mean, scale, self._lengths)

    def _is_kept(self, start: int, stop: int) -> bool:
        size, to_end = stop - start, len(self._members) - stop
        return to_end >= 0 and (size >= _LEAVES_WORTH_KEEPING * self._leaf or to_end < size)

    def _summary(self, rows: RowSnapshot, start: int, stop: int) -> _Summary:
        if (start, stop) in self._nodes:
            return self._nodes[start, stop]
        middle = (start + stop) // 2
        if stop - start == self._leaf:
            numbers = start + np.flatnonzero(self._members[start:stop])
            summary = _Summary.of(rows.float64_vectors(numbers))
        else:
            summary = self._summary(rows, start, middle)
            if middle < len(self._members):
                summary = summary.merged(self._summary(rows, middle, stop))
        if self._is_kept(start, stop):
            self._nodes[start, stop] = summary
        return summary
