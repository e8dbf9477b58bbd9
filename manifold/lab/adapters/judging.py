"""An adapter beside its controls, with intervals over the groups that are independent."""

from collections.abc import Mapping

import numpy as np

from manifold.errors import InvalidInput
from manifold.lab import statistics
from manifold.lab.adapters.records import Pairs
from manifold.schemas.adapters import AdapterArm, AdapterWeights, ArmMean, HeldOutScores, Interval
from manifold.schemas.tensors import Array

LEVEL = 0.025
"""One-sided, as each end of a 95% interval is."""
_FEWEST_GROUPS = 6  # With five, no test by sign flips can reach LEVEL.


def compare(values: Mapping[AdapterArm, Array], groups: Array) -> list[ArmMean]:
    """Each arm has a value for every row. Means are over rows, and groups are resampled."""
    return [
        ArmMean(
            arm=arm,
            value=float(own.mean()),
            interval=_interval(own, groups),
            adapter_minus_arm=float((values["adapter"] - own).mean()),
            difference_interval=_interval(values["adapter"] - own, groups),
        )
        for arm, own in values.items()
    ]


def held_out(pairs: Pairs, rows: Array, arms: Mapping[AdapterArm, AdapterWeights]) -> HeldOutScores:
    x, wanted = pairs.x[rows], changes(pairs, rows)
    errors: dict[AdapterArm, Array] = {"untouched": (wanted**2).sum(axis=1)}
    errors |= {arm: squared_errors(weights, x, wanted) for arm, weights in arms.items()}
    if not (whole := errors["untouched"].mean()):
        raise InvalidInput(
            "In the held-out pairs the model already gives Y, so there is no change to explain. "
            "Check that the two sides differ."
        )
    error = compare({arm: each / whole for arm, each in errors.items()}, pairs.group[rows])
    labels, groups = np.unique(pairs.group[rows], return_inverse=True)
    return HeldOutScores(
        pairs=len(x),
        groups=len(labels),
        error=error,
        beats=[arm for arm, own in errors.items() if _is_gain(own - errors["adapter"], groups)],
    )


def doubts(found: HeldOutScores) -> list[str]:
    if found.groups < _FEWEST_GROUPS:
        return [
            f"It takes {_FEWEST_GROUPS} held-out groups to show that it beats a control, and it "
            f"has {found.groups}. Collect more, or hold out more."
        ]
    rivals = [each.arm for each in found.error if each.arm not in ("adapter", *found.beats)]
    return [f"On held-out pairs it does not clearly beat: {', '.join(rivals)}."] if rivals else []


def changes(pairs: Pairs, rows: Array) -> Array:
    return np.asarray(pairs.y[rows].astype(np.float64) - pairs.untouched[rows])


def squared_errors(weights: AdapterWeights, x: Array, wanted: Array) -> Array:
    return np.asarray(((wanted - weights.change(x.astype(np.float64))) ** 2).sum(axis=1))


def _is_gain(gains: Array, groups: Array) -> bool:
    """Not by the bootstrap's interval, which is too narrow over a few groups."""
    return bool(statistics.sign_flip_p_values(np.bincount(groups, gains)[:, None])[0] <= LEVEL)


def _interval(values: Array, groups: Array) -> Interval:
    """A group stands in by its pull on the mean, so that a long one weighs as it does there."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    mean = values.mean()
    return statistics.bootstrap_interval(mean + np.bincount(group, values - mean) / sizes.mean())
