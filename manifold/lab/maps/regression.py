"""Solve for a map in closed form, and score it against its baselines on held-out pairs.

Everything here works on float64 arrays with a row for each pair, and knows no store.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manifold.errors import InvalidInput
from manifold.lab import statistics
from manifold.lab.maps.records import Baseline, MapScore
from manifold.schemas.literals import MapMethod
from manifold.schemas.tensors import Array

SIGNIFICANCE = 0.05
MIN_GROUPS = 5
"""With four, no sign-flip test can reach SIGNIFICANCE."""
MIN_PAIRS = 20
STRENGTHS = 10.0 ** np.arange(-8, 4.5, 0.5)
"""The ridge penalties that cross-validation chooses from."""

_FOLDS = 5
_SHUFFLES = 5
_NEGLIGIBLE = 1e-13
"""As a share of the largest eigenvalue. Anything smaller is rounding."""
_TIE_TOLERANCE = 1e-9
_CHUNK_VALUES = 2**22


class PairedRows(NamedTuple):
    sources: Array
    targets: Array
    groups: Array


@dataclass(frozen=True)
class MapWeights:
    matrix: Array
    """Rounded to float32, as it is stored, so that what is scored is what is applied."""
    source_mean: Array
    target_mean: Array

    def predict(self, rows: Array) -> Array:
        centred = rows.astype(np.float64) - self.source_mean
        return np.asarray(centred @ self.matrix + self.target_mean)


@dataclass(frozen=True)
class ScoredFit:
    """A map's weights, and how it and its two baselines did on the held-out pairs."""

    weights: MapWeights
    strength: float | None
    score: MapScore
    mean: Baseline
    shuffled: Baseline
    retrieval: Array
    """[3, ranks]: the share found among the k nearest, by the map, `mean` and `shuffled`."""
    errors: Array
    """[3, held-out pairs]: the squared errors, in the same order."""


def fit_and_score(
    training: PairedRows, held_out: PairedRows, method: MapMethod, strength: float | None, seed: int
) -> ScoredFit:
    """Fit a map and its baselines on `training`, and score all three on `held_out`."""
    for part, rows in (("training", training), ("held-out", held_out)):
        for side, values in (("sources", rows.sources), ("targets", rows.targets)):
            if (values == values[0]).all():
                raise InvalidInput(f"The {part} {side} are all alike. Use another layer or policy.")
    if method == "ridge" and strength is None:
        strength = best_strength(*training)
    solver, target_mean = LinearSolver(training.sources), training.targets.mean(axis=0)
    inputs, expected = held_out.sources - solver.mean, held_out.targets - target_mean

    def solve(targets: Array) -> Array:
        matrix = solver.procrustes(targets) if strength is None else solver.ridge(targets, strength)
        with np.errstate(over="ignore"):
            if not np.isfinite(matrix := matrix.astype(np.float32)).all():
                raise InvalidInput("The map overflows float32. Bring the sides to a like scale.")
        return matrix

    matrix, random = solve(training.targets), np.random.default_rng(seed)
    fitted = score_pairs(inputs @ matrix, expected)
    mean = score_pairs(np.zeros_like(expected), expected)
    refits = (solve(random.permutation(training.targets)) for _ in range(_SHUFFLES))
    shuffled = _average([score_pairs(inputs @ refit, expected) for refit in refits])
    return ScoredFit(
        weights=MapWeights(matrix, solver.mean, target_mean),
        strength=strength,
        score=_summarize(fitted, mean),
        mean=_compare(mean, fitted, mean, held_out.groups),
        shuffled=_compare(shuffled, fitted, mean, held_out.groups),
        retrieval=np.array([each.retrieved.mean(axis=0) for each in (fitted, mean, shuffled)]),
        errors=np.array([each.errors for each in (fitted, mean, shuffled)]),
    )


