"""The compiled pass that narrows a set of rows by one tier.

It is bound by memory, so it reads each byte once, asks for it ahead of time, and writes little.
"""

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.sketch.compiling import compiled, inlined, prefetch

Index = np.uint64
Side = tuple[Array, Array, Array, Array]
"""A tier's codes and terms, and a query's weights and factors for it."""
Form = tuple[Array, Array, Array, float, float]
"""The rows' lengths along the axis; then a `Linear`'s gain, offset, shift and shift_error."""

_BLOCK = 256
_PIECE = 384
_LEAD_BYTES = 3072


@compiled
def narrow(
    tier: Side, whole: Side, form: Form, known: Array, rows: Array, k: int, seeds: int, floor: float
) -> tuple[Array, Array, Array]:
    """The rows that may reach the top k, their ceilings, and scores that some certainly reach.

    `rows` ascend, and k rows are already known to reach `floor`. A prefix's own lower bounds are
    weak, so better ones come from measuring its `seeds` favourite rows in full. `known` is empty,
    or holds every row's product with the weights.
    """
    seeds = min(seeds, len(rows))
    middles, tops = np.empty(max(_BLOCK, seeds)), np.empty(max(_BLOCK, seeds))
    best, places = np.full(seeds, -np.inf), np.zeros(seeds, np.int64)
    # Kept in float32, as differences from the first, so that they stay both small and precise.
    ceilings, anchor = np.empty(len(rows), np.float32), 0.0
    for start in range(0, len(rows), _BLOCK):
        count = min(_BLOCK, len(rows) - start)
        intervals(tier, form, known, rows, start, count, middles, tops)
        anchor = anchor if start else middles[0]
        for i in range(count):
            above = tops[i] - anchor if tops[i] - anchor > -1e38 else -1e38
            ceilings[np.uint64(start + i)] = above + (abs(above) * 2.0**-22 + 1e-37)
        bar = best[0]
        for i in range(count):
            if middles[i] > bar:
                bar = _replace_least(best, places, middles[i], start + i)

    favourites = np.empty(seeds, np.int64)
    for i in range(seeds):
        favourites[i] = rows[places[i]]
    intervals(whole, form, known[:0], favourites, 0, seeds, middles, tops)
    floors, unused = np.full(k, -np.inf), np.zeros(k, np.int64)
    for i in range(seeds):
        if 2 * middles[i] - tops[i] > floors[0]:
            _replace_least(floors, unused, 2 * middles[i] - tops[i], 0)

    # A difference is rounded by up to 2^-53 of the anchor, and this allows for that.
    slack = abs(anchor) * 2.0**-50
    bar, count = max(floor, floors[0]) - anchor - slack, 0
    for i in range(len(rows)):
        count += ceilings[np.uint64(i)] >= bar
    kept, kept_ceilings, count = np.empty(count + 1, np.int64), np.empty(count + 1), 0
    for i in range(len(rows)):
        kept[np.uint64(count)] = i
        count += ceilings[np.uint64(i)] >= bar
    first, is_run = rows[0], rows[-1] - rows[0] == len(rows) - 1
    for i in range(count):
        place = np.uint64(kept[i])
        kept_ceilings[i] = ceilings[place] + anchor + slack
        kept[i] = first + kept[i] if is_run else rows[place]
    return kept[:count], kept_ceilings[:count], floors


@compiled
def intervals(
    side: Side,
    form: Form,
    known: Array,
    rows: Array,
    start: int,
    count: int,
    middles: Array,
    tops: Array,
) -> None:
    """The middle and the top of the interval that holds each row's score; `tiers` derives it."""
    codes, terms, weights, factors = side
    along, gain, offset, shift, shift_error = form
    query = (factors[0], factors[1], factors[2], factors[3], factors[4], factors[5])
    is_run = rows[start + count - 1] - rows[start] == count - 1 and count == _BLOCK
    if len(known):
        for i in range(count):
            middles[i] = known[rows[start + i]]
    elif is_run and len(weights) == 64:
        _multiply_run(codes, terms, along, weights, rows[start], middles)
    else:
        _multiply(codes, terms, along, weights, rows, start, count, middles)
    flat, first = terms.reshape(-1), np.uint64(rows[start])
    if is_run:  # The same loop twice, because this one vectorises.
        for i in range(_BLOCK):
            row = first + np.uint64(i)
            middles[i], tops[i] = _interval(flat, along, row, query, middles[i])
    else:
        for i in range(count):
            row = np.uint64(rows[np.uint64(start + i)])
            middles[i], tops[i] = _interval(flat, along, row, query, middles[i])
    for i in range(count if len(gain) else 0):
        middles[i] *= gain[np.uint64(rows[start + i])]
        tops[i] *= gain[np.uint64(rows[start + i])]
    for i in range(count if len(offset) else 0):
        middles[i] -= shift * offset[np.uint64(rows[start + i])]
        tops[i] -= (shift - shift_error) * offset[np.uint64(rows[start + i])]


