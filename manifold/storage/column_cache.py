"""On-disk caches made of append-only, memory-mapped columns, which are checked before use.

A header holds each column's row count and the checksum of those rows. Nothing is synced: whatever a
crash or a user does to the files, the checksum fails and the cache is rebuilt. Files only grow or
are unlinked, so a mapping that another process holds stays valid.
"""

import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from manifold.schemas.tensors import Array
from manifold.storage import layout

Shapes = Mapping[str, tuple[str, tuple[int, ...]]]
"""Each column's dtype and the shape of one row."""

_HEADER = "header.json"
_HEADER_BYTES = 4096
_BAD_CACHE_ERRORS = (OSError, ValueError, LookupError, TypeError, OverflowError)


class ColumnCache:
    """One cache folder. The arrays that it returns never change, but it is not thread-safe."""

    def __init__(
        self, folder: Path, shapes: Shapes, recipe: str, hot: Collection[str] = ()
    ) -> None:
        """Describe a cache. Nothing is read until `editing`.

        A cache that was written under another `recipe` is discarded. `hot` columns are also copied
        into memory, where huge pages make a scan twice as fast.
        """
        self._hot = hot
        self._folder = folder
        self._shapes = shapes
        self._recipe = f"{recipe} {json.dumps(shapes)}"
        self._reset()

    def __getitem__(self, name: str) -> Array:
        return self._columns[name].rows

    def claimed_rows(self, name: str) -> int:
        """Return a column's length according to the header, without locking or checking it."""
        try:
            header = json.loads((self._folder / _HEADER).read_bytes())
            return int(header["columns"][name][0]) if header["recipe"] == self._recipe else 0
        except _BAD_CACHE_ERRORS:
            return 0

    @staticmethod
    def discard(folders: Iterable[Path]) -> None:
        """Delete these caches' folders, each under its lock."""
        for folder in filter(Path.exists, folders):
            with _lock(folder):
                shutil.rmtree(folder, ignore_errors=True)

    def is_unchanged(self) -> bool:
        """Return whether the mapped files are as last seen. It is cheap enough for every query."""
        return all(c.hot or c.stamp == c.current_stamp() for c in self._columns.values())

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Lock the cache and load the rows that others have added. A damaged cache is emptied."""
        with _lock(self._folder):
            try:
                if not self._catch_up():
                    self._reset()
                    if not self._catch_up():
                        self.clear()
                yield
            except BaseException:
                self._reset()  # An append may have stopped between two columns.
                raise

    def append(self, rows: Mapping[str, Array], expected: int = 0) -> None:
        """Add rows to some columns, inside `editing`. Files reserve room for `expected` rows."""
        self._folder.mkdir(exist_ok=True)
        for name, values in rows.items():
            if len(values):
                self._columns[name].append(values, expected)
        header = {
            "recipe": self._recipe,
            "generation": self.generation,
            "columns": {
                name: [len(column.rows), column.digest.hexdigest()]
                for name, column in self._columns.items()
            },
        }
        # In place and in one write, because ext4 flushes a file that is renamed over another.
        with _open_for_update(self._folder / _HEADER) as file:
            file.write(json.dumps(header).encode().ljust(_HEADER_BYTES))

    def clear(self) -> None:
        """Empty the cache, inside `editing`."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._reset()

    def _reset(self) -> None:
        self.generation = uuid.uuid4().hex
        """An id that stays the same for as long as rows are only appended."""
        self._columns = {
            name: _Column(self._folder / name, dtype, shape, name in self._hot)
            for name, (dtype, shape) in self._shapes.items()
        }

    def _catch_up(self) -> bool:
        """Load the rows that the header lists. Returns false if the files do not match it."""
        try:
            header: dict[str, Any] = json.loads((self._folder / _HEADER).read_bytes())
            is_empty = not any(len(column.rows) for column in self._columns.values())
            if header["recipe"] != self._recipe:
                return False
            if header["generation"] != self.generation and not is_empty:
                return False
            self.generation = str(header["generation"])
            return all(
                column.catch_up(*header["columns"][name]) for name, column in self._columns.items()
            )
        except _BAD_CACHE_ERRORS:
            return False


class _Column:
    """One column's file, its mapping, and the running checksum of its rows."""

    def __init__(self, path: Path, dtype: str, shape: tuple[int, ...], hot: bool) -> None:
        self.path = path
        self.hot = hot
        self.rows: Array = np.empty((0, *shape), dtype)
        self.rows.flags.writeable = False
        self.digest = xxhash.xxh3_64()
        self.stamp: tuple[int, int, int] | None = None
        self._mapped = self._copy = self.rows
        self._row_bytes = self.rows.itemsize * int(np.prod(shape))
        self._path_text = os.fspath(path)

    def current_stamp(self) -> tuple[int, int, int] | None:
        """Return the file's inode, size and change time, or None if it is missing."""
        try:
            status = os.stat(self._path_text)  # noqa: PTH116 - on every query's path
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    def catch_up(self, count: int, checksum: str) -> bool:
        """Load the rows that another process appended, and return whether they match `checksum`."""
        known, now = len(self.rows), self.current_stamp()
        # A file that changed without gaining rows was written by something other than a cache.
        if count < known or (count == known > 0 and self.stamp != now):
            return False
        if count and (now is None or now[1] < count * self._row_bytes):
            return False
        self._extend(count)
        return self.digest.hexdigest() == checksum

    def append(self, rows: Array, expected: int) -> None:
        """Append rows. The file gets spare room, since each new mapping has cold page tables."""
        count = len(self.rows) + len(rows)
        with _open_for_update(self.path) as file:
            if os.fstat(file.fileno()).st_size < count * self._row_bytes:
                file.truncate(max(expected, count + count // 16) * self._row_bytes)
            file.seek(len(self.rows) * self._row_bytes)  # over whatever a killed writer left
            file.write(_as_bytes(np.ascontiguousarray(rows, self.rows.dtype)))
        self._extend(count)

    def _extend(self, count: int) -> None:
        self.stamp = self.current_stamp()
        if count > len(self._mapped):
            shape = (self.path.stat().st_size // self._row_bytes, *self.rows.shape[1:])
            self._mapped = np.asarray(np.memmap(self.path, self.rows.dtype, "r", shape=shape))
        new = slice(len(self.rows), count)
        if self.hot:
            if count > len(self._copy):
                self._copy = np.empty_like(self._mapped)
                self._copy[: new.start] = self.rows
            self._copy[new] = self._mapped[new]
        self.rows = (self._copy if self.hot else self._mapped)[:count]
        self.rows.flags.writeable = False
        self.digest.update(_as_bytes(self.rows[new]))


def _lock(folder: Path) -> AbstractContextManager[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return layout.file_lock(folder.with_name(f"{folder.name}.lock"))


def _open_for_update(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")


def _as_bytes(rows: Array) -> memoryview:
    return rows.reshape(-1).view(np.uint8).data
