"""States whose tensors are on another machine, which writes them into the store's folder itself.

The process with the write lock puts outlines through the catalog as it would drafts. It then
tells the holders which seqs their tensors got, and commits the fragments that they write.
"""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from manifold import files
from manifold.schemas import tensors
from manifold.schemas.states import StateDraft
from manifold.schemas.tensors import Array, Flag
from manifold.storage import layout
from manifold.storage.catalog.states import Entry
from manifold.storage.tensor_files import TensorFiles

_PROVENANCE = [field.name for field in fields(StateDraft) if field.name not in ("payload", "id")]
_NO_VECTOR = np.empty(0, np.float32)


@dataclass(frozen=True, slots=True)
class _Absent:
    """All that the catalog asks of a tensor. It has no values, so nothing can hash wrong ones."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]


@dataclass(slots=True, kw_only=True)
class RemoteDraft(StateDraft):
    """A draft without its tensor's values, and with all that follows from them."""

    known_id: str
    hash: str
    flag: Flag | None
    checksum: int
    holder: int
    """The caller's number for whoever has the tensor."""

    def __post_init__(self) -> None:
        self.id = self.known_id

    @classmethod
    def of(cls, draft: StateDraft, holder: int) -> "RemoteDraft":
        entry, tensor = Entry.of(0, 0, draft), draft.payload.tensor
        return cls(
            replace(draft.payload, tensor=cast(Array, _Absent(tensor.dtype, tensor.shape))),
            **_provenance(draft),
            known_id=draft.id,
            hash=entry.hash,
            flag=entry.flag,
            checksum=entry.checksum,
            holder=holder,
        )

    def with_tensor(self, data: bytes) -> StateDraft:
        absent = self.payload.tensor
        tensor = np.frombuffer(data, absent.dtype).reshape(absent.shape)
        return StateDraft(replace(self.payload, tensor=tensor), **_provenance(self))

    def entry(self, seq: int, space: int) -> Entry:
        return Entry(seq, space, self, _NO_VECTOR, self.flag, self.hash, self.checksum)


class Destination(NamedTuple):
    root: Path
    table: Path
    width: int


NumberedDrafts = Sequence[tuple[int, RemoteDraft]]
"""Outlines, each after its seq."""

FragmentWriter = Callable[[Destination, NumberedDrafts], list[object]]
"""Has `fragments.write` run wherever the tensors are, and returns the fragments in order."""


def _provenance(draft: StateDraft) -> dict[str, Any]:
    return {name: getattr(draft, name) for name in _PROVENANCE}


# MERGED: A holder's part of a write: files that are on disk for good, and that nothing refers to yet.
# MERGED:
# MERGED: The committing process has the write lock all the while, so no upkeep takes them for strays. A
# MERGED: holder that is killed, runs twice or outlives that process leaves only files that nobody reads.


_UNFINISHED = "incoming-"


def write_fragments(
    destination: Destination, drafts: Sequence[tuple[int, StateDraft]]
) -> list[object]:
    """Write these drafts, each after its seq. Returns their Lance fragments."""
    from manifold.storage.lance_table import LanceTable

    entries = [Entry.of(seq, 0, draft) for seq, draft in drafts]
    with layout.disk_errors(destination.root):
        for entry in entries:
            tensor = entry.draft.payload.tensor
            if not tensors.fits_in_vector(len(tensor), tensors.dtype_name(tensor.dtype)):
                _write_file(destination.root / layout.TENSORS, entry.hash, tensor.tobytes())
        return LanceTable(destination.table, destination.width).write_fragments(entries)


def drop_unfinished(root: Path) -> None:
    """What killed holders left. It needs the write lock."""
    for leftover in (root / layout.TENSORS).glob(f"*/{_UNFINISHED}*"):
        leftover.unlink(missing_ok=True)


def _write_file(folder: Path, digest: str, data: bytes) -> None:
    """Holders write side by side, so each needs a draft of its own."""
    path = TensorFiles(folder).path(digest)
    layout.make_folder(path.parent)
    files.sync(folder)  # The holder that made the subfolder may not have got this far.
    draft = path.with_name(_UNFINISHED + uuid.uuid4().hex)
    draft.write_bytes(data)
    files.publish(draft, path)
