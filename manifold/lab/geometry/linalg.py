"""Small numerical steps that the analyses share."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np

from manifold.lab.geometry.records import Distribution
from manifold.schemas import tensors
from manifold.schemas.tensors import Array

VALUES_HELD = 2**25
"""In the one matrix that an analysis keeps."""
VALUES_AT_A_TIME = 2**21
_BINS = 40
_OVERFLOW = 1e100
"""Only float64 gets here, and its squares would soon be infinite."""


def non_sink_rows(tensor: Array) -> tuple[Array, int]:
    """The numbers of the rows that are no sinks, and how many sinks there are."""
    norms = tensors.row_norms(tensor)
    sinks = tensors.are_sinks(norms) | (norms > _OVERFLOW)
    return np.flatnonzero(~sinks), int(sinks.sum())


def in_blocks(vectors: Iterable[Array]) -> Iterator[Array]:
    """Stacked a few at a time, in float64."""
    rest = iter(vectors)
    for first in rest:
        more = islice(rest, VALUES_AT_A_TIME // len(first))
        yield np.array(list(chain([first], more)), np.float64)


def normalize(rows: Array) -> Array:
    """A row of zeros stays one."""
    norms = np.sqrt(squared_norms(rows))[:, None]
    return np.asarray(rows / np.where(norms > 0, norms, 1))


def squared_norms(rows: Array) -> Array:
    """Squared lengths along the last axis."""
    return np.asarray(np.einsum("...i,...i->...", rows, rows))


def squared_distances(points: Array) -> Array:
    """[..., points, points]. Centre the points first, or a large mean costs precision."""
    own = squared_norms(points)
    products = points @ points.swapaxes(-1, -2)
    squared: Array = np.maximum(own[..., :, None] + own[..., None, :] - 2 * products, 0)
    np.einsum("...ii->...i", squared)[:] = 0
    return squared


def distribution(values: Array) -> Distribution:
    low, p05, p25, median, p75, p95, high = np.percentile(values, [0, 5, 25, 50, 75, 95, 100])
    # Values that differ only by rounding leave no room for bins.
    margin = 0.0 if high - low > 1e-9 * abs(high) else 1e-3 * abs(high) or 1e-3
    bins = int(np.clip(2 * np.sqrt(len(values)), 5, _BINS))
    counts, edges = np.histogram(values, bins, (low - margin, high + margin))
    return Distribution(
        count=len(values),
        mean=values.mean(),
        minimum=low,
        p05=p05,
        p25=p25,
        median=median,
        p75=p75,
        p95=p95,
        maximum=high,
        edges=edges.tolist(),
        counts=counts.tolist(),
    )
