"""Rows in a plane, for the eye alone."""

import warnings

import numpy as np

from manifold.lab.geometry import arrays
from manifold.schemas import extras
from manifold.schemas.errors import InvalidInput
from manifold.schemas.geometry import Projection
from manifold.schemas.tensors import Array

_NEIGHBORS = 15
_FEWEST_FOR_UMAP = 5


def require(method: Projection) -> None:
    extras.require("plot", "A projection", "sklearn", *(["umap"] if method == "umap" else []))


def project(rows: Array, method: Projection, seed: int) -> tuple[Array, tuple[float, float] | None]:
    """[rows, 2], and for PCA each axis's share of the variance."""
    if (rows == rows[0]).all():
        return np.zeros((len(rows), 2)), None
    rows = rows - rows.mean(axis=0)
    scale = np.abs(rows).max()
    rows /= scale
    if method == "umap":
        return _umap(rows, seed), None
    from sklearn.decomposition import KernelPCA

    # With a linear kernel it is exact PCA, and far quicker where rows are few and wide.
    pca = KernelPCA(2, kernel="linear", random_state=seed)
    plane = pca.fit_transform(rows) * scale
    first, second = pca.eigenvalues_ / arrays.squares(rows).sum()
    return plane, (first, second)


def _umap(rows: Array, seed: int) -> Array:
    if len(rows) < _FEWEST_FOR_UMAP:
        raise InvalidInput(f"UMAP needs {_FEWEST_FOR_UMAP} rows. Use PCA.")
    from umap import UMAP

    neighbors = min(_NEIGHBORS, len(rows) - 1)
    umap = UMAP(neighbors, metric="precomputed", random_state=seed, n_jobs=1)
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", UserWarning
        )  # Of an inverse transform, which none asks for.
        return np.asarray(umap.fit_transform(np.sqrt(arrays.squared_distances(rows))), np.float64)
