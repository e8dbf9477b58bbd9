"""Caches on disk: append-only, memory-mapped columns that are checked before they are used.

A header holds each column's row count and the checksum of those rows. Nothing is synced, because
whatever a crash or a user does to the files, the checksum fails and the cache is built again.
Files only ever grow or are unlinked, so a mapping that another process holds stays valid.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from manifold.schemas.tensors import Array
from manifold.storage import layout

Shapes = Mapping[str, tuple[str, tuple[int, ...]]]
"""Each column's dtype and the shape of one row."""

_HEADER = "header.json"


def _locked(folder: Path) -> AbstractContextManager[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return layout.locked(folder.with_name(f"{folder.name}.lock"))


class _Column:
    def __init__(self, path: Path, dtype: str, shape: tuple[int, ...]) -> None:
        self.path = path
        self.rows: Array = np.empty((0, *shape), dtype)
        self.row_bytes = self.rows.itemsize * int(np.prod(shape))
        self.digest = xxhash.xxh3_64()
        self.stamp: tuple[int, int, int] | None = None
        self._path_text = os.fspath(path)

    def stamp_now(self) -> tuple[int, int, int] | None:
        try:
            status = os.stat(self._path_text)  # noqa: PTH116 - on every query's path
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    def map(self, count: int) -> None:
        self.stamp = self.stamp_now()
        if count:
            shape = (count, *self.rows.shape[1:])
            self.rows = np.asarray(np.memmap(self.path, self.rows.dtype, "r", shape=shape))

    def adopt(self, count: int, checksum: str) -> bool:
        """Take in rows that another process appended, if they are what its header says."""
        known = len(self.rows)
        # A file that changed without growing was written by something other than a cache.
        if count < known or (count == known > 0 and self.stamp != self.stamp_now()):
            return False
        self.map(count)
        self.digest.update(self.rows[known:].reshape(-1).view(np.uint8).data)
        return self.digest.hexdigest() == checksum

    def append(self, rows: Array) -> None:
        data = np.ascontiguousarray(rows, self.rows.dtype).reshape(-1).view(np.uint8).data
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(len(self.rows) * self.row_bytes)  # over whatever a killed writer left
            file.write(data)
        self.digest.update(data)
        self.map(len(self.rows) + len(data) // self.row_bytes)


class Columns:
    """One cache. The arrays that it hands out never change; it is itself not thread-safe."""

    def __init__(self, folder: Path, shapes: Shapes, recipe: str) -> None:
        """A cache that was written under another `recipe` is not used."""
        self._folder = folder
        self._shapes = shapes
        self._recipe = f"{recipe} {json.dumps(shapes)}"
        self._start()

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / _HEADER).exists()

    @staticmethod
    def discard(folders: Iterable[Path]) -> None:
        for folder in filter(Path.exists, folders):
            with _locked(folder):
                shutil.rmtree(folder, ignore_errors=True)

    def __getitem__(self, name: str) -> Array:
        return self._columns[name].rows

    def is_untouched(self) -> bool:
        """Whether the files are as this object last saw them. Cheap enough for every query."""
        return all(column.stamp == column.stamp_now() for column in self._columns.values())

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Lock the cache, and bring it level with its files; if those are bad, empty it."""
        with _locked(self._folder):
            try:
                if not self._adopt():
                    self._start()
                    if not self._adopt():
                        self.clear()
                yield
            except BaseException:
                self._start()  # An append may have stopped between two columns.
                raise

    def append(self, **rows: Array) -> None:
        """Add rows to some columns, inside `editing`."""
        self._folder.mkdir(exist_ok=True)
        for name, values in rows.items():
            if len(values):
                self._columns[name].append(values)
        header = {
            "recipe": self._recipe,
            "generation": self.generation,
            "columns": {
                name: [len(column.rows), column.digest.hexdigest()]
                for name, column in self._columns.items()
            },
        }
        draft = self._folder / f"{_HEADER}.new"
        draft.write_text(json.dumps(header))
        draft.replace(self._folder / _HEADER)

    def clear(self) -> None:
        """Empty the cache, inside `editing`."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._start()

    def _start(self) -> None:
        self.generation = uuid.uuid4().hex
        """The same for as long as rows are only appended."""
        self._columns = {
            name: _Column(self._folder / name, dtype, shape)
            for name, (dtype, shape) in self._shapes.items()
        }

    def _adopt(self) -> bool:
        try:
            header: dict[str, Any] = json.loads((self._folder / _HEADER).read_bytes())
            is_empty = not any(len(column.rows) for column in self._columns.values())
            if header["recipe"] != self._recipe:
                return False
            if header["generation"] != self.generation and not is_empty:
                return False
            self.generation = str(header["generation"])
            return all(
                column.adopt(*header["columns"][name]) for name, column in self._columns.items()
            )
        except (OSError, ValueError, LookupError, TypeError, OverflowError):
            return False
