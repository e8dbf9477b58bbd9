"""The row cache: a memory-mapped copy of a space's vectors, kept in step with the catalog.

Search reads this copy because fetching even a few dozen rows from Lance takes longer than a whole
search should.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from manifold.schemas import hashing
from manifold.schemas.tensors import Array
from manifold.storage import Storage, threads
from manifold.storage.catalog.models import ModelRow, SpaceRow
from manifold.storage.catalog.search_pool import PoolFilter, PoolMember
from manifold.storage.column_cache import ColumnCache, Shapes

A = TypeVar("A")
B = TypeVar("B")
Encoded = dict[str, Array]

_CHUNK_VALUES = 2**18  # 2 MB in float64, which stays in a core's cache
_FILL_BYTES = 16 * 2**20
_REMOVED_ROWS_TOLERATED = 1000
_COMPARISONS = {"=": operator.eq, ">=": operator.ge, "<": operator.lt}


@dataclass(frozen=True, eq=False)
class RowSnapshot:
    """A space's cached rows as of one catalog read, in order of arrival.

    It is immutable, so any number of threads can search it.
    """

    generation: str
    """Row numbers mean the same in every snapshot of one generation."""
    live: Array
    """False where the State has since been removed."""
    seq: Array
    id: Array
    policy: Array
    session: Array
    created_at: Array
    norm: Array
    high: Array
    """The upper 16 bits of each float32."""
    low_row: Array
    """Each row's place in `low`, or -1 if its lower bits are all zero."""
    low: Array

    @classmethod
    def of(cls, columns: ColumnCache, live: Array) -> "RowSnapshot":
        per_row = {name: columns[name][: len(live)] for name in _column_shapes(0) if name != "low"}
        return cls(columns.generation, live, low=columns["low"], **per_row)

    @property
    def width(self) -> int:
        return int(self.high.shape[1])

    @cached_property
    def size(self) -> int:
        """The number of live rows."""
        return int(np.count_nonzero(self.live))

    @property
    def halves(self) -> tuple[Array, Array, Array]:
        """The three columns that hold the vectors, as the compiled kernels take them."""
        return self.high, self.low_row, self.low

    def row_numbers(self, seqs: Sequence[int] | Array) -> Array:
        """Return the rows of the States with these seqs, skipping any that are not in the space."""
        wanted = np.asarray(seqs, np.int64)
        if not len(self.seq):
            return wanted[:0]
        if self.seq[-1] - self.seq[0] == len(self.seq) - 1:  # One space, and nothing skipped.
            found = wanted - self.seq[0]
            return np.asarray(found[(found >= 0) & (found < len(self.seq))])
        found = np.searchsorted(self.seq, wanted).clip(max=len(self.seq) - 1)
        return np.asarray(found[self.seq[found] == wanted])

    def mask(self, start: Array, pool_filter: PoolFilter) -> Array:
        """Return a new boolean mask of the rows in the mask `start` that pass a pool's filters."""
        pool = np.array(start)
        if pool_filter.only is not None:
            listed = np.zeros_like(pool)
            listed[self.row_numbers(pool_filter.only)] = True
            pool &= listed
        if pool_filter.but:
            pool[self.row_numbers(pool_filter.but)] = False
        for by, value in pool_filter.among.conditions:
            cached = _label_code(value) if isinstance(value, str) else value
            pool &= _COMPARISONS[by.operator](getattr(self, by.column), cached)
        return pool

    def state_id(self, row: int) -> str:
        return str(self.id[row].tobytes().hex())

    def vectors(self, rows: Array) -> Array:
        """Return the stored float32 vectors of these rows, bit for bit."""
        bits = np.left_shift(self.high[rows], 16, dtype=np.uint32)
        low_rows = self.low_row[rows]
        if (has_low := low_rows >= 0).all():
            bits |= self.low[low_rows]
        elif has_low.any():
            bits[has_low] |= self.low[low_rows[has_low]]
        return np.asarray(bits.view(np.float32))

    def float64_vectors(self, rows: Array) -> Array:
        return self.vectors(rows).astype(np.float64)

    def float64_chunks(self, rows: Array) -> Iterator[Array]:
        """Yield the vectors of these rows in float64, a cache-sized chunk at a time."""
        return map(self.float64_vectors, chunks(rows, self.width))


