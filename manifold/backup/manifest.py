"""The small object that makes a snapshot exist, and says where its parts are."""

import hashlib
import json
from datetime import datetime
from typing import Annotated

from pydantic import Field

from manifold.errors import Incompatible
from manifold.schemas.backup import Snapshot
from manifold.schemas.base import Record
from manifold.storage.migrations import runner

FORMAT = 1
LARGEST_OBJECT = 5 * 2**30

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Revision = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Piece(Record):
    """Compressed bytes inside a pack."""

    pack: Digest
    offset: int = Field(ge=0, le=LARGEST_OBJECT)
    size: int = Field(gt=0, le=2**20)
    sha256: Digest
    """Of the bytes before they were compressed."""


class Segment(Record):
    """A stretch of the catalog's file, and the piece that lists its chunks."""

    sha256: Digest
    index: Piece


class TensorPack(Record):
    sha256: Digest
    size: int = Field(gt=0, le=LARGEST_OBJECT)
    model: Count
    first_seq: Count
    last_seq: Count


class Manifest(Record):
    number: int = Field(gt=0, lt=10**12)
    revision: Revision
    parent: Revision | None
    created_at: datetime
    store_format: Count
    states: Count
    turns: Count
    last_seq: Count
    last_turn: Count
    catalog_size: Count
    catalog: list[Segment]
    after_seq: Count
    tensors: list[TensorPack]
    """Those past `after_seq`. Earlier snapshots list the rest."""

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(**self.model_dump(include=set(Snapshot.model_fields)))

    def encode(self) -> bytes:
        body = self.model_dump(mode="json")
        return _canonical({"format": FORMAT, "sha256": sha256(_canonical(body)), "snapshot": body})

    @classmethod
    def decode(cls, data: bytes, what: str) -> "Manifest | None":
        """None if it is damaged."""
        try:
            document = json.loads(data)
            _require_known(what, "backup", document["format"], FORMAT)
            if document["sha256"] != sha256(_canonical(document["snapshot"])):
                return None
            manifest = cls.model_validate(document["snapshot"])
        except (ValueError, TypeError, LookupError, RecursionError):
            return None
        _require_known(what, "store", manifest.store_format, runner.FORMAT)
        return manifest


def _canonical(document: object) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def _require_known(what: str, kind: str, found: int, known: int) -> None:
    if found > known:
        raise Incompatible(
            f"{what} has {kind} format {found}, and this Manifold reads up to {known}. Upgrade "
            "Manifold; nothing has been touched."
        )
