"""Test whether a difference of means is real, by cross-validation against shuffled sides.

In thousands of dimensions, any two samples are told apart by their own difference of means. So the
direction is scored only on inputs that it was not made from.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from manifold.derive.leakage_groups import LeakageGroups
from manifold.schemas.recipes import FOLDS, Separation
from manifold.schemas.states import State
from manifold.schemas.tensors import Array

_MIN_UNITS, _MAX_UNITS = 3, 500
"""On each side."""
_SHUFFLES = 999


class HoldOutUnits(NamedTuple):
    """Each side's States by leakage group. A unit is averaged, and held out whole."""

    plus: dict[str, list[State]]
    minus: dict[str, list[State]]
    kind: Literal["conversation", "sample", "State"]

    @property
    def members(self) -> list[list[State]]:
        """The States of each unit, in the order in which `measure` takes their means."""
        return [*self.plus.values(), *self.minus.values()]


def choose_units(
    leakage: LeakageGroups, plus: Sequence[State], minus: Sequence[State]
) -> tuple[HoldOutUnits | None, list[str]]:
    """Choose what to hold out: conversations if there are enough, or else samples or States.

    Returns the units, or None if there are too few for a test, and any warnings.
    """
    if min(len(plus), len(minus)) < _MIN_UNITS:
        return None, [f"With under {_MIN_UNITS} States on a side, the direction cannot be tested."]
    if leakage.has_conversations:
        groups = leakage.groups(by_conversation=True)
        units = HoldOutUnits(_by_group(plus, groups), _by_group(minus, groups), "conversation")
        if min(len(units.plus), len(units.minus)) >= _MIN_UNITS:
            return units, []

    groups = leakage.groups(by_conversation=False)
    are_linked = len(set(groups.values())) < len(groups)
    units = HoldOutUnits(
        _by_group(plus, groups), _by_group(minus, groups), "sample" if are_linked else "State"
    )
    if min(len(units.plus), len(units.minus)) < _MIN_UNITS:
        return None, [
            f"A side has under {_MIN_UNITS} independent States, so the direction cannot be "
            "tested. The rest share a sample, a request, their values or an input with those."
        ]
    if leakage.has_conversations:
        return units, [
            f"A side has too few conversations to hold any out, so single {units.kind}s are. The "
            "direction may tell these conversations apart, and no others."
        ]
    return units, []


def measure(units: HoldOutUnits, means: Array) -> tuple[Separation, list[str]]:
    """Cross-validate on `means`, a row for each unit. Returns the result, and any warnings."""
    is_plus = np.arange(len(means)) < len(units.plus)
    folds = _assign_folds(list(units.plus), list(units.minus))
    accuracy, auc, p_value = cross_validate(means, is_plus, folds)
    separation = Separation(
        accuracy=accuracy,
        auc=auc,
        p_value=p_value,
        held_out=(len(units.plus), len(units.minus)),
        unit=units.kind,
    )
    finding = separation.finding
    return separation, [] if finding.answer == "shown" else [finding.sentence]


def cross_validate(vectors: Array, is_plus: Array, folds: Array) -> tuple[float, float, float]:
    """Return the balanced accuracy, the AUC, and the AUC's p-value among shuffled labels.

    It works on the Gram matrix, so that the shuffles cost the same at any width.
    """
    vectors = vectors / (np.abs(vectors).max() or 1)
    vectors -= vectors.mean(axis=0)
    gram, random = vectors @ vectors.T, np.random.default_rng(0)
    labels = np.repeat(is_plus[:, None], 1 + _SHUFFLES, axis=1)  # Column 0 keeps the true ones.
    for fold in np.unique(folds):  # Shuffled within folds, so that each keeps its balance.
        labels[folds == fold, 1:] = random.permuted(labels[folds == fold, 1:], axis=0)
    scores = np.empty(labels.shape)
    for fold in np.unique(folds):
        is_seen = (folds != fold)[:, None]
        # The weights that give each side's mean over the other folds.
        a, b = ((side & is_seen) / (side & is_seen).sum(axis=0) for side in (labels, ~labels))
        along = gram @ (a - b)
        midpoint = (along * (a + b)).sum(axis=0) / 2
        scores[folds == fold] = (along - midpoint)[folds == fold]
    aucs = np.array([_auc(s[p], s[~p]) for s, p in zip(scores.T, labels.T, strict=True)])
    correct = (1 + np.sign(scores[:, 0]) * np.where(is_plus, 1, -1)) / 2
    accuracy = (correct[is_plus].mean() + correct[~is_plus].mean()) / 2
    return float(accuracy), float(aucs[0]), float((aucs >= aucs[0]).mean())


def _auc(plus: Array, minus: Array) -> float:
    minus = np.sort(minus)
    below = np.searchsorted(minus, plus, "left") + np.searchsorted(minus, plus, "right")
    return float(below.sum() / (2 * len(plus) * len(minus)))


def _by_group(states: Sequence[State], groups: dict[str, str]) -> dict[str, list[State]]:
    """Collect States by group, and keep the first _MAX_UNITS groups in order of id."""
    members = defaultdict(list)
    for state in states:
        members[groups[state.id]].append(state)
    return {group: members[group] for group in sorted(members)[:_MAX_UNITS]}


def _assign_folds(plus: list[str], minus: list[str]) -> Array:
    """Deal each side's groups over the folds. A group that is on both sides stays in one fold."""
    count, shared = min(FOLDS, len(plus), len(minus)), sorted(set(plus) & set(minus))
    fold_of: dict[str, int] = {}
    for side in (plus, minus):
        dealt = [*shared, *(group for group in side if group not in shared)]
        fold_of |= {group: number % count for number, group in enumerate(dealt)}
    return np.array([fold_of[group] for group in (*plus, *minus)])
