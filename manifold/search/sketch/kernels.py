"""The sketch's numba kernels, and how they are compiled and spread over the cores.

They release the GIL. Sums may be reordered and fused, which lets them use vector instructions, and
the error bounds hold for any order. Nothing else of fast-math is switched on.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from manifold.schemas.tensors import Array
from manifold.storage import threads

P = ParamSpec("P")
T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Waking a thread costs about as much as reading this many bytes.
_BYTES_WORTH_A_THREAD = 4 * 2**20
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a kernel on first use, and cache the machine code on disk if possible."""
    try:
        return cast(Callable[P, T], numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # There is nowhere to keep compiled code, as in a read-only container.
        return cast(Callable[P, T], numba.njit(**_OPTIONS)(function))


def inlined(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a helper into each kernel that calls it."""
    return cast(Callable[P, T], numba.njit(inline="always", **_OPTIONS)(function))


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, address: Any) -> Any:
    """Ask the processor to start loading the cache line at an address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, int32 = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        # "Used once" keeps a scan from flushing the interpreter out of the processor's caches.
        read, used_once, data = int32(0), int32(0), int32(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), read, used_once, data])
        return context.get_dummy_value()

    return numba.void(address), emit


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """Return this process's pool. It is keyed by pid, since threads do not survive a fork."""
    return ThreadPoolExecutor(_CORES, thread_name_prefix="manifold-scan")


