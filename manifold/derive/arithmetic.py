"""Compute each recipe's tensor.

The work is done in float64, in an order that the inputs' ids fix. So the same recipe on the same
inputs gives the same bits, and with them the same State.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from manifold.derive import separation
from manifold.derive.leakage_groups import LeakageGroups
from manifold.errors import Incompatible, InvalidInput, TooLarge
from manifold.schemas import recipes, tensors
from manifold.schemas.literals import Policy
from manifold.schemas.recipes import Recipe, Separation
from manifold.schemas.states import State, row_numbers
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where
from manifold.storage import Storage, refs
from manifold.validation import counted

_MAX_DIRECTIONS = 4096
_NOISE_FLOOR_INPUTS = 16


@dataclass
class RecipeResult:
    """A recipe's tensor before it is stored, and what was found on the way."""

    recipe: Recipe
    """With its refs and patterns resolved to ids."""
    inputs: list[State]
    tensor: Array
    rows: list[int] | None = None
    """For each row of the tensor, the first input's row that it came from. None for a mixture."""
    is_copy: bool = False
    """The rows are an input's own bits, and keep its dtype."""
    policy: Policy | None = None
    rows_left_out: int = 0
    separation: Separation | None = None
    warnings: list[str] = field(default_factory=list)


def compute(storage: Storage, recipe: Recipe, where: Where) -> RecipeResult:
    """Resolve a recipe's inputs and compute its tensor. The caller must hold a read."""
    if where and not isinstance(recipe, recipes.Mean | recipes.Difference | recipes.ProjectOut):
        raise InvalidInput(
            f"`where` narrows a selection, and {recipe.operation} has none. Drop it."
        )
    match recipe:
        case recipes.Reduce():
            return _reduce(storage, recipe)
        case recipes.Slice():
            return _slice(storage, recipe)
        case recipes.Mean():
            return _mean(storage, recipe, where)
        case recipes.Difference():
            return _difference(storage, recipe, where)
        case recipes.Sum():
            return _sum(storage, recipe)
        case recipes.Normalize():
            return _normalize(storage, recipe)
        case recipes.ProjectOut():
            return _project_out(storage, recipe, where)


def _reduce(storage: Storage, recipe: recipes.Reduce) -> RecipeResult:
    trace = refs.resolve(storage, recipe.source)
    recipe = recipe.model_copy(update={"source": trace.id})
    if recipe.to == "mean":
        averager = _Averager(storage, [trace], skip_sinks=recipe.skip_sinks)
        (mean,) = averager.means([[trace]])
        result = averager.result(recipe, mean)
    else:
        sinks = set(trace.sinks if recipe.skip_sinks else ())
        kept = [row for row in range(trace.rows) if row not in sinks]
        row = kept[0] if recipe.to == "first" else kept[-1]
        result = RecipeResult(recipe, [trace], trace.tensor[[row]], [row], is_copy=True)
        result.rows_left_out = row if recipe.to == "first" else trace.rows - 1 - row
    if trace.truncated and recipe.to != "first":
        result.warnings.append(f"The engine dropped the later rows of {trace}.")
    elif not result.rows_left_out:  # Only then is it what an engine means by that policy.
        result.policy = recipe.to
    return result


def _slice(storage: Storage, recipe: recipes.Slice) -> RecipeResult:
    trace = refs.resolve(storage, recipe.source)
    rows = row_numbers(trace, recipe.rows)
    if len(rows) > trace.rows:
        raise InvalidInput(f"{trace} has {trace.rows:,} rows, not {len(rows):,}. Pick fewer.")
    resolved = recipes.Slice(source=trace.id, rows=rows)
    return RecipeResult(resolved, [trace], trace.tensor[rows], rows, is_copy=True)


def _mean(storage: Storage, recipe: recipes.Mean, where: Where) -> RecipeResult:
    states = _select(storage, recipe.sources, where)
    _require_one_space(states)
    averager = _Averager(storage, states, skip_sinks=recipe.skip_sinks)
    (mean,) = averager.means([averager.remaining(states)])
    return averager.result(recipe.model_copy(update={"sources": _ids(states)}), mean)


