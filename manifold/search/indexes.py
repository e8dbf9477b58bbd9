"""A store's open indexes, and the rule for building their caches as States arrive."""

import threading
from collections.abc import Mapping

from manifold.search import builder
from manifold.search.builder import Builder
from manifold.search.index import SpaceIndex
from manifold.search.rows import RowCache
from manifold.storage import Storage
from manifold.storage.catalog.models import ModelRow
from manifold.storage.storage import Arrival

MAX_OPEN = 16


class Indexes:
    """Keeps an index open for each of the most recently used spaces. Thread-safe."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._builder = Builder()
        self._lock = threading.Lock()
        self._open: dict[int, SpaceIndex] = {}  # the most recently used last
        storage.on_arrival = self._on_arrival

    def get(self, model: ModelRow, space: int) -> SpaceIndex:
        """Return the index of the space with this key."""
        with self._lock:
            held = self._open.pop(space, None)
            index = held or SpaceIndex(self._storage, model, space, self._builder)
            self._open[space] = index
            if len(self._open) > MAX_OPEN:
                del self._open[next(iter(self._open))]
        return index

    def start_building(self) -> None:
        """Build, in the background, the caches that a first query would wait long for."""
        self._storage.announce(
            {space.key: Arrival() for space in self._storage.models.space_rows(None)}
        )

    def wait(self) -> None:
        """Wait until nothing is being built, checked or loaded."""
        self._builder.wait()

    def close(self) -> None:
        """Stop building, and drop every index."""
        self._builder.close()
        with self._lock:
            self._open = {}

    def _on_arrival(self, arrivals: Mapping[int, Arrival]) -> None:
        """Build the caches of the large spaces among these.

        A smaller space waits for its first query, since most are never searched.
        """
        with self._storage.read():
            large = self._storage.models.large_spaces(
                builder.rows_in(builder.STEP, 1), builder.STEP
            )
            due = [
                (m, space) for m, space in large if space in arrivals and self._is_behind(m, space)
            ]
        for model, space in due:
            self.get(model, space).build(arrivals[space])
        if due:
            self._builder.keep_pace()

    def _is_behind(self, model: ModelRow, space: int) -> bool:
        """Return whether enough rows are uncached to be worth opening the caches for."""
        rows = builder.rows_in(builder.STEP // 4, model.width)
        folder = self._storage.cache_folder(space)
        if not folder.exists() and self._storage.table(model).has_index():
            return False  # Approximate search is for those who cannot spare the room.
        return RowCache(self._storage, model, folder).backlog(space, rows) >= rows
