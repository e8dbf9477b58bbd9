"""Search among the token positions of a space's traces, by reading every row of each."""

import heapq
from collections.abc import Iterator

import numpy as np

from manifold import limits, validation
from manifold.codecs import tokenizers
from manifold.errors import InvalidInput
from manifold.schemas import tensors
from manifold.schemas.literals import RowMetric
from manifold.schemas.search import PositionHit, PositionHits
from manifold.schemas.states import Ref, State, row_numbers
from manifold.schemas.tensors import Array
from manifold.search.rows import chunks
from manifold.storage import Storage, refs

_CONTEXT_TOKENS = 8


def search(storage: Storage, ref: Ref, row: int, k: int, metric: RowMetric) -> PositionHits:
    """Return the k trace rows nearest to one row of a State, leaving out that row itself."""
    k = validation.whole_number(k, "k", 1, limits.TEXT_HITS)
    validation.one_of(metric, RowMetric, "metric for rows")
    return storage.read_tensors(
        lambda: _search(storage, refs.resolve(storage, ref), row, k, metric)
    )


def _search(storage: Storage, state: State, row: int, k: int, metric: RowMetric) -> PositionHits:
    (row,) = row_numbers(state, [row])
    query = state.tensor[row].astype(np.float64)
    if not 0 < (length := tensors.row_norms(query[None])[0]) < np.inf:
        raise InvalidInput(f"Row {row} of {state} is zero or overflows. Pick another.")
    query /= length if metric == "cosine" else 1
    space = storage.models.space(storage.models.get(state.model), state.layer, state.site)
    traces = storage.states.traces_in(space.key) if space else []
    pool = 0

    def best_of_each_trace() -> Iterator[tuple[float, str, int]]:
        nonlocal pool
        for trace, tensor in zip(traces, storage.tensors(traces), strict=True):
            scores = _scores(tensor, query, metric)
            if trace == state.id:
                scores[row] = np.nan
            scored = np.flatnonzero(np.isfinite(scores))
            pool += len(scored)
            for number in scored[np.argsort(-scores[scored], kind="stable")[:k]]:
                yield -float(scores[number]), trace, int(number)

    best = heapq.nsmallest(k, best_of_each_trace())
    states = {each.id: each for each in storage.states.by_ids([trace for _, trace, _ in best])}
    hits = [_hit(states[trace], number, -score) for score, trace, number in best]
    return PositionHits(hits=hits, pool=pool)


def _scores(tensor: Array, query: Array, metric: RowMetric) -> Array:
    """Score a trace row by row, so that equal rows get equal scores. A zero row's cosine is NaN."""
    with np.errstate(all="ignore"):
        parts = chunks(tensor, len(query))
        dots = np.concatenate([np.vecdot(part.astype(np.float64), query) for part in parts])
        return np.asarray(dots / tensors.row_norms(tensor) if metric == "cosine" else dots)


def _hit(state: State, row: int, score: float) -> PositionHit:
    details = {}
    if state.positions is not None:
        details["position"] = state.positions[row].item()
    if state.token_ids is not None:
        *before, token = state.token_ids[max(0, row - _CONTEXT_TOKENS) : row + 1].tolist()
        details["token_id"] = token
        details["token"] = tokenizers.decode(state.model, [token])
        details["before"] = tokenizers.decode(state.model, before)
    return PositionHit(state=state, row=row, score=score, **details)