def _difference(storage: Storage, recipe: recipes.Difference, where: Where) -> RecipeResult:
    plus, minus = _select(storage, recipe.plus, where), _select(storage, recipe.minus, where)
    if both := sorted(set(_ids(plus)) & set(_ids(minus))):
        raise InvalidInput(f"{both[0][:8]} is on both sides. Take it out of one.", both[:100])
    _require_one_space(states := plus + minus)
    averager = _Averager(storage, states, skip_sinks=recipe.skip_sinks)
    sides = averager.remaining(plus), averager.remaining(minus)
    units, warnings = separation.choose_units(LeakageGroups(storage, states), *sides)
    # The sides' means and those of the held-out test come from the same pass over the tensors.
    means = averager.means([*sides, *(units.members if units else ())])
    resolved = recipe.model_copy(update={"plus": _ids(plus), "minus": _ids(minus)})
    result = averager.result(resolved, means[0] - means[1])
    result.warnings += warnings
    if units:
        result.separation, warnings = separation.measure(units, means[2:])
        result.warnings += warnings
    return result


def _sum(storage: Storage, recipe: recipes.Sum) -> RecipeResult:
    if len(recipe.weights) != len(recipe.sources):
        raise InvalidInput("There are not as many weights as States. Give each State a weight.")
    given = zip((refs.resolve(storage, ref) for ref in recipe.sources), recipe.weights, strict=True)
    terms = sorted(given, key=lambda term: (term[0].id, term[1]))
    states, weights = [state for state, _ in terms], [weight for _, weight in terms]
    _require_one_space(states)
    if odd := next((state for state in states if state.rows != states[0].rows), None):
        raise Incompatible(
            f"{states[0]} has {states[0].rows:,} rows and {odd} has {odd.rows:,}, so they have no "
            "sum. Reduce or slice them first."
        )
    total = np.zeros((states[0].rows, states[0].width))
    for weight, tensor in zip(weights, _read_float64(storage, states), strict=True):
        total += weight * tensor
    return RecipeResult(recipes.Sum(sources=_ids(states), weights=weights), states, total)


def _normalize(storage: Storage, recipe: recipes.Normalize) -> RecipeResult:
    state = refs.resolve(storage, recipe.source)
    tensor = recipe.norm * _unit_rows(storage, state)
    resolved = recipe.model_copy(update={"source": state.id})
    result = RecipeResult(resolved, [state], tensor, list(range(state.rows)))
    norms = tensors.row_norms(state.tensor)
    if (is_noise := norms < _noise_floor(storage, state, norms)).any():
        row = int(is_noise.argmax())
        result.warnings.append(
            f"Row {row} of {state} has a norm of {norms[row]:.1g}, which may be only rounding. If "
            "so, its direction means nothing."
        )
    return result


def _project_out(storage: Storage, recipe: recipes.ProjectOut, where: Where) -> RecipeResult:
    state = refs.resolve(storage, recipe.source)
    directions = _select(storage, recipe.directions, where)
    _require_one_space(inputs := [state, *directions])
    if sum(each.rows for each in directions) > _MAX_DIRECTIONS:
        raise TooLarge(f"That is over {_MAX_DIRECTIONS:,} directions. Reduce or slice them first.")
    units = np.concatenate([_unit_rows(storage, each) for each in directions])
    _, singular_values, axes = np.linalg.svd(units, full_matrices=False)
    # Two float32 copies of one direction differ by rounding, which is no second direction.
    basis = axes[singular_values > 1e-6 * singular_values[0]]
    (tensor,) = _read_float64(storage, [state])
    remainder = tensor - tensor @ basis.T @ basis
    resolved = recipes.ProjectOut(source=state.id, directions=_ids(directions))
    result = RecipeResult(resolved, inputs, remainder, list(range(state.rows)))
    if (tensors.row_norms(remainder) < 1e-5 * tensors.row_norms(tensor)).any():
        result.warnings.append("A row lay within those directions, and only rounding is left.")
    return result


