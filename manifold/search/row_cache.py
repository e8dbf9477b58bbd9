"""The memory-mapped copy of a space's vectors, kept level with the catalog.

Fetching a few dozen rows from Lance takes longer than a whole search should, hence the copy.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search import rows
from manifold.search.pipeline import ahead
from manifold.search.rows import Rows
from manifold.storage import Storage
from manifold.storage.catalog.members import Member
from manifold.storage.catalog.models import ModelRow, SpaceRow
from manifold.storage.columns import Columns

Encoded = dict[str, Array]

_FILL_BYTES = 16 * 2**20
_REMOVED_ROWS_TOLERATED = 1000


class _Stale(Exception):
    """The cache is sound in itself, but was made from another history of the catalog."""


class RowCache:
    """Not thread-safe. `current` runs inside a read of the catalog."""

    def __init__(self, storage: Storage, model: ModelRow, folder: Path) -> None:
        self._storage = storage
        self._model = model
        shapes = rows.shapes(model.width)
        self._columns = Columns(folder / "rows", shapes, "rows 1", shapes.keys() - {"high", "low"})
        self._seen: tuple[SpaceRow, Rows] | None = None

    def current(self, space: SpaceRow) -> Rows:
        if self._seen and self._columns.is_untouched():
            seen, snapshot = self._seen
            if (seen.last_seq, seen.removals) == (space.last_seq, space.removals):
                return snapshot
        with self._columns.editing():
            try:
                live = self._catch_up(space)
            except _Stale:
                self._columns.clear()
                live = self._catch_up(space)
            self._seen = space, Rows.of(self._columns, live)
        return self._seen[1]

    def _catch_up(self, space: SpaceRow) -> Array:
        """Check and add what is new since the last look. Returns which rows are live."""
        after, live = self._already_checked(space)
        cached = self._columns["seq"]
        last_cached = cached[-1] if len(cached) else 0
        found = []
        for old, new in ahead(partial(self._read, last_cached), self._members(space, after)):
            found += [self._find(old), self._append(new, space.size)]
        count = np.searchsorted(self._columns["seq"], space.last_seq, side="right")
        live = np.concatenate([live, np.zeros(count - len(live), bool)])
        for numbers in found:
            live[numbers] = True
        if count - live.sum() > max(_REMOVED_ROWS_TOLERATED, live.sum()):
            raise _Stale
        return live

    def _already_checked(self, space: SpaceRow) -> tuple[int, Array]:
        if self._seen is not None:
            seen, snapshot = self._seen
            went_back = space.last_seq < seen.last_seq or space.removals < seen.removals
            if snapshot.generation == self._columns.generation and not went_back:
                if space.removals == seen.removals:
                    return seen.last_seq, snapshot.live
                return seen.last_seq, np.isin(snapshot.seq, self._storage.members.seqs(space.key))
        return 0, np.zeros(0, bool)

    def _members(self, space: SpaceRow, after: int) -> Iterator[list[Member]]:
        limit = max(1, _FILL_BYTES // (4 * self._model.width))
        while members := self._storage.members.after(space.key, after, limit):
            yield members
            after = members[-1].seq

    def _read(self, last_cached: int, members: list[Member]) -> tuple[list[Member], Encoded]:
        """Those that some process has cached already, and the cache's rows for the others."""
        old = [member for member in members if member.seq <= last_cached]
        new = members[len(old) :]
        return old, rows.encode(new, self._storage.vectors(self._model, new)) if new else {}

    def _find(self, members: list[Member]) -> Array:
        seqs = [member.seq for member in members]
        numbers = np.searchsorted(self._columns["seq"], seqs)
        same_seqs = self._columns["seq"][numbers].tolist() == seqs
        if not same_seqs or (self._columns["id"][numbers] != rows.id_words(members)).any():
            raise _Stale
        return numbers

    def _append(self, new: Encoded, expected: int) -> Array:
        first = len(self._columns["seq"])
        if new:
            new["low_row"][new["low_row"] >= 0] += len(self._columns["low"])
            if len(low := new.pop("low")):
                self._columns.append({"low": low}, expected if len(low) == len(new["seq"]) else 0)
            self._columns.append(new, expected)
        return np.arange(first, len(self._columns["seq"]))
