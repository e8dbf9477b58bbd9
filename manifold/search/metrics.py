"""The three metrics, in float64.

Each row is reduced by its own dot product rather than by one matrix product, whose rounding
depends on a row's place in the matrix. So equal vectors get equal scores, and ties go by id.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from manifold.schemas.errors import InvalidInput
from manifold.schemas.tensors import Array
from manifold.search.rows import Rows, chunks

FEWEST_FOR_STATISTICS = 20


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean and deviation of each dimension over a whole space."""

    mean: Array
    scale: Array
    """1 / deviation, and 0 for a dimension that is constant."""

    @classmethod
    def of(cls, rows: Rows) -> "Moments":
        if rows.size < FEWEST_FOR_STATISTICS:
            raise InvalidInput(
                f"`standardized` needs {FEWEST_FOR_STATISTICS} States in the space to estimate "
                f"deviations, and it has {rows.size}. Use `cosine`, or ingest more."
            )
        live = np.flatnonzero(rows.live)
        mean = np.asarray(sum(part.sum(axis=0) for part in rows.in_float64(live))) / rows.size
        squares = sum(np.square(part - mean).sum(axis=0) for part in rows.in_float64(live))
        deviation = np.sqrt(np.asarray(squares) / rows.size)
        return cls(mean, np.divide(1, deviation, out=np.zeros_like(mean), where=deviation > 0))

    def standardize(self, vectors: Array) -> Array:
        return np.asarray((vectors - self.mean) * self.scale)


class Query(Protocol):
    def scores(self, vectors: Array, norms: Array) -> Array:
        """The exact scores of float64 vectors with these norms."""


class Dot:
    def __init__(self, vector: Array) -> None:
        if np.abs(vector).max() > 1e250:
            raise InvalidInput("The query is so large that its scores overflow. Scale it down.")
        self._vector = vector

    def scores(self, vectors: Array, norms: Array) -> Array:
        return np.asarray(np.vecdot(vectors, self._vector))


class Cosine:
    def __init__(self, vector: Array) -> None:
        if not vector.any():
            raise InvalidInput(
                "The query is all zeros, so its cosine is undefined. Check where it came from."
            )
        self._vector = _near_unit(vector)
        self._norm = np.linalg.norm(self._vector)

    def scores(self, vectors: Array, norms: Array) -> Array:
        return np.asarray((np.vecdot(vectors, self._vector) / (norms * self._norm)).clip(-1, 1))


class Standardized:
    def __init__(self, vector: Array, moments: Moments) -> None:
        standard = _near_unit(vector - moments.mean) * moments.scale
        if not standard.any():
            raise InvalidInput(
                "The query equals the space's mean in every dimension that varies, so its "
                "standardized score is undefined. Use `cosine`."
            )
        self._moments = moments
        self._cosine = Cosine(standard)

    def scores(self, vectors: Array, norms: Array) -> Array:
        standard = self._moments.standardize(vectors)
        lengths = np.sqrt(np.vecdot(standard, standard))
        # A State that sits exactly at the mean has no direction, and scores 0.
        return self._cosine.scores(standard, np.where(lengths > 0, lengths, 1))


def _near_unit(vector: Array) -> Array:
    """Scaled by a power of two, which changes no cosine and keeps squares from overflowing."""
    return np.asarray(np.ldexp(vector, -np.frexp(np.abs(vector).max())[1]))


def exact_scores(query: Query, rows: Rows, numbers: Array) -> Array:
    parts = [
        query.scores(rows.vectors(part).astype(np.float64), rows.norm[part])
        for part in chunks(numbers, rows.width)
    ]
    return np.concatenate(parts) if parts else np.zeros(0)


def best(query: Query, rows: Rows, candidates: Array, k: int) -> tuple[Array, Array]:
    """The top k of these rows and their scores; ties go to the lower id."""
    scores = exact_scores(query, rows, candidates)
    if len(scores) > k:
        contenders = scores >= np.partition(scores, -k)[-k]
        candidates, scores = candidates[contenders], scores[contenders]
    ids = rows.id[candidates].astype(np.uint64)
    order = np.lexsort((ids[:, 1], ids[:, 0], -scores))[:k]
    return candidates[order], scores[order]
