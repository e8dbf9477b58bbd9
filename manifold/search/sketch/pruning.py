"""Narrow a pool of rows to a few candidates. A row goes only if k others are certain to beat it."""

from collections.abc import Sequence

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.metrics import LinearScore
from manifold.search.rows import RowSnapshot
from manifold.search.sketch import kernels, scan
from manifold.search.sketch.encoding import TIERS, Sketch

_QUERIES_IN_A_GROUP = 4
_QUERIES_WORTH_A_PRODUCT = 3
_BATCH_VALUES = 2**25
_MOST_IN_A_BATCH = 256
_ABSENT = np.frombuffer(b"", np.float64)

Search = tuple[scan.Query, scan.Pass]
"""A query and its next pass."""


def candidates(
    sketch: Sketch, rows: RowSnapshot, queries: Sequence[LinearScore], pool: Array, k: int
) -> list[Array]:
    """Return, for each query, rows of `pool` that certainly include its top k and any ties."""
    space = _space(sketch, rows)
    if len(queries) == 1:
        return [_finish(space, *_begin(space, queries[0], pool, k))]
    size = max(_QUERIES_WORTH_A_PRODUCT, min(_MOST_IN_A_BATCH, _BATCH_VALUES // len(sketch.along)))
    batches = (queries[start : start + size] for start in range(0, len(queries), size))
    return [found for batch in batches for found in _narrow_batch(space, batch, pool, k)]


def widen(rows: RowSnapshot, numbers: Array) -> Array:
    """Read these rows' vectors in float64, with the compiled kernel."""
    return kernels.widen(rows.halves, numbers)


def warm_up(sketch: Sketch, rows: RowSnapshot) -> None:
    """Compile or load the kernels now, so that no query waits for that."""
    space, pool = _space(sketch, rows), np.arange(min(64, len(sketch.along), len(rows.live)))
    direction = sketch.basis.axis.copy()  # A query's is writable, which is part of its type.
    search = _begin(space, LinearScore(direction), pool, k=1)
    scan.measure_together(space, (search,) * _QUERIES_IN_A_GROUP)
    _finish(space, *search)
    widen(rows, np.arange(1))


def _space(sketch: Sketch, rows: RowSnapshot) -> scan.Space:
    basis, tiers = sketch.basis, sketch.tiers
    return scan.Space(
        rows.halves,
        rows.norm,
        sketch.along,
        (*tiers, *tiers[-1:] * (TIERS - len(tiers))),
        basis.axis,
        basis.directions,
        basis.damping,
        basis.prefix_damping,
        basis.drift(len(basis.directions)),
    )


def _begin(space: scan.Space, linear: LinearScore, pool: Array, k: int) -> Search:
    gain, offset = _read_only(linear.gain), _read_only(linear.offset)
    form = scan.Form(gain, offset, linear.shift, linear.shift_error, linear.tolerance)
    return scan.begin(space, linear.direction, form, pool, k)


def _finish(space: scan.Space, query: scan.Query, work: scan.Pass) -> Array:
    """Run a query's remaining passes, with the help of other cores in the long ones."""
    while work.size:
        kernels.call_helpers(scan.narrow, work.size, space, query, work, 0)
        work = scan.narrow(space, query, work, kernels.BYTES_WORTH_A_THREAD)
    return work.rows


def _narrow_batch(
    space: scan.Space, batch: Sequence[LinearScore], pool: Array, k: int
) -> list[Array]:
    """Give each core some groups of queries, and then let the broad ones share a product."""
    starts = range(0, len(batch), _QUERIES_IN_A_GROUP)
    groups = [batch[start : start + _QUERIES_IN_A_GROUP] for start in starts]

    def advance(part: slice) -> list[Search]:
        begun = ([_begin(space, linear, pool, k) for linear in group] for group in groups[part])
        return [search for group in begun for search in _advance(space, group, len(groups) == 1)]

    parts = kernels.in_parallel(advance, len(groups), len(pool) * space.tiers[0].codes.shape[1])
    searches = [search for part in parts for search in part]
    broad = [place for place, (_, work) in enumerate(searches) if work.size]
    if len(broad) >= _QUERIES_WORTH_A_PRODUCT:
        probes, products = _multiply_together(space, [searches[place][0] for place in broad])
        for place, probe, known in zip(broad, probes, products, strict=True):
            query, work = searches[place]
            searches[place] = query, work._replace(probe=probe, known=known, size=len(work.rows))
    return [_finish(space, *search) for search in searches]


def _advance(space: scan.Space, group: list[Search], has_helpers: bool) -> list[Search]:
    """Narrow a group of new searches, until each is done or broad.

    A broad one has over a quarter of the whole-row codes to read. They take the tiers in rounds, so
    that each finds a band and its directions still in the processor's cache.
    """
    broad_size = space.tiers[-1].codes.size // 4
    if len(first := [search for search in group if search[1].tier == 0]) > 1:
        # One length of tuple makes one compiled kernel.
        padded = tuple((first * _QUERIES_IN_A_GROUP)[:_QUERIES_IN_A_GROUP])
        kernels.call_helpers(scan.measure_together, has_helpers * first[0][1].size, space, padded)
        scan.measure_together(space, padded)
    for tier in range(TIERS):
        for place, (query, work) in enumerate(group):
            if work.size and work.tier == tier and (tier < scan.WHOLE or work.size <= broad_size):
                if has_helpers and tier:
                    kernels.call_helpers(scan.narrow, work.size, space, query, work, 0)
                group[place] = query, scan.narrow(space, query, work, 1)
    return group


def _multiply_together(
    space: scan.Space, queries: list[scan.Query]
) -> tuple[list[kernels.Probe], Array]:
    """Encode queries in int8, and multiply them by all whole-row codes in one matrix product."""
    import numkong

    codes = space.tiers[-1].codes
    probes = [kernels.probe(query.across, space.damping, 127) for query in queries]
    packed = numkong.dots_pack(np.array([each.weights for each in probes], np.int8), dtype="int8")
    products = np.empty((len(probes), len(codes)), np.int32)

    def multiply(part: slice) -> None:
        for start in range(part.start, part.stop, 1024):
            block = slice(start, min(start + 1024, part.stop))
            products[:, block] = np.asarray(numkong.dots_packed(codes[block], packed)).T

    kernels.in_parallel(multiply, len(codes), codes.shape[1])
    return probes, products


def _read_only(values: Array | None) -> Array:
    """Return a read-only view, which is empty for None.

    numba compiles anew for each mix of argument types, and being writable is part of a type.
    """
    if values is None:
        return _ABSENT
    view = values.view()
    view.flags.writeable = False
    return view
