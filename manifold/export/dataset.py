"""`store.dataset`: rows by their number, for a torch DataLoader.

The store checks every tensor that it reads, and is too slow at random access to feed training. So
a dataset copies its rows once into a plain file, which its workers share. Tensors never change, but
labels do and States go, so it keeps asking the store whether they have.
"""

import multiprocessing.context
import multiprocessing.reduction
import operator
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import repeat
from typing import Any, BinaryIO

import numpy as np

from manifold import limits, validation
from manifold.codecs import label_columns
from manifold.errors import NotFound, Unavailable
from manifold.export import reader
from manifold.export.reader import ExportSource
from manifold.schemas.metadata import Labels, Value
from manifold.schemas.states import State
from manifold.schemas.tensors import Array


class Dataset:
    """The rows of some States of one space. Get one with `store.dataset`.

    An item is a dict of `vector` and the `columns`, which torch's default collate takes.

    Attributes:
        space: The States' model, layer and site.
        width: The length of a vector.
        dtype: Its dtype.
    """

    def __init__(
        self,
        store: ExportSource,
        states: Sequence[State],
        columns: str | Iterable[str] | None,
        dtype: str,
    ) -> None:
        self.space, self.width, self.dtype = states[0].space, states[0].width, dtype
        self._store = store
        self._ids = [state.id for state in states]
        self._ends = np.cumsum([state.rows for state in states])
        asked = [columns] if isinstance(columns, str) else columns
        self._asked = None if asked is None else [name for name in asked if name != "vector"]
        self._columns: dict[str, Array] = {}
        self._edits = self._writes = -1
        self._next_check = 0.0
        self._file: BinaryIO | None = None
        self._refresh_labels()  # A mistyped column should not wait for the copy.
        self._copy(states)

    @property
    def columns(self) -> list[str]:
        """The keys of an item, beside `vector`."""
        self._refresh_labels()
        return list(self._columns)

    def __len__(self) -> int:
        # A sampler asks before each epoch, so this catches up once for all the new workers.
        self._refresh_labels()
        self._whole_copy()
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return several items. A DataLoader calls this for each batch."""
        self._refresh_labels()
        count = int(self._ends[-1])
        rows = np.fromiter(map(operator.index, indices), np.int64)
        if len(outside := rows[(rows < -count) | (rows >= count)]):
            raise IndexError(f"The dataset has {count:,} rows, and so no row {outside[0]}.")
        rows %= count
        owners = np.searchsorted(self._ends, rows, side="right")
        cells = {name: column[owners] for name, column in self._columns.items()}
        if "row" in cells:  # The column has the number of each State's first row.
            cells["row"] = rows - cells["row"]
        items = zip(self._read(rows), *(each.tolist() for each in cells.values()), strict=True)
        return list(map(dict, map(zip, repeat(("vector", *cells)), items)))

    def __repr__(self) -> str:
        rows = validation.counted(int(self._ends[-1]), "row")
        keys = validation.quoted(["vector", *self._columns])
        return validation.escape(f"<Dataset: {rows} of {self.space}, {self.dtype}; {keys}>")

    def __getstate__(self) -> dict[str, Any]:
        """Hand a spawned worker the open file. Any other reader of the pickle makes its own."""
        shared = None
        if self._file and multiprocessing.context.get_spawning_popen():
            shared = multiprocessing.reduction.DupFd(self._file.fileno())
        return vars(self) | {"_file": shared, "_next_check": 0.0}

    def __del__(self) -> None:
        if file := getattr(self, "_file", None):
            file.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _file=None)
        if shared := state["_file"]:
            self._file = os.fdopen(shared.detach(), "r+b")

    def _read(self, rows: Array) -> list[Array]:
        """Read rows into new arrays. A mapping of the file would count as this process's memory."""
        vectors = list(np.empty((len(rows), self.width), self.dtype))
        size = self.width * np.dtype(self.dtype).itemsize
        while True:
            file = self._file or self._whole_copy()
            places: Iterable[tuple[Any, int]] = zip(vectors, (rows * size).tolist(), strict=True)
            descriptor = file.fileno()
            if all(os.preadv(descriptor, (into,), at) == size for into, at in places):
                return vectors
            self._whole_copy()

    def _whole_copy(self) -> BinaryIO:
        """Return the file, after making it anew if an erasure in the space has emptied it."""
        size = self._ends[-1] * self.width * np.dtype(self.dtype).itemsize
        while self._file is None or os.fstat(self._file.fileno()).st_size != size:
            self._copy(self._store.select(self._ids))
        return self._file

    def _copy(self, states: Sequence[State]) -> None:
        self._discard_copy()
        try:
            with ExitStack() as on_failure:
                file = on_failure.enter_context(self._store.backend.create_copy(self.space))
                for tensor in reader.iter_tensors(self._store, states, self.dtype):
                    file.write(np.ascontiguousarray(tensor).data)
                file.flush()
                on_failure.pop_all()
        except OSError as error:
            raise Unavailable(
                f"The dataset's rows could not be copied to the disk ({error}). Make room, or use "
                "`store.batches`, which keeps no copy."
            ) from error
        self._file = file
        self._next_check = 0.0
        self._refresh_labels()  # A State may have been erased after its rows were read.

    def _discard_copy(self) -> None:
        if self._file:
            with self._file as file:
                self._file = None
                os.ftruncate(file.fileno(), 0)  # Workers have it open too.

    def _refresh_labels(self) -> None:
        """Read the labels again if the space was edited. Raises NotFound if a State is gone."""
        backend = self._store.backend
        if (writes := backend.writes) == self._writes and time.monotonic() < self._next_check:
            return
        labels: list[Labels] = []
        try:
            if (edits := backend.count_edits(self.space)) != self._edits:
                for start in range(0, len(self._ids), limits.PAGE):
                    labels += backend.read_labels(self._ids[start : start + limits.PAGE])
        except NotFound:
            self._discard_copy()
            raise
        if labels:
            self._columns = self._choose_columns(labels)
        self._edits, self._writes = edits, writes
        self._next_check = time.monotonic() + backend.recheck_seconds

    def _choose_columns(self, labels: Sequence[Labels]) -> dict[str, Array]:
        cells: dict[str, Sequence[Value | None]] = {
            "id": self._ids,
            "row": [0, *self._ends[:-1].tolist()],
            "text": [each.text or "" for each in labels],
            **label_columns.gather([each.metadata for each in labels]),
        }
        unused = {"row": self._ends[-1] == len(self._ids), "text": not any(cells["text"])}
        names = [n for n in cells if not unused.get(n)] if self._asked is None else self._asked
        if unknown := [name for name in names if name not in cells]:
            raise NotFound(
                f"These States have no column {validation.quoted(unknown[0])}. Choose among "
                f"{validation.quoted(list(cells))}.",
                list(cells),
            )
        return {name: _collatable(cells[name]) for name in names}


def _collatable(cells: Sequence[Value | None]) -> Array:
    """Give a column one type and no None. A missing number is NaN, and missing text is empty."""
    kind = label_columns.kind_of(cells)
    if kind in ("bool", "int64") and None in cells:
        kind = label_columns.kind_of([0.0, *(int(cell) for cell in cells if cell is not None)])
    if kind == "mixed":
        cells = [None if cell is None else label_columns.encode(cell) for cell in cells]
    if kind in ("mixed", "string"):
        return np.array([cell or "" for cell in cells], object)
    return np.array(cells, kind)
