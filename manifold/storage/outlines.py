"""States whose tensors are on another machine, which writes them into the store's folder itself.

The process with the write lock puts outlines through the catalog as it would drafts. It then
tells the holders which seqs their tensors got, and commits the fragments that they write.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from manifold.schemas.states import Draft
from manifold.schemas.tensors import Array, Flag
from manifold.storage.catalog.states import Entry

_PROVENANCE = [field.name for field in fields(Draft) if field.name not in ("payload", "id")]
_NO_VECTOR = np.empty(0, np.float32)


@dataclass(frozen=True, slots=True)
class _Absent:
    """All that the catalog asks of a tensor. It has no values, so nothing can hash wrong ones."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]


@dataclass(slots=True, kw_only=True)
class Outline(Draft):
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
    def of(cls, draft: Draft, holder: int) -> "Outline":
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

    def filled(self, data: bytes) -> Draft:
        absent = self.payload.tensor
        tensor = np.frombuffer(data, absent.dtype).reshape(absent.shape)
        return Draft(replace(self.payload, tensor=tensor), **_provenance(self))

    def entry(self, seq: int, space: int) -> Entry:
        return Entry(seq, space, self, _NO_VECTOR, self.flag, self.hash, self.checksum)


class Destination(NamedTuple):
    root: Path
    table: Path
    width: int


Placed = Sequence[tuple[int, Outline]]
"""Outlines, each after its seq."""

Holders = Callable[[Destination, Placed], list[object]]
"""Has `fragments.write` run wherever the tensors are, and returns the fragments in order."""


def _provenance(draft: Draft) -> dict[str, Any]:
    return {name: getattr(draft, name) for name in _PROVENANCE}
