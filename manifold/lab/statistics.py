"""Paired intervals and permutation tests. They are seeded, so a report repeats."""

import itertools

import numpy as np

from manifold.schemas.tensors import Array

_DRAWS = 9_999
_VALUES_AT_A_TIME = 2**22


def bootstrap_interval(differences: Array, level: float = 0.05) -> tuple[float, float] | None:
    """A percentile bootstrap of the mean. None below five values, where it is far too narrow."""
    if (count := len(differences)) < 5:
        return None
    random = np.random.default_rng(0)
    means = [
        differences[random.integers(count, size=(draws, count))].mean(axis=1)
        for draws in _in_parts(count)
    ]
    low, high = np.quantile(np.concatenate(means), [level / 2, 1 - level / 2])
    return float(low), float(high)


def sign_flip_p_values(differences: Array) -> Array:
    """That each column's mean is above zero, corrected for all of them. [items, tests], NaN-holed.

    An item's signs are flipped together, and each test is held against the largest statistic of
    any (Westfall and Young's single step). So tests that agree cost no more than one.
    """
    filled = np.nan_to_num(differences, nan=0.0)
    scale = np.sqrt((filled * filled).sum(axis=0))
    # Under sign flips, this ranks as Student's t does, and it is defined without any variance.
    unit = filled / np.where(scale > 0, scale, 1)
    observed, items = unit.sum(axis=0), len(unit)
    if 2**items <= _DRAWS:
        largest = (np.array(list(itertools.product((1, -1), repeat=items))) @ unit).max(axis=1)
    else:
        random = np.random.default_rng(0)
        flips = (random.choice((1.0, -1.0), (n, items)) for n in _in_parts(max(unit.shape)))
        largest = np.concatenate([[np.inf], *((signs @ unit).max(axis=1) for signs in flips)])
    return np.array([(largest >= each - 1e-9).mean() for each in observed])


def kl_divergence(logits: Array, reference: Array) -> Array:
    """KL(logits ‖ reference) for each row, in nats."""
    own, other = log_softmax(logits), log_softmax(reference)
    with np.errstate(invalid="ignore"):  # A token that both rule out counts nothing.
        terms = np.where(own > -np.inf, np.exp(own) * (own - other), 0)
    return np.asarray(np.maximum(terms.sum(axis=-1), 0))


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _in_parts(width: int) -> list[int]:
    step = max(1, _VALUES_AT_A_TIME // width)
    return [min(step, _DRAWS - start) for start in range(0, _DRAWS, step)]
