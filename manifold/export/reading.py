"""The tensors of a selection, a few at a time, from a local store or a remote one."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from manifold.export import dtypes
from manifold.schemas import limits, tensors
from manifold.schemas.errors import InvalidInput
from manifold.schemas.exports import Place
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array


class Holder(Protocol):
    """What exporting asks of a store."""

    def select(self, selection: Refs) -> list[State]: ...

    def _tensors(self, states: Sequence[State]) -> list[Array]: ...

    def _places(self, states: Sequence[State]) -> list[Place]: ...

    def _sigcap(self, state: State) -> bytes: ...


def selected(store: Holder, selection: Refs) -> list[State]:
    if states := store.select(selection):
        return states
    raise InvalidInput("The selection is empty. Give a ref, or a pattern such as model/*@12.")


def tensors_of(store: Holder, states: Sequence[State], dtype: str) -> Iterator[Array]:
    for share in shares(states):
        for state, tensor in zip(share, store._tensors(share), strict=True):
            yield dtypes.cast(state, tensor, dtype)


def places_of(store: Holder, states: Sequence[State]) -> Iterator[Place]:
    for share in shares(states):
        yield from store._places(share)


def shares(states: Sequence[State]) -> Iterator[list[State]]:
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
