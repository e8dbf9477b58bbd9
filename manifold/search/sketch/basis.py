"""The directions in which a space is sketched, and how far float32 can be off in them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.rows import Rows
from manifold.search.sketch import kernels

_PREFIXES = (64, 256)
_SAMPLE_VALUES = 2**24
_SPARE_DIRECTIONS = 32


def prefixes(width: int) -> list[int]:
    """A prefix earns its place only if it is much shorter than the row."""
    return [length for length in _PREFIXES if 4 * length <= width]


def sum_error(terms: int) -> float:
    """A float32 dot product of this length is within this share of |a||b|, in any order.

    The textbook bound is terms * 2^-24. The margin covers casting both sides to float32.
    """
    return 1.05 * (terms + 8) * 2.0**-24


def projection_error(length: int, width: int) -> float:
    """How far a computed prefix can be from an exact orthonormal one, as a share of the norm."""
    return float(np.sqrt(length)) * sum_error(width) + 1e-5


def split(rows: Rows, numbers: Array, axis: Array) -> tuple[Array, Array]:
    """These rows' unit vectors, as their lengths along `axis` and their parts across it."""
    along, across = np.empty(len(numbers)), np.empty((len(numbers), rows.width), np.float32)
    kernels.split(rows.vectors(numbers), rows.norm[numbers], axis, along, across)
    return along, across


@dataclass(frozen=True, eq=False)
class Basis:
    axis: Array
    """The mean direction, in float64. Residuals share a large offset, and this takes it out."""
    directions: Array
    """Orthonormal rows, the ones that matter most first."""
    damping: Array
    """Shrinks outlier dimensions, which would otherwise use up the whole range of an int8."""

    @classmethod
    def fit(cls, rows: Rows) -> Self:
        rng, live = np.random.default_rng(0), np.flatnonzero(rows.live)
        count = min(len(live), max(512, _SAMPLE_VALUES // rows.width))
        sample = np.sort(rng.choice(live, count, replace=False))
        axis = np.ones(rows.width) * 1e-12
        for vectors in rows.in_float64(sample):
            axis += (1 / np.linalg.norm(vectors, axis=1)) @ vectors
        axis /= np.linalg.norm(axis)
        _, across = split(rows, sample, axis)
        across /= max(float(np.abs(across).max()), 1e-30)
        spread = np.sqrt(np.square(across).mean(axis=0)) + 1e-12
        damping = np.sqrt(np.median(spread) / spread).clip(1e-3, 1).astype(np.float32)
        return cls(axis, _principal(across, max(prefixes(rows.width), default=0), rng), damping)


def _principal(sample: Array, count: int, rng: np.random.Generator) -> Array:
    """The leading principal directions, by randomised subspace iteration."""
    if not count:
        return np.zeros((0, sample.shape[1]), np.float32)
    mixing = rng.standard_normal((len(sample), count + _SPARE_DIRECTIONS), np.float32)
    span = sample.T @ np.linalg.qr(sample @ (sample.T @ mixing))[0]
    # A sample of few rows spans too little, and Householder QR completes it with any directions.
    span = np.pad(span, ((0, 0), (0, mixing.shape[1] - span.shape[1])))
    orthonormal = np.linalg.qr(span.astype(np.float64))[0]
    inside = (sample @ orthonormal.astype(np.float32)).astype(np.float64)
    rotation = np.linalg.eigh(inside.T @ inside)[1][:, ::-1][:, :count]
    return np.ascontiguousarray((orthonormal @ rotation).T, np.float32)