def in_parallel(work: Callable[[slice], T], count: int, bytes_each: int) -> list[T]:
    """Run `work` on slices that together cover `count` items, and return the results in order."""
    parts = max(1, min(_CORES, count * bytes_each // _BYTES_WORTH_A_THREAD))
    first, *others = (slice(count * i // parts, count * (i + 1) // parts) for i in range(parts))
    pending = [(threads.submit_or_run(_workers(os.getpid()), work, part), part) for part in others]
    # A part that can still be cancelled found the workers busy with other queries.
    return [work(first), *(work(part) if job.cancel() else job.result() for job, part in pending)]


# Encoding: rows and queries to integers, and rows back to floats.

Halves = tuple[Array, Array, Array]


@inlined
def _unpack(halves: Halves, row: int, bits: Array) -> Array:
    """Rebuild one row's float32 vector in `bits`, a buffer that stays in the processor's cache."""
    high, low_row, low = halves
    for j in range(len(bits)):
        bits[j] = np.uint32(high[row, j]) << 16
    for j in range(len(bits) if low_row[row] >= 0 else 0):
        bits[j] |= low[low_row[row], j]
    return bits.view(np.float32)


@compiled
def split(
    halves: Halves, norms: Array, rows: Array, axis: Array, along: Array, across: Array
) -> None:
    """Write each unit vector's length along `axis`, and the remainder, subtracting in float64."""
    bits = np.empty(len(axis), np.uint32)
    for i, row in enumerate(rows):
        vector, rest, shrink, total = _unpack(halves, row, bits), across[i], 1 / norms[row], 0.0
        for j in range(len(axis)):
            total += vector[j] * axis[j]
        along[i] = total * shrink
        for j in range(len(axis)):
            rest[j] = (vector[j] - total * axis[j]) * shrink


@compiled
def quantize(values: Array, damping: Array, codes: Array, measures: Array) -> None:
    """Write int8 codes of `values * damping`, and for each row its step, error norm and norm."""
    width = codes.shape[1]
    damped = np.empty(width, np.float32)
    bits = damped.view(np.int32)
    for row in range(len(codes)):
        value, code = values[row], codes[row]
        for j in range(width):
            damped[j] = value[j] * damping[j]
        # Magnitudes order as their bits do, and an integer maximum vectorises.
        largest = np.int32(0)
        for j in range(width):
            largest = max(largest, np.int32(bits[j] & 0x7FFFFFFF))
        step = np.float32(max(float(np.int32(largest).view(np.float32)), 1e-30) / 127)
        inverse, error, size = np.float32(1) / step, np.float32(0), np.float32(0)
        for j in range(width):
            rounded = np.rint(damped[j] * inverse)
            code[j] = np.int8(np.int32(rounded))
            missed = damped[j] - rounded * step
            error += missed * missed
            size += damped[j] * damped[j]
        measures[row, 0], measures[row, 1], measures[row, 2] = step, error**0.5, size**0.5


@compiled
def project(directions: Array, vector: Array, block: int) -> Array:
    """Do `Basis.project` for one query. BLAS would leave threads spinning on a scan's cores."""
    result, narrow = np.zeros(len(directions)), vector.astype(np.float32)
    width, address = len(vector), directions.ctypes.data + np.uint64(4096)
    for i in range(len(directions)):
        for start in range(0, width, block):
            length, total = min(block, width - start), np.float32(0)
            for line in range(0, 2 * length, 64):
                prefetch(address + np.uint64(2 * (i * width + start) + line))
            for step in range(length):
                j = np.uint64(start + step)
                total += np.float32(directions[i, j]) * narrow[j]
            result[i] += total
    return result


@compiled
def to_weights(values: Array, damping: Array) -> tuple[Array, float, float, float]:
    """Return int16 weights for `values / damping`, their step, and the norms of value and error.

    The step keeps any sum of weights times int8 codes inside an int32.
    """
    largest = total = size = error = 0.0
    for j in range(len(damping)):
        wanted = values[j] / damping[j]
        largest, total, size = max(largest, abs(wanted)), total + abs(wanted), size + wanted**2
    step = max(largest / 32767, total * 127 / 2**30, 1e-100)
    weights = np.empty(len(damping), np.int16)
    for j in range(len(damping)):
        wanted = values[j] / damping[j]
        rounded = np.rint(wanted / step)
        weights[j] = rounded
        error += (wanted - rounded * step) ** 2
    return weights, step, size**0.5, error**0.5


@compiled
def widen(halves: Halves, rows: Array) -> Array:
    """Do `RowSnapshot.float64_vectors` in one pass."""
    bits = np.empty(halves[0].shape[1], np.uint32)
    wide = np.empty((len(rows), len(bits)))
    for i, row in enumerate(rows):
        vector = _unpack(halves, row, bits)
        for j in range(len(bits)):
            wide[i, j] = vector[j]
    return wide


# Scanning: the pass that narrows a set of rows by one tier. It is bound by memory, so it reads each
# byte once, prefetches it, and writes little.

Index = np.uint64
Side = tuple[Array, Array, Array, Array]
"""A tier's codes and terms, and a query's weights and factors for it."""
Form = tuple[Array, Array, Array, float, float]
"""The rows' lengths along the axis, then a `LinearScore`'s gain, offset, shift and shift_error."""

_BLOCK = 256
_PIECE = 384
_LEAD_BYTES = 3072


@compiled
def narrow(
    tier: Side, whole: Side, form: Form, known: Array, rows: Array, k: int, seeds: int, floor: float
) -> tuple[Array, Array, Array]:
    """Return the rows that may reach the top k, their upper bounds, and the k best lower bounds.

    `rows` ascend, and k rows are already known to reach `floor`. A prefix's own lower bounds are
    weak, so better ones come from measuring its `seeds` best rows with their whole-row codes.
    `known` is empty, or holds every row's product with the weights.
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
    """Write the middle and the top of each row's score interval. `encoding` derives the bound."""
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
    """Multiply one row's codes by the weights, exactly.

    Every step is kept narrow, so that it compiles to 16-bit multiply-adds.
    """
    total = np.int32(0)
    for step in range(length):
        j = np.uint64(begin) + np.uint64(step)
        total = np.int32(total + np.int32(np.int16(codes[row, j])) * np.int32(weights[j]))
    return int(total)


@inlined
def _multiply_run(
    codes: Array, terms: Array, along: Array, weights: Array, first: int, products: Array
) -> None:
    """Multiply a block of adjacent first-tier rows, which is most of an unfiltered search."""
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
    """Multiply scattered rows, prefetching each, since the processor cannot guess the next."""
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
    """Put a value into a min-heap in place of its least, and return the new least."""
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
