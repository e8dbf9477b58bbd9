"""One metadata key's values in one space, ranked and kept in memory, so that a filter is quick.

Python sorts the distinct values, which is exact for text and for any mix of integers and floats.
A condition then comes down to comparing ranks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifold.schemas.metadata import Value
from manifold.schemas.tensors import Array
from manifold.schemas.where import Condition
from manifold.storage.catalog.labels import StateLabels
from manifold.storage.catalog.models import SpaceRow

KINDS = {bool: "booleans", int: "numbers", float: "numbers", str: "text"}
"""Values compare only within a kind, so True is not 1."""

_COLUMNS_HELD = 512
_CHOICES_WORTH_A_TABLE = 8


@dataclass(frozen=True, eq=False)
class Column:
    """The States of a space that have a key. It is immutable, so threads can share it."""

    order: list[tuple[Any, ...]]
    """The distinct values as (kind, value), sorted."""
    seqs: Array
    """In order of arrival."""
    ranks: Array
    """Each State's place in `order`."""

    def extended(self, added: Mapping[int, Value]) -> "Column":
        """Return the column with these later States' values, by seq."""
        if not added:
            return self
        seqs = sorted(added)
        values = [(KINDS[type(added[seq])], added[seq]) for seq in seqs]
        distinct = sorted(set(values))
        new = [value for value in distinct if self._rank(value) is None]
        order = sorted(self.order + new) if new else self.order
        places = [bisect_left(self.order, value) for value in new]
        moved = self.ranks + np.searchsorted(places, self.ranks, side="right")
        ranks = {value: bisect_left(order, value) for value in distinct}
        return Column(
            order,
            np.concatenate([self.seqs, seqs]),
            np.concatenate([moved, [ranks[value] for value in values]]).astype(np.int32),
        )

    def span(self, kind: str) -> range:
        """Return the ranks of the values of one kind."""
        return range(bisect_left(self.order, (kind,)), bisect_left(self.order, (f"{kind}~",)))

    def ranks_of(self, seqs: Array) -> Array:
        """Return the ranks of these States, with -1 for one that lacks the key."""
        if not len(self.seqs):
            return np.full(len(seqs), -1, np.int32)
        found = np.searchsorted(self.seqs, seqs).clip(max=len(self.seqs) - 1)
        return np.where(self.seqs[found] == seqs, self.ranks[found], np.int32(-1))

    def meets(self, condition: Condition, ranks: Array) -> Array:
        """Return the mask of those of these ranks whose values meet a condition."""
        low, high = 0, len(self.order)
        for operator, bound in condition.bounds:
            span = self.span(kind := KINDS[type(bound)])
            bisect = bisect_right if operator in ("gt", "lte") else bisect_left
            cut = bisect(self.order, (kind, bound))
            start, stop = (cut, span.stop) if operator in ("gt", "gte") else (span.start, cut)
            low, high = max(low, start), min(high, stop)
        if condition.choices is None:
            return np.asarray((ranks >= low) & (ranks < high))
        found = (self._rank((KINDS[type(v)], v)) for choice in condition.choices for v in choice)
        wanted = [rank for rank in found if rank is not None and low <= rank < high]
        if len(wanted) >= _CHOICES_WORTH_A_TABLE:
            table = np.zeros(len(self.order) + 1, bool)  # The last entry is for rank -1.
            table[wanted] = True
            return table.take(ranks)
        mask = np.zeros(len(ranks), bool)
        for rank in wanted:
            mask |= ranks == rank
        return mask

    def _rank(self, value: tuple[str, Value]) -> int | None:
        rank = bisect_left(self.order, value)
        return rank if self.order[rank : rank + 1] == [value] else None


_EMPTY = Column([], np.zeros(0, np.int64), np.zeros(0, np.int32))


class LabelColumns:
    """Keeps the columns that filters have used in step with the catalog. Thread-safe."""

    def __init__(self, labels: StateLabels) -> None:
        self._labels = labels
        self._held: dict[tuple[str, int], tuple[SpaceRow, Column]] = {}

    def get(self, key: str, space: SpaceRow) -> Column:
        """Return a key's column as it is now. Call it in the catalog read that gave `space`."""
        seen, column = self._held.get((key, space.key), (None, _EMPTY))
        if seen == space:
            return column
        after = 0
        if seen and (seen.renames, seen.removals) == (space.renames, space.removals):
            after = seen.last_seq if seen.last_seq <= space.last_seq else 0
        column = (column if after else _EMPTY).extended(self._labels.column(key, space.key, after))
        if len(self._held) >= _COLUMNS_HELD:
            self._held = {}
        self._held[key, space.key] = space, column
        return column
