"""The rows of a space's traces, side by side in a memory-mapped cache for each dtype.

A trace is cached under its id, which is a hash of its tensor. So the cache can hold too much or too
little, but nothing out of date, and the catalog alone says which traces there are.
"""

import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from manifold.schemas import tensors
from manifold.schemas.tensors import Array
from manifold.search.rows import map_ahead
from manifold.storage import Storage, threads
from manifold.storage.column_cache import ColumnCache, Shapes

_BATCH_VALUES = 2**22
_VALUES_WORTH_A_CACHE = 2**21

Lengths = dict[str, int]
"""The number of rows in each of some traces, by id."""


@dataclass(frozen=True, eq=False)
class TraceRows:
    """Some traces of one dtype. The first three arrays are by trace, and the rest by row."""

    id: Array
    length: Array
    median_norm: Array
    norm: Array
    is_sink: Array
    bits: Array
    """The rows as unsigned integers, since a cache's header cannot name `bfloat16`."""

    @cached_property
    def start(self) -> Array:
        """Each trace's first row."""
        return np.asarray(np.cumsum(self.length) - self.length)

    @cached_property
    def number_of(self) -> dict[str, int]:
        """Each trace's place in these arrays, by id."""
        return {trace: number for number, trace in enumerate(self.id.astype(str).tolist())}

    def marks(self, ids: Sequence[str]) -> Array:
        """Return a mask of the traces with these ids."""
        mask = np.zeros(len(self.id), bool)
        mask[[self.number_of[each] for each in ids if each in self.number_of]] = True
        return mask


class TraceCache:
    """The cache of one space's traces of one dtype. Thread-safe."""

    def __init__(self, storage: Storage, space: int, dtype: str, width: int) -> None:
        self._storage = storage
        self._folder = storage.cache_folder(space) / f"traces-{dtype}"
        self._width = width
        self._value_bytes = int(dtype[-2:]) // 8  # Asking numpy would import ml_dtypes.
        self._lock = threading.Lock()
        self._reset()

    def trim(self, stored: Lengths) -> None:
        """Delete the cache if most of it is of traces that are no longer among the `stored`."""
        cached = self._columns.claimed_rows("norm")
        if cached > 2 * sum(stored.values()):
            with self._lock:
                self._discard()
        elif self._held and not cached:  # Its files were deleted, and a mapping keeps their disk.
            with self._lock:
                self._reset()

    def rows_of(self, lengths: Lengths) -> Iterator[tuple[TraceRows, Array]]:
        """Yield rows that include these traces, each with a mask of those among them.

        Call it inside a catalog read. Traces that are few, or that the disk has no room for, are
        read from their own files.
        """
        with self._lock:
            try:
                held = self._holding(lengths)
            except OSError:
                held = None
                self._discard()
        if held:
            yield held, held.marks(list(lengths))
        rest = [trace for trace in lengths if not held or trace not in held.number_of]
        for batch in self._read(rest):
            yield batch, np.ones(len(batch.id), bool)

    def _reset(self) -> None:
        shapes = _column_shapes(self._value_bytes, self._width)
        self._columns = ColumnCache(self._folder, shapes, "traces 1", shapes.keys() - {"bits"})
        self._held: TraceRows | None = None

    def _discard(self) -> None:
        self._reset()
        with suppress(OSError):
            ColumnCache.discard([self._folder])

    def _holding(self, lengths: Lengths) -> TraceRows | None:
        """Return the cache's rows, after adding those of these traces if that is worthwhile."""
        held = self._held
        if held and self._columns.is_unchanged() and lengths.keys() <= held.number_of.keys():
            return held
        if sum(lengths.values()) * self._width < _VALUES_WORTH_A_CACHE and not held:
            return None
        with self._columns.editing():
            cached = set(self._columns["id"].astype(str).tolist())
            missing = [trace for trace in lengths if trace not in cached]
            count = sum(lengths[trace] for trace in missing)
            room = shutil.disk_usage(self._folder.parent).free // 2  # The store needs the rest.
            if count * self._width * self._value_bytes < room:
                self._append(missing, len(self._columns["norm"]) + count)
            self._held = TraceRows(*(self._columns[field.name] for field in fields(TraceRows)))
        return self._held

    def _append(self, ids: Sequence[str], total_rows: int) -> None:
        """Cache these traces. A thread writes each batch, while the next ones are read."""

        def write(batch: TraceRows) -> None:
            self._columns.append(vars(batch), total_rows + total_rows // 16)

        written = None
        with ThreadPoolExecutor(1, thread_name_prefix="manifold-build") as writer:
            for batch in self._read(ids):
                if written:
                    written.result()  # A write that failed may have left the columns out of step.
                written = threads.submit_or_run(writer, write, batch)
        if written:
            written.result()

    def _read(self, ids: Sequence[str]) -> Iterator[TraceRows]:
        """Read traces from their files, checked. A thread works out each batch's norms."""
        return map_ahead(_joined, self._batches(ids))

    def _batches(self, ids: Sequence[str]) -> Iterator[dict[str, Array]]:
        batch: dict[str, Array] = {}
        values = 0
        for trace, tensor in zip(ids, self._storage.tensors(ids), strict=True):
            batch[trace] = tensor
            values += tensor.size
            if values >= _BATCH_VALUES or trace == ids[-1]:
                yield batch
                batch, values = {}, 0


def _joined(traces: dict[str, Array]) -> TraceRows:
    norms = [tensors.row_norms(tensor) for tensor in traces.values()]
    return TraceRows(
        id=np.array(list(traces), "S32"),
        length=np.array([len(own) for own in norms]),
        median_norm=np.array([tensors.median_norm(own) for own in norms]),
        norm=np.concatenate(norms),
        is_sink=np.concatenate([tensors.are_sinks(own) for own in norms]),
        bits=np.concatenate([tensor.view(f"<u{tensor.itemsize}") for tensor in traces.values()]),
    )


def _column_shapes(value_bytes: int, width: int) -> Shapes:
    return {
        "id": ("S32", ()),
        "length": ("<i8", ()),
        "median_norm": ("<f8", ()),
        "norm": ("<f8", ()),
        "is_sink": ("?", ()),
        "bits": (f"<u{value_bytes}", (width,)),
    }
