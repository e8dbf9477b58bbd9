"""Each recipe's arithmetic. It is done in float64, in an order that the inputs' ids fix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from manifold.derive import separation
from manifold.derive.leakage_groups import LeakageGroups
from manifold.derive.means import Means
from manifold.errors import Incompatible, InvalidInput, TooLarge
from manifold.schemas import recipes, tensors
from manifold.schemas.literals import Policy
from manifold.schemas.recipes import Recipe, Separation
from manifold.schemas.states import State, row_numbers
from manifold.schemas.tensors import Array
from manifold.storage import Storage, refs

_DIRECTIONS = 4096
_INPUTS_COMPARED = 16


@dataclass
class Result:
    recipe: Recipe
    """With ids for its inputs."""
    inputs: list[State]
    tensor: Array
    rows: list[int] | None = None
    """The first input's row behind each of the tensor's, if there is one."""
    is_a_copy: bool = False
    policy: Policy | None = None
    rows_left_out: int = 0
    separation: Separation | None = None
    warnings: list[str] = field(default_factory=list)


def work_out(storage: Storage, recipe: Recipe) -> Result:
    """Inside a read."""
    match recipe:
        case recipes.Reduce():
            return _reduce(storage, recipe)
        case recipes.Slice():
            return _slice(storage, recipe)
        case recipes.Mean():
            return _mean(storage, recipe)
        case recipes.Difference():
            return _difference(storage, recipe)
        case recipes.Sum():
            return _sum(storage, recipe)
        case recipes.Normalize():
            return _normalize(storage, recipe)
        case recipes.ProjectOut():
            return _project_out(storage, recipe)


def _reduce(storage: Storage, recipe: recipes.Reduce) -> Result:
    trace = refs.resolve(storage, recipe.source)
    recipe = recipe.model_copy(update={"source": trace.id})
    if recipe.to == "mean":
        means = Means(storage, [trace], skip_sinks=recipe.skip_sinks)
        result = _averaged(recipe, [trace], means.over([trace]), means)
    else:
        sinks = set(trace.sinks if recipe.skip_sinks else ())
        row = [row for row in range(trace.rows) if row not in sinks][-(recipe.to == "last")]
        result = Result(recipe, [trace], trace.tensor[[row]], [row], is_a_copy=True)
        result.rows_left_out = row if recipe.to == "first" else trace.rows - 1 - row
    if trace.truncated and recipe.to != "first":
        result.warnings.append(f"The engine dropped the later rows of {trace}.")
    elif not result.rows_left_out:  # Only then is it what an engine means by that policy.
        result.policy = recipe.to
    return result


def _slice(storage: Storage, recipe: recipes.Slice) -> Result:
    trace = refs.resolve(storage, recipe.source)
    rows = row_numbers(trace, recipe.rows)
    if len(rows) > trace.rows:
        raise InvalidInput(f"{trace} has {trace.rows:,} rows, not {len(rows):,}. Pick fewer.")
    settled = recipes.Slice(source=trace.id, rows=rows)
    return Result(settled, [trace], trace.tensor[rows], rows, is_a_copy=True)


def _mean(storage: Storage, recipe: recipes.Mean) -> Result:
    states = _in_one_space(_selected(storage, recipe.sources))
    means = Means(storage, states, skip_sinks=recipe.skip_sinks)
    settled = recipe.model_copy(update={"sources": _ids(states)})
    return _averaged(settled, states, means.over(states), means)


def _difference(storage: Storage, recipe: recipes.Difference) -> Result:
    plus, minus = _selected(storage, recipe.plus), _selected(storage, recipe.minus)
    if both := sorted(set(_ids(plus)) & set(_ids(minus))):
        raise InvalidInput(f"{both[0][:8]} is on both sides. Take it out of one.", both[:100])
    states = _in_one_space(plus + minus)
    means = Means(storage, states, skip_sinks=recipe.skip_sinks)
    settled = recipe.model_copy(update={"plus": _ids(plus), "minus": _ids(minus)})
    result = _averaged(settled, states, means.over(plus) - means.over(minus), means)
    result.separation, warnings = separation.measure(
        means, LeakageGroups(storage, states), plus, minus
    )
    result.warnings += warnings
    return result


def _sum(storage: Storage, recipe: recipes.Sum) -> Result:
    if len(recipe.weights) != len(recipe.sources):
        raise InvalidInput("There are not as many weights as States. Give each State a weight.")
    given = zip((refs.resolve(storage, ref) for ref in recipe.sources), recipe.weights, strict=True)
    terms = sorted(given, key=lambda term: (term[0].id, term[1]))
    states, weights = _in_one_space([state for state, _ in terms]), [w for _, w in terms]
    if odd := next((state for state in states if state.rows != states[0].rows), None):
        raise Incompatible(
            f"{states[0]} has {states[0].rows:,} rows and {odd} has {odd.rows:,}, so they have no "
            "sum. Reduce or slice them first."
        )
    total = np.zeros((states[0].rows, states[0].width))
    for weight, tensor in zip(weights, _wide(storage, states), strict=True):
        total += weight * tensor
    return Result(recipes.Sum(sources=_ids(states), weights=weights), states, total)


def _normalize(storage: Storage, recipe: recipes.Normalize) -> Result:
    state = refs.resolve(storage, recipe.source)
    tensor = recipe.norm * _unit_rows(storage, state)
    settled = recipe.model_copy(update={"source": state.id})
    result = Result(settled, [state], tensor, list(range(state.rows)))
    norms = tensors.row_norms(state.tensor)
    if (is_noise := norms < _noise_floor(storage, state, norms)).any():
        row = int(is_noise.argmax())
        result.warnings.append(
            f"Row {row} of {state} has a norm of {norms[row]:.1g}, which may be only rounding. If "
            "so, its direction means nothing."
        )
    return result


def _noise_floor(storage: Storage, state: State, norms: Array) -> float:
    """From its other rows and from what it was made of. No activation is as short as 1e-9."""
    inputs = storage.states.present(
        edge.parent for edge in storage.edges.into(state.id) if edge.kind == "derived"
    )
    others = map(tensors.row_norms, storage.tensors(sorted(inputs)[:_INPUTS_COMPARED]))
    return max(1e-9, *(1e-7 * float(np.median(each)) for each in (norms, *others)))


def _project_out(storage: Storage, recipe: recipes.ProjectOut) -> Result:
    state, directions = refs.resolve(storage, recipe.source), _selected(storage, recipe.directions)
    inputs = _in_one_space([state, *directions])
    if sum(each.rows for each in directions) > _DIRECTIONS:
        raise TooLarge(f"That is over {_DIRECTIONS:,} directions. Reduce or slice them first.")
    units = np.concatenate([_unit_rows(storage, each) for each in directions])
    _, strengths, axes = np.linalg.svd(units, full_matrices=False)
    # Two float32 copies of one direction differ by rounding, which is no second direction.
    basis = axes[strengths > 1e-6 * strengths[0]]
    (tensor,) = _wide(storage, [state])
    settled = recipes.ProjectOut(source=state.id, directions=_ids(directions))
    result = Result(settled, inputs, tensor - tensor @ basis.T @ basis, list(range(state.rows)))
    if (tensors.row_norms(result.tensor) < 1e-5 * tensors.row_norms(tensor)).any():
        result.warnings.append("A row lay within those directions, and only rounding is left.")
    return result


def _averaged(recipe: Recipe, inputs: list[State], vector: Array, means: Means) -> Result:
    warnings = means.warnings + refs.mixed_policy_warnings(inputs)
    return Result(recipe, inputs, vector[None], rows_left_out=means.left_out, warnings=warnings)


def _unit_rows(storage: Storage, state: State) -> Array:
    (tensor,) = _wide(storage, [state])
    if not (largest := np.abs(tensor).max(axis=1, keepdims=True)).all():
        raise InvalidInput(
            f"Row {largest.argmin()} of {state} is zero, so it has no direction. Leave it out."
        )
    tensor /= largest  # The squares of an F64 row could overflow, or vanish.
    return np.asarray(tensor / np.linalg.norm(tensor, axis=1, keepdims=True))


def _wide(storage: Storage, states: Sequence[State]) -> Iterator[Array]:
    return (tensor.astype(np.float64) for tensor in storage.tensors(_ids(states)))


def _selected(storage: Storage, terms: list[str]) -> list[State]:
    return sorted(refs.select(storage, terms, derived=False), key=lambda state: state.id)


def _in_one_space(states: list[State]) -> list[State]:
    first = states[0]
    if other := next((state for state in states if state.space != first.space), None):
        raise Incompatible(
            f"{first} is in {first.space} and {other} in {other.space}, and States combine only "
            f"within a space. {refs.one_space_hint(first, other)}"
        )
    return states


def _ids(states: Sequence[State]) -> list[str]:
    return [state.id for state in states]
