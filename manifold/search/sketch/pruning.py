"""Narrow a pool of rows to a few candidates. A row goes only if k others are certain to beat it."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.metrics import LinearScore
from manifold.search.rows import RowSnapshot
from manifold.search.sketch import kernels, scan
from manifold.search.sketch.encoding import Sketch

_MOST_LEFT_OUT = 0.95
"""A prefix that leaves out more of a query than this rules out nothing, and is not scanned."""
_QUERIES_IN_A_PASS = 8
_QUERIES_WORTH_A_PRODUCT = 4
_BATCH_VALUES = 2**25
_MOST_IN_A_BATCH = 256
_ABSENT = np.frombuffer(b"", np.float64)
_NONE_KNOWN = np.zeros((0, 0), np.int32)


def candidates(
    sketch: Sketch, rows: RowSnapshot, queries: Sequence[LinearScore], pool: Array, k: int
) -> list[Array]:
    """Return, for each query, rows of `pool` that certainly include its top k and any ties."""
    size = max(_QUERIES_WORTH_A_PRODUCT, min(_MOST_IN_A_BATCH, _BATCH_VALUES // len(sketch.along)))
    found: list[Array] = []
    for _, same_metric in groupby(queries, lambda query: id(query.gain)):
        alike = list(same_metric)
        for start in range(0, len(alike), size):
            found += _Batch(sketch, rows, alike[start : start + size], pool, k).narrow()
    return found


def widen(rows: RowSnapshot, numbers: Array) -> Array:
    """Read these rows' vectors in float64, with the compiled kernel."""
    return kernels.widen(rows.halves, numbers)


def warm_up(sketch: Sketch, rows: RowSnapshot) -> None:
    """Compile or load the kernels now, so that no query waits for that."""
    pool = np.arange(min(64, len(sketch.along), len(rows.live)))
    candidates(sketch, rows, [LinearScore(sketch.basis.axis)], pool, k=1)
    widen(rows, np.arange(1))


class _Batch:
    """Queries of one metric, which share the passes in which they have many rows in common."""

    def __init__(
        self, sketch: Sketch, rows: RowSnapshot, linear: list[LinearScore], pool: Array, k: int
    ) -> None:
        self._sketch, self._pool, self._k = sketch, pool, k
        gain, offset = _read_only(linear[0].gain), _read_only(linear[0].offset)
        self.space = scan.Space(rows.halves, rows.norm, sketch.along, gain, offset)
        directions = np.array([each.direction for each in linear])
        split = kernels.split_queries(directions, sketch.basis.axis)
        self._lengths, self._across, self._across32 = split
        # Differences from a typical cosine stay precise in float32, even where all are close to 1.
        typical = 0.0 if len(gain) else sketch.along[pool[0]]
        forms = [
            (each.shift, each.shift_error, each.tolerance, typical * on_axis)
            for each, (on_axis, _) in zip(linear, self._lengths.tolist(), strict=True)
        ]
        floors, leaders = np.full((len(linear), k), -np.inf), np.full((len(linear), k), -1)
        self.queries = scan.Queries(directions, np.array(forms, float), floors, leaders)
        self._projected = np.empty((len(linear), len(sketch.basis.directions)))
        self._directions_done = 0
        self._sides: dict[int, scan.Side] = {}
        self._left = [pool] * len(linear)

    def narrow(self) -> list[Array]:
        """Go through the tiers, and return the rows that each query has left."""
        whole = len(self._sketch.tiers) - 1
        for tier in range(whole + 1):
            if tier == whole and len(self._left) >= _QUERIES_WORTH_A_PRODUCT:
                self._narrow_by_product()
            broad = []
            for query, rows in enumerate(self._left):
                if len(rows) <= self._k or self.side(tier).factors[query, -1] > _MOST_LEFT_OUT:
                    continue
                if 2 * len(rows) > len(self._pool):
                    broad.append(query)
                else:
                    self._scan([query], self.side(tier), rows)
            for start in range(0, len(broad), _QUERIES_IN_A_PASS):
                group = broad[start : start + _QUERIES_IN_A_PASS]
                rows = self._pool if len(group) > 1 else self._left[group[0]]
                self._scan(group, self.side(tier), rows)
        return self._left

    def side(self, tier: int) -> scan.Side:
        """Return a tier with the queries encoded for it, which is done on first use."""
        if tier not in self._sides:
            basis, (codes, terms) = self._sketch.basis, self._sketch.tiers[tier]
            length = codes.shape[1]
            if length == len(basis.axis):
                values, damping, drift = self._across, basis.damping, 0.0
            else:
                values, damping = self._projected, basis.prefix_damping[:length]
                drift, done = basis.drift(length), self._directions_done
                if done < length:
                    kernels.project(basis.directions, self._across32, values, done, length)
                    self._directions_done = length
            probe = kernels.probe(values, damping, self._lengths, drift, 32767)
            self._sides[tier] = scan.Side(codes, terms, *probe, _NONE_KNOWN)
        return self._sides[tier]

    def int8_side(self, members: list[int]) -> scan.Side:
        """Return the last tier, with these queries' products known from one int8 matrix product."""
        import numkong

        codes, terms = self._sketch.tiers[-1]
        damping = self._sketch.basis.damping
        weights, factors = kernels.probe(self._across, damping, self._lengths, 0.0, 127)
        packed = numkong.dots_pack(weights[members].astype(np.int8), dtype="int8")
        known = np.empty((len(weights), len(codes)), np.int32)

        def multiply(part: slice) -> None:
            for start in range(part.start, part.stop, 1024):
                block = slice(start, min(start + 1024, part.stop))
                known[members, block] = np.asarray(numkong.dots_packed(codes[block], packed)).T

        kernels.in_parallel(multiply, len(codes), codes.shape[1])
        return scan.Side(codes, terms, weights, factors, known)

    def _narrow_by_product(self) -> None:
        """Narrow the queries that prefixes pruned little, if they are enough to pay for that."""
        count = len(self._sketch.along)
        members = [query for query, rows in enumerate(self._left) if len(rows) > count // 4]
        if len(members) >= _QUERIES_WORTH_A_PRODUCT:
            side = self.int8_side(members)
            for query in members:
                self._scan([query], side, self._left[query])

    def _scan(self, members: list[int], side: scan.Side, rows: Array) -> None:
        row_bytes = 16 + (0 if len(side.known) else side.codes.shape[1])
        board = scan.board(len(members), len(rows), row_bytes, self._k)
        work = self.space, self.queries, np.array(members), side, rows, board
        kernels.call_helpers(scan.narrow, len(members) * len(rows) * row_bytes, *work, side, False)
        # The helpers wake and set to work while the queries are projected onto the longest prefix.
        finer = self.side(max(0, len(self._sketch.tiers) - 2))
        for query, kept in zip(members, scan.narrow(*work, finer, True), strict=True):
            self._left[query] = kept


def _read_only(values: Array | None) -> Array:
    """Return a read-only view, which is empty for None.

    numba compiles anew for each mix of argument types, and being writable is part of a type.
    """
    if values is None:
        return _ABSENT
    view = values.view()
    view.flags.writeable = False
    return view
