"""How the kernels are compiled, and spread over the cores.

They release the GIL. Sums may be reordered and fused, which is what lets them use vector
instructions, and the bounds hold for any order. Nothing else of fast-math is switched on.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from manifold.storage import threads

P = ParamSpec("P")
T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Waking a thread costs about as much as reading this many bytes.
_BYTES_WORTH_A_THREAD = 4 * 2**20
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    try:
        return cast(Callable[P, T], numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # There is nowhere to keep compiled code, as in a read-only container.
        return cast(Callable[P, T], numba.njit(**_OPTIONS)(function))


def inlined(function: Callable[P, T]) -> Callable[P, T]:
    return cast(Callable[P, T], numba.njit(inline="always", **_OPTIONS)(function))


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, address: Any) -> Any:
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
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_CORES, thread_name_prefix="manifold-scan")


def in_parallel(work: Callable[[slice], T], count: int, bytes_each: int) -> list[T]:
    """The results of `work` on slices that together cover `count` items."""
    parts = max(1, min(_CORES, count * bytes_each // _BYTES_WORTH_A_THREAD))
    first, *others = (slice(count * i // parts, count * (i + 1) // parts) for i in range(parts))
    pending = [(threads.start(_workers(os.getpid()), work, part), part) for part in others]
    # A part that can still be cancelled found the workers busy with other queries.
    return [work(first), *(work(part) if job.cancel() else job.result() for job, part in pending)]
