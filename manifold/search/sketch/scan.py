"""The compiled pass that narrows a set of rows by one tier of the sketch.

It is bound by memory, so it reads each byte once for all its queries, prefetches it, and writes
little. In the inner loops, indices are unsigned, since numba's test for negative ones would halve
the speed.

Scores are kept in float32, as differences from an anchor. Rounding keeps their order, so a row
whose interval reaches the floor still does after both are rounded.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from manifold.schemas.tensors import Array
from manifold.search.sketch.kernels import (
    LEAD_BYTES,
    Halves,
    compiled,
    helper,
    inlined,
    prefetch,
    unpack,
    without_allocation,
)

Index = np.uint64

_BLOCK = 256
_CHUNK_BYTES = 2**19
_FIRST_TIER = 64
_PIECE = 384
_BLOCKS_TIMES_K = 320
_SPARE_SEEDS = 2
_SPARE_SUSPECTS = 128
_ROWS_WORTH_A_SEED = 512


class Space(NamedTuple):
    """What a pass needs of every row, besides its codes."""

    halves: Halves
    norm: Array
    along: Array
    gain: Array
    """This and `offset` are those of the queries' `LinearScore`, or empty."""
    offset: Array


class Queries(NamedTuple):
    """A batch of queries, with the best rows found for each so far."""

    directions: Array
    forms: Array
    """Each one's shift, shift error and tolerance, as in `LinearScore`, and its anchor."""
    floors: Array
    """For each, a min-heap of k scores that the rows in `leaders` are certain to reach."""
    leaders: Array


class Side(NamedTuple):
    """A tier's codes and terms, and the queries' weights and factors for it."""

    codes: Array
    terms: Array
    weights: Array
    factors: Array
    known: Array
    """Empty, or the product of each query's weights with every row's codes."""


class Board(NamedTuple):
    """Where the threads of one pass put their results, which come a chunk of rows at a time."""

    chunk: int
    """The number of rows in a chunk."""
    progress: Array
    """Nonzero for each chunk that is done, and lastly the number of chunks that were claimed."""
    ceilings: Array
    """For each query, the top of every row's interval, less an anchor."""
    middles: Array
    """For each query and chunk, the best middle at each place in a block. Seeds come from these."""
    places: Array
    """Where in the pass's rows each of those middles is."""


