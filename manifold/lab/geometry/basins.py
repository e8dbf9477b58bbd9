"""Whether traces fall into groups, judged on their centres in the full space.

A trace is one observation, however many rows it has, because its rows follow from each other.
"""

from collections.abc import Callable, Iterator
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from manifold.lab.geometry import linalg
from manifold.schemas.tensors import Array

DRAWS = 999
LEVEL = 0.05
MIN_TRACES = 4
"""Two basins of two traces."""
_MOST_PARTS = 8


class Partition(NamedTuple):
    labels: Array
    """Each trace's part. A trace that is alone in its part belongs to no basin."""
    between: float
    null: Array
    p: float
    silhouette: float


def score_groups(centres: Array, labels: Array, seed: int) -> Partition:
    """Groups that were fixed in advance, against whole traces permuted among them."""
    squared = linalg.squared_distances(centres - centres.mean(axis=0))
    # Where all can be tried, a p near the level does not fall to either side by the draw.
    others = list(islice(_other_orders(labels), DRAWS + 1))
    if len(others) > DRAWS:
        others = list(np.random.default_rng(seed).permuted(np.tile(labels, (DRAWS, 1)), axis=1))
    parts = np.array_split(np.vstack([labels, *others]), _batches(len(centres)))
    shares = np.concatenate([_between(squared[None], part) for part in parts if len(part)])
    p = float(np.mean(shares >= shares[0]))
    return Partition(labels, shares[0], shares[1:], p, _silhouette(squared, labels))


def _other_orders(labels: Array) -> Iterator[Array]:
    """Every other way to give the traces these labels."""

    def dealt(order: Array, groups: list[int]) -> Iterator[Array]:
        if not groups:
            yield order
            return
        for places in combinations(np.flatnonzero(order < 0), int((labels == groups[0]).sum())):
            filled = order.copy()
            filled[list(places)] = groups[0]
            yield from dealt(filled, groups[1:])

    orders = dealt(np.full_like(labels, -1), np.unique(labels).tolist())
    return (order for order in orders if (order != labels).any())


def find_clusters(centres: Array, seed: int) -> Partition:
    """The best of Ward's divisions, against a null in which they are picked afresh.

    Permuting labels would not do: picked clusters beat that every time. Nor would permuting each
    coordinate, which makes the cloud round, so that any long cloud seems to be two. Instead the
    centres' principal scores are permuted among traces and axes, and each axis gets its spread
    back. The null is then one cloud of exactly the same shape.

    That cloud is roughly Gaussian, and traces spread evenly along a line beat it with no gap
    between them. So the division must also beat clouds whose scores are uniform.
    """
    random, count = np.random.default_rng(seed), len(centres)
    scores, spreads = _principal(centres, random)
    cuts = range(2, min(_MOST_PARTS, count - 2) + 1)
    (labels,), observed = _pick((scores * spreads)[None], cuts)

    def null(draw: Callable[[int], Array]) -> Array:
        sizes = map(len, np.array_split(np.arange(DRAWS), _batches(count)))
        clouds = (_orthonormal(draw(n).reshape(n, *scores.shape)) * spreads for n in sizes)
        return np.vstack([_pick(batch, cuts)[1] for batch in clouds])

    nulls = [
        null(lambda n: random.permuted(np.tile(scores.ravel(), (n, 1)), axis=1)),
        null(lambda n: random.uniform(size=(n, scores.size))),
    ]
    each_p = np.stack([_p(np.vstack([observed, shares])) for shares in nulls])
    p = each_p.max(axis=0)
    squared = linalg.squared_distances(scores * spreads)
    silhouettes = np.array([_silhouette(squared, cut) for cut in labels])
    best = int(np.where(p <= max(LEVEL, p.min()), silhouettes, -np.inf).argmax())
    harder = nulls[each_p[:, best].argmax()]
    return Partition(labels[best], observed[0, best], harder[:, best], p[best], silhouettes[best])


def _p(shares: Array) -> Array:
    """For each cut of row 0. The cut is picked too, so it is held against every draw's best."""
    ranks = np.stack([np.searchsorted(np.sort(cut), cut) for cut in shares.T], axis=1)
    return np.asarray((ranks.max(axis=1)[:, None] >= ranks[0]).mean(axis=0))


def ward(squared: Array, cuts: range) -> Array:
    """Labels, [clouds, cuts, points]. scipy takes one cloud at a time, and a null has 999."""
    clouds, count = np.arange(len(squared)), squared.shape[1]
    costs = np.where(np.eye(count, dtype=bool), np.inf, squared)
    sizes, heads = np.ones(costs.shape[:2]), np.tile(np.arange(count), (len(costs), 1))
    kept = []
    for parts in range(count - 1, cuts[0] - 1, -1):
        a, b = np.divmod(costs.reshape(len(costs), -1).argmin(axis=1), count)
        size_a, size_b = sizes[clouds, a, None], sizes[clouds, b, None]
        merged = (sizes + size_a) * costs[clouds, a] + (sizes + size_b) * costs[clouds, b]
        merged = (merged - sizes * costs[clouds, a, b, None]) / (sizes + size_a + size_b)
        costs[clouds, a], costs[clouds, :, a] = merged, merged
        costs[clouds, b], costs[clouds, :, b] = np.inf, np.inf
        sizes[clouds, a] += sizes[clouds, b]
        heads = np.where(heads == b[:, None], a[:, None], heads)
        if parts in cuts:
            ranks = np.cumsum(heads == np.arange(count), axis=1) - 1
            kept.append(np.take_along_axis(ranks, heads, axis=1))
    return np.stack(kept[::-1], axis=1)


def _pick(clouds: Array, cuts: range) -> tuple[Array, Array]:
    squared = linalg.squared_distances(clouds)
    labels = ward(squared, cuts)
    return labels, np.stack([_between(squared, cut) for cut in labels.swapaxes(0, 1)], axis=1)


def _between(squared: Array, labels: Array) -> Array:
    """For each row of `labels`, the share of the centres' variance that is between parts.

    Lone traces are left out, or one stray would pass for a division.
    """
    members = labels[:, :, None] == np.arange(labels.max() + 1)
    weights = (members & (members.sum(axis=1, keepdims=True) > 1)).astype(np.float64)
    sums, sizes = weights.swapaxes(1, 2) @ squared @ weights, weights.sum(axis=1)
    within = (np.einsum("dpp->dp", sums) / np.maximum(sizes, 1)).sum(axis=1)
    total = sums.sum(axis=(1, 2)) / sizes.sum(axis=1)
    # Rounded, so that one division ties with itself under other labels.
    return np.asarray((total - within) / np.where(total > 0, total, 1)).round(10)


def _silhouette(squared: Array, labels: Array) -> float:
    from sklearn.metrics import silhouette_score

    return float(silhouette_score(np.sqrt(squared), labels, metric="precomputed"))


def _principal(centres: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """Scores of unit length, [n, n - 1], and each axis's spread. No distance is lost."""
    centred, count = centres - centres.mean(axis=0), len(centres)
    # In a random basis, so that axes of no spread do not come out as spikes.
    basis = _orthonormal(random.normal(size=(count, count - 1)))
    turned = basis.T @ centred
    variances, axes = np.linalg.eigh(turned @ turned.T)
    return basis @ axes[:, ::-1], np.sqrt(np.maximum(variances[::-1], 0))


def _orthonormal(scores: Array) -> Array:
    return np.asarray(np.linalg.qr(scores - scores.mean(axis=-2, keepdims=True))[0])


def _batches(count: int) -> int:
    return 1 + DRAWS * count**2 // 2**18
