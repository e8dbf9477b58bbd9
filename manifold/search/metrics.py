"""The three metrics (cosine, standardized and dot), and exact top-k scoring in float64.

Each row is reduced by its own dot product rather than by one matrix product, whose rounding depends
on a row's place in the matrix. So equal vectors get equal scores, and ties go by id.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from manifold.errors import InvalidInput
from manifold.schemas.tensors import Array
from manifold.search.rows import RowSnapshot, chunks

Widen = Callable[[RowSnapshot, Array], Array]
"""Reads the float64 vectors of some rows. The sketch brings a compiled one."""

MIN_STATES_FOR_STATISTICS = 20


@dataclass(frozen=True, eq=False)
class LinearScore:
    """A score in the form `gain * <unit row, direction> - shift * offset`, for the sketch.

    It need only rank as the score does, so a positive factor that all rows share is left out.
    `gain` and `offset` have a value for each row, and `shift_error` bounds the rounding of `shift`.
    """

    direction: Array
    gain: Array | None = None
    offset: Array | None = None
    shift: float = 0
    shift_error: float = 0
    tolerance: float = 0
    """Two rows rank as their forms do only where those differ by this share of the greater."""


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean and standard deviation of each dimension over a space."""

    rows: RowSnapshot
    mean: Array
    scale: Array
    """1 / deviation, and 0 for a dimension that is constant."""

    @classmethod
    def of(cls, rows: RowSnapshot, members: Array) -> "Moments":
        """Compute the moments of the rows with these numbers. Raises `InvalidInput` if too few."""
        if len(members) < MIN_STATES_FOR_STATISTICS:
            raise InvalidInput(
                f"`standardized` needs {MIN_STATES_FOR_STATISTICS} States in the space to estimate "
                f"deviations, and it has {len(members)}. Use `cosine`, or ingest more."
            )
        mean, squares = np.zeros(rows.width), np.zeros(rows.width)
        for part in rows.float64_chunks(members):
            mean += part.sum(axis=0)
        mean /= len(members)
        for part in rows.float64_chunks(members):
            part -= mean
            squares += np.einsum("ij,ij->j", part, part)
        deviation = np.sqrt(squares / len(members))
        return cls(rows, mean, _inverse(deviation))

    def standardize(self, vectors: Array) -> Array:
        standard = vectors - self.mean
        standard *= self.scale
        return np.asarray(standard)

    @cached_property
    def gain_and_offset(self) -> tuple[Array, Array]:
        """The per-row factors of a standardized query's `LinearScore`."""
        parts = map(self.standardize, self.rows.float64_chunks(np.arange(len(self.rows.live))))
        offset = _inverse(np.sqrt(np.concatenate([np.vecdot(part, part) for part in parts])))
        return self.rows.norm * offset, offset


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
        if not vector.any():
            raise InvalidInput(
                "The query is all zeros, so its cosine is undefined. Check where it came from."
            )
        self._vector = _rescaled(vector)
        self._norm = np.sqrt(self._vector @ self._vector)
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
        return LinearScore(
            direction, *self._moments.gain_and_offset, float(mean @ direction), error
        )


def _inverse(values: Array) -> Array:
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
