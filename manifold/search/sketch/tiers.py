"""Rows and queries in a basis. The error terms of the two sides are worked out here, together.

Take a row's part y across the axis, and a query's part w. In each tier, <y, w> is within this of
the product of their integer codes, scaled by their two steps:

    row's error * query's size  +  row's size * query's error  +  row's rest * query's rest

`error` is the norm of what quantisation lost, and `rest` that of what a prefix leaves out. Each is
rounded up by as much as float32 arithmetic could have hidden.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.rows import Rows
from manifold.search.sketch import basis, kernels
from manifold.search.sketch.basis import Basis
from manifold.storage.columns import Columns, Shapes

_ROUND_UP = 1 + 1e-6  # for storing a bound in float32
_MOST_LEFT_OUT = 0.95
"""A prefix that leaves out more of a query than this rules out nothing, and is not scanned."""


class Tier(NamedTuple):
    codes: Array
    terms: Array
    """For each row: step, error, rest, size."""


class Probe(NamedTuple):
    """A query, for one tier."""

    weights: Array
    factors: Array
    """Its length along the axis, step, size, rest, error, and a slack for float64 rounding."""


def _lengths(width: int) -> list[int]:
    return [*basis.prefixes(width), width]


def shapes(width: int) -> Shapes:
    columns: dict[str, tuple[str, tuple[int, ...]]] = {
        "axis": ("<f8", ()),
        "damping": ("<f4", ()),
        "prefix_damping": ("<f4", ()),
        "directions": ("<i2", (width,)),
        "skew": ("<f8", ()),
        "along": ("<f8", ()),
    }
    for length in _lengths(width):
        columns |= {f"codes{length}": ("i1", (length,)), f"terms{length}": ("<f4", (4,))}
    return columns


def hot(width: int) -> set[str]:
    """The columns that every query reads widely: all but the whole-row codes."""
    return set(shapes(width)) - {f"codes{width}"}


def encode(rows: Rows, numbers: Array, frame: Basis) -> dict[str, Array]:
    """The cache's rows for these rows of the space."""
    along, across = basis.split(rows, numbers, frame.axis)
    columns = {"along": along}
    norms = _norms(across) * (1 + basis.sum_error(rows.width))
    projected = frame.project(across)
    for length in _lengths(rows.width):
        if length == rows.width:
            codes, step, error, size = _quantized(across, frame.damping)
            rest = np.zeros(len(numbers))
        else:
            codes, step, error, size = _quantized(projected, frame.prefix_damping[:length])
            kept = _norms(projected[:, :length]) * (1 - basis.sum_error(length))
            rest = _left_out(norms, kept, frame.drift(length))
        bounds = np.column_stack([error, rest, size]) * _ROUND_UP
        columns |= {f"codes{length}": codes, f"terms{length}": np.column_stack([step, bounds])}
    return columns


def _quantized(values: Array, damping: Array) -> tuple[Array, Array, Array, Array]:
    """Codes for the first len(damping) columns, their step, and bounds on error and size."""
    codes, measures = np.empty((len(values), len(damping)), np.int8), np.empty((len(values), 3))
    kernels.quantize(values, damping, codes, measures)
    step, error, norm = measures.T
    margin = 1 + basis.sum_error(len(damping))
    error = error * margin + 2.0**-21 * norm
    return codes, step, error, norm * margin + error


def _left_out(norm: Any, kept: Any, drift: float) -> Any:
    """By Pythagoras, taking the prefix to be as short as its rounding allows.

    Rounding also moves the product of two prefixes, by up to drift * (2 + drift) * |y||w|. Adding
    that under both roots covers it, by Cauchy-Schwarz once more.
    """
    surely_kept = (kept - drift * norm) * (kept > drift * norm)
    return ((1 + drift * (2 + drift)) * norm**2 - surely_kept**2) ** 0.5


def _norms(vectors: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(vectors, vectors), dtype=np.float64))


def coarser(probe: Probe) -> Probe:
    """The same probe with weights that fit an int8, and the error that this adds."""
    on_axis, step, size, rest, error, slack = probe.factors
    shrink = max(np.abs(probe.weights).max() / 127, 1)
    weights = np.rint(probe.weights / shrink)
    error += step * _norms(probe.weights - weights * shrink) * _ROUND_UP
    factors = np.array([on_axis, step * shrink, size, rest, error, slack])
    return Probe(weights.astype(np.int16), factors)


@dataclass(frozen=True, eq=False)
class Sketch:
    """Immutable. Its rows are numbered as the space's are; the last tier is the whole row."""

    frame: Basis
    along: Array
    tiers: list[Tier]

    @classmethod
    def of(cls, columns: Columns) -> "Sketch":
        frame = Basis(*(columns[field.name] for field in fields(Basis)))
        lengths = _lengths(len(frame.axis))
        tiers = [Tier(columns[f"codes{n}"], columns[f"terms{n}"]) for n in lengths]
        return cls(frame, columns["along"], tiers)

    def probes(self, direction: Array) -> tuple[list[Probe | None], Probe]:
        """A unit vector, made ready for each prefix that sees enough of it, and for whole rows."""
        frame, width = self.frame, len(direction)
        on_axis = float(direction @ frame.axis)
        across = direction - on_axis * frame.axis
        slack = 1e-13 + 16 * width * 2.0**-53
        norm = math.sqrt(across @ across)
        projected = kernels.project(frame.directions, across, basis.BLOCK) * basis.UNIT

        def probe(values: Array, damping: Array, rest: float) -> Probe:
            weights, step, size, error = kernels.to_weights(values, damping)
            return Probe(weights, np.array([on_axis, step, size, rest, error, slack]))

        probes: list[Probe | None] = []
        for length in basis.prefixes(width):
            kept = math.sqrt(projected[:length] @ projected[:length])
            rest = _left_out(norm, kept, frame.drift(length))
            is_blind = rest > _MOST_LEFT_OUT * norm
            probes.append(
                None if is_blind else probe(projected, frame.prefix_damping[:length], rest)
            )
        return probes, probe(across, frame.damping, 0)
