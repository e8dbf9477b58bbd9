"""The numba kernels that encode rows and queries, and how kernels are compiled and run.

They release the GIL. Sums may be reordered and fused, which lets them use vector instructions, and
the error bounds hold for any order. Nothing else of fast-math is switched on.
"""

import contextlib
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
from manifold.search.sketch.encoding import HALF_STEP, SUM_BLOCK, UNIT, omitted_norm
from manifold.storage import threads

P = ParamSpec("P")
T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Waking a thread costs about as much as reading this many bytes.
_BYTES_WORTH_A_THREAD = 4 * 2**20
LEAD_BYTES = 6144
"""How far ahead of its reads a loop prefetches."""
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a kernel on first use, and cache the machine code on disk if possible."""
    try:
        return cast(Callable[P, T], numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # There is nowhere to keep compiled code, as in a read-only container.
        return cast(Callable[P, T], numba.njit(**_OPTIONS)(function))


def helper(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a function that only kernels call, which takes less time."""
    return cast(Callable[P, T], numba.njit(**_OPTIONS, **_NO_WRAPPERS)(function))


def without_allocation(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a helper that makes no arrays, without numba's atomic reference counts."""
    return cast(Callable[P, T], numba.njit(_nrt=False, **_OPTIONS, **_NO_WRAPPERS)(function))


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


def call_helpers(kernel: Callable[..., object], size: int, *arguments: object) -> None:
    """Start a kernel on as many other cores as reading `size` bytes is worth, and do not wait."""
    for _ in range(min(_CORES - 1, size // _BYTES_WORTH_A_THREAD)):
        with contextlib.suppress(RuntimeError):  # Pools refuse work once the main thread has ended.
            _workers(os.getpid()).submit(kernel, *arguments)


# Encoding: rows and queries to integers, and rows back to floats.

Halves = tuple[Array, Array, Array]


@inlined
def unpack(halves: Halves, row: int, bits: Array) -> Array:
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
        vector, rest, shrink, total = unpack(halves, row, bits), across[i], 1 / norms[row], 0.0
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
def project(directions: Array, vectors: Array, projected: Array, first: int, last: int) -> None:
    """Do `Basis.project` for a few queries, onto the directions from `first` up to `last`.

    BLAS would leave threads spinning on a scan's cores.
    """
    width, address = directions.shape[1], directions.ctypes.data + np.uint64(LEAD_BYTES)
    for i in range(first, last):
        for query in range(len(vectors)):
            total = 0.0
            for start in range(0, width, SUM_BLOCK):
                length = min(SUM_BLOCK, width - start)
                for line in range(0, 0 if query else 2 * length, 64):
                    prefetch(address + np.uint64(2 * (i * width + start) + line))
                if length == SUM_BLOCK:  # A constant length is unrolled.
                    total += _dot(directions, i, vectors, query, start, SUM_BLOCK)
                else:
                    total += _dot(directions, i, vectors, query, start, length)
            projected[query, i] = total * UNIT


@inlined
def _dot(left: Array, i: int, right: Array, k: int, start: int, length: int) -> float:
    total = np.float32(0)
    for step in range(length):
        j = np.uint64(start + step)
        total += np.float32(left[np.uint64(i), j]) * right[np.uint64(k), j]
    return float(total)


@compiled
def split_queries(directions: Array, axis: Array) -> tuple[Array, Array, Array]:
    """Return each query's length along `axis` and norm across it, and that part in two dtypes."""
    lengths, across = np.zeros((len(directions), 2)), np.empty(directions.shape)
    for query in range(len(directions)):
        along = squares = 0.0
        for j in range(len(axis)):
            along += directions[query, j] * axis[j]
        for j in range(len(axis)):
            across[query, j] = directions[query, j] - along * axis[j]
            squares += across[query, j] ** 2
        lengths[query, 0], lengths[query, 1] = along, squares**0.5
    return lengths, across, across.astype(np.float32)


_omitted_norm = inlined(omitted_norm)


@compiled
def probe(
    values: Array, damping: Array, lengths: Array, drift: float, limit: int
) -> tuple[Array, Array]:
    """Encode queries for one tier, as integer weights of at most `limit`, and factors.

    A query's factors are its length along the axis, the step of its weights, what multiplies each
    of a row's three terms in the radius, and the share of its norm that the tier leaves out. The
    step keeps any sum of weights times int8 codes inside an int32. `drift` is 0 for whole rows.
    """
    width = len(damping)
    weights, factors = np.empty((len(values), width), np.int16), np.zeros((len(values), 6))
    wanted = np.empty(width)
    bits = wanted.view(np.int64)
    for query in range(len(values)):
        kept = total = size = missed = error = 0.0
        for j in range(width):
            wanted[j] = values[query, j] / damping[j]
            kept += values[query, j] ** 2
            total, size = total + abs(wanted[j]), size + wanted[j] ** 2
        largest = 0
        for j in range(width):
            largest = max(largest, bits[j] & (2**63 - 1))
        step = max(float(np.int64(largest).view(np.float64)) / limit, total * 127 / 2**30, 1e-100)
        inverse = 1 / step
        for j in range(width):
            rounded = np.rint(wanted[j] * inverse)
            weights[query, j] = np.int32(rounded)
            miss = wanted[j] - rounded * step
            missed, error = missed + abs(miss), error + miss**2
        own, norm = factors[query], lengths[query, 1]
        own[0], own[1] = lengths[query, 0], step
        if drift:
            own[2], own[3] = HALF_STEP * total + 127 * missed, _omitted_norm(norm, kept**0.5, drift)
            own[5] = own[3] / max(norm, 1e-300)
        else:
            own[3], own[4] = size**0.5, error**0.5
    return weights, factors


@compiled
def widen(halves: Halves, rows: Array) -> Array:
    """Do `RowSnapshot.float64_vectors` in one pass."""
    bits = np.empty(halves[0].shape[1], np.uint32)
    wide = np.empty((len(rows), len(bits)))
    for i, row in enumerate(rows):
        vector = unpack(halves, row, bits)
        for j in range(len(bits)):
            wide[i, j] = vector[j]
    return wide
