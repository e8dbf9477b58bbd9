"""The directions in which a space is sketched, and how far float32 can be off in them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.rows import Rows
from manifold.search.sketch import kernels

UNIT = 2.0**-15
"""What 1 stands for in a direction."""

_PREFIXES = (64, 384)
_SAMPLE_VALUES = 2**24
_SPARE_DIRECTIONS = 32
_ITERATIONS = 2
BLOCK = 384


def prefixes(width: int) -> list[int]:
    """A prefix earns its place only if it is much shorter than the row."""
    return [length for length in _PREFIXES if 4 * length <= width]


def sum_error(terms: int) -> float:
    """A float32 dot product of this length is within this share of |a||b|, in any order.

    The textbook bound is terms * 2^-24. The margin covers casting both sides to float32.
    """
    return 1.05 * (terms + 8) * 2.0**-24


def split(rows: Rows, numbers: Array, axis: Array) -> tuple[Array, Array]:
    """These rows' unit vectors, as their lengths along `axis` and their parts across it."""
    along, across = np.empty(len(numbers)), np.empty((len(numbers), rows.width), np.float32)
    kernels.split(rows.halves, rows.norm, numbers, axis, along, across)
    return along, across


@dataclass(frozen=True, eq=False)
class Basis:
    axis: Array
    """The mean direction, in float64. Residuals share a large offset, and this takes it out."""
    directions: Array
    """The ones that matter most first. In int16, since every query has to read them all."""
    skew: Array
    """One number: how far that rounding has left them from orthonormal."""
    damping: Array
    """Shrinks outlier dimensions, which would otherwise use up the whole range of an int8."""
    prefix_damping: Array
    """The same for the leading directions."""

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
        exact = _principal(across, max(prefixes(rows.width), default=1), rng)
        directions = np.rint(exact / UNIT).clip(-32767, 32767).astype(np.int16)
        rounded = directions * UNIT
        skew = np.array([np.linalg.norm(rounded @ rounded.T - np.eye(len(rounded)), ord=2)])
        return cls(axis, directions, skew, _damping(across), _damping(across @ exact.T))

    def drift(self, length: int) -> float:
        """How far a computed prefix can be from an exactly orthonormal one, over the norm."""
        rounding = length**0.5 * sum_error(BLOCK + len(self.axis) // BLOCK + 1)
        return float(rounding + self.skew[0] + 1e-6)

    def project(self, across: Array) -> Array:
        """Summed block by block, which bounds the rounding ten times tighter than one long sum."""
        total = np.zeros((len(across), len(self.directions)), np.float32)
        for start in range(0, across.shape[1], BLOCK):
            block = slice(start, start + BLOCK)
            total += across[:, block] @ self.directions[:, block].astype(np.float32).T
        return np.asarray(total * np.float32(UNIT))


def _damping(sample: Array) -> Array:
    """The query is scaled up by as much, so the square root gives the smallest product."""
    spread = np.sqrt(np.einsum("ij,ij->j", sample, sample) / len(sample)) + 1e-12
    return np.asarray(np.sqrt(np.median(spread) / spread).clip(1e-3, 1), np.float32)


def _principal(sample: Array, count: int, rng: np.random.Generator) -> Array:
    """The leading principal directions, by randomised subspace iteration."""
    mixing = rng.standard_normal((len(sample), count + _SPARE_DIRECTIONS), np.float32)
    for _ in range(_ITERATIONS):
        mixing = np.linalg.qr(sample @ (sample.T @ mixing))[0]
    span = sample.T @ mixing
    # A sample of few rows spans too little, and Householder QR completes it with any directions.
    span = np.pad(span, ((0, 0), (0, count + _SPARE_DIRECTIONS - span.shape[1])))
    orthonormal = np.linalg.qr(span.astype(np.float64))[0]
    inside = (sample @ orthonormal.astype(np.float32)).astype(np.float64)
    rotation = np.linalg.eigh(inside.T @ inside)[1][:, ::-1][:, :count]
    return np.ascontiguousarray((orthonormal @ rotation).T, np.float32)