# Below, indices are unsigned, which spares numba's test for negative ones, and no array is sliced,
# which spares an atomic reference count. Either would halve the speed.


@inlined
def _interval(
    terms: Array, along: Array, row: Index, query: tuple[float, ...], product: float
) -> tuple[float, float]:
    on_axis, step, size, rest, error, slack = query
    at, one = row * np.uint64(4), np.uint64(1)
    middle = along[row] * on_axis + terms[at] * step * product
    radius = terms[at + one] * size + terms[at + one + one] * rest
    return middle, middle + radius + terms[at + np.uint64(3)] * error + slack


@inlined
def _product(codes: Array, row: Index, weights: Array, begin: int, length: int) -> int:
    """Exact, and with every step kept narrow so that it compiles to 16-bit multiply-adds."""
    total = np.int32(0)
    for step in range(length):
        j = np.uint64(begin) + np.uint64(step)
        total = np.int32(total + np.int32(np.int16(codes[row, j])) * np.int32(weights[j]))
    return int(total)


@inlined
def _multiply_run(
    codes: Array, terms: Array, along: Array, weights: Array, first: int, products: Array
) -> None:
    """A block of neighbouring rows of the first tier, which is most of an unfiltered search."""
    for line in range(0, 16 * _BLOCK, 64):
        prefetch(terms.ctypes.data + np.uint64(16 * first + line))
    for line in range(0, 8 * _BLOCK, 64):
        prefetch(along.ctypes.data + np.uint64(8 * first + line))
    address = codes.ctypes.data + np.uint64(_LEAD_BYTES)
    for i in range(_BLOCK):
        row = np.uint64(first + i)
        prefetch(address + row * np.uint64(64))
        products[i] = _product(codes, row, weights, 0, 64)


@inlined
def _multiply(
    codes: Array,
    terms: Array,
    along: Array,
    weights: Array,
    rows: Array,
    start: int,
    count: int,
    products: Array,
) -> None:
    """Survivors are scattered, so the processor cannot guess which row comes next."""
    width, last = len(weights), len(rows) - 1
    lead, whole_pieces = max(1, _LEAD_BYTES // width), width - width % _PIECE
    address, terms_address, along_address = codes.ctypes.data, terms.ctypes.data, along.ctypes.data
    for i in range(count):
        row, total = np.uint64(rows[np.uint64(start + i)]), 0
        coming = address + np.uint64(rows[np.uint64(min(start + i + lead, last))] * width)
        prefetch(terms_address + row * np.uint64(16))
        prefetch(along_address + row * np.uint64(8))
        for piece in range(0, whole_pieces, _PIECE):
            for line in range(0, _PIECE, 64):
                prefetch(coming + np.uint64(piece + line))
            total += _product(codes, row, weights, piece, _PIECE)
        if whole_pieces < width:
            prefetch(coming + np.uint64(whole_pieces))
            total += _product(codes, row, weights, whole_pieces, width - whole_pieces)
        products[i] = total


@compiled
def _replace_least(heap: Array, places: Array, value: float, place: int) -> float:
    """Put a value into a heap of the largest seen, in place of its least. Returns the new least."""
    slot = 0
    while 2 * slot + 1 < len(heap):
        child = 2 * slot + 1
        if child + 1 < len(heap) and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= value:
            break
        heap[slot], places[slot], slot = heap[child], places[child], child
    heap[slot], places[slot] = value, place
    return float(heap[0])
