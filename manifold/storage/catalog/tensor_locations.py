"""What the catalog says that the disk must hold, for whoever checks, copies or restores it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from manifold.schemas import hashing, tensors
from manifold.schemas.states import Payload, StateDraft
from manifold.schemas.tensors import Array
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.states import JOINED, Entry

_PAGE = 4096
_BATCH_BYTES = 32 * 2**20


class TensorLocation(NamedTuple):
    """One State's tensor, without its bytes."""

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
        return self.rows * self.width * tensors.dtype_named(self.dtype).itemsize

    @property
    def is_file(self) -> bool:
        return not tensors.fits_in_vector(self.rows, self.dtype)

    def matches(self, data: bytes) -> bool:
        return hashing.content_hash(data) == self.hash

    def tensor_from(self, data: bytes) -> Array:
        return np.frombuffer(data, tensors.dtype_named(self.dtype)).reshape(self.rows, self.width)

    def bytes_from_vector(self, vector: Array) -> bytes:
        """For a tensor that is not a file: its bytes, out of its float32 vector."""
        return vector.astype(tensors.dtype_named(self.dtype)).tobytes()


class TensorLocations:
    def __init__(self, db: Database) -> None:
        self._db = db

    def batches(self, model: int, after: int = 0) -> Iterator[list[TensorLocation]]:
        """A model's holdings past the seq `after`, in order, as many at a time as memory likes."""
        where = "s.seq > ? AND p.model = ? ORDER BY s.seq LIMIT ?"
        while page := self._select(where, after, model, _PAGE):
            yield from _batched(page)
            after = page[-1].seq

    def batches_of(self, ids: Sequence[str]) -> Iterator[list[TensorLocation]]:
        """Of those States that exist, in the order asked."""
        for start in range(0, len(ids), _PAGE):
            page = ids[start : start + _PAGE]
            found = {h.id: h for h in self._select(f"id IN {EACH}", each(page))}
            yield from _batched([found[state_id] for state_id in page if state_id in found])

    def by_seqs(self, seqs: Sequence[int]) -> list[TensorLocation]:
        return self._select(f"s.seq IN {EACH} ORDER BY s.seq", each(seqs))

    def duplicates(self, holding: TensorLocation) -> list[TensorLocation]:
        """Other States whose tensor or vector is the same, bit for bit."""
        where = "(hash = ? OR vector_checksum = ?) AND id != ?"
        return self._select(where, holding.hash, holding.vector_checksum, holding.id)

    def entries(self, held: Sequence[tuple[TensorLocation, bytes]]) -> list[Entry]:
        """The rows that these States had when they arrived. Each id is worked out afresh."""
        rows = self._db.all(
            "SELECT origin, source_model, layer, policy, created_at, site, request_id, session, "
            f"tier FROM json_each(?) CROSS JOIN {JOINED} CROSS JOIN details d "
            "WHERE s.seq = value AND d.seq = s.seq",
            each(holding.seq for holding, _ in held),
        )
        entries = []
        for (holding, data), (origin, model, *about) in zip(held, rows, strict=True):
            payload = Payload(holding.tensor_from(data), origin, model)
            entries.append(Entry.of(holding.seq, holding.space, StateDraft(payload, *about)))
        return entries

    def _select(self, where: str, *parameters: object) -> list[TensorLocation]:
        columns = "seq, id, vector_checksum, hash, dtype, rows, width, space, model"
        rows = self._db.all(f"SELECT {columns} FROM {JOINED} WHERE {where}", *parameters)
        return [TensorLocation(*row) for row in rows]


def _batched(holdings: Sequence[TensorLocation]) -> Iterator[list[TensorLocation]]:
    """Each batch is of one model. A small tensor still comes with a float32 vector."""
    batch: list[TensorLocation] = []
    size = 0
    for holding in holdings:
        size += (own := max(holding.size, 4 * holding.width))
        if batch and (size > _BATCH_BYTES or holding.model != batch[0].model):
            yield batch
            batch, size = [], own
        batch.append(holding)
    if batch:
        yield batch