def board(queries: int, rows: int, row_bytes: int, k: int) -> Board:
    """Make a board for a pass. The greater k is, the more of the rows may become seeds."""
    chunk = _BLOCK * max(1, min(_CHUNK_BYTES // row_bytes // _BLOCK, _BLOCKS_TIMES_K // k))
    chunks = -(-rows // chunk)
    return Board(
        chunk,
        np.zeros(chunks + 1, np.int64),
        np.empty((queries, rows + _BLOCK), np.float32),
        np.empty((queries, chunks * _BLOCK), np.float32),
        np.empty((queries, chunks * _BLOCK), np.int32),
    )


@compiled
def narrow(
    space: Space,
    queries: Queries,
    members: Array,
    side: Side,
    rows: Array,
    board: Board,
    finer: Side,
    leads: bool,
) -> list[Array]:
    """Return, for each query in `members`, those of the ascending `rows` that may reach its top k.

    Threads that do not lead only help to measure. The leader never waits for them: it repeats a
    chunk that is still unfinished, and both then write the same values. `finer` picks among seeds.
    """
    chunks, kept = len(board.progress) - 1, []
    products, middles = np.empty(_BLOCK, np.int32), np.empty(_BLOCK, np.float32)
    best = np.empty((len(members), _BLOCK), np.float32)
    scratch = products, middles, best, np.empty((len(members), _BLOCK), np.int32)
    chunk = _fetch_add(board.progress, chunks, 1)
    while chunk < chunks:
        _measure(space, queries, members, side, rows, board, chunk, scratch)
        chunk = _fetch_add(board.progress, chunks, 1)
    for chunk in range(chunks if leads else 0):
        _measure(space, queries, members, side, rows, board, chunk, scratch)
    for slot in range(len(members) if leads else 0):
        query = members[slot]
        seeds = _seeds(space, queries, query, side, finer, rows, board, slot)
        floor = _raise_floor(space, queries, query, seeds)
        tolerance, anchor = queries.forms[query, 2], queries.forms[query, 3]
        bar = floor - abs(floor) * tolerance if floor > -np.inf else floor
        kept.append(_reaching(rows, board.ceilings[slot], np.float32(bar - anchor)))
    return kept


@without_allocation
def _measure(
    space: Space,
    queries: Queries,
    members: Array,
    side: Side,
    rows: Array,
    board: Board,
    chunk: int,
    scratch: tuple[Array, Array, Array, Array],
) -> None:
    """Fill in one chunk of the board, with final values only, unless another thread has."""
    products, middles, best, places = scratch
    begin, end = chunk * board.chunk, min((chunk + 1) * board.chunk, len(rows))
    if _is_set(board.progress, chunk):
        return
    base = _start_of_run(rows[begin:end])
    for slot in range(len(members)):
        for i in range(_BLOCK):
            best[slot, i], places[slot, i] = -np.inf, 0
    for start in range(begin, end, _BLOCK):
        if _is_set(board.progress, chunk):
            return
        coming, count = rows[start:], min(_BLOCK, end - start)
        first = base + start - begin if base >= 0 else _start_of_run(coming[:count])
        for slot in range(len(members)):
            tops = board.ceilings[slot, start : start + count]
            _intervals(space, queries, members[slot], side, coming, first, products, middles, tops)
            for i in range(count):
                held, place = best[slot, i], places[slot, i]
                places[slot, i] = np.int32(start) if middles[i] > held else place
                best[slot, i] = max(held, middles[i])
    for slot in range(len(members)):
        for i in range(_BLOCK):
            board.middles[slot, np.uint64(chunk * _BLOCK + i)] = best[slot, i]
            board.places[slot, np.uint64(chunk * _BLOCK + i)] = places[slot, i] + i
    _fetch_add(board.progress, chunk, 1)


@inlined
def _start_of_run(rows: Array) -> int:
    """Return the first of these ascending rows if they are adjacent, and otherwise -1."""
    return int(rows[0]) if rows[-1] - rows[0] == len(rows) - 1 else -1


@without_allocation
def _intervals(
    space: Space,
    queries: Queries,
    query: int,
    side: Side,
    rows: Array,
    first: int,
    products: Array,
    middles: Array,
    tops: Array,
) -> None:
    """Write the middle and the top of the score intervals of the first `len(tops)` rows.

    `first` is the first of those rows if they are adjacent, and otherwise -1. `encoding` derives
    the bound.
    """
    along, terms, factors, form = space.along, side.terms, side.factors[query], queries.forms[query]
    on_axis, step, by_step, by_second = factors[0], factors[1], factors[2], factors[3]
    slack, shift, shift_error, anchor = _slack(queries), form[0], form[1], form[3]
    is_first_tier = side.codes.shape[1] == _FIRST_TIER and terms.shape[1] == 2
    is_run = is_first_tier and first >= 0 and len(tops) == _BLOCK
    if is_run:
        _multiply_run(side, along, query, first, products)
    elif len(side.known):
        for i in range(len(tops)):
            products[i] = side.known[query, rows[i]]
    else:
        _multiply(side, along, query, rows, products[: len(tops)])
    if is_run and not len(space.gain):  # The same sums as below, in a form that vectorises.
        pairs = terms[first : first + _BLOCK].reshape(2 * _BLOCK)
        for i in range(_BLOCK):
            middle = along[np.uint64(first + i)] * on_axis + pairs[2 * i] * step * products[i]
            radius = pairs[2 * i] * by_step + pairs[2 * i + 1] * by_second
            middles[i], tops[i] = middle - anchor, middle + radius + slack - anchor
        return
    last, by_third = np.uint64(terms.shape[1] - 1), factors[4]
    for i in range(len(tops)):
        row = np.uint64(rows[i])
        middle = along[row] * on_axis + terms[row, 0] * step * products[i]
        radius = terms[row, 0] * by_step + terms[row, 1] * by_second + terms[row, last] * by_third
        middles[i] = _linear(space, row, middle, shift) - anchor
        tops[i] = _linear(space, row, middle + radius + slack, shift - shift_error) - anchor


@inlined
def _linear(space: Space, row: Index, cosine: float, shift: float) -> float:
    """Turn a row's cosine with a query's direction into its `LinearScore`."""
    score = cosine * space.gain[row] if len(space.gain) else cosine
    return float(score - shift * space.offset[row] if len(space.offset) else score)


@inlined
def _slack(queries: Queries) -> float:
    """Bound the float64 rounding of a cosine."""
    return float(1e-13 + 16 * queries.directions.shape[1] * 2.0**-53)


@inlined
def _multiply_run(side: Side, along: Array, query: int, first: int, products: Array) -> None:
    """Multiply a block of adjacent first-tier rows, which is most of an unfiltered search."""
    codes, terms, axis = side.codes.ctypes.data, side.terms.ctypes.data, along.ctypes.data
    weights = side.weights.ctypes.data + np.uint64(2 * _FIRST_TIER * query)
    for i in range(0, _BLOCK, 16):
        here = codes + np.uint64(_FIRST_TIER * (first + i))
        for line in range(0, 16 * _FIRST_TIER, 64):
            prefetch(here + np.uint64(LEAD_BYTES + line))
        for line in range(0, 16 * 8, 64):
            prefetch(terms + np.uint64(8 * (first + i + _BLOCK) + line))
            prefetch(axis + np.uint64(8 * (first + i + _BLOCK) + line))
        _multiply_16(here, weights, products.ctypes.data + np.uint64(4 * i))


@without_allocation
def _multiply(side: Side, along: Array, query: int, rows: Array, products: Array) -> None:
    """Multiply scattered rows, prefetching each, since the processor cannot guess the next."""
    codes, terms, weights = side.codes, side.terms, side.weights[query]
    width = codes.shape[1]
    lead = max(1, min(32, LEAD_BYTES // width))
    for i in range(len(products)):
        row, total, done = np.uint64(rows[i]), 0, 0
        coming = codes.ctypes.data + np.uint64(rows[min(i + lead, len(rows) - 1)] * width)
        prefetch(terms.ctypes.data + row * np.uint64(terms.strides[0]))
        prefetch(along.ctypes.data + row * np.uint64(8))
        while done + _PIECE <= width:  # Pieces of a constant length are unrolled.
            total, done = total + _product(codes, row, weights, done, _PIECE, coming), done + _PIECE
        while done + 64 <= width:
            total, done = total + _product(codes, row, weights, done, 64, coming), done + 64
        if done < width:
            total += _product(codes, row, weights, done, width - done, coming)
        prefetch(coming + np.uint64(width - 1))
        products[i] = total


@inlined
def _product(
    codes: Array, row: Index, weights: Array, begin: int, length: int, coming: Index
) -> int:
    """Multiply a piece of one row's codes by the weights, and prefetch that of a coming row.

    Every step is kept narrow, so that it compiles to 16-bit multiply-adds.
    """
    for line in range(0, length, 64):
        prefetch(coming + np.uint64(begin + line))
    total = np.int32(0)
    for step in range(length):
        j = np.uint64(begin) + np.uint64(step)
        total = np.int32(total + np.int32(np.int16(codes[row, j])) * np.int32(weights[j]))
    return int(total)


@helper
def _seeds(
    space: Space,
    queries: Queries,
    query: int,
    side: Side,
    finer: Side,
    rows: Array,
    board: Board,
    slot: int,
) -> Array:
    """Return the most promising rows of a pass.

    A short prefix ranks badly, so a query's first seeds are picked from many more by a finer tier.
    """
    count = queries.floors.shape[1] + _SPARE_SEEDS
    picks_twice = queries.floors[query, 0] == -np.inf and finer.codes.shape[1] > side.codes.shape[1]
    more = count + _SPARE_SUSPECTS if picks_twice else min(len(rows) // _ROWS_WORTH_A_SEED, 64)
    seeds = _greatest(board.middles[slot], count + more)
    for i in range(len(seeds)):
        seeds[i] = rows[board.places[slot, seeds[i]]]
    if not picks_twice:
        return seeds
    scattered: Any = np.int64(-1)  # For a literal, numba would compile `_intervals` once more.
    products = np.empty(len(seeds), np.int32)
    middles, tops = np.empty(len(seeds), np.float32), np.empty(len(seeds), np.float32)
    _intervals(space, queries, query, finer, seeds, scattered, products, middles, tops)
    chosen = _greatest(middles, count)
    for i in range(len(chosen)):
        chosen[i] = seeds[chosen[i]]
    return chosen


@helper
def _raise_floor(space: Space, queries: Queries, query: int, seeds: Array) -> float:
    """Score seeds in full, since a tier's own lower bounds are weak. Returns the query's floor."""
    floors, leaders, form = queries.floors[query], queries.leaders[query], queries.forms[query]
    direction = queries.directions[query]
    bits = np.empty(len(direction), np.uint32)
    for row in seeds:
        repeats = 0
        for i in range(len(leaders)):
            repeats += leaders[i] == row
        if not repeats:
            vector, total = unpack(space.halves, row, bits), 0.0
            for j in range(len(direction)):
                total += vector[j] * direction[j]
            cosine = total / space.norm[row] - _slack(queries)
            score = _linear(space, np.uint64(row), cosine, form[0] + form[1])
            if score > floors[0]:
                _replace_least(floors, leaders, score, row)
    return float(floors[0])


@helper
def _greatest(values: Array, count: int) -> Array:
    """Return the places of the `count` greatest values above minus infinity, in any order."""
    heap, places, bar = np.empty(count), np.empty(count, np.int64), -np.inf
    for i in range(count):
        heap[i], places[i] = -np.inf, -1
    for i in range(len(values)):
        if values[i] > bar:
            bar = _replace_least(heap, places, np.float64(values[i]), i)
    found = 0
    for i in range(count):
        places[found] = places[i]
        found += places[i] >= 0
    return places[:found]


@without_allocation
def _replace_least(heap: Array, places: Array, value: float, place: int) -> float:
    """Put a value into a min-heap in place of its least, and return the new least."""
    slot = 0
    while 2 * slot + 1 < len(heap):
        child = 2 * slot + 1
        child += heap[min(child + 1, len(heap) - 1)] < heap[child]
        if heap[child] >= value:
            break
        heap[slot], places[slot], slot = heap[child], places[child], child
    heap[slot], places[slot] = value, place
    return float(heap[0])


@helper
def _reaching(rows: Array, ceilings: Array, bar: np.float32) -> Array:
    """Return the rows whose ceilings reach the bar."""
    count = 0
    for i in range(len(rows)):
        count += ceilings[i] >= bar
    kept, found, first = np.empty(count, np.int64), 0, _start_of_run(rows)
    for start in range(0, len(rows), 64):
        # The board has room to spare after the last row, and `count` keeps that out.
        mask = _at_least_64(ceilings.ctypes.data + np.uint64(4 * start), bar)
        while mask and found < count:
            place = start + trailing_zeros(mask)
            kept[np.uint64(found)] = first + place if first >= 0 else rows[np.uint64(place)]
            found, mask = found + 1, mask & (mask - 1)
    return kept


# Operations that numba cannot say. They are plain LLVM, which compiles for any processor.


@intrinsic  # type: ignore[untyped-decorator]
def _fetch_add(typing_context: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Add to one of an array's int64 counters atomically, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counters)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [arguments[1]]), arguments[2], "seq_cst")

    return numba.int64(counters, numba.int64, numba.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def _is_set(typing_context: Any, counters: Any, index: Any) -> Any:
    """Read such a counter. If it is not 0, all that was written before it rose can be seen too."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counters)(context, builder, arguments[0]).data
        return builder.load_atomic(builder.gep(data, [arguments[1]]), "acquire", 8)

    return numba.int64(counters, numba.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def _at_least_64(typing_context: Any, address: Any, bar: Any) -> Any:
    """Return a bit for each of 64 float32 values at an address: whether it reaches `bar`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, index = ir.VectorType(ir.FloatType(), 64), ir.IntType(32)
        values = builder.load(builder.inttoptr(arguments[0], kind.as_pointer()), align=4)
        one = builder.insert_element(kind(None), arguments[1], index(0))
        bars = builder.shuffle_vector(one, one, ir.VectorType(index, 64)(None))
        return builder.bitcast(builder.fcmp_ordered(">=", values, bars), ir.IntType(64))

    return numba.int64(address, numba.float32), emit


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_16(typing_context: Any, codes: Any, weights: Any, products: Any) -> Any:
    """Multiply 16 adjacent first-tier rows by the weights. Each argument is an address.

    The rows' sums are folded together, which takes half the time of folding each by itself.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def pointer(address: Any, offset: int, bits: int, count: int) -> Any:
            kind = ir.VectorType(ir.IntType(bits), count).as_pointer()
            return builder.inttoptr(builder.add(address, address.type(offset)), kind)

        def load(address: Any, offset: int, bits: int) -> Any:
            narrow = builder.load(pointer(address, offset, bits, 32), align=1)
            return builder.sext(narrow, ir.VectorType(ir.IntType(32), 32))

        def add_pairs(left: Any, right: Any) -> Any:
            """Add neighbours among the first 32 lanes of two vectors that are laid end to end."""
            lanes = ir.VectorType(ir.IntType(32), 16)
            even, odd = (lanes(list(range(first, 32, 2))) for first in (0, 1))
            return builder.add(*(builder.shuffle_vector(left, right, mask) for mask in (even, odd)))

        def multiply(row: int, start: int) -> Any:
            own = load(arguments[0], _FIRST_TIER * row + start, 8)
            terms = builder.mul(own, load(arguments[1], 2 * start, 16))
            return add_pairs(terms, terms)

        sums = [builder.add(multiply(row, 0), multiply(row, 32)) for row in range(16)]
        while len(sums) > 1:
            sums = list(map(add_pairs, sums[::2], sums[1::2]))
        builder.store(sums[0], pointer(arguments[2], 0, 32, 16), align=1)
        return context.get_dummy_value()

    return numba.void(codes, weights, products), emit
