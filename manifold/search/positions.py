"""Search among the token positions of a space's traces.

One pass in the rows' own dtype estimates every score to within a certain error. Only the rows that
could then be among the best are scored in float64.
"""

import functools
import math
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import numpy as np

from manifold import limits, validation
from manifold.codecs import tokenizers
from manifold.errors import InvalidInput, NotFound
from manifold.schemas import tensors
from manifold.schemas.literals import RowMetric
from manifold.schemas.search import PositionHit, PositionHits, SearchFilters
from manifold.schemas.states import Ref, Space, State, describe_spaces, row_numbers
from manifold.schemas.tensors import Array
from manifold.search.rows import chunks
from manifold.search.trace_rows import Lengths, TraceCache, TraceRows
from manifold.storage import Storage, filtering, refs, threads
from manifold.storage.catalog.models import SpaceRow

_CONTEXT_TOKENS = 8
_MAX_OPEN_CACHES = 16
_BLOCK_ROWS = 2**14
_THREADS = min(os.cpu_count() or 1, 8)
_QUERY_EXPONENT = 8
"""A query is scaled to below 2^8, which keeps its small values within the range of F16."""


class _Row(NamedTuple):
    """A candidate. These sort best first, with ties by id and row."""

    negated_score: float
    trace: str
    number: int


class _Scanned(NamedTuple):
    """A block's counts of rows, and those that may be among the best, with their scores' bounds."""

    pool: int
    sinks: int
    numbers: Array
    floors: Array
    ceilings: Array


_Trace = tuple[str, str, int]
"""An id, a dtype and a number of rows."""


class _Traces(NamedTuple):
    """All the traces of a space, by seq and by dtype."""

    by_seq: dict[int, _Trace]
    lengths: dict[str, Lengths]


class PositionSearch:
    """Answers a store's searches among trace rows. Thread-safe."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._cache = functools.lru_cache(_MAX_OPEN_CACHES)(functools.partial(TraceCache, storage))
        self._traces = functools.lru_cache(_MAX_OPEN_CACHES)(functools.partial(_traces, storage))

    def close(self) -> None:
        """Let go of the caches' files."""
        self._cache.cache_clear()
        self._traces.cache_clear()

    def search(
        self,
        ref: Ref,
        row: int,
        k: int,
        metric: RowMetric,
        among: SearchFilters,
        *,
        include_sinks: bool,
    ) -> PositionHits:
        """Return the k trace rows nearest to one row of a State, leaving out that row itself."""
        k = validation.whole_number(k, "k", 1, limits.TEXT_HITS)
        validation.one_of(metric, RowMetric, "metric for rows")

        def read() -> PositionHits:
            state = refs.resolve(self._storage, ref)
            return self._search(state, _Ranking(state, row, k, metric, include_sinks), among)

        return self._storage.read_tensors(read)

    def _search(self, state: State, ranking: "_Ranking", among: SearchFilters) -> PositionHits:
        storage = self._storage
        space = storage.space_row(state.space)
        stored, pool = self._traces(space), self._pool(space, among)
        caches = {dtype: self._cache(space.key, dtype, state.width) for dtype in tensors.DTYPES}
        for dtype, cache in caches.items():
            cache.trim(stored.lengths.get(dtype, {}))
        if not pool and not among.where:
            self._require_no_other_traces(state.space, among)
        # The trace of a one-token text is nothing but a sink, which shows only beside the longer
        # traces. So those of one row come last.
        for is_single in (False, True):
            for dtype, lengths in pool.items():
                if part := {trace: n for trace, n in lengths.items() if (n == 1) == is_single}:
                    for rows, kept in caches[dtype].rows_of(part):
                        ranking.add(rows, kept, dtype)
        states = {each.id: each for each in storage.states.by_ids([r.trace for r in ranking.best])}
        hits = [_hit(storage, states[r.trace], r.number, -r.negated_score) for r in ranking.best]
        return PositionHits(hits=hits, pool=ranking.pool, sinks=ranking.sinks)

    def _pool(self, space: SpaceRow, among: SearchFilters) -> dict[str, Lengths]:
        """Return the traces of a space that pass the filters, by dtype."""
        storage, stored = self._storage, self._traces(space)
        only = filtering.seqs(storage, among.where, [space.key])
        but = () if among.experiments else storage.search_pool.of_experiments(space.key)
        if only is None and not but:
            return stored.lengths
        seqs = stored.by_seq.keys() if only is None else stored.by_seq.keys() & only.tolist()
        return _by_dtype(stored.by_seq[seq] for seq in sorted(seqs - set(but)))

    def _require_no_other_traces(self, empty: Space, among: SearchFilters) -> None:
        """Raise NotFound if the model's traces are at other layers than the one searched."""
        storage = self._storage
        own = (space for space in storage.models.occupied_spaces() if space.model == empty.model)
        if others := [space for space in own if self._pool(storage.space_row(space), among)]:
            raise NotFound(
                f"No traces are in {empty}. There are some in {describe_spaces(others)}; REF@LAYER "
                "picks another layer."
            )