class _StaleCache(Exception):
    """The cache must be rebuilt: it is from another catalog history, or mostly removed rows."""


class RowCache:
    """The files of one space's row cache. Not thread-safe."""

    def __init__(self, storage: Storage, model: ModelRow, folder: Path) -> None:
        self._storage = storage
        self._model = model
        shapes = _column_shapes(model.width)
        self._columns = ColumnCache(
            folder / "rows", shapes, "rows 1", shapes.keys() - {"high", "low"}
        )
        self._seen: tuple[SpaceRow, RowSnapshot] | None = None

    def current(self, space: SpaceRow) -> RowSnapshot:
        """Bring the cache up to date and return its rows. Call it inside a catalog read."""
        if self._seen and self._columns.is_unchanged():
            seen, snapshot = self._seen
            if (seen.last_seq, seen.removals) == (space.last_seq, space.removals):
                return snapshot
        with self._columns.editing():
            try:
                live = self._catch_up(space)
            except _StaleCache:
                self._columns.clear()
                live = self._catch_up(space)
            self._seen = space, RowSnapshot.of(self._columns, live)
        return self._seen[1]

    def _catch_up(self, space: SpaceRow) -> Array:
        """Verify or append the States added since the last call, and return the live mask."""
        after, live = self._checked_so_far(space)
        cached = self._columns["seq"]
        last_cached = cached[-1] if len(cached) else 0
        found = []
        for old, new in map_ahead(
            partial(self._encode_uncached, last_cached), self._member_batches(space, after)
        ):
            found += [self._verify_cached(old), self._append(new, space.size)]
        count = np.searchsorted(self._columns["seq"], space.last_seq, side="right")
        live = np.concatenate([live, np.zeros(count - len(live), bool)])
        for numbers in found:
            live[numbers] = True
        if count - live.sum() > max(_REMOVED_ROWS_TOLERATED, live.sum()):
            raise _StaleCache
        return live

    def _checked_so_far(self, space: SpaceRow) -> tuple[int, Array]:
        """Return the last seq that this process has verified, and the live mask up to it."""
        if self._seen is not None:
            seen, snapshot = self._seen
            went_back = space.last_seq < seen.last_seq or space.removals < seen.removals
            if snapshot.generation == self._columns.generation and not went_back:
                if space.removals == seen.removals:
                    return seen.last_seq, snapshot.live
                return seen.last_seq, np.isin(
                    snapshot.seq, self._storage.search_pool.seqs(space.key)
                )
        return 0, np.zeros(0, bool)

    def _member_batches(self, space: SpaceRow, after: int) -> Iterator[list[PoolMember]]:
        limit = max(1, _FILL_BYTES // (4 * self._model.width))
        while members := self._storage.search_pool.after(space.key, after, limit):
            yield members
            after = members[-1].seq

    def _encode_uncached(
        self, last_cached: int, members: list[PoolMember]
    ) -> tuple[list[PoolMember], Encoded]:
        """Return the members that some process has already cached, and new rows for the rest."""
        old = [member for member in members if member.seq <= last_cached]
        if new := members[len(old) :]:
            self._storage.search_pool.check(new)
        return old, encode_rows(new, self._storage.vectors(self._model, new)) if new else {}

    def _verify_cached(self, members: list[PoolMember]) -> Array:
        """Return the rows of these members, or raise if the cache holds other States there."""
        seqs = [member.seq for member in members]
        numbers = np.searchsorted(self._columns["seq"], seqs)
        same_seqs = self._columns["seq"][numbers].tolist() == seqs
        if not same_seqs or (self._columns["id"][numbers] != _id_words(members)).any():
            raise _StaleCache
        return numbers

    def _append(self, new: Encoded, expected: int) -> Array:
        first = len(self._columns["seq"])
        if new:
            new["low_row"][new["low_row"] >= 0] += len(self._columns["low"])
            if len(low := new.pop("low")):
                self._columns.append({"low": low}, expected if len(low) == len(new["seq"]) else 0)
            self._columns.append(new, expected)
        return np.arange(first, len(self._columns["seq"]))


def _column_shapes(width: int) -> Shapes:
    """Return the dtype and shape of each column of the cache.

    A float32 is stored as two halves, because the low half of a BF16 State is all zeros.
    """
    return {
        "seq": ("<i8", ()),
        "id": (">u8", (2,)),
        "policy": ("<i8", ()),
        "session": ("<i8", ()),
        "created_at": ("<f8", ()),
        "norm": ("<f8", ()),
        "high": ("<u2", (width,)),
        "low_row": ("<i8", ()),
        "low": ("<u2", (width,)),
    }


def _label_code(label: str | None) -> int:
    return -1 if label is None else hashing.checksum(label.encode())


def _id_words(members: Sequence[PoolMember]) -> Array:
    return np.frombuffer(bytes.fromhex("".join(m.id for m in members)), ">u8").reshape(-1, 2)


def encode_rows(members: Sequence[PoolMember], vectors: Array) -> Encoded:
    """Build the cache's columns for these States. `low_row` counts from the first of them."""
    halves = vectors.view("<u2").reshape(*vectors.shape, 2)
    has_low = (np.bitwise_or.reduce(vectors.view("<u4"), axis=1) & 0xFFFF) != 0
    wide = (part.astype(np.float64) for part in chunks(vectors, vectors.shape[1]))
    return {
        "seq": np.array([member.seq for member in members], np.int64),
        "id": _id_words(members),
        "policy": np.array([_label_code(member.policy) for member in members]),
        "session": np.array([_label_code(member.session) for member in members]),
        "created_at": np.array([member.created_at for member in members]),
        "norm": np.sqrt(np.concatenate([[], *(np.vecdot(part, part) for part in wide)])),
        "high": np.ascontiguousarray(halves[:, :, 1]),
        "low_row": np.where(has_low, np.cumsum(has_low) - 1, -1),
        "low": halves[has_low, :, 0],
    }


def salvage_vectors(folder: Path, width: int) -> Iterator[Array]:
    """Yield whatever vectors a cache's files still hold, for a repair.

    Nothing is validated, not even the header, so the caller must check each vector.
    """
    high, low = (_memmap_or_empty(folder / name, "<u2", width) for name in ("high", "low"))
    low_rows = _memmap_or_empty(folder / "low_row", "<i8", 1)[:, 0]
    for numbers in chunks(np.arange(min(len(high), len(low_rows))), width):
        bits = np.left_shift(high[numbers], 16, dtype=np.uint32)
        has_low = (low_rows[numbers] >= 0) & (low_rows[numbers] < len(low))
        bits[has_low] |= low[low_rows[numbers][has_low]]
        yield bits.view(np.float32)


def _memmap_or_empty(path: Path, dtype: str, width: int) -> Array:
    try:
        count = path.stat().st_size // (np.dtype(dtype).itemsize * width)
        return np.memmap(path, dtype, "r", shape=(count, width))
    except (OSError, ValueError):
        return np.empty((0, width), dtype)


def chunks(rows: Array, width: int) -> Iterator[Array]:
    """Split rows, or row numbers, into runs whose float64 vectors fit in a core's cache."""
    step = max(1, _CHUNK_VALUES // width)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def map_ahead(prepare: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Like `map`, but prepare the next item in a thread while the caller uses this one.

    Building a cache alternates reading or arithmetic with writing, and this overlaps the two.
    """
    remaining = iter(items)
    first = list(islice(remaining, 2))
    if len(first) < 2:
        yield from map(prepare, first)
        return
    with ThreadPoolExecutor(1, thread_name_prefix="manifold-build") as worker:
        pending = threads.submit_or_run(worker, prepare, first[0])
        for item in chain(first[1:], remaining):
            ready, pending = pending, threads.submit_or_run(worker, prepare, item)
            yield ready.result()
        yield pending.result()
