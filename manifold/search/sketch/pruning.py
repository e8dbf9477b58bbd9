"""Narrow a pool of rows to a few candidates. A row goes only if k others are certain to beat it."""

from collections.abc import Sequence

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.metrics import LinearScore
from manifold.search.rows import RowSnapshot
from manifold.search.sketch import kernels, scan
from manifold.search.sketch.encoding import TIERS, Sketch

_QUERIES_WORTH_A_PRODUCT = 3
_BATCH_VALUES = 2**25
_MOST_IN_A_BATCH = 256
_ABSENT = np.frombuffer(b"", np.float64)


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
    pool = np.arange(min(64, len(sketch.along), len(rows.live)))
    direction = sketch.basis.axis.copy()  # A query's is writable, which is part of its type.
    candidates(sketch, rows, [LinearScore(direction)], pool, k=1)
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


def _begin(
    space: scan.Space, linear: LinearScore, pool: Array, k: int
) -> tuple[scan.Query, scan.Pass]:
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
    """Give each core some of the queries, and put off those that the bands prune little.

    These read most of the whole-row codes, so they share one pass over them.
    """
    broad_size = space.tiers[-1].codes.size // 4

    def is_broad(work: scan.Pass) -> bool:
        return work.tier == scan.WHOLE and work.size > broad_size

    def advance(linear: LinearScore) -> tuple[scan.Query, scan.Pass]:
        query, work = _begin(space, linear, pool, k)
        while work.size and not is_broad(work):
            work = scan.narrow(space, query, work, 1 + broad_size)
        return query, work

    first_size = len(pool) * space.tiers[0].codes.shape[1]
    parts = kernels.in_parallel(lambda part: [*map(advance, batch[part])], len(batch), first_size)
    states = [state for part in parts for state in part]
    broad = [place for place, (_, work) in enumerate(states) if work.size]
    if len(broad) >= _QUERIES_WORTH_A_PRODUCT:
        probes, products = _multiply_together(space, [states[place][0] for place in broad])
        for place, probe, known in zip(broad, probes, products, strict=True):
            query, work = states[place]
            states[place] = query, work._replace(probe=probe, known=known, size=len(work.rows))
    return [_finish(space, *state) for state in states]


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
