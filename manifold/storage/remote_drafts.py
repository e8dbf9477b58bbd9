"""Drafts whose tensors stay on cluster workers, which write them into the store themselves.

The driver holds the write lock and inserts `RemoteDraft`s into the catalog like any other drafts.
It then tells the workers which seqs their tensors got, and commits the Lance fragments that they
write.

The driver keeps the lock throughout, so no optimize mistakes those files for strays. A worker that
is killed, runs twice or outlives the driver leaves only files that nothing reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from manifold.schemas.states import StateDraft
from manifold.schemas.tensors import Array, Flag
from manifold.storage import layout
from manifold.storage.catalog.states import Entry
from manifold.storage.tensor_files import TensorFiles

_PROVENANCE_FIELDS = [
    field.name for field in fields(StateDraft) if field.name not in ("payload", "id")
]
_NO_VECTOR = np.empty(0, np.float32)


@dataclass(frozen=True, slots=True)
class _TensorStub:
    """A tensor's dtype and shape. It has no values, so nothing can hash the wrong ones."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]


@dataclass(slots=True, kw_only=True)
class RemoteDraft(StateDraft):
    """A draft without its tensor's values, but with their hash, checksum and id."""

    known_id: str
    hash: str
    flag: Flag | None
    checksum: int
    holder: int
    """The caller's number for the worker that holds the tensor."""

    def __post_init__(self) -> None:
        self.id = self.known_id

    @classmethod
    def of(cls, draft: StateDraft, holder: int) -> "RemoteDraft":
        """Strip a draft of its tensor's values, on the worker numbered `holder`."""
        entry, tensor = Entry.of(0, 0, draft), draft.payload.tensor
        return cls(
            replace(draft.payload, tensor=cast(Array, _TensorStub(tensor.dtype, tensor.shape))),
            **_provenance(draft),
            known_id=draft.id,
            hash=entry.hash,
            flag=entry.flag,
            checksum=entry.checksum,
            holder=holder,
        )

    def with_tensor(self, data: bytes) -> StateDraft:
        """Rebuild the full draft from its tensor's bytes."""
        stub = self.payload.tensor
        tensor = np.frombuffer(data, stub.dtype).reshape(stub.shape)
        return StateDraft(replace(self.payload, tensor=tensor), **_provenance(self))

    def entry(self, seq: int, space: int) -> Entry:
        """Return the entry to insert into the catalog. It has no vector."""
        return Entry(seq, space, self, _NO_VECTOR, self.flag, self.hash, self.checksum)


class Destination(NamedTuple):
    """Where a worker writes: the store's folder, the model's table, and the model's width."""

    root: Path
    table: Path
    width: int


NumberedDrafts = Sequence[tuple[int, RemoteDraft]]
"""(seq, draft) pairs."""

FragmentWriter = Callable[[Destination, NumberedDrafts], list[object]]
"""Runs `write_fragments` on the workers, and returns their fragments in order."""


def write_fragments(
    destination: Destination, drafts: Sequence[tuple[int, StateDraft]]
) -> list[object]:
    """On a worker, durably write these (seq, draft) pairs, and return their Lance fragments."""
    from manifold.storage.lance_table import LanceTable  # Lance is slow to import.

    entries = [Entry.of(seq, 0, draft) for seq, draft in drafts]
    tensor_files = TensorFiles(destination.root / layout.TENSORS)
    with layout.disk_errors(destination.root):
        for entry in entries:
            if entry.needs_file:
                tensor_files.write_from_worker(entry.hash, entry.draft.payload.tensor.tobytes())
        return LanceTable(destination.table, destination.width).write_fragments(entries)


def _provenance(draft: StateDraft) -> dict[str, Any]:
    return {name: getattr(draft, name) for name in _PROVENANCE_FIELDS}
