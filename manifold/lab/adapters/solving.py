"""Reduced-rank ridge regression in closed form, and the bound on its norm."""

import copy

import numpy as np

from manifold.schemas.adapters import AdapterWeights
from manifold.schemas.tensors import Array

# Rounding to float32 must not take a norm past its bound.
_INSIDE = 1 - 1e-5
_LEAST = 1e-100  # A penalty that rounds to zero would divide by it.


class Solver:
    """Minimises |changes - x M' - c|² + penalty |M|² over all M of a rank, with c free or zero.

    Ridge regression is least squares on a taller matrix, so the best M of a rank is the ridge
    solution, projected onto the leading directions of that taller fit.
    """

    def __init__(self, x: Array, rank: int, bound: float, *, offset: bool) -> None:
        x = x.astype(np.float64)
        self._rank, self._bound, self._has_offset = rank, bound * _INSIDE, offset
        self._longest_offset = self._bound * typical_norm(x)
        self._centre = x.mean(axis=0) if offset else np.zeros(x.shape[1])
        self._u, self._s, self._vt = np.linalg.svd(x - self._centre, full_matrices=False)

    def unbounded(self) -> "Solver":
        free = copy.copy(self)
        free._bound = free._longest_offset = np.inf
        return free

    def solve(self, changes: Array, ridges: list[float]) -> list[AdapterWeights]:
        """The penalty is a ridge times x's mean square singular value, so a ridge has no unit."""
        changes = changes.astype(np.float64)
        mean = changes.mean(axis=0) if self._has_offset else np.zeros(changes.shape[1])
        along = self._u.T @ (changes - mean)
        scale = float(np.mean(self._s**2)) or 1.0
        return [self._weights(along, mean, max(ridge * scale, _LEAST)) for ridge in ridges]

    def _weights(self, along: Array, mean: Array, penalty: float) -> AdapterWeights:
        s = self._s[:, None]
        outputs = _leading(s / np.sqrt(s**2 + penalty) * along, self._rank)
        inputs = (s / (s**2 + penalty) * (along @ outputs)).T @ self._vt
        # Of all matrices within the bound, the nearest has the singular values cut off at it.
        turn, gains, down = np.linalg.svd(inputs, full_matrices=False)
        up = outputs @ turn * np.minimum(gains, self._bound)
        offset = mean - up @ (down @ self._centre)
        if (length := np.linalg.norm(offset)) > self._longest_offset:
            offset *= self._longest_offset / length
        return AdapterWeights(*(part.astype(np.float32) for part in (down, up, offset)))


def constant(changes: Array, width: int) -> AdapterWeights:
    """The mean change, whatever the input."""
    nothing = np.zeros((0, width), np.float32), np.zeros((changes.shape[1], 0), np.float32)
    return AdapterWeights(*nothing, changes.mean(axis=0, dtype=np.float64).astype(np.float32))


def norm(weights: AdapterWeights) -> float:
    """The largest singular value of up @ down, without forming it."""
    left, right = (np.linalg.qr(m.astype(np.float64)).R for m in (weights.up, weights.down.T))
    return float(np.linalg.norm(left @ right.T, 2))


def least_bound(weights: AdapterWeights, x: Array) -> float:
    """That which would cut neither their matrix nor their offset."""
    offset = float(np.linalg.norm(weights.offset.astype(np.float64)))
    return max(norm(weights), offset / (typical_norm(x) or np.inf))


def typical_norm(rows: Array) -> float:
    return float(np.median(np.linalg.norm(rows.astype(np.float64, copy=False), axis=1)))


def _leading(matrix: Array, count: int) -> Array:
    """Its first right singular vectors, as columns, by way of the smaller Gram matrix."""
    if len(matrix) >= matrix.shape[1]:
        return np.linalg.eigh(matrix.T @ matrix)[1][:, -count:]
    return np.linalg.qr(matrix.T @ np.linalg.eigh(matrix @ matrix.T)[1][:, -count:])[0]
