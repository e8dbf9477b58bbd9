"""On-disk caches made of append-only, memory-mapped columns, which are checked before use.

A header holds each column's row count and the checksum of those rows. A lazy column, which is too
large to read on opening, has a column of checksums beside it instead, one for each row. Nothing is
synced: whatever a crash or a user does to the files, a checksum fails and the cache is rebuilt.
Files only grow or are unlinked, so a mapping that another process holds stays valid.
"""

import json
import math
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from manifold.errors import Damaged
from manifold.schemas.tensors import Array
from manifold.storage import layout

Shapes = Mapping[str, tuple[str, tuple[int, ...]]]
"""Each column's dtype and the shape of one row."""

_HEADER = "header.json"
_HEADER_BYTES = 4096
_BAD_CACHE_ERRORS = (OSError, ValueError, LookupError, TypeError, OverflowError)
_CHECK_BYTES = 2**20
_CACHE_LINE = 64
_SCATTERED_BYTES = 2**17


class DamagedCache(Damaged):
    """A row failed its check. The cache empties itself when it is next edited, so try again."""


class RowChecks:
    """Checks a lazy column's rows against their checksums, each once. Thread-safe."""

    def __init__(self, path: Path) -> None:
        self.found_damage = False
        self._path = path
        self._sound = 0  # Every row before this one has passed.
        self._arrays: tuple[Array, Array, Array] = np.zeros(0), np.zeros(0), np.zeros(0, bool)

    @property
    def pending(self) -> int:
        """The number of rows that `check_rest` has yet to cover."""
        return len(self._arrays[0]) - self._sound

    def check(self, numbers: Array) -> None:
        """Raise DamagedCache unless the rows with these numbers are as they were written."""
        rows, sums, passed = self._arrays
        if self._sound >= len(rows):
            return
        numbers, step = numbers[~passed[numbers]], max(1, _CHECK_BYTES // rows[0].nbytes)
        _prefetch(self._path, numbers, rows[0].nbytes)
        for part in (numbers[start : start + step] for start in range(0, len(numbers), step)):
            if not np.array_equal(_row_sums(rows[part]), sums[part]):
                self.found_damage = True
                raise DamagedCache(
                    f"The cache file {self._path} changes after it is written. Check the disk."
                )
            passed[part] = True

    def check_rest(self, limit: int | None = None) -> None:
        """Check the pending rows, or the first `limit` of them."""
        start, end = self._sound, len(self._arrays[0])
        if start < end:
            end = end if limit is None else min(end, start + limit)
            self.check(np.arange(start, end))
            self._sound = end

    def extend(self, rows: Array, sums: Array) -> None:
        """Take over the column's rows and their checksums, after more were appended."""
        passed = self._arrays[2]
        if len(passed) < len(rows):
            passed = np.concatenate([passed, np.zeros(len(rows), bool)])
        self._arrays = rows, sums, passed


class ColumnCache:
    """One cache folder. The arrays that it returns never change, but it is not thread-safe."""

    def __init__(
        self,
        folder: Path,
        shapes: Shapes,
        recipe: str,
        hot: Collection[str] = (),
        lazy: Collection[str] = (),
    ) -> None:
        """Describe a cache. Nothing is read until `editing`.

        A cache that was written under another `recipe` is discarded. `hot` columns are also copied
        into memory, where huge pages make a scan twice as fast. Rows of a `lazy` column must pass
        its `checks` before they are used.
        """
        self._hot, self._lazy = {*hot, *map(_sums_name, lazy)}, lazy
        self._folder = folder
        self._shapes = {**shapes, **{_sums_name(name): ("<u8", ()) for name in sorted(lazy)}}
        self._recipe = f"{recipe} {json.dumps(self._shapes)}"
        self._reset()

    def __getitem__(self, name: str) -> Array:
        return self._columns[name].rows

    def claimed_rows(self, name: str) -> int:
        """Return a column's length according to the header, without locking or checking it."""
        try:
            header = _read_header(self._folder)
            return int(header["columns"][name][0]) if header["recipe"] == self._recipe else 0
        except _BAD_CACHE_ERRORS:
            return 0

    @staticmethod
    def claimed_generation(folder: Path) -> str | None:
        """Return the generation of the cache in a folder, without locking or checking it."""
        try:
            return str(_read_header(folder)["generation"])
        except _BAD_CACHE_ERRORS:
            return None

    @staticmethod
    def discard(folders: Iterable[Path]) -> None:
        """Delete these caches' folders, each under its lock."""
        for folder in filter(Path.exists, folders):
            with _lock(folder):
                shutil.rmtree(folder, ignore_errors=True)

    def is_unchanged(self) -> bool:
        """Return whether the mapped files are as last seen. It is cheap enough for every query."""
        stamps = (c.hot or c.stamp == c.current_stamp() for c in self._columns.values())
        return all(stamps) and not self._found_damage()

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Lock the cache and load the rows that others have added. A damaged cache is emptied."""
        with _lock(self._folder):
            try:
                damaged = self._found_damage() and self.generation
                if damaged and damaged == self.claimed_generation(self._folder):
                    self.clear()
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
                stored = np.ascontiguousarray(values, self[name].dtype)
                self._columns[name].append(stored, expected)
                if name in self._lazy:
                    self._columns[_sums_name(name)].append(_row_sums(stored), expected)
        self._extend_checks()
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
            name: _Column(self._folder / name, dtype, shape, name in self._hot, name in self._lazy)
            for name, (dtype, shape) in self._shapes.items()
        }
        self.checks = {name: RowChecks(self._folder / name) for name in self._lazy}

    def _found_damage(self) -> bool:
        return any(checks.found_damage for checks in self.checks.values())

    def _extend_checks(self) -> None:
        for name, checks in self.checks.items():
            checks.extend(self[name], self[_sums_name(name)])

    def _catch_up(self) -> bool:
        """Load the rows that the header lists. Returns false if the files do not match it."""
        try:
            header = _read_header(self._folder)
            is_empty = not any(len(column.rows) for column in self._columns.values())
            if header["recipe"] != self._recipe:
                return False
            if header["generation"] != self.generation and not is_empty:
                return False
            self.generation = str(header["generation"])
            claims = header["columns"]
            if any(claims[name][0] != claims[_sums_name(name)][0] for name in self._lazy):
                return False
            if not all(column.catch_up(*claims[name]) for name, column in self._columns.items()):
                return False
        except _BAD_CACHE_ERRORS:
            return False
        self._extend_checks()
        return True


class _Column:
    """One column's file, its mapping, and the running checksum of its rows unless it is lazy."""

    def __init__(
        self, path: Path, dtype: str, shape: tuple[int, ...], hot: bool, lazy: bool
    ) -> None:
        self.path = path
        self.hot, self._lazy = hot, lazy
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
            file.write(_as_bytes(rows))
        self._extend(count)

    def _extend(self, count: int) -> None:
        self.stamp = self.current_stamp()
        if count > len(self._mapped):
            shape = (self.path.stat().st_size // self._row_bytes, *self.rows.shape[1:])
            self._mapped = np.asarray(np.memmap(self.path, self.rows.dtype, "r", shape=shape))
        new = slice(len(self.rows), count)
        if self.hot and count:
            if count > len(self._copy):
                # Pages that are never touched cost nothing, and doubling makes copies rare.
                self._copy = _aligned((2 * count, *self.rows.shape[1:]), self.rows.dtype)
                self._copy[: new.start] = self.rows
            self._copy[new] = self._mapped[new]
        self.rows = (self._copy if self.hot else self._mapped)[:count]
        self.rows.flags.writeable = False
        if not self._lazy:
            self.digest.update(_as_bytes(self.rows[new]))


def _prefetch(path: Path, numbers: Array, row_bytes: int) -> None:
    """Have the system read these rows of a file together, if they are far apart.

    Faults would fetch them from the disk one by one, each with dozens of its neighbours.
    """
    is_scattered = len(numbers) and np.ptp(numbers) * row_bytes > len(numbers) * _SCATTERED_BYTES
    if is_scattered and hasattr(os, "posix_fadvise"):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            for row in numbers.tolist():
                os.posix_fadvise(file.fileno(), row * row_bytes, row_bytes, os.POSIX_FADV_WILLNEED)


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`, but start on a cache line, so that a row of that length spans only one."""
    room = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _CACHE_LINE)


def _sums_name(name: str) -> str:
    return f"{name}.sums"


def _row_sums(rows: Array) -> Array:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows))


def _read_header(folder: Path) -> Any:
    return json.loads((folder / _HEADER).read_bytes())


def _lock(folder: Path) -> AbstractContextManager[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return layout.file_lock(folder.with_name(f"{folder.name}.lock"))


def _open_for_update(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")


def _as_bytes(rows: Array) -> memoryview:
    return rows.reshape(-1).view(np.uint8).data
