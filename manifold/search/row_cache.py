"""The memory-mapped copy of a space's vectors, kept level with the catalog.

Fetching a few dozen rows from Lance takes longer than a whole search should, hence the copy.
"""

from pathlib import Path

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search import rows
from manifold.search.rows import Rows
from manifold.storage import Storage
from manifold.storage.catalog.members import Member
from manifold.storage.catalog.models import ModelRow, SpaceRow
from manifold.storage.columns import Columns

_FILL_BYTES = 32 * 2**20
_REMOVED_ROWS_TOLERATED = 1000


class _Stale(Exception):
    """The cache is sound in itself, but was made from another history of the catalog."""


class RowCache:
    """Not thread-safe. `current` runs inside a read of the catalog."""

    def __init__(self, storage: Storage, model: ModelRow, folder: Path) -> None:
        self._storage = storage
        self._model = model
        self._columns = Columns(folder / "rows", rows.shapes(model.width), recipe="rows 1")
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
        found = []
        limit = max(1, _FILL_BYTES // (4 * self._model.width))
        while members := self._storage.members.after(space.key, after, limit):
            found.append(self._take_in(members))
            after = members[-1].seq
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

    def _take_in(self, members: list[Member]) -> Array:
        """The row numbers of these States, which are appended unless another process did so."""
        cached = self._columns["seq"]
        last = cached[-1] if len(cached) else 0
        old = [member for member in members if member.seq <= last]
        numbers = np.searchsorted(cached, [member.seq for member in old])
        same_seqs = cached[numbers].tolist() == [member.seq for member in old]
        if not same_seqs or (self._columns["id"][numbers] != rows.id_words(old)).any():
            raise _Stale
        if new := members[len(old) :]:
            vectors = self._storage.vectors(self._model, new)
            self._columns.append(**rows.encode(new, vectors, len(self._columns["low"])))
        return np.concatenate([numbers, len(cached) + np.arange(len(new))])