def _traces(storage: Storage, space: SpaceRow) -> _Traces:
    """List a space's traces. The list holds for as long as the space's counters are these."""
    by_seq = {row[0]: row[1:] for row in storage.tensor_locations.traces_in(space.key)}
    return _Traces(by_seq, _by_dtype(by_seq.values()))


def _by_dtype(traces: Iterable[_Trace]) -> dict[str, Lengths]:
    found: dict[str, Lengths] = {}
    for trace, dtype, length in traces:
        found.setdefault(dtype, {})[trace] = length
    return found


class _Ranking:
    """One query's best rows so far, with the counts of those that it ranked and left out."""

    def __init__(
        self, state: State, row: int, k: int, metric: RowMetric, include_sinks: bool
    ) -> None:
        (row,) = row_numbers(state, [row])
        query = state.tensor[row].astype(np.float64)
        if not 0 < (length := tensors.row_norms(query[None])[0]) < np.inf:
            raise InvalidInput(f"Row {row} of {state} is zero or overflows. Pick another.")
        self._is_cosine = metric == "cosine"
        self._query, self._length = query, length if self._is_cosine else 1
        self._own_trace, self._own_row = state.id, row
        self._k, self._include_sinks = k, include_sinks
        self._medians = [np.zeros(0)]
        self.best: list[_Row] = []
        self.pool = self.sinks = 0

    def add(self, rows: TraceRows, traces: Array, dtype: str) -> None:
        """Rank the rows of the traces that a mask marks."""
        wanted = np.repeat(traces, rows.length)
        if (own := rows.number_of.get(self._own_trace)) is not None:
            wanted[rows.start[own] + self._own_row] = False
        is_sink = np.zeros_like(wanted) if self._include_sinks else self._are_sinks(rows, traces)
        starts = np.arange(0, len(wanted), _BLOCK_ROWS)
        if not (needed := starts[np.logical_or.reduceat(wanted, starts)].tolist()):
            return
        scan = functools.partial(self._scan, rows, _Estimator(self._query, dtype), wanted, is_sink)
        pools, sinks, *columns = zip(*_map_on_threads(scan, needed), strict=True)
        self.pool += sum(pools)
        self.sinks += sum(sinks)
        numbers, floors, ceilings = map(np.concatenate, columns)
        self._keep_best(rows, dtype, numbers[_may_be_best(floors, ceilings, self._k)])

    @np.errstate(all="ignore")  # A zero row's cosine is NaN, and an estimate may overflow.
    def _scan(
        self, rows: TraceRows, estimator: "_Estimator", wanted: Array, is_sink: Array, start: int
    ) -> _Scanned:
        """Narrow down one block of rows, whose scores fit in the processor's cache."""
        block = slice(start, start + _BLOCK_ROWS)
        ranked, norms = wanted[block].copy(), rows.norm[block]
        scores, errors = estimator.dots(rows.bits[block], norms)
        if self._is_cosine:
            ranked &= norms > 0
            scale = 1 / (norms * self._length)
            scores *= scale
            errors *= scale
        if len(unsure := np.flatnonzero(ranked & ~np.isfinite(np.abs(scores) + errors))):
            scores[unsure] = self._exact_scores(rows, estimator.dtype, start + unsure)
            errors[unsure], ranked[unsure] = 0, np.isfinite(scores[unsure])
        sinks = ranked & is_sink[block]
        pool = np.flatnonzero(ranked ^ sinks)
        floors, ceilings = (scores - errors)[pool], (scores + errors)[pool]
        best = np.flatnonzero(_may_be_best(floors, ceilings, self._k))
        counts = len(pool), int(np.count_nonzero(sinks))
        return _Scanned(*counts, start + pool[best], floors[best], ceilings[best])

    @np.errstate(over="ignore")
    def _are_sinks(self, rows: TraceRows, traces: Array) -> Array:
        self._medians.append(rows.median_norm[traces & (rows.length > 1)])
        is_sink = np.array(rows.is_sink)
        if len(singles := rows.start[traces & (rows.length == 1)]):
            median = tensors.median_norm(np.concatenate(self._medians))
            is_sink[singles] = rows.norm[singles] > tensors.FIRST_SINK_RATIO * median
        return is_sink

    def _keep_best(self, rows: TraceRows, dtype: str, numbers: Array) -> None:
        negated = -self._exact_scores(rows, dtype, numbers)
        traces = np.searchsorted(rows.start, numbers, side="right") - 1
        ids, within = rows.id[traces], numbers - rows.start[traces]
        best = np.lexsort((within, ids, negated))[: self._k]
        columns = (negated[best], ids[best].astype(str), within[best])
        found = map(_Row, *(column.tolist() for column in columns))
        self.best = sorted([*self.best, *found])[: self._k]

    @np.errstate(all="ignore")
    def _exact_scores(self, rows: TraceRows, dtype: str, numbers: Array) -> Array:
        """Score in float64, and row by row, so that equal rows get equal scores."""
        values, query = rows.bits.view(tensors.dtype_named(dtype)), self._query / self._length
        parts = (values[part].astype(np.float64) for part in chunks(numbers, len(query)))
        dots = np.concatenate([[], *(np.vecdot(part, query) for part in parts)])
        return np.asarray(dots / rows.norm[numbers] if self._is_cosine else dots)


