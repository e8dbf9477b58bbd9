"""The compiled passes that take one query through the tiers of the sketch.

A pass gives each row a ceiling, scores the most promising rows in full to raise the floor, and
keeps the rows whose ceilings reach it. It is bound by memory, and whatever it reads also pushes the
interpreter out of the processor's caches. So it reads little, prefetches it, and goes on to the
next pass without returning to Python. In the inner loops, indices are unsigned, since numba's test
for negative ones would halve the speed.

Ceilings are kept in float32, as differences from an anchor. Rounding keeps their order, so a
ceiling that reaches the floor still does after both are rounded.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from manifold.schemas.tensors import Array
from manifold.search.sketch.encoding import TIERS, Tier, omitted_norm
from manifold.search.sketch.intrinsics import LANES, at_least_64, fetch_add, is_set, multiply_16
from manifold.search.sketch.kernels import (
    LEAD_BYTES,
    Halves,
    Probe,
    compiled,
    helper,
    inlined,
    prefetch,
    probe,
    project,
    unpack,
    without_allocation,
)

Index = np.uint64

WHOLE = TIERS - 1
"""The number of the whole-row tier."""

_BLOCK = 256
_CHUNK_BYTES = 2**19
_FIRST_BAND = 64
_LONGEST_BAND = 192
_GROUP = np.arange(16)
_PIECE = 384
_LEAD_ROWS = 32
_MOST_SPARE_SEEDS = 12
_ROWS_WORTH_A_SEED = 1024
_ROWS_WORTH_A_DIRECTION = 1.5
"""A band with fewer rows than this for each direction saves less than projecting onto it costs."""
_MOST_LEFT_OUT = 0.95
"""Bands that together leave out more of a query than this rule out nothing, and are not read."""
_LOWEST = float(np.finfo(np.float32).min)

_omitted_norm = inlined(omitted_norm)


class Space(NamedTuple):
    """A space's rows, its `Sketch` and its `Basis`, as the kernels take them."""

    halves: Halves
    norm: Array
    along: Array
    tiers: tuple[Tier, ...]
    """The last is repeated to make `TIERS`, so that one compiled kernel serves every width."""
    axis: Array
    directions: Array
    damping: Array
    prefix_damping: Array
    drift: float


class Form(NamedTuple):
    """The rest of a `LinearScore`. An absent gain or offset is empty."""

    gain: Array
    offset: Array
    shift: float
    shift_error: float
    tolerance: float


class Query(NamedTuple):
    """A query, split as the rows are, with the best rows found so far."""

    direction: Array
    form: Form
    on_axis: float
    across: Array
    norm: float
    """The norm of `across`."""
    projected: Array
    """Its values in the bands that it has entered."""
    reaches: Array
    """Its probe's `reach` in each of those bands."""
    anchor: float
    floors: Array
    """A min-heap of k scores that the rows in `leaders` are certain to reach."""
    leaders: Array


class Pass(NamedTuple):
    """One pass over some ascending rows, which threads share a chunk at a time."""

    size: int
    """The bytes that it reads, or 0 if the rows need no more narrowing."""
    tier: int
    rows: Array
    earlier: Array
    """The rows' ceilings after the band before, if this is a later band."""
    rests: tuple[float, float]
    """The query's `rest` before and after this band."""
    probe: Probe
    known: Array
    """Empty, or the product of the probe with every row's codes."""
    ceilings: Array
    progress: Array
    """Nonzero for each chunk that is done, and lastly the number of chunks that were claimed."""


@compiled
def begin(space: Space, direction: Array, form: Form, pool: Array, k: int) -> tuple[Query, Pass]:
    """Prepare a query for the top k of the ascending rows in `pool`, and its first pass."""
    across, on_axis, squares = np.empty(len(direction)), 0.0, 0.0
    for j in range(len(direction)):
        on_axis += direction[j] * space.axis[j]
    for j in range(len(direction)):
        across[j] = direction[j] - on_axis * space.axis[j]
        squares += across[j] ** 2
    # Differences from a typical cosine stay precise in float32, even where all are close to 1.
    anchor = 0.0 if len(form.gain) else space.along[pool[0]] * on_axis
    floors, leaders = _empty_heap(k)
    projected, reaches = np.empty(len(space.directions)), np.empty(TIERS)
    query = Query(
        direction, form, on_axis, across, squares**0.5, projected, reaches, anchor, floors, leaders
    )
    first: Any = np.int64(0)  # For a literal, numba would compile `_plan` once more.
    return query, _plan(space, query, first, pool, np.empty(0, np.float32), 0.0)


