"""Means over States, with or without their attention-sink rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from manifold.errors import InvalidInput
from manifold.schemas import tensors
from manifold.schemas.states import State
from manifold.schemas.tensors import Array
from manifold.storage import Storage
from manifold.validation import counted


class Means:
    """Sinks are judged against all the inputs' rows, since a State of one row can be a sink."""

    def __init__(self, storage: Storage, states: Sequence[State], *, skip_sinks: bool) -> None:
        self._storage = storage
        ids = [state.id for state in states]
        sinks = tensors.are_sinks(np.concatenate([*map(tensors.row_norms, storage.tensors(ids))]))
        ends = np.cumsum([state.rows for state in states])[:-1]
        self._kept = dict(zip(ids, np.split(~(sinks & skip_sinks), ends), strict=True))
        self.left_out = int(sinks.sum()) if skip_sinks else 0
        self.warnings = []
        if sinks.any() and not skip_sinks:
            self.warnings.append(
                f"The mean includes {counted(int(sinks.sum()), 'row')} of over "
                f"{tensors.SINK_RATIO} times the median norm, which may swamp it. --skip-sinks "
                "leaves such rows out."
            )

    def counting(self, states: Sequence[State]) -> list[State]:
        """Those that have a row left."""
        return [state for state in states if self._kept[state.id].any()]

    def over(self, states: Sequence[State]) -> Array:
        if not (counting := self.counting(states)):
            raise InvalidInput(
                "Every row of one side has the norm of a sink, so nothing is left of it. Check "
                "that the sides are alike, or keep the sinks."
            )
        return np.asarray(sum(vector / len(counting) for vector in self._each(counting)))

    def _each(self, states: Sequence[State]) -> Iterator[Array]:
        ids = [state.id for state in states]
        for state_id, tensor in zip(ids, self._storage.tensors(ids), strict=True):
            yield tensor[self._kept[state_id]].mean(axis=0, dtype=np.float64)
