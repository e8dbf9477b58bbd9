"""Bootstrap intervals, permutation tests and KL divergence. Fixed seeds make reports repeat."""

import itertools

import numpy as np

from manifold.schemas.tensors import Array

_DRAWS = 9_999
_VALUES_AT_A_TIME = 2**22


def bootstrap_interval(differences: Array, level: float = 0.05) -> tuple[float, float] | None:
    """Return a percentile bootstrap interval for the mean, with coverage `1 - level`.

    Returns None below five values, where the interval would be far too narrow.
    """
    if (count := len(differences)) < 5:
        return None
    rng = np.random.default_rng(0)
    means = [
        differences[rng.integers(count, size=(draws, count))].mean(axis=1)
        for draws in _batch_sizes(count)
    ]
    low, high = np.quantile(np.concatenate(means), [level / 2, 1 - level / 2])
    return float(low), float(high)


def sign_flip_p_values(differences: Array) -> Array:
    """Test whether each column's mean is above zero, correcting for all the columns.

    An item's signs are flipped together, and each test is compared with the largest statistic of
    any (Westfall and Young's single step). So tests that agree cost no more than one.

    Args:
        differences: [items, tests], with NaN where an item has no value.

    Returns:
        A one-sided p-value for each test.
    """
    filled = np.nan_to_num(differences, nan=0.0)
    scale = np.sqrt((filled * filled).sum(axis=0))
    # Under sign flips, this ranks as Student's t does, and it is defined without any variance.
    scaled = filled / np.where(scale > 0, scale, 1)
    observed, count = scaled.sum(axis=0), len(scaled)
    if 2**count <= _DRAWS:
        largest = (np.array(list(itertools.product((1, -1), repeat=count))) @ scaled).max(axis=1)
    else:
        rng = np.random.default_rng(0)
        flips = (rng.choice((1.0, -1.0), (n, count)) for n in _batch_sizes(max(scaled.shape)))
        largest = np.concatenate([[np.inf], *((signs @ scaled).max(axis=1) for signs in flips)])
    return np.array([(largest >= each - 1e-9).mean() for each in observed])


def kl_divergence(logits: Array, reference: Array) -> Array:
    """Return KL(logits ‖ reference) for each row, in nats."""
    own, other = log_softmax(logits), log_softmax(reference)
    with np.errstate(invalid="ignore"):  # A token that both rule out counts nothing.
        terms = np.where(own > -np.inf, np.exp(own) * (own - other), 0)
    return np.asarray(np.maximum(terms.sum(axis=-1), 0))


def log_softmax(logits: Array) -> Array:
    """Return log-probabilities along the last axis, in float64."""
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _batch_sizes(width: int) -> list[int]:
    """Split the draws into batches that fit in memory, at `width` values a draw."""
    step = max(1, _VALUES_AT_A_TIME // width)
    return [min(step, _DRAWS - start) for start in range(0, _DRAWS, step)]
