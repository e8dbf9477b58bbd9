"""The compiled pass that narrows a set of rows by one tier."""

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.sketch.compiling import compiled, inlined, prefetch

Side = tuple[Array, Array, Array, Array]
"""A tier's codes and terms, and a query's weights and factors for it."""
Form = tuple[Array, Array, Array, float, float]
"""The rows' lengths along the axis; then a `Linear`'s gain, offset, shift and shift_error."""

_BLOCK = 256


@compiled
def narrow(
    tier: Side, whole: Side, form: Form, known: Array, rows: Array, k: int, seeds: int, floor: float
) -> tuple[Array, Array, Array]:
    """The rows that may reach the top k, their ceilings, and scores that some certainly reach.

    k rows are already known to reach `floor`. A prefix's own lower bounds are weak, so better
    ones come from measuring its `seeds` favourite rows in full. `known` is empty, or holds every
    row's product with the weights.
    """
    estimates, ceilings = _intervals(tier, form, known, rows)
    favourites = rows[_largest(estimates, min(seeds, len(rows)))]
    floors, tops = _intervals(whole, form, known[:0], favourites)
    for i in range(len(floors)):
        floors[i] -= tops[i] - floors[i]
    if len(floors) >= k:
        floor = max(floor, floors[_largest(floors, k)[0]])

    kept, count = np.empty(len(rows), np.int64), 0
    for i in range(len(rows)):
        if ceilings[i] >= floor:
            kept[count], ceilings[count] = rows[i], ceilings[i]
            count += 1
    return kept[:count], ceilings[:count], floors


@compiled
def _intervals(side: Side, form: Form, known: Array, rows: Array) -> tuple[Array, Array]:
    """The middle and the top of the interval that holds each row's score; `tiers` derives it."""
    codes, terms, weights, factors = side
    along, gain, offset, shift, shift_error = form
    on_axis, step, size = factors[0], factors[1], factors[2]
    rest, error, slack = factors[3], factors[4], factors[5]
    estimates, ceilings = np.empty(len(rows)), np.empty(len(rows))
    products = np.empty(_BLOCK, np.int32)
    for start in range(0, len(rows), _BLOCK):
        count = min(_BLOCK, len(rows) - start)
        if len(known):
            for i in range(count):
                products[i] = known[rows[start + i]]
        elif len(weights) == 64:  # A width that the compiler knows is three times as fast.
            _multiply(codes, weights, 64, rows, start, count, products)
        else:
            _multiply(codes, weights, len(weights), rows, start, count, products)
        for i in range(count):
            at = np.uint64(start + i)
            row = np.uint64(rows[at])
            middle = along[row] * on_axis + terms[row, 0] * step * products[i]
            radius = terms[row, 1] * size + terms[row, 2] * rest + terms[row, 3] * error
            estimates[at], ceilings[at] = middle, middle + radius + slack
    for i in range(len(rows) if len(gain) else 0):
        estimates[i] *= gain[rows[i]]
        ceilings[i] *= gain[rows[i]]
    for i in range(len(rows) if len(offset) else 0):
        estimates[i] -= shift * offset[rows[i]]
        ceilings[i] -= (shift - shift_error) * offset[rows[i]]
    return estimates, ceilings


@inlined
def _multiply(
    codes: Array, weights: Array, width: int, rows: Array, start: int, count: int, products: Array
) -> None:
    """Exact, and with every step kept narrow so that it compiles to 16-bit multiply-adds."""
    lead = max(1, 4096 // width)
    for i in range(count):
        # Survivors are scattered, so the processor cannot guess which row comes next.
        coming = np.uint64(rows[np.uint64(min(start + i + lead, len(rows) - 1))] * width)
        for line in range(0, min(width, 2048), 64):
            prefetch(codes.ctypes.data + coming + np.uint64(line))
        row, total = np.uint64(rows[np.uint64(start + i)]), np.int32(0)
        for j in range(width):
            total = np.int32(total + np.int32(np.int16(codes[row, j])) * np.int32(weights[j]))
        products[i] = total


@compiled
def _largest(values: Array, count: int) -> Array:
    """Where the `count` largest values are, as a heap with the least of them first."""
    heap = np.arange(count)
    for slot in range(count // 2 - 1, -1, -1):
        _sink(values, heap, slot)
    bar = values[heap[0]]
    for i in range(count, len(values)):
        if values[np.uint64(i)] > bar:
            heap[0] = i
            _sink(values, heap, 0)
            bar = values[heap[0]]
    return heap


@compiled
def _sink(values: Array, heap: Array, slot: int) -> None:
    while 2 * slot + 1 < len(heap):
        child = 2 * slot + 1
        if child + 1 < len(heap) and values[heap[child + 1]] < values[heap[child]]:
            child += 1
        if values[heap[child]] >= values[heap[slot]]:
            return
        heap[slot], heap[child] = heap[child], heap[slot]
        slot = child
