"""Fit a basis to a space, and encode rows in it, with bounds on the error.

Take a row's part y across the axis, and a query's part w. For whole rows, <y, w> is within

    row's error * query's size  +  row's size * query's error

of the product of their integer codes, scaled by their two steps. `size` is the norm of what is
encoded, and `error` that of what quantisation lost.

The earlier tiers are bands of the principal directions, and the bands so far make a prefix. Each
adds the product of its codes, which is within

    row's step * (query's size / 2 + 127 * query's error)

of the truth, where the query's size and error are sums of magnitudes. What the prefix leaves out
adds at most row's rest * query's rest, where `rest` is its norm. That term dwarfs the others, so
they can afford to be loose. Each bound is rounded up by as much as float32 could have hidden.
"""

from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.rows import RowSnapshot
from manifold.storage.column_cache import ColumnCache, Shapes

UNIT = 2.0**-15
"""The value of one int16 step in `Basis.directions`."""
SUM_BLOCK = 384
"""How many terms of a projection are summed in float32."""
HALF_STEP = 0.5001
"""The most that quantisation moves one value, in steps."""

_PREFIXES = (64, 192, 384)
TIERS = len(_PREFIXES) + 1
"""The most tiers that a sketch has."""
_SAMPLE_VALUES = 2**24
_SPARE_DIRECTIONS = 32
_ITERATIONS = 2
_ROUND_UP = 1 + 1e-6  # for storing a bound in float32


def _prefix_lengths(width: int) -> list[int]:
    """Return the prefixes worth keeping at this width: those much shorter than the row."""
    return [length for length in _PREFIXES if 4 * length <= width]


def _sum_error(terms: int) -> float:
    """Bound the error of a float32 dot product of this length, as a share of |a||b|.

    The textbook bound, for any order of summation, is terms * 2^-24. The margin covers casting both
    sides to float32.
    """
    return 1.05 * (terms + 8) * 2.0**-24


def _split(rows: RowSnapshot, numbers: Array, axis: Array) -> tuple[Array, Array]:
    """Split these rows' unit vectors into their lengths along `axis` and their parts across it."""
    from manifold.search.sketch import kernels

    along, across = np.empty(len(numbers)), np.empty((len(numbers), rows.width), np.float32)
    kernels.split(rows.halves, rows.norm, numbers, axis, along, across)
    return along, across


