"""A map's held-out scores beside its baselines, and the test of whether it beats them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from manifold.lab import statistics
from manifold.lab.maps.records import Baseline, MapScore
from manifold.schemas.tensors import Array

LEVEL = 0.05
FEWEST_GROUPS = 5
"""With four, no test by sign flips can reach LEVEL."""
FEWEST_PAIRS = 20
_TIE = 1e-9
_VALUES_AT_A_TIME = 2**22


@dataclass(frozen=True)
class Outcome:
    """How one predictor did on each held-out pair."""

    errors: Array
    found: Array
    """[pairs, ranks]: whether its own target is among the k nearest. A tie shares the credit."""

    @property
    def hits(self) -> Array:
        return self.found[:, 0]


def ranks_for(count: int) -> Array:
    """The values of k at which retrieval is kept: from 1 to the pool's size."""
    return np.unique(np.geomspace(1, count, 40).round())


def outcome(predicted: Array, targets: Array) -> Outcome:
    """Both come less the training targets' mean. Nearness is their cosine."""
    queries, pool, count = _unit(predicted), _unit(targets), len(targets)
    ahead, tied = np.empty((2, count, 1))
    step = max(1, _VALUES_AT_A_TIME // count)
    for start in range(0, count, step):
        part = slice(start, start + step)
        cosines = queries[part] @ pool.T
        lead = cosines - cosines[:, part].diagonal()[:, None]
        ahead[part, 0], tied[part, 0] = (lead > _TIE).sum(axis=1), (abs(lead) <= _TIE).sum(axis=1)
    found = ((ranks_for(count) - ahead) / tied).clip(0, 1)
    return Outcome(((predicted - targets) ** 2).sum(axis=1), found)


def averaged(outcomes: Sequence[Outcome]) -> Outcome:
    errors = np.mean([each.errors for each in outcomes], axis=0)
    return Outcome(errors, np.mean([each.found for each in outcomes], axis=0))


def score(own: Outcome, mean: Outcome) -> MapScore:
    return MapScore(r2=1 - own.errors.sum() / mean.errors.sum(), top1=own.hits.mean())


def baseline(other: Outcome, own: Outcome, mean: Outcome, groups: Array) -> Baseline:
    """Groups are tested, and not pairs: a conversation's pairs are lucky or unlucky together."""

    def p_value(gains: Array) -> float:
        return float(statistics.sign_flip_p_values(np.bincount(groups, gains)[:, None])[0])

    return Baseline(
        **dict(score(other, mean)),
        r2_p=p_value(other.errors - own.errors),
        top1_p=p_value(own.hits - other.hits),
    )


def why_not(mean: Baseline, shuffled: Baseline) -> str | None:
    """All four tests must pass, so they need no correction for being four."""
    failed = [
        f"{name} on {measure} (p = {p:.2g})"
        for name, each in (("the mean", mean), ("shuffled pairs", shuffled))
        for measure, p in (("R²", each.r2_p), ("top-1", each.top1_p))
        if p > LEVEL
    ]
    return f"It does not beat {', nor '.join(failed)}." if failed else None


def _unit(rows: Array) -> Array:
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(norms > 0, norms, 1))