class _Estimator:
    """Estimates the dot products of one query with rows of one dtype."""

    def __init__(self, query: Array, dtype: str) -> None:
        self.dtype, width = dtype, len(query)
        shift = math.frexp(np.abs(query).max())[1] - _QUERY_EXPONENT
        scaled = np.ldexp(query, -shift)
        self._rounded, self._unit = scaled.astype(tensors.dtype_named(dtype))[None], 2.0**shift
        # Rounding the query moves a product by at most |row| * |what was lost|, and a sum in any
        # order by width * 2^-24 * |row| * |query|, which is taken four times over. A processor may
        # also read as zero whatever is below the smallest normal number.
        length = float(np.linalg.norm(scaled))
        lost = float(np.linalg.norm(scaled - self._rounded.astype(np.float64)))
        flushed = width**0.5 * (2.0**-14 if dtype == "float16" else 2.0**-126)
        self._error_by_norm = lost + (width + 8) * 2.0**-22 * length + flushed
        self._least_error = flushed * length

    def dots(self, bits: Array, norms: Array) -> tuple[Array, Array]:
        """Return the rows' dot products with the query, and a bound on the error of each.

        The products are summed in float32 or better. One that overflows there is not finite.
        """
        import numkong

        dots = numkong.dot(bits, self._rounded.view(bits.dtype), dtype=cast(Any, self.dtype))
        errors = norms * self._error_by_norm + self._least_error
        return np.asarray(dots, np.float64).reshape(-1) * self._unit, errors * self._unit


def _may_be_best(floors: Array, ceilings: Array, k: int) -> Array:
    """Return a mask of the scores that could be among the k highest, given bounds on each."""
    bar = np.partition(floors, -k)[-k] if len(floors) > k else -np.inf
    return np.asarray(ceilings >= bar)


def _map_on_threads(scan: Callable[[int], _Scanned], starts: list[int]) -> list[_Scanned]:
    """Scan blocks side by side. The sketch's threads are not used, as they come with numba."""
    if len(starts) == 1:
        return [scan(starts[0])]
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="manifold-scan") as pool:
        jobs = [threads.submit_or_run(pool, scan, start) for start in starts]
    return [job.result() for job in jobs]


def _hit(storage: Storage, state: State, row: int, score: float) -> PositionHit:
    details = {}
    position = row
    if state.positions is not None:
        position = details["position"] = state.positions[row].item()
    if (first := _first_position(storage, state)) is not None:
        details["token_index"] = position - first
    if state.token_ids is not None:
        *before, token = state.token_ids[max(0, row - _CONTEXT_TOKENS) : row + 1].tolist()
        details["token_id"] = token
        details["token"] = tokenizers.decode(state.model, [token])
        details["before"] = tokenizers.decode(state.model, before)
    return PositionHit(state=state, row=row, score=score, **details)


def _first_position(storage: Storage, state: State) -> int | None:
    """Return the position of the first token of a trace's text, or None if that is not known."""
    metadata, positions = state.read_payload().metadata, state.positions
    if positions is None:
        return None if "recipe" in metadata else 0
    if "recipe" in metadata:  # A slice keeps the positions of its source.
        parents = [edge.parent for edge in storage.edges.into(state.id) if edge.kind == "derived"]
        source = storage.states.by_id(parents[0]) if len(parents) == 1 else None
        return None if source is None else _first_position(storage, source)
    if re.fullmatch(r"\d{1,9}", prompt_tokens := str(metadata.get("num_prompt_tokens"))):
        return 1 - int(prompt_tokens)
    is_array_file, has_prompt = "reading" in metadata, metadata.get("span") in ("prompt", "both")
    return int(positions[0].item()) if is_array_file or has_prompt else None