@dataclass(frozen=True, eq=False)
class Basis:
    """The directions in which a space is sketched."""

    axis: Array
    """The mean direction, in float64. Residuals share a large offset, and this takes it out."""
    directions: Array
    """The principal directions, leading first. They are int16, since every query reads them all."""
    skew: Array
    """One number: how far that rounding has left them from orthonormal."""
    damping: Array
    """Shrinks outlier dimensions, which would otherwise use up the whole range of an int8."""
    prefix_damping: Array
    """The same for the leading directions."""

    @classmethod
    def fit(cls, rows: RowSnapshot) -> Self:
        """Fit the basis to a seeded sample of the live rows."""
        rng, live = np.random.default_rng(0), np.flatnonzero(rows.live)
        count = min(len(live), max(512, _SAMPLE_VALUES // rows.width))
        sample = np.sort(rng.choice(live, count, replace=False))
        axis = np.ones(rows.width) * 1e-12
        for vectors in rows.float64_chunks(sample):
            axis += (1 / np.linalg.norm(vectors, axis=1)) @ vectors
        axis /= np.linalg.norm(axis)
        _, across = _split(rows, sample, axis)
        across /= max(float(np.abs(across).max()), 1e-30)
        exact = _principal_directions(across, max(_prefix_lengths(rows.width), default=1), rng)
        directions = np.rint(exact / UNIT).clip(-32767, 32767).astype(np.int16)
        rounded = directions * UNIT
        skew = np.array([np.linalg.norm(rounded @ rounded.T - np.eye(len(rounded)), ord=2)])
        return cls(axis, directions, skew, _damping(across), _damping(across @ exact.T))

    def drift(self, length: int) -> float:
        """Bound how far a computed prefix is from an exactly orthonormal one, over the norm."""
        rounding = length**0.5 * _sum_error(SUM_BLOCK + len(self.axis) // SUM_BLOCK + 1)
        return float(rounding + self.skew[0] + 1e-6)

    def project(self, across: Array) -> Array:
        """Project vectors onto the directions.

        The sum goes block by block, which bounds the rounding ten times tighter than one long sum.
        """
        from manifold.search.sketch import projection

        return np.asarray(projection.project(self.directions, across) * np.float32(UNIT))


def _damping(sample: Array) -> Array:
    """Return a factor for each dimension that shrinks the wide ones towards the median.

    The query is scaled up by as much, so the square root gives the smallest product.
    """
    spread = np.sqrt(np.einsum("ij,ij->j", sample, sample) / len(sample)) + 1e-12
    return np.asarray(np.sqrt(np.median(spread) / spread).clip(1e-3, 1), np.float32)


def _principal_directions(sample: Array, count: int, rng: np.random.Generator) -> Array:
    """Find the leading principal directions by randomised subspace iteration."""
    mixing = rng.standard_normal((len(sample), count + _SPARE_DIRECTIONS), np.float32)
    for _ in range(_ITERATIONS):
        mixing = np.linalg.qr(sample @ (sample.T @ mixing))[0]
    span = sample.T @ mixing
    # A sample of few rows spans too little, and Householder QR completes it with any directions.
    span = np.pad(span, ((0, 0), (0, count + _SPARE_DIRECTIONS - span.shape[1])))
    orthonormal = np.linalg.qr(span.astype(np.float64))[0]
    inside = (sample @ orthonormal.astype(np.float32)).astype(np.float64)
    rotation = np.linalg.eigh(inside.T @ inside)[1][:, ::-1][:, :count]
    return np.ascontiguousarray((orthonormal @ rotation).T, np.float32)


class Tier(NamedTuple):
    """Every row's int8 codes for one band or for the whole row, with their error bounds."""

    codes: Array
    terms: Array
    """For each row: its step and `rest` after a band, or else its step, `error` and `size`."""


def _bands(width: int) -> list[tuple[int, int]]:
    """Return where among the directions each band starts and ends."""
    return list(pairwise([0, *_prefix_lengths(width)]))


def column_shapes(width: int) -> Shapes:
    """Return the dtype and shape of each column of a sketch's files."""
    columns: dict[str, tuple[str, tuple[int, ...]]] = {
        "axis": ("<f8", ()),
        "damping": ("<f4", ()),
        "prefix_damping": ("<f4", ()),
        "directions": ("<i2", (width,)),
        "skew": ("<f8", ()),
        "along": ("<f8", ()),
    }
    for start, end in _bands(width):
        columns |= {f"codes{end}": ("i1", (end - start,)), f"terms{end}": ("<f4", (2,))}
    return columns | {f"codes{width}": ("i1", (width,)), f"terms{width}": ("<f4", (3,))}


def hot_columns(width: int) -> set[str]:
    """Name the columns that every query reads widely: all but the whole-row codes."""
    return set(column_shapes(width)) - {f"codes{width}"}


def encode(rows: RowSnapshot, numbers: Array, basis: Basis) -> dict[str, Array]:
    """Build the sketch's columns for the rows with these numbers."""
    along, across = _split(rows, numbers, basis.axis)
    columns = {"along": along}
    norms = _norms(across) * (1 + _sum_error(rows.width))
    projected = basis.project(across)

    def add_tier(end: int, codes: Array, step: Array, *bounds: Array) -> None:
        terms = np.column_stack([step, *(bound * _ROUND_UP for bound in bounds)])
        columns.update({f"codes{end}": codes, f"terms{end}": terms})

    for start, end in _bands(rows.width):
        band = np.ascontiguousarray(projected[:, start:end])
        codes, step, _, _ = _quantize(band, basis.prefix_damping[start:end])
        kept = _norms(projected[:, :end]) * (1 - _sum_error(end))
        add_tier(end, codes, step, omitted_norm(norms, kept, basis.drift(end)))
    add_tier(rows.width, *_quantize(across, basis.damping))
    return columns


def _quantize(values: Array, damping: Array) -> tuple[Array, Array, Array, Array]:
    """Return codes for each row of values, their step, and bounds on error and size."""
    from manifold.search.sketch import kernels

    codes, measures = np.empty((len(values), len(damping)), np.int8), np.empty((len(values), 3))
    kernels.quantize(values, damping, codes, measures)
    step, error, norm = measures.T
    margin = 1 + _sum_error(len(damping))
    error = error * margin + 2.0**-21 * norm
    return codes, step, error, norm * margin + error


def omitted_norm(norm: Any, kept: Any, drift: float) -> Any:
    """Bound the norm of what a prefix leaves out.

    This is Pythagoras, with the prefix taken to be as short as its rounding allows. Rounding also
    moves the product of two prefixes, by up to drift * (2 + drift) * |y||w|. Adding that under both
    roots covers it, by Cauchy-Schwarz once more.
    """
    surely_kept = (kept - drift * norm) * (kept > drift * norm)
    return ((1 + drift * (2 + drift)) * norm**2 - surely_kept**2) ** 0.5


def _norms(vectors: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(vectors, vectors), dtype=np.float64))


@dataclass(frozen=True, eq=False)
class Sketch:
    """A space's encoded rows, numbered as in its row cache. The last tier is the whole row."""

    basis: Basis
    along: Array
    tiers: list[Tier]

    @classmethod
    def of(cls, columns: ColumnCache) -> "Sketch":
        basis = Basis(*(columns[field.name] for field in fields(Basis)))
        ends = [*_prefix_lengths(len(basis.axis)), len(basis.axis)]
        tiers = [Tier(columns[f"codes{end}"], columns[f"terms{end}"]) for end in ends]
        return cls(basis, columns["along"], tiers)
