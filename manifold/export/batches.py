"""A selection as matrices, for training."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from manifold import limits, validation
from manifold.errors import Incompatible, InvalidInput
from manifold.schemas import tensors
from manifold.schemas.exports import Place
from manifold.schemas.literals import Dtype
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array
from manifold.storage import refs

# MERGED: Changing a tensor's dtype. A value may be rounded, and is never clipped.


def exact(states: Iterable[State], offered: Iterable[str]) -> str | None:
    """The first of these dtypes that loses no bit of any of the States."""
    found = {state.dtype for state in states}
    return next((to for to in offered if all(tensors.widens(own, to) for own in found)), None)


def cast(state: State, tensor: Array, dtype: str) -> Array:
    if state.dtype == dtype:
        return tensor
    if tensors.widens(state.dtype, dtype):
        return tensor.astype(dtype)
    wide = tensor if tensor.itemsize > 2 else tensor.astype(np.float32)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        narrow = wide.astype(tensors.dtype_named(dtype))
        overflows = ~np.isfinite(narrow)
    if overflows.any():
        raise InvalidInput(
            f"{state} overflows {dtype} in {overflows.sum():,} of {overflows.size:,} values, of up "
            f"to {np.abs(wide).max():.6g}. Nothing is clipped: choose a wider dtype, or scale it "
            "down with `manifold derive normalize`."
        )
    return narrow


# MERGED: The tensors of a selection, a few at a time, from a local store or a remote one.


class TensorReader(Protocol):
    """What exporting asks of a store's backend."""

    def read_tensors(self, states: Sequence[State]) -> list[Array]: ...

    def read_places(self, states: Sequence[State]) -> list[Place]: ...

    def read_deposit(self, state: State) -> bytes: ...


class ExportSource(Protocol):
    """What exporting asks of a store, local or remote."""

    @property
    def backend(self) -> TensorReader: ...

    def select(self, selection: Refs) -> list[State]: ...


def selected(store: ExportSource, selection: Refs) -> list[State]:
    if states := store.select(selection):
        return states
    raise InvalidInput("The selection is empty. Give a ref, or a pattern such as model/*@12.")


def tensors_of(store: ExportSource, states: Sequence[State], dtype: str) -> Iterator[Array]:
    for share in read_chunks(states):
        for state, tensor in zip(share, store.backend.read_tensors(share), strict=True):
            yield cast(state, tensor, dtype)


def places_of(store: ExportSource, states: Sequence[State]) -> Iterator[Place]:
    for share in read_chunks(states):
        yield from store.backend.read_places(share)


def read_chunks(states: Sequence[State]) -> Iterator[list[State]]:
    """As many as one read takes. A large trace goes alone."""
    share: list[State] = []
    size = 0
    for state in states:
        size += (own := state.rows * state.width * tensors.dtype_named(state.dtype).itemsize)
        if share and (size > limits.FETCHED_BYTES or len(share) == limits.FETCHED):
            yield share
            share, size = [], own
        share.append(state)
    if share:
        yield share


TrainingBatch = tuple[list[State], Array]


def batches(
    store: ExportSource, selection: Refs, size: int, asked: str | None
) -> Iterator[TrainingBatch]:
    """Not a generator, so that a wrong call is refused where it is made."""
    size = validation.whole_number(size, "The size", 1, limits.ROWS)
    states = selected(store, selection)
    first = states[0]
    if other := next((state for state in states if state.space != first.space), None):
        raise Incompatible(
            f"{first} is from {first.space} and {other} from {other.space}, and States compare "
            f"only within a space. {refs.one_space_hint(first, other)}"
        )
    dtype = asked or exact(states, ("float32", "float64"))
    return _batches(store, states, size, validation.one_of(dtype, Dtype, "dtype"))


def _batches(
    store: ExportSource, states: Sequence[State], size: int, dtype: str
) -> Iterator[TrainingBatch]:
    rows = (
        (state, row)
        for state, tensor in zip(states, tensors_of(store, states, dtype), strict=True)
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
