"""Whether a difference of means is real: cross-validation, against shuffled sides.

In thousands of dimensions, any two samples are told apart by their own difference of means.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np

from manifold.derive.leakage_groups import LeakageGroups
from manifold.derive.means import Means
from manifold.schemas.recipes import Separation
from manifold.schemas.states import State
from manifold.schemas.tensors import Array

_FOLDS = 5
_FEWEST = 3
_MOST = 500
_SHUFFLES = 999
_LEVEL = 0.05

Units = dict[str, list[State]]


def measure(
    means: Means, kinship: LeakageGroups, plus: Sequence[State], minus: Sequence[State]
) -> tuple[Separation | None, list[str]]:
    """With its warnings."""
    sides = [means.counting(plus), means.counting(minus)]
    if min(map(len, sides)) < _FEWEST:
        return None, [f"With under {_FEWEST} States on a side, the direction cannot be tested."]
    units, warnings = _units(sides, kinship.groups(by_conversation=True)), []
    unit: Literal["conversation", "sample", "State"] = "conversation"
    if not kinship.has_conversations or min(map(len, units)) < _FEWEST:
        groups = kinship.groups(by_conversation=False)
        units = _units(sides, groups)
        unit = "sample" if len(set(groups.values())) < len(groups) else "State"
        if min(map(len, units)) < _FEWEST:
            return None, [
                f"A side has under {_FEWEST} independent States, so the direction cannot be "
                "tested. The rest share a sample, a request, their values or an input with those."
            ]
        if kinship.has_conversations:
            warnings.append(
                f"A side has too few conversations to hold any out, so single {unit}s are. The "
                "direction may tell these conversations apart, and no others."
            )
    keys = [sorted(side)[:_MOST] for side in units]
    vectors = np.stack([means.over(units[side][key]) for side in (0, 1) for key in keys[side]])
    is_plus = np.arange(len(vectors)) < len(keys[0])
    accuracy, auc, p_value = cross_validate(vectors, is_plus, _folds(*keys))
    if p_value > _LEVEL:
        warnings.append(
            f"Held out, the direction does not tell the sides apart (p = {p_value:.2f}). It may be "
            "noise, or there may be too few inputs to show it."
        )
    found = Separation(
        accuracy=accuracy,
        auc=auc,
        p_value=p_value,
        held_out=(len(keys[0]), len(keys[1])),
        unit=unit,
    )
    return found, warnings


def cross_validate(vectors: Array, is_plus: Array, folds: Array) -> tuple[float, float, float]:
    """(balanced accuracy, AUC, its p-value). Everything is in terms of the Gram matrix."""
    vectors = vectors / (np.abs(vectors).max() or 1)
    vectors -= vectors.mean(axis=0)
    gram, random = vectors @ vectors.T, np.random.default_rng(0)
    labels = np.repeat(is_plus[:, None], 1 + _SHUFFLES, axis=1)
    for fold in np.unique(folds):  # Shuffled within folds, so that each keeps its balance.
        labels[folds == fold, 1:] = random.permuted(labels[folds == fold, 1:], axis=0)
    scores = np.empty(labels.shape)
    for fold in np.unique(folds):
        is_seen = (folds != fold)[:, None]
        a, b = ((side & is_seen) / (side & is_seen).sum(axis=0) for side in (labels, ~labels))
        along = gram @ (a - b)
        scores[folds == fold] = (along - (along * (a + b)).sum(axis=0) / 2)[folds == fold]
    aucs = np.array([_auc(s[p], s[~p]) for s, p in zip(scores.T, labels.T, strict=True)])
    right = (1 + np.sign(scores[:, 0]) * np.where(is_plus, 1, -1)) / 2
    accuracy = (right[is_plus].mean() + right[~is_plus].mean()) / 2
    return float(accuracy), float(aucs[0]), float((aucs >= aucs[0]).mean())


def _auc(plus: Array, minus: Array) -> float:
    minus = np.sort(minus)
    below = np.searchsorted(minus, plus, "left") + np.searchsorted(minus, plus, "right")
    return float(below.sum() / (2 * len(plus) * len(minus)))


def _units(sides: Sequence[Sequence[State]], groups: dict[str, str]) -> list[Units]:
    units: list[Units] = [defaultdict(list) for _ in sides]
    for of_side, side in zip(units, sides, strict=True):
        for state in side:
            of_side[groups[state.id]].append(state)
    return units


def _folds(plus: list[str], minus: list[str]) -> Array:
    """Each side is dealt over the folds, and a unit on both sides stays in one."""
    count, shared = min(_FOLDS, len(plus), len(minus)), sorted(set(plus) & set(minus))
    fold_of: dict[str, int] = {}
    for side in (plus, minus):
        dealt = [*shared, *(key for key in side if key not in shared)]
        fold_of |= {key: number % count for number, key in enumerate(dealt)}
    return np.array([fold_of[key] for key in (*plus, *minus)])
