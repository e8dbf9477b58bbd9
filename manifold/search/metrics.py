"""The three metrics (cosine, standardized and dot), and exact top-k scoring in float64.

Each row is reduced by its own dot product rather than by one matrix product, whose rounding depends
on a row's place in the matrix. So equal vectors get equal scores, and ties go by id.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from manifold.errors import InvalidInput
from manifold.schemas.tensors import Array
from manifold.search.rows import RowSnapshot, chunks

Widen = Callable[[RowSnapshot, Array], Array]
"""Reads the float64 vectors of some rows. The sketch brings a compiled one."""

MIN_STATES_FOR_STATISTICS = 20
_MOST_DRIFT = 0.005


@dataclass(frozen=True, eq=False)
class LinearScore:
    """A score in the form `gain * <unit row, direction> - shift * offset`, for the sketch.

    It need only rank as the score does, so a positive factor that all rows share is left out.
    `gain` and `offset` have a value for each row, and `shift_error` bounds the rounding of `shift`.
    """

    direction: Array
    gain: Array | None = None
    offset: Array | None = None
    shift: float = 0.0
    shift_error: float = 0.0
    tolerance: float = 0.0
    """Two rows rank as their forms do only where those differ by this share of the greater."""


def require_statistics(count: int) -> None:
    """Raise `InvalidInput` if this many States are too few to standardize by."""
    if count < MIN_STATES_FOR_STATISTICS:
        raise InvalidInput(
            f"`standardized` needs {MIN_STATES_FOR_STATISTICS} States in the space to estimate "
            f"deviations, and it has {count}. Use `cosine`, or ingest more."
        )


class Lengths(NamedTuple):
    """The lengths of some rows, once standardized by a mean and scale that may since have moved."""

    mean: Array
    scale: Array
    values: Array

    def extended(self, rows: RowSnapshot) -> "Lengths":
        """Add the lengths of the rows that follow these."""
        standardize = Moments(rows, self.mean, self.scale).standardize
        parts = map(standardize, rows.float64_chunks(np.arange(len(self.values), len(rows.live))))
        new = (np.sqrt(np.vecdot(part, part)) for part in parts)
        return self._replace(values=np.concatenate([self.values, *new]))

    def drift(self, now: "Moments") -> float:
        """Bound how far each standardized row has moved, as a share of its length.

        A factor that all rows share is left out, since it changes neither ranks nor angles.
        """
        if np.array_equal(self.scale, now.scale) and np.array_equal(self.mean, now.mean):
            return 0.0
        varies, shortest = self.scale > 0, self.values.min()
        if not shortest or not np.array_equal(varies, now.scale > 0):
            return math.inf
        stretch = now.scale[varies] / self.scale[varies]
        shift = np.linalg.norm((now.mean - self.mean) * now.scale) / shortest
        return float((np.ptp(stretch) + 2 * shift) / (stretch.max() + stretch.min()) + 1e-11)


@dataclass(eq=False)
class KnownLengths:
    """Hands every row's length on from one `Moments` of a generation of rows to the next."""

    latest: Lengths | None = None


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean and standard deviation of each dimension over a space."""

    rows: RowSnapshot
    mean: Array
    scale: Array
    """1 / deviation, and 0 for a dimension that is constant."""
    known: KnownLengths = field(default_factory=KnownLengths)

    def standardize(self, vectors: Array) -> Array:
        standard = vectors - self.mean
        standard *= self.scale
        return np.asarray(standard)

    @cached_property
    def factors(self) -> tuple[Array, Array, float]:
        """The gain, offset and tolerance of a standardized query's `LinearScore`.

        One new State changes every row's length, but so little that the old ones serve to prune.
        """
        lengths = self.known.latest and self.known.latest.extended(self.rows)
        drift = lengths.drift(self) if lengths else math.inf
        if lengths is None or drift > _MOST_DRIFT:
            lengths, drift = Lengths(self.mean, self.scale, np.zeros(0)).extended(self.rows), 0
        self.known.latest = lengths
        offset = inverse(lengths.values[: len(self.rows.live)])
        return self.rows.norm * offset, offset, 2 * drift / (1 - drift)


class Scorer(Protocol):
    """One query vector under one metric."""

    def scores(self, vectors: Array, norms: Array) -> Array:
        """Return the exact scores of float64 vectors that have these norms."""

    def linear(self, rows: RowSnapshot) -> LinearScore:
        """Return the score in the form that the sketch can bound."""


class Dot:
    """Scores by the dot product."""

    def __init__(self, vector: Array) -> None:
        if not 1e-200 < (np.abs(vector).max() or 1) < 1e250:
            raise InvalidInput(
                "The query's scores would overflow or vanish in float64. Rescale it."
            )
        self._vector = vector

    def scores(self, vectors: Array, norms: Array) -> Array:
        return np.asarray(np.vecdot(vectors, self._vector))

    def linear(self, rows: RowSnapshot) -> LinearScore:
        return LinearScore(_unit(self._vector), gain=rows.norm)


class Cosine:
    """Scores by the cosine."""

    def __init__(self, vector: Array) -> None:
        vector = np.ascontiguousarray(vector)  # BLAS sums a strided one in another order.
        squares = float(np.vdot(vector, vector))
        if not 1e-100 < squares < 1e100:
            vector = _rescaled(vector)
            squares = float(np.vdot(vector, vector))
        if not squares:
            raise InvalidInput(
                "The query is all zeros, so its cosine is undefined. Check where it came from."
            )
        self._vector, self._norm = vector, math.sqrt(squares)
        self.direction = self._vector / self._norm

    def scores(self, vectors: Array, norms: Array) -> Array:
        cosines = np.vecdot(vectors, self._vector) / (norms * self._norm)
        return np.asarray(np.minimum(np.maximum(cosines, -1), 1))

    def linear(self, rows: RowSnapshot) -> LinearScore:
        return LinearScore(self.direction)


class Standardized:
    """Scores by the cosine after z-scoring each dimension over the space."""

    def __init__(self, vector: Array, moments: Moments) -> None:
        self._standard = _rescaled(vector - moments.mean) * moments.scale
        if not self._standard.any():
            raise InvalidInput(
                "The query equals the space's mean in every dimension that varies, so its "
                "standardized score is undefined. Use `cosine`."
            )
        self._moments = moments
        self._cosine = Cosine(self._standard)

    def scores(self, vectors: Array, norms: Array) -> Array:
        standard = self._moments.standardize(vectors)
        lengths = np.sqrt(np.vecdot(standard, standard))
        # A State that sits exactly at the mean has no direction, and scores 0.
        return self._cosine.scores(standard, np.where(lengths > 0, lengths, 1))

    def linear(self, rows: RowSnapshot) -> LinearScore:
        """Use <z(x), z(q)> = <x, w> - <mean, w>, where w is z(q) scaled once more."""
        mean, direction = self._moments.mean, _unit(self._standard * self._moments.scale)
        error = 16 * (len(mean) + 8) * 2.0**-53 * float(np.linalg.norm(mean))
        gain, offset, tolerance = self._moments.factors
        return LinearScore(direction, gain, offset, float(mean @ direction), error, tolerance)


def inverse(values: Array) -> Array:
    """Return 1 / values, and 0 where a value is 0."""
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=values > 0))


def _unit(vector: Array) -> Array:
    scaled = _rescaled(vector)
    return np.asarray(scaled / (np.linalg.norm(scaled) or 1))


def _rescaled(vector: Array) -> Array:
    """Scale by a power of two, which changes no cosine and keeps squares from overflowing."""
    power = -math.frexp(np.abs(vector).max())[1]
    return np.asarray(vector * 2.0**power if abs(power) < 1000 else np.ldexp(vector, power))


def exact_scores(
    scorer: Scorer, rows: RowSnapshot, numbers: Array, widen: Widen = RowSnapshot.float64_vectors
) -> Array:
    """Score the rows with these numbers in float64."""
    parts = [
        scorer.scores(widen(rows, part), rows.norm[part]) for part in chunks(numbers, rows.width)
    ]
    return parts[0] if len(parts) == 1 else np.concatenate([[], *parts])


def top_k(
    scorer: Scorer,
    rows: RowSnapshot,
    candidates: Array,
    k: int,
    widen: Widen = RowSnapshot.float64_vectors,
) -> tuple[Array, Array]:
    """Return the best k of the candidate rows, and their scores. Ties go to the lower id."""
    scores = exact_scores(scorer, rows, candidates, widen)
    if len(scores) > 8 * k:
        contenders = scores >= np.partition(scores, -k)[-k]
        candidates, scores = candidates[contenders], scores[contenders]
    ids = rows.id[candidates].astype(np.uint64)
    order = np.lexsort((ids[:, 1], ids[:, 0], -scores))[:k]
    return candidates[order], scores[order]