class LinearSolver:
    """Decomposes the centred sources once, to solve for any targets at any strength.

    Its solutions are [source width, target width], and apply to centred rows.
    """

    def __init__(self, sources: Array) -> None:
        self.mean: Array = sources.mean(axis=0)
        centred = sources - self.mean
        is_tall = len(sources) > sources.shape[1]  # The smaller Gram matrix has the same spectrum.
        values, vectors = np.linalg.eigh(centred.T @ centred if is_tall else centred @ centred.T)
        kept = values > _NEGLIGIBLE * values[-1]
        self._eigenvalues, vectors = values[kept], vectors[:, kept]
        self._axes = vectors if is_tall else centred.T @ vectors / np.sqrt(self._eigenvalues)
        self._coordinates = centred @ self._axes

    def ridge(self, targets: Array, strength: float) -> Array:
        return np.asarray(self._axes * self._gains(strength) @ self._cross_product(targets))

    def procrustes(self, targets: Array) -> Array:
        """Return the best rotation, cut to the narrower side, times its least-squares scale."""
        left, singular, right = np.linalg.svd(self._cross_product(targets), full_matrices=False)
        kept = singular > _NEGLIGIBLE * singular.max(initial=0)
        left, right = left[:, kept], right[kept]
        spread = self._eigenvalues @ (left * left).sum(axis=1)
        return np.asarray(self._axes @ left @ right * (singular.sum() / (spread or 1)))

    def ridge_errors(self, targets: Array, new_sources: Array, new_targets: Array) -> Array:
        """Return the squared error on new pairs, for each of STRENGTHS."""
        cross, new = self._cross_product(targets), (new_sources - self.mean) @ self._axes
        expected = new_targets - targets.mean(axis=0)
        return np.array([((new * self._gains(s) @ cross - expected) ** 2).sum() for s in STRENGTHS])

    def _cross_product(self, targets: Array) -> Array:
        return np.asarray(self._coordinates.T @ (targets - targets.mean(axis=0)))

    def _gains(self, strength: float) -> Array:
        # The penalty is relative, so that one strength means the same at any scale and size.
        penalty = strength * self._eigenvalues.sum() / len(self.mean)
        return np.asarray(1 / (self._eigenvalues + penalty))


def best_strength(sources: Array, targets: Array, groups: Array) -> float:
    """Choose ridge's strength by a cross-validation that keeps each group whole."""
    errors = np.zeros(len(STRENGTHS))
    for fold in range(_FOLDS):
        out = groups % _FOLDS == fold
        solver = LinearSolver(sources[~out])
        errors += solver.ridge_errors(targets[~out], sources[out], targets[out])
    return float(STRENGTHS[errors.argmin()])


@dataclass(frozen=True)
class PredictionScores:
    """How one predictor did on each held-out pair."""

    errors: Array
    retrieved: Array
    """[pairs, ranks]: whether its own target is among the k nearest. A tie shares the credit."""

    @property
    def hits(self) -> Array:
        return self.retrieved[:, 0]


def retrieval_ranks(count: int) -> Array:
    """Return the values of k at which retrieval is recorded, from 1 to `count`."""
    return np.unique(np.geomspace(1, count, 40).round())


def score_pairs(predicted: Array, targets: Array) -> PredictionScores:
    """Score predictions by squared error, and by the rank of their own target's cosine.

    The training targets' mean must have been subtracted from both.
    """
    queries, pool, count = _unit_rows(predicted), _unit_rows(targets), len(targets)
    ahead, tied = np.empty((2, count, 1))
    step = max(1, _CHUNK_VALUES // count)
    for start in range(0, count, step):
        chunk = slice(start, start + step)
        cosines = queries[chunk] @ pool.T
        lead = cosines - cosines[:, chunk].diagonal()[:, None]
        ahead[chunk, 0] = (lead > _TIE_TOLERANCE).sum(axis=1)
        tied[chunk, 0] = (abs(lead) <= _TIE_TOLERANCE).sum(axis=1)
    retrieved = ((retrieval_ranks(count) - ahead) / tied).clip(0, 1)
    return PredictionScores(((predicted - targets) ** 2).sum(axis=1), retrieved)


def _average(scores: Sequence[PredictionScores]) -> PredictionScores:
    errors = np.mean([each.errors for each in scores], axis=0)
    return PredictionScores(errors, np.mean([each.retrieved for each in scores], axis=0))


def _summarize(scores: PredictionScores, mean: PredictionScores) -> MapScore:
    return MapScore(r2=1 - scores.errors.sum() / mean.errors.sum(), top1=scores.hits.mean())


def _compare(
    baseline: PredictionScores, fitted: PredictionScores, mean: PredictionScores, groups: Array
) -> Baseline:
    """Test that the map beats a baseline, over groups: a group's pairs are lucky together."""

    def p_value(gains: Array) -> float:
        return float(statistics.sign_flip_p_values(np.bincount(groups, gains)[:, None])[0])

    return Baseline(
        **dict(_summarize(baseline, mean)),
        r2_p=p_value(baseline.errors - fitted.errors),
        top1_p=p_value(fitted.hits - baseline.hits),
    )


def _unit_rows(rows: Array) -> Array:
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(norms > 0, norms, 1))
