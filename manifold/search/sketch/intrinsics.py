"""Operations that numba cannot say. They are plain LLVM, which compiles for any processor."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32


@intrinsic  # type: ignore[untyped-decorator]
def fetch_add(typing_context: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Add to one of an array's int64 counters atomically, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counters)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [arguments[1]]), arguments[2], "seq_cst")

    return numba.int64(counters, numba.int64, numba.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def is_set(typing_context: Any, counters: Any, index: Any) -> Any:
    """Read such a counter. If it is not 0, all that was written before it rose can be seen too."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counters)(context, builder, arguments[0]).data
        return builder.load_atomic(builder.gep(data, [arguments[1]]), "acquire", 8)

    return numba.int64(counters, numba.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def at_least_64(typing_context: Any, address: Any, bar: Any) -> Any:
    """Return a bit for each of 64 float32 values at an address: whether it reaches `bar`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, index = ir.VectorType(ir.FloatType(), 64), ir.IntType(32)
        values = builder.load(builder.inttoptr(arguments[0], kind.as_pointer()), align=4)
        one = builder.insert_element(kind(None), arguments[1], index(0))
        bars = builder.shuffle_vector(one, one, ir.VectorType(index, 64)(None))
        return builder.bitcast(builder.fcmp_ordered(">=", values, bars), ir.IntType(64))

    return numba.int64(address, numba.float32), emit


@intrinsic  # type: ignore[untyped-decorator]
def multiply_16(
    typing_context: Any, codes: Any, length: Any, rows: Any, weights: Any, products: Any
) -> Any:
    """Multiply 16 rows of codes by the weights. Their `length` is a multiple of `LANES`.

    The other arguments are addresses. The rows' sums are folded together, which takes half the time
    of folding each by itself.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        codes, length, rows, weights, products = arguments
        int32, lanes = ir.IntType(32), ir.VectorType(ir.IntType(32), 16)

        def pointer(address: Any, kind: Any, index: Any) -> Any:
            return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])

        def load(address: Any, bits: int, piece: Any) -> Any:
            kind = ir.VectorType(ir.IntType(bits), LANES)
            narrow = builder.load(pointer(address, kind, piece), align=1)
            return builder.sext(narrow, ir.VectorType(int32, LANES))

        def add_pairs(left: Any, right: Any) -> Any:
            """Add neighbours among the first 32 lanes of two vectors that are laid end to end."""
            even, odd = (lanes(list(range(first, 32, 2))) for first in (0, 1))
            return builder.add(*(builder.shuffle_vector(left, right, mask) for mask in (even, odd)))

        def multiply(row: int, piece: Any) -> Any:
            number = builder.load(pointer(rows, length.type, int32(row)))
            own = builder.add(codes, builder.mul(number, length))
            terms = builder.mul(load(own, 8, piece), load(weights, 16, piece))
            return add_pairs(terms, terms)

        totals = [cgutils.alloca_once_value(builder, multiply(row, int32(0))) for row in range(16)]
        pieces = builder.udiv(length, length.type(LANES))
        with cgutils.for_range(builder, pieces, start=pieces.type(1)) as loop:
            for row, total in enumerate(totals):
                builder.store(builder.add(builder.load(total), multiply(row, loop.index)), total)
        sums = [builder.load(total) for total in totals]
        while len(sums) > 1:
            sums = list(map(add_pairs, sums[::2], sums[1::2]))
        builder.store(sums[0], pointer(products, lanes, int32(0)), align=1)
        return context.get_dummy_value()

    return numba.void(codes, numba.int64, rows, weights, products), emit
