"""Narrow a pool by the sketch in plain NumPy, checking each row of codes as it is read.

It answers until the kernels are loaded and the whole cache is checked, which takes as long as
dozens of such queries. So a command that asks one question never imports numba.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.metrics import LinearScore
from manifold.search.rows import chunks
from manifold.search.sketch import encoding
from manifold.search.sketch.encoding import Sketch
from manifold.storage.column_cache import RowChecks

_SPARE_SEEDS = 32


def candidates(
    sketch: Sketch, checks: Iterable[RowChecks], query: LinearScore, pool: Array, k: int
) -> Array:
    """Return rows of `pool` that certainly include its top k and any ties.

    `checks` are those of the last tier's columns, and the query has no `offset`.
    """
    basis, (*bands, whole) = sketch.basis, sketch.tiers
    on_axis = query.direction @ basis.axis
    across = query.direction - on_axis * basis.axis
    rounding = 1e-13 + 16 * len(across) * 2.0**-53
    gain = np.ones(len(sketch.along)) if query.gain is None else query.gain

    def intervals(rows: Array) -> tuple[Array, Array]:
        """Return the least and the most that these rows can score, by their whole codes."""
        for each in checks:
            each.check(rows)
        weights, (step, error, size) = across / basis.damping, whole.terms[rows].T.astype(float)
        middle = sketch.along[rows] * on_axis + step * _products(whole.codes, rows, weights)
        radius = (error + rounding * size) * np.linalg.norm(weights) + rounding
        return gain[rows] * (middle - radius), gain[rows] * (middle + radius)

    floor, count = -np.inf, k + _SPARE_SEEDS
    known = sketch.along[pool] * on_axis + rounding
    for band, (weights, left_out) in zip(bands, _band_weights(sketch, across), strict=True):
        if len(pool) <= count:
            break
        step, rest = band.terms[pool].T.astype(float)
        reach = (encoding.HALF_STEP + 127 * rounding) * np.abs(weights).sum()
        known = known + step * (_products(band.codes, pool, weights) + reach)
        most = gain[pool] * (known + rest * left_out)
        # A band's own lower bounds are weak, so its best rows are measured whole.
        promise = most if query.gain is None else gain[pool] * known  # as `scan` ranks them
        seeds = pool[np.argpartition(promise, -count)[-count:]]
        floor = max(floor, np.sort(intervals(seeds)[0])[-k])
        pool, known = pool[most >= floor], known[most >= floor]
    least, most = intervals(pool)
    return np.asarray(pool[most >= np.partition(least, -k)[-k]])


def _band_weights(sketch: Sketch, across: Array) -> Iterator[tuple[Array, float]]:
    """Yield a query's float64 weights in each band, and a bound on its `rest` after that band."""
    basis, end, squares = sketch.basis, 0, 0.0
    for band in sketch.tiers[:-1]:
        start, end = end, end + band.codes.shape[1]
        values = np.vecdot(basis.directions[start:end], across) * encoding.UNIT
        squares += values @ values
        rest = encoding.omitted_norm(np.linalg.norm(across), squares**0.5, basis.drift(end))
        yield values / basis.prefix_damping[start:end], rest


def _products(codes: Array, rows: Array, weights: Array) -> Array:
    return np.concatenate([np.vecdot(codes[part], weights) for part in chunks(rows, len(weights))])