@compiled
def narrow(space: Space, query: Query, work: Pass, limit: int) -> Pass:
    """Run a pass and those after it, and return the first whose size is 0 or reaches `limit`.

    With a `limit` of 0, only help with this pass's ceilings. The leader never waits for a helper:
    it repeats a chunk that is still unfinished, and both then write the same values.
    """
    products = np.empty(_BLOCK, np.int32)
    while True:
        chunks = len(work.progress) - 1
        chunk = fetch_add(work.progress, chunks, 1)
        while chunk < chunks:
            _measure(space, query, work, chunk, products)
            chunk = fetch_add(work.progress, chunks, 1)
        if not limit:
            return work
        for chunk in range(chunks):
            if not is_set(work.progress, chunk):
                _measure(space, query, work, chunk, products)
        floor = _raise_floor(space, query, work)
        bar = floor - abs(floor) * query.form.tolerance if floor > -np.inf else floor
        rows, ceilings = _reaching(work.rows, work.ceilings, np.float32(bar - query.anchor))
        # Known products are of a query in int8, whose bounds are wide, so that tier is run again.
        if (work.tier == WHOLE and not len(work.known)) or len(rows) <= len(query.floors):
            rests, known, progress = work.rests, work.known, work.progress
            return Pass(0, work.tier, rows, ceilings, rests, work.probe, known, ceilings, progress)
        work = _plan(space, query, min(work.tier + 1, WHOLE), rows, ceilings, work.rests[1])
        if work.size >= limit:
            return work


@compiled
def measure_together(space: Space, group: tuple[tuple[Query, Pass], ...]) -> None:
    """Do for `narrow` the ceilings of passes over the same rows and tier, reading each chunk once.

    Any number of threads may help. A pass that is repeated in the group is measured once.
    """
    products, progress = np.empty(_BLOCK, np.int32), group[0][1].progress
    chunks = len(progress) - 1
    chunk = fetch_add(progress, chunks, 1)
    while chunk < chunks:
        for query, work in group:
            _measure(space, query, work, chunk, products)
        chunk = fetch_add(progress, chunks, 1)


