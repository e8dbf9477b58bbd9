"""One metadata key's values in one space, ranked, so that a filter is quick.

Python sorts the distinct values, which is exact for text and for any mix of integers and floats.
A condition then comes down to comparing ranks.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, compress, pairwise, starmap
from typing import Any

import numpy as np

from manifold.schemas.metadata import Value
from manifold.schemas.tensors import Array
from manifold.schemas.where import Condition

KINDS = {bool: "booleans", int: "numbers", float: "numbers", str: "text"}
"""Values compare only within a kind, so True is not 1."""

_CHOICES_WORTH_A_TABLE = 8
_EDITS_WORTH_A_SORT = 100


@dataclass(frozen=True, eq=False)
class Column:
    """The States of a space that have a key. It is immutable, so threads can share it."""

    values: dict[str, list[Any]]
    """Each kind's distinct values, sorted."""
    seqs: Array
    """In order of arrival."""
    ranks: Array
    """Each State's place among the values, counting through the kinds in turn."""

    @cached_property
    def spans(self) -> dict[str, range]:
        """The ranks of each kind's values."""
        ends = accumulate(map(len, self.values.values()), initial=0)
        return dict(zip(self.values, starmap(range, pairwise(ends)), strict=True))

    def updated(self, stale: Array, fresh: Mapping[int, Value]) -> "Column":
        """Return the column with the States `stale` replaced. Those not in `fresh` lose the key."""
        ranks_now = (self._rank(fresh[seq]) if seq in fresh else -1 for seq in stale.tolist())
        if all(a == b for a, b in zip(self.ranks_of(stale).tolist(), ranks_now, strict=True)):
            return self
        kept = ~np.isin(self.seqs, stale)
        seqs, ranks = self.seqs[kept], self.ranks[kept]
        is_held = np.zeros(self._distinct, bool)
        is_held[ranks] = True
        moved = np.zeros(self._distinct, np.int32)
        fresh_ranks: dict[int, int] = {}
        values, start = {}, 0
        for kind, span in self.spans.items():
            own = {seq: value for seq, value in fresh.items() if KINDS[type(value)] == kind}
            stays = is_held[span.start : span.stop]
            values[kind], places = _merged(self.values[kind], stays, set(own.values()))
            moved[span.start : span.stop][stays] = start + places
            fresh_ranks |= {seq: start + bisect_left(values[kind], v) for seq, v in own.items()}
            start += len(values[kind])
        added = sorted(fresh)
        before = np.searchsorted(seqs, added)
        return Column(
            values,
            np.insert(seqs, before, added),
            np.insert(moved.take(ranks), before, [fresh_ranks[seq] for seq in added]),
        )

    def has(self, value: Value) -> bool:
        return self._rank(value) is not None

    def ranks_of(self, seqs: Array) -> Array:
        """Return the ranks of these States, with -1 for one that lacks the key."""
        if np.array_equal(self.seqs, seqs):
            return self.ranks
        if not len(self.seqs):
            return np.full(len(seqs), -1, np.int32)
        found = np.searchsorted(self.seqs, seqs).clip(max=len(self.seqs) - 1)
        return np.where(self.seqs[found] == seqs, self.ranks[found], np.int32(-1))

    def meets(self, condition: Condition, ranks: Array) -> Array:
        """Return the mask of those of these ranks whose values meet a condition."""
        low, high = 0, self._distinct
        for operator, bound in condition.bounds:
            span = self.spans[kind := KINDS[type(bound)]]
            bisect = bisect_right if operator in ("gt", "lte") else bisect_left
            cut = span.start + bisect(self.values[kind], bound)
            start, stop = (cut, span.stop) if operator in ("gt", "gte") else (span.start, cut)
            low, high = max(low, start), min(high, stop)
        if condition.choices is None:
            return np.asarray((ranks >= low) & (ranks < high))
        found = (self._rank(value) for choice in condition.choices for value in choice)
        wanted = [rank for rank in found if rank is not None and low <= rank < high]
        if len(wanted) >= _CHOICES_WORTH_A_TABLE:
            table = np.zeros(self._distinct + 1, bool)  # The last entry is for rank -1.
            table[wanted] = True
            return table.take(ranks)
        mask = np.zeros(len(ranks), bool)
        for rank in wanted:
            mask |= ranks == rank
        return mask

    @property
    def _distinct(self) -> int:
        return sum(map(len, self.values.values()))

    def _rank(self, value: Value) -> int | None:
        kind = KINDS[type(value)]
        place = _find(self.values[kind], value)
        return None if place is None else self.spans[kind].start + place


EMPTY = Column({kind: [] for kind in KINDS.values()}, np.zeros(0, np.int64), np.zeros(0, np.int32))


def _find(ordered: list[Any], value: Value) -> int | None:
    place = bisect_left(ordered, value)
    return place if place < len(ordered) and ordered[place] == value else None


def _merged(ordered: list[Any], stays: Array, added: set[Any]) -> tuple[list[Any], Array]:
    """Merge values into those of `ordered` that stay, and say where each of the latter went."""
    gone = np.flatnonzero(~stays).tolist()
    if len(gone) + len(added) > _EDITS_WORTH_A_SORT:
        merged = list(compress(ordered, stays.tobytes()))
        new = sorted(added.difference(merged))
        merged = sorted(merged + new)
    else:
        merged = ordered.copy()
        for place in reversed(gone):
            del merged[place]
        new = [value for value in added if _find(merged, value) is None]
        for value in new:
            insort(merged, value)
    is_old = np.ones(len(merged), bool)
    is_old[[bisect_left(merged, value) for value in new]] = False
    return merged, np.flatnonzero(is_old)
