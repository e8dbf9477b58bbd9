"""The first two principal components, with numpy alone."""

import numpy as np

from manifold.schemas.tensors import Array

_BLOCK, _STEPS = 4, 80
_ROUNDING = 1e-12
"""An axis with less than this share of the variance has none."""


def first_two(vectors: Array) -> tuple[Array, Array]:
    """[rows, 2], and each axis's share of the variance. An axis's largest weight is positive."""
    rows = vectors.astype(np.float64)
    rows -= rows.mean(axis=0)
    plane, shares = np.zeros((len(rows), 2)), np.zeros(2)
    if not (scale := max(rows.max(), -rows.min())):
        return plane, shares
    rows /= scale
    products = rows @ rows.T
    total = products.trace()
    for axis, direction in enumerate(_leading_eigenvectors(products).T @ rows):
        if direction @ direction > _ROUNDING * total:
            direction *= np.sign(direction[np.abs(direction).argmax()]) / np.linalg.norm(direction)
            along = rows @ direction
            plane[:, axis], shares[axis] = along * scale, min(1, along @ along / total)
    return plane, shares


def _leading_eigenvectors(products: Array) -> Array:
    """Two, as columns. Block Lanczos finds them in a fraction of the time that all would take."""
    size = len(products)
    if size <= 2 * _BLOCK * _STEPS:
        return np.asarray(np.linalg.eigh(products).eigenvectors[:, :-3:-1])
    basis = np.empty((size, _BLOCK * _STEPS), order="F")
    block = np.random.default_rng(0).standard_normal((size, _BLOCK))
    for done in range(0, basis.shape[1], _BLOCK):
        known = basis[:, :done]
        for _ in range(2):  # Once leaves rounding errors, which grow.
            block = np.linalg.qr(block - known @ (known.T @ block)).Q
        basis[:, done : done + _BLOCK] = block
        block = products @ block
    basis = np.linalg.qr(basis).Q  # With few distinct rows, the blocks ran out of new directions.
    return np.asarray(basis @ np.linalg.eigh(basis.T @ products @ basis).eigenvectors[:, :-3:-1])
