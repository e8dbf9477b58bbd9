"""The numba kernels that encode rows and queries, and how kernels are compiled and run.

They release the GIL. Sums may be reordered and fused, which lets them use vector instructions, and
the error bounds hold for any order. Nothing else of fast-math is switched on.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from manifold.schemas.tensors import Array
from manifold.search.sketch.encoding import HALF_STEP, SUM_BLOCK, UNIT
from manifold.storage import threads

P = ParamSpec("P")
T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
BYTES_WORTH_A_THREAD = 4 * 2**20
"""Less than this is read before another thread would have woken and done much of it."""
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
        read, keep, data = int32(0), int32(3), int32(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), read, keep, data])
        return context.get_dummy_value()

    return numba.void(address), emit


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """Return this process's pool. It is keyed by pid, since threads do not survive a fork."""
    return ThreadPoolExecutor(_CORES, thread_name_prefix="manifold-scan")


def in_parallel(work: Callable[[slice], T], count: int, bytes_each: int) -> list[T]:
    """Run `work` on slices that together cover `count` items, and return the results in order."""
    parts = max(1, min(_CORES, count * bytes_each // BYTES_WORTH_A_THREAD))
    first, *others = (slice(count * i // parts, count * (i + 1) // parts) for i in range(parts))
    pending = [(threads.submit_or_run(_workers(os.getpid()), work, part), part) for part in others]
    # A part that can still be cancelled found the workers busy with other queries.
    return [work(first), *(work(part) if job.cancel() else job.result() for job, part in pending)]


def call_helpers(kernel: Callable[..., object], size: int, *arguments: object) -> None:
    """Start a kernel on as many other cores as reading `size` bytes is worth, and do not wait."""
    for _ in range(min(_CORES - 1, size // BYTES_WORTH_A_THREAD)):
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


@helper
def project(directions: Array, vector: Array, projected: Array) -> None:
    """Do `Basis.project` for one query, with the same rounding."""
    width, coming = len(vector), directions.ctypes.data + np.uint64(LEAD_BYTES)
    narrow = np.empty(width, np.float32)
    for j in range(width):
        narrow[j] = vector[j]
    for i in range(len(directions)):
        total = 0.0
        for start in range(0, width, SUM_BLOCK):
            length = min(SUM_BLOCK, width - start)
            for line in range(0, 2 * length, 64):
                prefetch(coming + np.uint64(2 * (i * width + start) + line))
            if length == SUM_BLOCK:  # A constant length is unrolled.
                total += _dot(directions, i, narrow, start, SUM_BLOCK)
            else:
                total += _dot(directions, i, narrow, start, length)
        projected[i] = total * UNIT


@inlined
def _dot(directions: Array, i: int, vector: Array, start: int, length: int) -> float:
    total = np.float32(0)
    for step in range(length):
        j = np.uint64(start + step)
        total += np.float32(directions[np.uint64(i), j]) * vector[j]
    return float(total)


class Probe(NamedTuple):
    """A query's values in one tier, as integers."""

    weights: Array
    step: float
    reach: float
    """Times a row's step, this bounds what quantisation hides of a band's product."""
    size: float
    error: float


@compiled
def probe(values: Array, damping: Array, limit: int) -> Probe:
    """Encode a query for one tier, with weights of at most `limit`.

    The step keeps any sum of weights times int8 codes inside an int32.
    """
    weights, wanted = np.empty(len(values), np.int16), np.empty(len(values))
    bits, largest = wanted.view(np.int64), 0
    total = size = missed = error = 0.0
    for j in range(len(values)):
        wanted[j] = values[j] / damping[j]
        total, size = total + abs(wanted[j]), size + wanted[j] ** 2
    for j in range(len(values)):
        largest = max(largest, bits[j] & (2**63 - 1))
    step = max(float(np.int64(largest).view(np.float64)) / limit, total * 127 / 2**30, 1e-100)
    inverse = 1 / step
    for j in range(len(values)):
        rounded = np.rint(wanted[j] * inverse)
        weights[j] = np.int32(rounded)
        miss = wanted[j] - rounded * step
        missed, error = missed + abs(miss), error + miss**2
    return Probe(weights, step, HALF_STEP * total + 127 * missed, size**0.5, error**0.5)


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
