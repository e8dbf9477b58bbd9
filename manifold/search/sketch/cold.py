"""Narrow a pool by the sketch in plain NumPy, checking each row of codes as it is read.

It answers until the kernels are loaded and the whole cache is checked, which takes as long as
dozens of such queries. So a command that asks one question never imports numba.
"""

from collections.abc import Callable, Iterable

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.metrics import LinearScore
from manifold.search.rows import chunks
from manifold.search.sketch import encoding
from manifold.search.sketch.encoding import Sketch, Tier
from manifold.storage.column_cache import RowChecks

_SPARE_SEEDS = 32

Intervals = Callable[[Array], tuple[Array, Array]]
"""Gives the least and the most that each of some rows can score."""


def candidates(
    sketch: Sketch, checks: Iterable[RowChecks], query: LinearScore, pool: Array, k: int
) -> Array:
    """Return rows of `pool` that certainly include its top k and any ties.

    `checks` are those of the last tier's columns, and the query has no `offset`.
    """
    *prefixes, unchecked = (_intervals(sketch, tier, query) for tier in sketch.tiers)

    def whole(rows: Array) -> tuple[Array, Array]:
        for each in checks:
            each.check(rows)
        return unchecked(rows)

    floor, count = -np.inf, k + _SPARE_SEEDS
    for intervals in (*prefixes, whole):
        if len(pool) <= k:
            break
        least, most = intervals(pool)
        # A prefix's own lower bounds are weak, so its best rows are measured whole.
        seeds = pool[np.argpartition(least + most, -min(count, len(pool)))[-count:]]
        floor = max(floor, np.sort(whole(seeds)[0])[-k])
        pool = pool[most >= floor]
    return pool


def _intervals(sketch: Sketch, tier: Tier, query: LinearScore) -> Intervals:
    """Apply the bound that `encoding` derives, to a query that is left in float64."""
    basis, length, width = sketch.basis, tier.codes.shape[1], len(query.direction)
    on_axis = query.direction @ basis.axis
    across = query.direction - on_axis * basis.axis
    rounding = 1e-13 + 16 * width * 2.0**-53
    if length == width:
        weights = across / basis.damping
        reach = np.linalg.norm(weights)
        factors = np.array([0, reach, rounding * reach])  # for the step, the error and the size
    else:
        prefix = np.vecdot(basis.directions[:length], across) * encoding.UNIT
        weights = prefix / basis.prefix_damping[:length]
        norm, kept = np.linalg.norm(across), np.linalg.norm(prefix)
        left_out = encoding.omitted_norm(norm, kept, basis.drift(length))
        factors = np.array(
            [(encoding.HALF_STEP + 127 * rounding) * np.abs(weights).sum(), left_out]
        )

    def intervals(rows: Array) -> tuple[Array, Array]:
        parts = [np.vecdot(tier.codes[part], weights) for part in chunks(rows, length)]
        terms = tier.terms[rows].astype(np.float64)
        middle = sketch.along[rows] * on_axis + terms[:, 0] * np.concatenate(parts)
        radius = np.einsum("ij,j->i", terms, factors) + rounding
        gain = 1 if query.gain is None else query.gain[rows]
        return gain * (middle - radius), gain * (middle + radius)

    return intervals
