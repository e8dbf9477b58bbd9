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
    extras.require("plot", "Trajectories", "umap" if method == "umap" else "sklearn")


def project(rows: Array, method: Projection, seed: int) -> tuple[Array, tuple[float, float] | None]:
    """[rows, 2], and for PCA each axis's share of the variance."""
    if (rows == rows[0]).all():
        return np.zeros((len(rows), 2)), None
    rows = rows - rows.mean(axis=0)
    scale = np.abs(rows).max()
    rows /= scale
    if method == "umap":
        return _umap(rows, seed), None
    from sklearn.decomposition import PCA

    axes = min(2, rows.shape[1])
    pca = PCA(axes, svd_solver="arpack" if min(rows.shape) > 50 else "full", random_state=seed)
    plane = np.pad(pca.fit_transform(rows) * scale, ((0, 0), (0, 2 - axes)))
    first, second, *_ = [*pca.explained_variance_ratio_.tolist(), 0.0]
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
