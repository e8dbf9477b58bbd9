"""A selection as matrices, for training."""

from collections.abc import Iterator, Sequence

import numpy as np

from manifold.export import dtypes, reading
from manifold.export.reading import Holder
from manifold.schemas import checks, limits, tensors
from manifold.schemas.errors import Incompatible
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array
from manifold.schemas.words import Dtype
from manifold.storage import selections

Batch = tuple[list[State], Array]


def batches(store: Holder, selection: Refs, size: int, asked: str | None) -> Iterator[Batch]:
    """Not a generator, so that a wrong call is refused where it is made."""
    size = checks.whole_number(size, "The size", 1, limits.ROWS)
    states = reading.selected(store, selection)
    first = states[0]
    if other := next((state for state in states if state.space != first.space), None):
        raise Incompatible(
            f"{first} is from {first.space} and {other} from {other.space}, and States compare "
            f"only within a space. {selections.to_one_space(first, other)}"
        )
    dtype = asked or dtypes.exact(states, ("float32", "float64"))
    return _batches(store, states, size, checks.one_of(dtype, Dtype, "dtype"))


def _batches(store: Holder, states: Sequence[State], size: int, dtype: str) -> Iterator[Batch]:
    rows = (
        (state, row)
        for state, tensor in zip(states, reading.tensors_of(store, states, dtype), strict=True)
        for row in tensor
    )
    total = sum(state.rows for state in states)
    for start in range(0, total, size):
        matrix = np.empty((min(size, total - start), states[0].width), tensors.dtype_named(dtype))
        owners = []
        for place in range(len(matrix)):
            state, matrix[place] = next(rows)
            owners.append(state)
        yield owners, matrix
