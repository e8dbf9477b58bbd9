"""The row cache: a memory-mapped copy of a space's vectors, kept in step with the catalog.

Search reads this copy because fetching even a few dozen rows from Lance takes longer than a whole
search should.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from manifold.schemas import hashing
from manifold.schemas.tensors import Array
from manifold.storage import Storage, threads
from manifold.storage.catalog.models import ModelRow, SpaceRow
from manifold.storage.catalog.search_pool import PoolFilter, PoolMember
from manifold.storage.column_cache import ColumnCache, RowChecks, Shapes

A = TypeVar("A")
B = TypeVar("B")
Encoded = dict[str, Array]

FOLDER = "rows"
_CHUNK_VALUES = 2**18  # 2 MB in float64, which stays in a core's cache
_FILL_BYTES = 16 * 2**20
_KNOWN_BYTES = 256 * 2**20
_SEQS_AT_ONCE = 2**20
_REMOVED_ROWS_TOLERATED = 1000
_COMPARISONS = {"=": operator.eq, ">=": operator.ge, "<": operator.lt}


@dataclass(frozen=True, eq=False)
class RowSnapshot:
    """A space's cached rows as of one catalog read, in order of arrival.

    It is immutable, so any number of threads can search it. Its methods check each vector before
    its first use, and raise `DamagedCache`, so never read `high` or `low` directly.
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
    checks: Mapping[str, RowChecks] = field(default_factory=dict)

    @classmethod
    def of(cls, columns: ColumnCache, live: Array) -> "RowSnapshot":
        per_row = {name: columns[name][: len(live)] for name in _column_shapes(0) if name != "low"}
        return cls(columns.generation, live, low=columns["low"], checks=columns.checks, **per_row)

    @property
    def width(self) -> int:
        return int(self.high.shape[1])

    @cached_property
    def size(self) -> int:
        """The number of live rows."""
        return int(np.count_nonzero(self.live))

    @property
    def halves(self) -> tuple[Array, Array, Array]:
        """The three columns that hold the vectors, as the compiled kernels take them.

        A kernel may read any row, so this checks them all.
        """
        for checks in self.checks.values():
            checks.check_rest()
        return self.high, self.low_row, self.low

    def trusting(self, rows: Array) -> "RowSnapshot":
        """Check these rows, and return a snapshot that checks nothing, for reading them alone."""
        self._check(rows)
        return replace(self, checks={})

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
        self._check(rows)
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

    def _check(self, rows: Array) -> None:
        if self.checks:
            self.checks["high"].check(rows)
            if self.checks["low"].pending:
                low_rows = self.low_row[rows]
                self.checks["low"].check(low_rows[low_rows >= 0])


class _StaleCache(Exception):
    """The cache must be rebuilt: it is from another catalog history, or mostly removed rows."""


