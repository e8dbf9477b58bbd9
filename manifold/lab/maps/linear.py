"""Ridge and Procrustes in closed form. Rows are pairs, and everything is float64."""

import numpy as np

from manifold.schemas.tensors import Array

STRENGTHS = 10.0 ** np.arange(-8, 4.5, 0.5)
_FOLDS = 5
_NEGLIGIBLE = 1e-13
"""Of the largest eigenvalue. Below it lies rounding."""


class Inputs:
    """Centred sources on their principal axes, which serve every target and every strength."""

    def __init__(self, rows: Array) -> None:
        self.mean: Array = rows.mean(axis=0)
        centred = rows - self.mean
        is_tall = len(rows) > rows.shape[1]  # The smaller Gram matrix has the same spectrum.
        energies, vectors = np.linalg.eigh(centred.T @ centred if is_tall else centred @ centred.T)
        kept = energies > _NEGLIGIBLE * energies[-1]
        self._energies, vectors = energies[kept], vectors[:, kept]
        self._axes = vectors if is_tall else centred.T @ vectors / np.sqrt(self._energies)
        self._coordinates = centred @ self._axes

    def ridge(self, targets: Array, strength: float) -> Array:
        """[source width, target width], for centred rows."""
        return np.asarray(self._axes * self._gains(strength) @ self._against(targets))

    def procrustes(self, targets: Array) -> Array:
        """A rotation, or its part that fits the narrower side, times the least-squares scale."""
        left, singular, right = np.linalg.svd(self._against(targets), full_matrices=False)
        kept = singular > _NEGLIGIBLE * singular.max(initial=0)
        left, right = left[:, kept], right[kept]
        spread = self._energies @ (left * left).sum(axis=1)
        return np.asarray(self._axes @ left @ right * (singular.sum() / (spread or 1)))

    def ridge_errors(self, targets: Array, new_rows: Array, new_targets: Array) -> Array:
        """The squared error on new pairs, for each of STRENGTHS."""
        fitted, new = self._against(targets), (new_rows - self.mean) @ self._axes
        wanted = new_targets - targets.mean(axis=0)
        return np.array([((new * self._gains(s) @ fitted - wanted) ** 2).sum() for s in STRENGTHS])

    def _against(self, targets: Array) -> Array:
        return np.asarray(self._coordinates.T @ (targets - targets.mean(axis=0)))

    def _gains(self, strength: float) -> Array:
        """The penalty is relative, so that one strength means the same at any scale and size."""
        return np.asarray(1 / (self._energies + strength * self._energies.sum() / len(self.mean)))


def best_strength(sources: Array, targets: Array, groups: Array) -> float:
    """By cross-validation that keeps each group whole."""
    errors = np.zeros(len(STRENGTHS))
    for fold in range(_FOLDS):
        out = groups % _FOLDS == fold
        errors += Inputs(sources[~out]).ridge_errors(targets[~out], sources[out], targets[out])
    return float(STRENGTHS[errors.argmin()])
