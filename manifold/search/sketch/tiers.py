"""Rows and queries in a basis. The error terms of the two sides are worked out here, together.

For a row's part y across the axis and a query's part w, and each tier:

    |<y, w> - step * <code, weights>|  <=  error * size  +  row's rest * query's rest

`error` covers quantisation and float32 rounding. `rest` is the norm of what a prefix leaves out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.rows import Rows
from manifold.search.sketch import basis, kernels
from manifold.search.sketch.basis import Basis
from manifold.storage.columns import Columns, Shapes

_ROUND_UP = 1 + 1e-6  # for storing a bound in float32


class Tier(NamedTuple):
    codes: Array
    terms: Array
    """For each row: step, error, rest."""


class Probe(NamedTuple):
    """A query, for one tier."""

    weights: Array
    factors: Array
    """Its length along the axis, size, rest, and an absolute slack for float64 rounding."""


def _lengths(width: int) -> list[int]:
    return [*basis.prefixes(width), width]


def shapes(width: int) -> Shapes:
    columns: dict[str, tuple[str, tuple[int, ...]]] = {
        "axis": ("<f8", ()),
        "damping": ("<f4", ()),
        "directions": ("<f4", (width,)),
        "along": ("<f8", ()),
    }
    for length in _lengths(width):
        columns |= {f"codes{length}": ("i1", (length,)), f"terms{length}": ("<f4", (3,))}
    return columns


def encode(rows: Rows, numbers: Array, frame: Basis) -> dict[str, Array]:
    """The cache's rows for these rows of the space."""
    along, across = basis.split(rows, numbers, frame.axis)
    columns = {"along": along}
    rounding = basis.sum_error(rows.width)
    norms = np.sqrt(np.vecdot(across, across), dtype=np.float64) * (1 + rounding)
    projected = across @ frame.directions.T
    for length in _lengths(rows.width):
        if length == rows.width:
            codes, step, error, _ = quantized(across, frame.damping)
            rest = np.zeros(len(numbers))
        else:
            codes, step, error, kept = quantized(projected, np.ones(length, np.float32))
            drift = basis.projection_error(length, rows.width)
            error += 2.1 * drift * norms  # once for the row's projection, once for the query's
            rest = _left_out(norms, kept * (1 - rounding), drift)
        columns[f"codes{length}"] = codes
        columns[f"terms{length}"] = np.column_stack([step, error * _ROUND_UP, rest * _ROUND_UP])
    return columns


def quantized(values: Array, damping: Array) -> tuple[Array, Array, Array, Array]:
    """Codes for the first len(damping) columns, with their step, error bound and norm."""
    codes, measures = np.empty((len(values), len(damping)), np.int8), np.empty((len(values), 3))
    kernels.quantize(values, damping, codes, measures)
    step, error, norm = measures.T
    return codes, step, error + 2 * basis.sum_error(len(damping)) * (norm + error), norm


def _left_out(norm: Array | float, kept: Array | float, drift: float) -> Array:
    """By Pythagoras, taking the prefix to be as short as its rounding allows."""
    surely_kept = np.maximum(kept - drift * np.asarray(norm), 0)
    return np.asarray(np.sqrt(np.maximum(np.square(norm) - np.square(surely_kept), 0)))


@dataclass(frozen=True, eq=False)
class Sketch:
    """Immutable. Its rows are numbered as the space's are; the last tier is the whole row."""

    frame: Basis
    along: Array
    tiers: list[Tier]

    @classmethod
    def of(cls, columns: Columns) -> "Sketch":
        frame = Basis(columns["axis"], columns["directions"], columns["damping"])
        lengths = _lengths(len(frame.axis))
        tiers = [Tier(columns[f"codes{n}"], columns[f"terms{n}"]) for n in lengths]
        return cls(frame, columns["along"], tiers)

    def probes(self, direction: Array) -> list[Probe]:
        """A unit vector, made ready for each tier."""
        frame, width = self.frame, len(direction)
        on_axis = float(direction @ frame.axis)
        across = direction - on_axis * frame.axis
        norm, slack = _norm(across), 1e-13 + 16 * width * 2.0**-53
        projected = frame.directions @ across.astype(np.float32)
        probes = []
        for length in basis.prefixes(width):
            weights, drift = projected[:length], basis.projection_error(length, width)
            rest = _left_out(norm, _norm(weights), drift)
            probes.append(Probe(weights, np.array([on_axis, norm * (1 + drift), rest, slack])))
        weights = (across / frame.damping).astype(np.float32)
        size = _norm(weights) * _ROUND_UP
        return [*probes, Probe(weights, np.array([on_axis, size, 0, slack]))]


def _norm(vector: Array) -> float:
    wide = vector.astype(np.float64, copy=False)
    return float(wide @ wide) ** 0.5
