"""Norms, distances and summary statistics of rows, in float64 and in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np

from manifold.lab.geometry.records import Distribution
from manifold.schemas import tensors
from manifold.schemas.tensors import Array

VALUES_HELD = 2**25
"""The most values in the one matrix that an analysis keeps in memory."""
VALUES_AT_A_TIME = 2**21
"""The most values in a block that is worked on and then dropped."""
_MAX_BINS = 40
_OVERFLOW = 1e100
"""A norm that only float64 can reach, and whose square would soon be infinite."""


def non_sink_rows(tensor: Array) -> tuple[Array, int]:
    """Return the indices of the rows that are not attention sinks, and the number that are."""
    norms = tensors.row_norms(tensor)
    sinks = tensors.are_sinks(norms) | (norms > _OVERFLOW)
    return np.flatnonzero(~sinks), int(sinks.sum())


def in_blocks(vectors: Iterable[Array]) -> Iterator[Array]:
    """Stack vectors into float64 matrices of about `VALUES_AT_A_TIME` values each."""
    rest = iter(vectors)
    for first in rest:
        more = islice(rest, VALUES_AT_A_TIME // len(first))
        yield np.array(list(chain([first], more)), np.float64)


def normalize(rows: Array) -> Array:
    """Scale each row to unit length. A row of zeros stays as it is."""
    norms = np.sqrt(squared_norms(rows))[:, None]
    return np.asarray(rows / np.where(norms > 0, norms, 1))


def squared_norms(rows: Array) -> Array:
    """Return the squared lengths along the last axis."""
    return np.asarray(np.einsum("...i,...i->...", rows, rows))


def squared_distances(points: Array) -> Array:
    """Return the squared distance between every two points, as [..., points, points].

    Centre the points first, or a large mean costs precision.
    """
    norms = squared_norms(points)
    products = points @ points.swapaxes(-1, -2)
    squared: Array = np.maximum(norms[..., :, None] + norms[..., None, :] - 2 * products, 0)
    np.einsum("...ii->...i", squared)[:] = 0
    return squared


def summarize(values: Array) -> Distribution:
    """Compute the mean, percentiles and histogram of some values."""
    low, p05, p25, median, p75, p95, high = np.percentile(values, [0, 5, 25, 50, 75, 95, 100])
    # Values that differ only by rounding leave no room for bins.
    margin = 0.0 if high - low > 1e-9 * abs(high) else 1e-3 * abs(high) or 1e-3
    bins = int(np.clip(2 * np.sqrt(len(values)), 5, _MAX_BINS))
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