class _Averager:
    """Averages States, with or without their attention sinks, and holds few tensors at a time.

    If `skip_sinks` is None, each trace loses its own sinks, as in search. If it is true, rows are
    also judged against those of all the inputs, since a State of one row can be a sink. Only that
    reads the tensors twice.
    """

    def __init__(self, storage: Storage, states: list[State], *, skip_sinks: bool | None) -> None:
        self._storage, self._states, self._skip_sinks = storage, states, skip_sinks
        self._sinks_left_out = self._sinks_included = 0
        self._is_kept: dict[str, Array] = {}
        if skip_sinks:
            is_sink = _find_sinks([*map(tensors.row_norms, storage.tensors(_ids(states)))])
            ends = np.cumsum([state.rows for state in states])[:-1]
            self._is_kept = dict(zip(_ids(states), np.split(~is_sink, ends), strict=True))
            self._sinks_left_out = int(is_sink.sum())

    def remaining(self, states: list[State]) -> list[State]:
        """Return the States that have a row left. Raises InvalidInput if none has."""
        if not self._skip_sinks:
            return states
        if found := [state for state in states if self._is_kept[state.id].any()]:
            return found
        raise InvalidInput(
            "Every row of one side has the norm of a sink, so nothing is left of it. Check that "
            "the sides are alike, or keep the sinks."
        )

    def means(self, groups: Sequence[Sequence[State]]) -> Array:
        """Return the mean of each group of remaining States. A trace counts by its own mean."""
        groups_of = defaultdict(list)
        for index, group in enumerate(groups):
            for state in group:
                groups_of[state.id].append(index)
        means, norms = np.zeros((len(groups), self._states[0].width)), []
        ids = _ids(self.remaining(self._states))
        for state_id, tensor in zip(ids, self._storage.tensors(ids), strict=True):
            if self._skip_sinks:
                tensor = tensor[self._is_kept[state_id]]
            else:
                norms.append(tensors.row_norms(tensor))
            if self._skip_sinks is None and len(tensor) > 1:
                is_sink = tensors.are_sinks(norms[-1])
                tensor, norms[-1] = tensor[~is_sink], norms[-1][~is_sink]
                self._sinks_left_out += int(is_sink.sum())
            vector = tensor.mean(axis=0, dtype=np.float64)
            for index in groups_of[state_id]:
                means[index] += vector / len(groups[index])
        if not self._skip_sinks:
            self._sinks_included = int(_find_sinks(norms).sum())
        return means

    def result(self, recipe: Recipe, vector: Array) -> RecipeResult:
        """Wrap a vector that was made of `means`, with the sinks that it lacks or includes."""
        result = RecipeResult(recipe, self._states, vector[None])
        result.rows_left_out = self._sinks_left_out
        if self._sinks_included:
            result.warnings.append(
                f"The mean includes {counted(self._sinks_included, 'row')} with the norm of an "
                "attention sink, which may swamp it. --skip-sinks leaves such rows out."
            )
        result.warnings += refs.mixed_policy_warnings(self._states)
        return result


def _find_sinks(norms: list[Array]) -> Array:
    """Mask the rows of several States that are sinks in their own, or outsized among all."""
    own = [tensors.are_sinks(each) if len(each) > 1 else [False] for each in norms]
    return np.asarray(np.concatenate(own) | tensors.are_outsized(np.concatenate(norms)))


def _noise_floor(storage: Storage, state: State, norms: Array) -> float:
    """Return the norm below which a row may be only rounding.

    It follows from the State's other rows and from its inputs. No activation is as short as 1e-9.
    """
    inputs = storage.states.present(
        edge.parent for edge in storage.edges.into(state.id) if edge.kind == "derived"
    )
    others = map(tensors.row_norms, storage.tensors(sorted(inputs)[:_NOISE_FLOOR_INPUTS]))
    return max(1e-9, *(1e-7 * float(np.median(each)) for each in (norms, *others)))


def _unit_rows(storage: Storage, state: State) -> Array:
    (tensor,) = _read_float64(storage, [state])
    if not (largest := np.abs(tensor).max(axis=1, keepdims=True)).all():
        raise InvalidInput(
            f"Row {largest.argmin()} of {state} is zero, so it has no direction. Leave it out."
        )
    tensor /= largest  # The squares of an F64 row could overflow, or vanish.
    return np.asarray(tensor / np.linalg.norm(tensor, axis=1, keepdims=True))


def _read_float64(storage: Storage, states: Sequence[State]) -> Iterator[Array]:
    return (tensor.astype(np.float64) for tensor in storage.tensors(_ids(states)))


def _select(storage: Storage, terms: list[str], where: Where) -> list[State]:
    return sorted(
        refs.select(storage, terms, where=where, derived=False), key=lambda state: state.id
    )


def _require_one_space(states: Sequence[State]) -> None:
    first = states[0]
    if other := next((state for state in states if state.space != first.space), None):
        raise Incompatible(
            f"{first} is in {first.space} and {other} in {other.space}, and States combine only "
            f"within a space. {refs.one_space_hint(first, other)}"
        )


def _ids(states: Sequence[State]) -> list[str]:
    return [state.id for state in states]