@helper
def _plan(
    space: Space, query: Query, tier: int, rows: Array, earlier: Array, earlier_rest: float
) -> Pass:
    """Prepare a pass over a tier, or over the whole rows if that tier would not pay."""
    start, length, rest = 0, space.tiers[tier].codes.shape[1], 0.0
    for before in range(tier):
        start += space.tiers[before].codes.shape[1]
    is_band = length < len(space.axis) and len(rows) > _ROWS_WORTH_A_DIRECTION * length
    if is_band:
        rest = _project(space, query, start, start + length)
        if not tier and rest > _MOST_LEFT_OUT * query.norm:
            least = _project(space, query, length, len(space.directions))
            is_band = least <= _MOST_LEFT_OUT * query.norm
    if is_band:
        values = query.projected[start : start + length]
        damping = space.prefix_damping[start : start + length]
    else:
        tier, length, values, damping = WHOLE, len(space.axis), query.across, space.damping
    size, chunks = len(rows) * (length + 16), -(-len(rows) // _chunk_rows(length))
    progress = np.empty(chunks + 1, np.int64)
    for chunk in range(len(progress)):
        progress[chunk] = 0
    limit: Any = np.int64(32767)  # Not a literal, as in `begin`.
    encoded, known = probe(values, damping, limit), np.empty(0, np.int32)
    query.reaches[tier] = encoded.reach
    ceilings = np.empty(len(rows) + 64, np.float32)  # They are read 64 at a time.
    return Pass(size, tier, rows, earlier, (earlier_rest, rest), encoded, known, ceilings, progress)


@helper
def _project(space: Space, query: Query, start: int, end: int) -> float:
    """Project the query onto more of the directions, and return its `rest` after them."""
    project(space.directions[start:end], query.across, query.projected[start:end])
    squares = 0.0
    for i in range(end):
        squares += query.projected[i] ** 2
    return float(_omitted_norm(query.norm, squares**0.5, space.drift))


@without_allocation
def _measure(space: Space, query: Query, work: Pass, chunk: int, products: Array) -> None:
    """Write one chunk's ceilings, with final values only. `encoding` derives them."""
    (codes, terms), along, weights = space.tiers[work.tier], space.along, work.probe.weights
    corrects = 0 < work.tier < WHOLE
    before = space.tiers[work.tier - corrects].terms
    # Beside its terms, a row needs those of the band before, or else its length along the axis.
    beside = before.ctypes.data if corrects else along.ctypes.data
    is_grouped = work.tier < WHOLE and len(weights) % LANES == 0
    begin = chunk * _chunk_rows(len(weights))
    end = min(begin + _chunk_rows(len(weights)), len(work.rows))
    run = _start_of_run(work.rows[begin:end])  # One test spares reading the rows of each block.
    for start in range(begin, end, _BLOCK):
        if is_set(work.progress, chunk):
            return
        rows, tops = work.rows[start:], work.ceilings[start : min(start + _BLOCK, end)]
        if not work.tier and len(weights) == _FIRST_BAND and len(tops) == _BLOCK:
            first = run + start - begin if run >= 0 else _start_of_run(rows[:_BLOCK])
            if first >= 0:
                _measure_run(query, work, codes, terms, along, first, products, tops)
                continue
        if len(work.known):
            for i in range(len(tops)):
                products[i] = work.known[np.uint64(rows[i])]
        else:
            done = len(tops) // 16 * 16 if is_grouped else 0
            _multiply_groups(codes, weights, terms, beside, rows, products[:done])
            _multiply(codes, weights, terms, beside, rows[done:], products[done : len(tops)])
        if corrects:
            _correct(query.form.gain, work, terms, before, start, products, tops)
        elif work.tier == WHOLE:
            for i in range(len(tops)):
                tops[i] = _by_whole(query, work, terms, along, np.uint64(rows[i]), products[i])
        else:
            pairs = terms.reshape(terms.size)
            for i in range(len(tops)):
                tops[i] = _by_first(query, work, pairs, along, np.uint64(rows[i]), products[i])
    fetch_add(work.progress, chunk, 1)


@without_allocation
def _chunk_rows(length: int) -> int:
    return _BLOCK * max(1, _CHUNK_BYTES // (_BLOCK * length))


@without_allocation
def _start_of_run(rows: Array) -> int:
    """Return the first of these ascending rows if they are adjacent, and otherwise -1."""
    return int(rows[0]) if rows[-1] - rows[0] == len(rows) - 1 else -1


@without_allocation
def _measure_run(
    query: Query,
    work: Pass,
    codes: Array,
    terms: Array,
    along: Array,
    first: int,
    products: Array,
    tops: Array,
) -> None:
    """Measure a block of adjacent rows in the first band, which is most of an unfiltered search.

    Every length is a constant. Products and ceilings take short turns, so that the prefetches of
    one keep the memory busy during the other.
    """
    pairs, weights = terms.reshape(terms.size), work.probe.weights.ctypes.data
    for turn in range(0, _BLOCK, 32):
        for i in range(0, 32, 16):
            row = first + turn + i
            here = codes.ctypes.data + np.uint64(_FIRST_BAND * row)
            for line in range(0, 16 * _FIRST_BAND, 64):
                prefetch(here + np.uint64(LEAD_BYTES + line))
            for line in range(0, 16 * 8, 64):
                prefetch(terms.ctypes.data + np.uint64(8 * (row + _BLOCK) + line))
                prefetch(along.ctypes.data + np.uint64(8 * (row + _BLOCK) + line))
            sums = products.ctypes.data + np.uint64(4 * i)
            multiply_16(here, _FIRST_BAND, _GROUP.ctypes.data, weights, sums)
        for i in range(min(32, len(tops))):  # Unrolled, it would not be vectorised.
            own = np.uint64(first + turn + i)
            tops[np.uint64(turn + i)] = _by_first(query, work, pairs, along, own, products[i])


@inlined
def _by_first(query: Query, work: Pass, pairs: Array, along: Array, row: Index, dot: int) -> float:
    """Return a row's ceiling by the first band, whose terms are flattened so that it vectorises."""
    step, rest = pairs[row + row], pairs[row + row + np.uint64(1)]
    band = step * (work.probe.step * dot + work.probe.reach)
    return _ceiling(query, row, along[row] * query.on_axis + band + rest * work.rests[1])


@inlined
def _by_whole(query: Query, work: Pass, terms: Array, along: Array, row: Index, dot: int) -> float:
    """Return a row's ceiling by its whole codes."""
    middle = along[row] * query.on_axis + terms[row, 0] * work.probe.step * dot
    radius = terms[row, 1] * work.probe.size + terms[row, 2] * work.probe.error
    return _ceiling(query, row, middle + radius)


@without_allocation
def _correct(
    gain: Array, work: Pass, terms: Array, before: Array, start: int, products: Array, tops: Array
) -> None:
    """Write ceilings by a later band, which takes the place of part of the `rest` before it."""
    rows, earlier = work.rows[start:], work.earlier[start:]
    for i in range(len(tops)):
        row, old = np.uint64(rows[i]), max(np.float64(earlier[i]), _LOWEST)
        band = terms[row, 0] * (work.probe.step * products[i] + work.probe.reach)
        change = band + terms[row, 1] * work.rests[1] - before[row, 1] * work.rests[0]
        rounded_off = abs(old) * 2.0**-23 + 2.0**-149
        tops[i] = old + rounded_off + (change * gain[row] if len(gain) else change)


@inlined
def _ceiling(query: Query, row: Index, cosine: float) -> float:
    """Turn the most that a row's cosine can be into its ceiling."""
    shift = query.form.shift - query.form.shift_error
    return _linear(query.form, row, cosine + _slack(query), shift) - query.anchor


@inlined
def _linear(form: Form, row: Index, cosine: float, shift: float) -> float:
    """Turn a row's cosine with a query's direction into its `LinearScore`."""
    score = cosine * form.gain[row] if len(form.gain) else cosine
    return float(score - shift * form.offset[row] if len(form.offset) else score)


@inlined
def _slack(query: Query) -> float:
    """Bound the float64 rounding of a cosine."""
    return float(1e-13 + 16 * len(query.direction) * 2.0**-53)


@without_allocation
def _multiply_groups(
    codes: Array, weights: Array, terms: Array, beside: int, rows: Array, products: Array
) -> None:
    """Multiply the first `len(products)` rows of a band, 16 at a time.

    The processor cannot guess which come next, so this prefetches their codes, their terms, and
    their 8 bytes in the column at the address `beside`.
    """
    base, length = codes.ctypes.data, len(weights)
    for i in range(0, len(products), 16):
        for j in range(i + _LEAD_ROWS, min(i + _LEAD_ROWS + 16, len(rows))):
            row = rows[np.uint64(j)]
            for line in range(0, _LONGEST_BAND, 64):  # A fixed count is quicker, even with repeats.
                prefetch(base + np.uint64(row * length + min(line, length - 1)))
            prefetch(terms.ctypes.data + np.uint64(8 * row))
            prefetch(beside + np.uint64(8 * row))
        group, sums = rows[i:].ctypes.data, products[i:].ctypes.data
        multiply_16(base, length, group, weights.ctypes.data, sums)


@without_allocation
def _multiply(
    codes: Array, weights: Array, terms: Array, beside: int, rows: Array, products: Array
) -> None:
    """Do the same for rows of any length, one at a time."""
    width = codes.shape[1]
    lead = max(1, min(_LEAD_ROWS, LEAD_BYTES // width))
    for i in range(len(products)):
        row, total, done = np.uint64(rows[i]), 0, 0
        coming = codes.ctypes.data + np.uint64(rows[min(i + lead, len(rows) - 1)] * width)
        # Asking for one byte of a page starts the slow look-up of its address.
        later = codes.ctypes.data + np.uint64(rows[min(i + 4 * lead, len(rows) - 1)] * width)
        prefetch(later)
        prefetch(later + np.uint64(width - 1))
        prefetch(terms.ctypes.data + row * np.uint64(terms.strides[0]))
        prefetch(beside + row * np.uint64(8))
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
def _raise_floor(space: Space, query: Query, work: Pass) -> float:
    """Score a pass's best rows in full, since a tier's own floors are weak. Returns the floor."""
    floors, leaders, form = query.floors, query.leaders, query.form
    more = min(2 + len(work.rows) // _ROWS_WORTH_A_SEED, _MOST_SPARE_SEEDS)
    heap, places = _empty_heap(len(floors) + more)
    _pick_seeds(space, query, work, heap, places)
    high, bits = space.halves[0], np.empty(len(query.direction), np.uint32)
    for place in places:
        row, repeats = int(work.rows[place]), 0
        for i in range(len(leaders)):
            repeats += leaders[i] == row
        if place >= 0 and not repeats:
            for line in range(0, high.strides[0], 64):
                prefetch(high.ctypes.data + np.uint64(row * high.strides[0] + line))
            vector, total = unpack(space.halves, row, bits), 0.0
            for j in range(len(bits)):
                total += vector[j] * query.direction[j]
            cosine = total / space.norm[row] - _slack(query)
            score = _linear(form, np.uint64(row), cosine, form.shift + form.shift_error)
            if score > floors[0]:
                _replace_least(floors, leaders, score, row)
    return float(floors[0])


@without_allocation
def _pick_seeds(space: Space, query: Query, work: Pass, heap: Array, places: Array) -> None:
    """Fill a heap with the places of a pass's most promising rows.

    A cosine's ceiling says how near two unit vectors are in what the tiers know, and ranks best.
    With a gain, the highest ceilings are merely the loosest, so the middles rank instead.
    """
    gain, bar = query.form.gain, -np.inf
    for start in range(0, len(work.rows), 64):
        mask = at_least_64(work.ceilings.ctypes.data + np.uint64(4 * start), np.float32(bar))
        while mask:
            place, mask = start + trailing_zeros(mask), mask & (mask - 1)
            if place >= len(work.rows):
                return
            promise = np.float64(work.ceilings[np.uint64(place)])
            if len(gain):
                row = np.uint64(work.rows[np.uint64(place)])
                promise -= gain[row] * _radius(space, query, work, row)
            if promise > bar:
                bar = _replace_least(heap, places, promise, place)


@inlined
def _radius(space: Space, query: Query, work: Pass, row: Index) -> float:
    """Return how far the top of a row's cosine is above its middle, after this pass."""
    if work.tier == WHOLE:
        terms = space.tiers[WHOLE].terms
        return float(terms[row, 1] * work.probe.size + terms[row, 2] * work.probe.error)
    radius = 0.0
    for tier in range(WHOLE):  # A constant range is unrolled.
        terms = space.tiers[tier].terms
        if tier <= work.tier:
            radius += terms[row, 0] * query.reaches[tier]
        if tier == work.tier:
            radius += terms[row, 1] * work.rests[1]
    return radius


@helper
def _empty_heap(count: int) -> tuple[Array, Array]:
    heap, places = np.empty(count), np.empty(count, np.int64)
    for i in range(count):
        heap[i], places[i] = -np.inf, -1
    return heap, places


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
def _reaching(rows: Array, ceilings: Array, bar: np.float32) -> tuple[Array, Array]:
    """Return the rows whose ceilings reach the bar, and those ceilings."""
    count = 0
    for i in range(len(rows)):
        count += ceilings[i] >= bar
    kept, tops = np.empty(count, np.int64), np.empty(count, np.float32)
    found, first = 0, _start_of_run(rows)
    for start in range(0, len(rows), 64):
        # `count` keeps out the spare room after the last row.
        mask = at_least_64(ceilings.ctypes.data + np.uint64(4 * start), bar)
        while mask and found < count:
            place = start + trailing_zeros(mask)
            kept[np.uint64(found)] = first + place if first >= 0 else rows[np.uint64(place)]
            tops[np.uint64(found)] = ceilings[np.uint64(place)]
            found, mask = found + 1, mask & (mask - 1)
    return kept, tops
