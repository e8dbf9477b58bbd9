"""Keep the columns that filters use in step with the catalog, reading only what has changed.

A process follows the catalog's log of edits. Without that, it starts from a file that has the
column and the checksum of each row that it was made from, and reads the rows whose checksums
differ. So a file of any age, even from another history of the catalog, gives the right column.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from pydantic_core import from_json, to_json

from manifold import files
from manifold.schemas import hashing
from manifold.schemas.tensors import Array
from manifold.storage.catalog import edit_log
from manifold.storage.catalog.database import Database
from manifold.storage.catalog.label_columns import EMPTY, Column
from manifold.storage.catalog.labels import StateLabels
from manifold.storage.catalog.models import SpaceRow

_COLUMNS_HELD = 512
_ROWS_WORTH_A_FILE = 1000
_RECIPE = 1  # The seed of a file's digest, so that one in another layout reads as damaged.
_DIGEST_BYTES = 8


class LabelCache:
    """The columns of the keys that have been filtered on. Thread-safe."""

    def __init__(
        self, db: Database, labels: StateLabels, cache_folder: Callable[[int], Path]
    ) -> None:
        self._db = db
        self._labels = labels
        self._cache_folder = cache_folder
        self._held: dict[tuple[str, int], tuple[int, SpaceRow, Column]] = {}
        self._keys: dict[int, tuple[tuple[int, int], int, set[str]]] = {}

    def keys(self, space: SpaceRow) -> set[str]:
        """Return the keys in use in a space. Unless it was edited, only new States are read."""
        version = self._db.value("PRAGMA schema_version"), space.edits
        seen_version, last_seq, keys = self._keys.get(space.key, (None, 0, set()))
        if seen_version != version or last_seq > space.last_seq:
            last_seq, keys = 0, set()
        keys = keys.union(self._labels.keys([space.key], after=last_seq))
        self._keys[space.key] = version, space.last_seq, keys
        return keys

    def get(self, key: str, space: SpaceRow) -> Column:
        """Return a key's column as it is now. Call it in the catalog read that gave `space`."""
        # A pull or a repair changes this number, and may take a space's counters anywhere.
        catalog = self._db.value("PRAGMA schema_version")
        seen_catalog, seen, held = self._held.get((key, space.key), (None, space, EMPTY))
        if (seen_catalog, seen) == (catalog, space):
            return held
        if seen_catalog == catalog and (stale := self._changed_since(seen, space)) is not None:
            column = held.updated(stale, self._labels.values(key, stale))
        else:
            column = self._from_file(key, space.key)
        if len(self._held) >= _COLUMNS_HELD:
            self._held = {}
        self._held[key, space.key] = catalog, space, column
        return column

    def _changed_since(self, seen: SpaceRow, space: SpaceRow) -> Array | None:
        """Return the seqs of the States that were added, edited or removed, if the log tells."""
        edited = edit_log.edited(self._db, space.key, seen.edits, space.edits)
        if edited is None or space.last_seq < seen.last_seq:
            return None
        added, _ = self._labels.checksums(space.key, after=seen.last_seq)
        return np.union1d(np.array(edited, np.int64), added)

    def _from_file(self, key: str, space: int) -> Column:
        path = self._cache_folder(space) / "labels" / hashing.content_hash(key.encode())
        column, old_seqs, old_checksums = _read(path)
        seqs, checksums = self._labels.checksums(space)
        stale = np.concatenate(
            [
                _differing(seqs, checksums, old_seqs, old_checksums),
                old_seqs[~np.isin(old_seqs, seqs)],
            ]
        )
        column = column.updated(stale, self._labels.values(key, stale))
        if len(stale) >= _ROWS_WORTH_A_FILE and len(column.seqs):
            with suppress(OSError):  # A full or read-only disk only costs the next process time.
                _write(path, column, seqs, checksums)
        return column


def _differing(seqs: Array, checksums: Array, old_seqs: Array, old_checksums: Array) -> Array:
    """Return those of `seqs` that are new, or whose checksums have changed."""
    if not len(old_seqs):
        return seqs
    old = np.searchsorted(old_seqs, seqs).clip(max=len(old_seqs) - 1)
    return np.asarray(seqs[(old_seqs[old] != seqs) | (old_checksums[old] != checksums)])


def _read(path: Path) -> tuple[Column, Array, Array]:
    """Return a file's column, seqs and checksums. All are empty if it is missing or damaged."""
    content = b""
    with suppress(OSError):
        content = path.read_bytes()
    body = content[_DIGEST_BYTES:]
    if content[:_DIGEST_BYTES] != xxhash.xxh3_64_digest(body, _RECIPE):
        return EMPTY, EMPTY.seqs, EMPTY.seqs
    stream = io.BytesIO(body)
    holders, ranks, seqs, checksums = (np.load(stream) for _ in range(4))
    return Column(from_json(stream.read()), holders, ranks), seqs, checksums


def _write(path: Path, column: Column, seqs: Array, checksums: Array) -> None:
    stream = io.BytesIO()
    for array in (column.seqs, column.ranks, seqs, checksums):
        np.save(stream, array)
    body = stream.getvalue() + to_json(column.values)
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(path, durable=False) as file:
        file.write(xxhash.xxh3_64_digest(body, _RECIPE) + body)