class RowCache:
    """The files of one space's row cache. Not thread-safe."""

    def __init__(self, storage: Storage, model: ModelRow, folder: Path) -> None:
        self._storage = storage
        self._model = model
        self._folder = folder / FOLDER
        shapes, lazy = _column_shapes(model.width), {"high", "low"}
        self._columns = ColumnCache(self._folder, shapes, "rows 1", shapes.keys() - lazy, lazy)
        self._seen: tuple[SpaceRow, RowSnapshot] | None = None
        self._known: dict[int, Array] = {}

    def backlog(self, space: int, limit: int) -> int:
        """Estimate how many States the files lack, up to `limit`, without opening the cache."""
        seqs = _memmap_or_empty(self._folder / "seq", "<i8", 1)[: self._columns.claimed_rows("seq")]
        return self._storage.search_pool.count_after(space, int(seqs[-1:].sum()), limit)

    def offer(self, vectors: Mapping[int, Array]) -> None:
        """Keep new States' vectors, by seq, which spares reading them back. Any thread may."""
        if len(self._known) * 4 * self._model.width < _KNOWN_BYTES:
            self._known.update(vectors)

    def current(self, space: SpaceRow, limit: int | None = None) -> RowSnapshot:
        """Bring the cache up to date and return its rows. Call it inside a catalog read.

        With a `limit`, it stops after about so many new rows, and may return only the earlier ones.
        """
        if self._seen and self._columns.is_unchanged():
            seen, snapshot = self._seen
            if (seen.last_seq, seen.removals) == (space.last_seq, space.removals):
                return snapshot
        with self._columns.editing():
            try:
                space, live = self._catch_up(space, limit)
            except _StaleCache:
                self._columns.clear()
                space, live = self._catch_up(space, limit)
            self._seen = space, RowSnapshot.of(self._columns, live)
        for seq in list(self._known):
            if seq <= space.last_seq:
                del self._known[seq]
        return self._seen[1]

    def _catch_up(self, space: SpaceRow, limit: int | None) -> tuple[SpaceRow, Array]:
        """Verify or append the States added since the last call.

        Returns the space as far as the cache now has it, and the live mask.
        """
        after, live = self._checked_so_far(space)
        cached = self._columns["seq"]
        last_cached = int(cached[-1]) if len(cached) else 0
        through = min(last_cached, space.last_seq)
        found = [
            self._verify_cached(space, start, min(start + _SEQS_AT_ONCE, through))
            for start in range(after, through, _SEQS_AT_ONCE)
        ]
        for new in map_ahead(self._encode, self._member_batches(space, last_cached, limit)):
            found.append(self._append(new, space.size))
        if limit and len(self._columns["seq"]) - len(cached) >= limit:
            space = space._replace(last_seq=int(self._columns["seq"][-1]))
        count = np.searchsorted(self._columns["seq"], space.last_seq, side="right")
        live = np.concatenate([live, np.zeros(count - len(live), bool)])
        for numbers in found:
            live[numbers] = True
        if count - live.sum() > max(_REMOVED_ROWS_TOLERATED, live.sum()):
            raise _StaleCache
        return space, live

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

    def _member_batches(
        self, space: SpaceRow, after: int, limit: int | None
    ) -> Iterator[list[PoolMember]]:
        pool, size = self._storage.search_pool, max(1, _FILL_BYTES // (4 * self._model.width))
        left = limit or sys.maxsize
        while left > 0 and (members := pool.after(space.key, after, min(size, left))):
            pool.check(members)
            yield members
            after, left = members[-1].seq, left - len(members)

    def _encode(self, members: list[PoolMember]) -> Encoded:
        if all(member.seq in self._known for member in members):
            vectors = np.stack([self._known[member.seq] for member in members])
            # The writer's caller may have changed its array since.
            sums = [hashing.checksum(vector.tobytes()) for vector in vectors]
            if sums == [member.vector_checksum for member in members]:
                return encode_rows(members, vectors)
        return encode_rows(members, self._storage.vectors(self._model, members))

    def _verify_cached(self, space: SpaceRow, after: int, through: int) -> Array:
        """Return the rows of the States in a range of seqs, or raise if others are cached there."""
        seqs, ids = self._storage.search_pool.seqs_and_ids(space.key, after, through)
        numbers = np.searchsorted(self._columns["seq"], seqs)
        same_seqs = np.array_equal(self._columns["seq"][numbers], seqs)
        if not same_seqs or (self._columns["id"][numbers] != _id_words(ids)).any():
            raise _StaleCache
        return numbers

    def _append(self, new: Encoded, expected: int) -> Array:
        first = len(self._columns["seq"])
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


def _id_words(ids: bytes) -> Array:
    return np.frombuffer(ids, ">u8").reshape(-1, 2)


def encode_rows(members: Sequence[PoolMember], vectors: Array) -> Encoded:
    """Build the cache's columns for these States. `low_row` counts from the first of them."""
    halves = vectors.view("<u2").reshape(*vectors.shape, 2)
    has_low = (np.bitwise_or.reduce(vectors.view("<u4"), axis=1) & 0xFFFF) != 0
    wide = (part.astype(np.float64) for part in chunks(vectors, vectors.shape[1]))
    return {
        "seq": np.array([member.seq for member in members], np.int64),
        "id": _id_words(bytes.fromhex("".join(member.id for member in members))),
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
