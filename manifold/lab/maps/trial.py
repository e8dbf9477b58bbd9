"""From training and held-out rows to a map's weights and its scores. It knows no store."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manifold.errors import InvalidInput
from manifold.lab.maps import linear, scoring
from manifold.lab.maps.records import Baseline, MapScore
from manifold.schemas.literals import MapMethod
from manifold.schemas.tensors import Array

_SHUFFLES = 5


class Rows(NamedTuple):
    sources: Array
    targets: Array
    groups: Array


@dataclass(frozen=True)
class Weights:
    matrix: Array
    """In float32, as it is kept. So what is scored is what is applied."""
    source_mean: Array
    target_mean: Array

    def predict(self, rows: Array) -> Array:
        centred = rows.astype(np.float64) - self.source_mean
        return np.asarray(centred @ self.matrix + self.target_mean)


@dataclass(frozen=True)
class Trial:
    weights: Weights
    strength: float | None
    score: MapScore
    mean: Baseline
    shuffled: Baseline
    retrieval: Array
    """[3, ranks]: the share found among the k nearest by the map, the mean and the shuffled."""
    errors: Array
    """[3, held-out pairs], squared, in the same order."""


def run(
    training: Rows, held_out: Rows, method: MapMethod, strength: float | None, seed: int
) -> Trial:
    for part, rows in (("training", training), ("held-out", held_out)):
        for side, values in (("sources", rows.sources), ("targets", rows.targets)):
            if (values == values[0]).all():
                raise InvalidInput(f"The {part} {side} are all alike. Use another layer or policy.")
    if method == "ridge" and strength is None:
        strength = linear.best_strength(*training)
    inputs, centre = linear.Inputs(training.sources), training.targets.mean(axis=0)
    asked, wanted = held_out.sources - inputs.mean, held_out.targets - centre

    def solve(targets: Array) -> Array:
        matrix = inputs.procrustes(targets) if strength is None else inputs.ridge(targets, strength)
        with np.errstate(over="ignore"):
            if not np.isfinite(matrix := matrix.astype(np.float32)).all():
                raise InvalidInput("The map overflows float32. Bring the sides to a like scale.")
        return matrix

    matrix, random = solve(training.targets), np.random.default_rng(seed)
    own = scoring.outcome(asked @ matrix, wanted)
    mean = scoring.outcome(np.zeros_like(wanted), wanted)
    refits = (solve(random.permutation(training.targets)) for _ in range(_SHUFFLES))
    shuffled = scoring.averaged([scoring.outcome(asked @ each, wanted) for each in refits])
    return Trial(
        Weights(matrix, inputs.mean, centre),
        strength,
        scoring.score(own, mean),
        scoring.baseline(mean, own, mean, held_out.groups),
        scoring.baseline(shuffled, own, mean, held_out.groups),
        np.array([each.found.mean(axis=0) for each in (own, mean, shuffled)]),
        np.array([each.errors for each in (own, mean, shuffled)]),
    )
