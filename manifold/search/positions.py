"""Search among the token positions of a space's traces, by reading every row of each."""

import heapq
import re
from collections.abc import Iterator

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
from manifold.storage import Storage, filtering, refs

_CONTEXT_TOKENS = 8


def search(
    storage: Storage,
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
    return storage.read_tensors(
        lambda: _search(storage, refs.resolve(storage, ref), row, k, metric, among, include_sinks)
    )


def _search(
    storage: Storage,
    state: State,
    row: int,
    k: int,
    metric: RowMetric,
    among: SearchFilters,
    include_sinks: bool,
) -> PositionHits:
    (row,) = row_numbers(state, [row])
    query = state.tensor[row].astype(np.float64)
    if not 0 < (length := tensors.row_norms(query[None])[0]) < np.inf:
        raise InvalidInput(f"Row {row} of {state} is zero or overflows. Pick another.")
    query /= length if metric == "cosine" else 1
    if not (traces := _traces_in(storage, state.space, among)) and not among.where:
        _require_no_other_traces(storage, state.space, among)
    pool = sinks = 0

    def best_of_each_trace() -> Iterator[tuple[float, str, int]]:
        nonlocal pool, sinks
        for trace, scores, is_sink in _score_traces(storage, traces, query, metric):
            is_candidate = np.isfinite(scores)
            if trace == state.id:
                is_candidate[row] = False
            if not include_sinks:
                sinks += int((is_candidate & is_sink).sum())
                is_candidate &= ~is_sink
            scored = np.flatnonzero(is_candidate)
            pool += len(scored)
            for number in scored[np.argsort(-scores[scored], kind="stable")[:k]]:
                yield -float(scores[number]), trace, int(number)

    best = heapq.nsmallest(k, best_of_each_trace())
    states = {each.id: each for each in storage.states.by_ids([trace for _, trace, _ in best])}
    hits = [_hit(storage, states[trace], number, -score) for score, trace, number in best]
    return PositionHits(hits=hits, pool=pool, sinks=sinks)


def _traces_in(storage: Storage, space: Space, among: SearchFilters) -> list[str]:
    row = storage.models.space(storage.models.get(space.model), space.layer, space.site)
    if row is None:
        return []
    kept = filtering.seqs(storage, among.where, [row.key])
    return storage.states.pool_of(row.key, kept, traces_only=True, experiments=among.experiments)


def _require_no_other_traces(storage: Storage, empty: Space, among: SearchFilters) -> None:
    """Raise NotFound if the model's traces are at other layers than the one that was searched."""
    own = (space for space in storage.models.occupied_spaces() if space.model == empty.model)
    if others := [space for space in own if _traces_in(storage, space, among)]:
        raise NotFound(
            f"No traces are in {empty}. There are some in {describe_spaces(others)}; REF@LAYER "
            "picks another layer."
        )


def _score_traces(
    storage: Storage, traces: list[str], query: Array, metric: RowMetric
) -> Iterator[tuple[str, Array, Array]]:
    """Yield each trace's id, the scores of its rows, and a mask of its sinks.

    The trace of a one-token text is nothing but a sink, which shows only beside the longer traces.
    So those of one row come last.
    """
    medians, single_rows = [], []
    for trace, tensor in zip(traces, storage.tensors(traces), strict=True):
        norms = tensors.row_norms(tensor)
        with np.errstate(all="ignore"):  # A zero row's cosine is NaN.
            scores = _dots(tensor, query) / (norms if metric == "cosine" else 1)
        if len(tensor) == 1:
            single_rows.append((trace, scores, norms))
        else:
            medians.append(tensors.median_norm(norms))
            yield trace, scores, tensors.are_sinks(norms)
    median = tensors.median_norm(np.array(medians))
    for trace, scores, norms in single_rows:
        yield trace, scores, norms > tensors.FIRST_SINK_RATIO * median


def _dots(tensor: Array, query: Array) -> Array:
    """Multiply row by row, so that equal rows get equal scores."""
    parts = chunks(tensor, len(query))
    return np.concatenate([np.vecdot(part.astype(np.float64), query) for part in parts])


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
