"""One side of the pairs: its space, and a row for each of its States."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manifold.errors import Incompatible, InvalidInput
from manifold.lab.maps.records import MapSide
from manifold.schemas import tensors
from manifold.schemas.literals import MapReduction
from manifold.schemas.states import State
from manifold.schemas.tensors import Array
from manifold.storage import Storage, refs

_LARGEST = float(np.finfo(np.float32).max)


class Reduced(NamedTuple):
    rows: Array
    warnings: list[str]


def side_of(states: Sequence[State], which: str, reduce: MapReduction) -> MapSide:
    first = states[0]
    for state in states:
        if state.space != first.space:
            raise Incompatible(
                f"The {which} are in more than one space: {first} in {first.space}, and {state} "
                f"in {state.space}. {refs.one_space_hint(first, state)}"
            )
    for mixed in refs.mixed_policy_warnings(states):
        raise InvalidInput(f"The {which} must have one policy. {mixed}")
    are_traces = first.policy == "all"
    return MapSide(
        model=first.model,
        layer=first.layer,
        site=first.site,
        width=first.width,
        policy=first.policy if not are_traces else "last" if reduce == "last" else "mean",
        reduce=reduce if are_traces else None,
    )


def rows_of(storage: Storage, states: Sequence[State], reduce: MapReduction) -> Reduced:
    rows, sunk = np.empty((len(states), states[0].width)), 0
    for place, tensor in enumerate(storage.tensors([state.id for state in states])):
        if float(abs(tensor).max()) > _LARGEST:
            raise InvalidInput(f"{states[place]} overflows float32. Leave it out, or scale it.")
        if reduce == "last" or len(tensor) == 1:
            rows[place] = tensor[-1]
        else:  # A sink is much the same for every text, and would swamp the mean.
            counted = tensor[1:] if reduce == "rest" else tensor
            sinks = tensors.are_sinks(tensors.row_norms(counted))
            rows[place] = counted[~sinks].mean(axis=0, dtype=np.float64)
            sunk += bool(sinks[0])
    if reduce != "mean" or sunk in (0, len(states)):
        return Reduced(rows, [])
    warning = (
        f"In {states[0].space}, the first row counts as a sink in only some traces, so their means "
        "are unlike. `--reduce rest` always leaves it out."
    )
    return Reduced(rows, [warning])
