"""The compiled loops. They release the GIL, and `in_parallel` spreads them over the cores.

Sums may be reordered and fused, which is what lets them use vector instructions; the bounds in
`basis` hold for any order. Nothing else of fast-math is switched on.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar, cast

import numba
import numpy as np

from manifold.schemas.tensors import Array

P = ParamSpec("P")
T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_BYTES_WORTH_A_THREAD = 4 * 2**20


def _compiled(function: Callable[P, T]) -> Callable[P, T]:
    jit = numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")
    return cast(Callable[P, T], jit(function))


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(CORES, thread_name_prefix="manifold-scan")


def in_parallel(work: Callable[[slice], object], count: int, bytes_each: int) -> None:
    """Call `work` on slices that together cover `count` items."""
    parts = max(1, min(CORES, count * bytes_each // _BYTES_WORTH_A_THREAD))
    first, *others = (slice(count * i // parts, count * (i + 1) // parts) for i in range(parts))
    pending = [(_workers(os.getpid()).submit(work, part), part) for part in others]
    work(first)
    for future, part in pending:
        if future.cancel():  # The workers are busy with other queries.
            work(part)
        else:
            future.result()


@_compiled
def split(vectors: Array, norms: Array, axis: Array, along: Array, across: Array) -> None:
    """Each unit vector's length along `axis`, and what is left. The subtraction is in float64."""
    for row in range(len(vectors)):
        vector, rest, shrink, total = vectors[row], across[row], 1 / norms[row], 0.0
        for j in range(len(axis)):
            total += vector[j] * axis[j]
        along[row] = total * shrink
        for j in range(len(axis)):
            rest[j] = (vector[j] - total * axis[j]) * shrink


@_compiled
def quantize(values: Array, damping: Array, codes: Array, measures: Array) -> None:
    """int8 codes of `values * damping`. Measures: the step, and the norms of error and value."""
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
        step = np.float32(max(np.int32(largest).view(np.float32), 1e-30) / 127)
        inverse, error, size = np.float32(1) / step, np.float32(0), np.float32(0)
        for j in range(width):
            rounded = np.rint(damped[j] * inverse)
            code[j] = np.int8(np.int32(rounded))
            missed = damped[j] - rounded * step
            error += missed * missed
            size += damped[j] * damped[j]
        measures[row, 0], measures[row, 1], measures[row, 2] = step, error**0.5, size**0.5


@_compiled
def intervals(
    codes: Array,
    terms: Array,
    along: Array,
    rows: Array,
    weights: Array,
    factors: Array,
    estimates: Array,
    ceilings: Array,
) -> None:
    """For each of `rows`, the middle and the top of the interval that holds its score."""
    on_axis, size, rest, slack = factors[0], factors[1], factors[2], factors[3]
    width = np.uint64(len(weights))
    for i in range(len(rows)):
        row, total = np.uint64(rows[i]), np.float32(0)
        for j in range(width):
            total += np.float32(codes[row, j]) * weights[j]
        estimate = along[row] * on_axis + np.float64(terms[row, 0]) * total
        estimates[i] = estimate
        ceilings[i] = estimate + terms[row, 1] * size + terms[row, 2] * rest + slack


@_compiled
def largest(values: Array, count: int) -> Array:
    """Where the `count` largest values are, in no order. One pass, for a small count."""
    places = np.arange(count)
    weakest = values[:count].argmin()
    bar = values[weakest]
    for i in range(count, len(values)):
        if values[i] > bar:
            places[weakest], bar = i, np.inf
            for slot in range(count):
                if values[places[slot]] < bar:
                    weakest, bar = slot, values[places[slot]]
    return places
