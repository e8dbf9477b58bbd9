"""Where each State's tensor is stored and what it must hash to, for reads, checks and backups."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from manifold.schemas import hashing, tensors
from manifold.schemas.states import Payload, StateDraft
from manifold.schemas.tensors import Array
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.states import STATES_JOIN, Entry

_PAGE_ROWS = 4096
_BATCH_BYTES = 32 * 2**20

Provenance = tuple[Any, ...]
"""A State's origin and model string, followed by the arguments of its `StateDraft`."""


class TensorLocation(NamedTuple):
    """One State's tensor without its bytes. `space` and `model` are catalog keys."""

    seq: int
    id: str
    vector_checksum: int
    hash: str
    dtype: str
    rows: int
    width: int
    space: int
    model: int

    @property
    def size(self) -> int:
        """The tensor's size in bytes."""
        return self.rows * self.width * tensors.dtype_named(self.dtype).itemsize

    @property
    def is_file(self) -> bool:
        """Whether the tensor is in a file of its own, and not only in the table's vector."""
        return not tensors.fits_in_vector(self.rows, self.dtype)

    def matches(self, data: bytes) -> bool:
        """Return whether these bytes have the tensor's hash."""
        return hashing.content_hash(data) == self.hash

    def tensor_from(self, data: bytes) -> Array:
        return np.frombuffer(data, tensors.dtype_named(self.dtype)).reshape(self.rows, self.width)

    def draft(self, data: bytes, provenance: Provenance) -> StateDraft:
        """Rebuild the draft that the State was stored from, with its id computed afresh."""
        origin, model, *rest = provenance
        return StateDraft(Payload(self.tensor_from(data), origin, model), *rest)

    def bytes_from_vector(self, vector: Array) -> bytes:
        """Recover the bytes of a tensor that is not a file from its float32 vector."""
        return vector.astype(tensors.dtype_named(self.dtype)).tobytes()


class TensorLocations:
    """Queries for tensor locations, in batches whose tensors fit in memory."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def batches(self, model: int, after: int = 0) -> Iterator[list[TensorLocation]]:
        """Yield a model's locations past the seq `after`, in order of arrival."""
        where = "s.seq > ? AND p.model = ? ORDER BY s.seq LIMIT ?"
        while page := self._select(where, after, model, _PAGE_ROWS):
            yield from _batched(page)
            after = page[-1].seq

    def batches_of(self, ids: Sequence[str]) -> Iterator[list[TensorLocation]]:
        """Yield the locations of those of these States that exist, in the order given."""
        for start in range(0, len(ids), _PAGE_ROWS):
            page = ids[start : start + _PAGE_ROWS]
            found = {row.id: row for row in self._select(f"id IN {EACH}", each(page))}
            yield from _batched([found[state_id] for state_id in page if state_id in found])

    def by_seqs(self, seqs: Sequence[int]) -> list[TensorLocation]:
        return self._select(f"s.seq IN {EACH} ORDER BY s.seq", each(seqs))

    def traces_in(self, space: int) -> list[tuple[int, str, str, int]]:
        """Return (seq, id, dtype, rows) of a space's traces, unchecked, in order of arrival."""
        sql = "SELECT seq, id, dtype, rows FROM main.states WHERE space = ? AND policy = 'all'"
        traces: list[tuple[int, str, str, int]] = self._db.all(f"{sql} ORDER BY seq", space)
        for seq, _, dtype, rows in traces:
            if dtype not in tensors.DTYPES or type(rows) is not int:
                self.by_seqs([seq])  # This read is checked, so it raises Damaged.
        return traces

    def duplicates(self, location: TensorLocation) -> list[TensorLocation]:
        """Return the other States whose tensor or vector is the same, bit for bit."""
        where = "(hash = ? OR vector_checksum = ?) AND id != ?"
        return self._select(where, location.hash, location.vector_checksum, location.id)

    def entries(self, pairs: Sequence[tuple[TensorLocation, bytes]]) -> list[Entry]:
        """Rebuild the entries that these States were stored from, given their tensors' bytes.

        Each id and hash is computed afresh, so the caller can check them against the catalog.
        """
        provenance = self.provenance([location.seq for location, _ in pairs])
        return [
            Entry.of(at.seq, at.space, at.draft(data, provenance[at.seq])) for at, data in pairs
        ]

    def provenance(self, seqs: Sequence[int]) -> dict[int, Provenance]:
        """Return what `TensorLocation.draft` needs for each of these States, by its seq."""
        rows = self._db.all(
            "SELECT s.seq, origin, source_model, layer, policy, created_at, site, request_id, "
            f"session, tier FROM json_each(?) CROSS JOIN {STATES_JOIN} CROSS JOIN details d "
            "WHERE s.seq = value AND d.seq = s.seq",
            each(seqs),
        )
        return {row[0]: row[1:] for row in rows}

    def _select(self, where: str, *parameters: object) -> list[TensorLocation]:
        columns = "seq, id, vector_checksum, hash, dtype, rows, width, space, model"
        rows = self._db.all(f"SELECT {columns} FROM {STATES_JOIN} WHERE {where}", *parameters)
        return [TensorLocation(*row) for row in rows]


def _batched(locations: Sequence[TensorLocation]) -> Iterator[list[TensorLocation]]:
    """Split into batches of one model and bounded size. A tensor counts as at least its vector."""
    batch: list[TensorLocation] = []
    size = 0
    for location in locations:
        size += (own := max(location.size, 4 * location.width))
        if batch and (size > _BATCH_BYTES or location.model != batch[0].model):
            yield batch
            batch, size = [], own
        batch.append(location)
    if batch:
        yield batch
