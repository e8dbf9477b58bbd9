"""A snapshot's manifest: the JSON object that makes it exist, and says where its parts are."""

import hashlib
import json
import re
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field

from manifold.errors import Incompatible
from manifold.schemas.backup import Snapshot
from manifold.schemas.base import Record

BACKUP_FORMAT = 1
"""The format of manifests and packs. The catalog inside them has its own, `store_format`."""
_MAX_OBJECT_BYTES = 5 * 2**30
_ENVELOPE = re.compile(rb'\{"format":%d,"sha256":"([0-9a-f]{64})","snapshot":' % BACKUP_FORMAT)

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Revision = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]


def sha256(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()


class Blob(Record):
    """Compressed bytes inside a pack: a chunk of the catalog, or a segment's index."""

    pack: Digest
    offset: int = Field(ge=0, le=_MAX_OBJECT_BYTES)
    size: int = Field(gt=0, le=2**20)
    sha256: Digest
    """Of the bytes before they were compressed."""


class Segment(Record):
    """A stretch of the catalog's file, and the blob that lists its chunks."""

    sha256: Digest
    index: Blob


class TensorPack(Record):
    """A pack that holds one model's tensors for a range of seqs."""

    sha256: Digest
    size: int = Field(gt=0, le=_MAX_OBJECT_BYTES)
    model: Count
    first_seq: Count
    last_seq: Count


class FilePack(Record):
    """A pack whose first `length` bytes are a part of the checkpoint file with this `hash`."""

    sha256: Digest
    size: int = Field(gt=0, le=_MAX_OBJECT_BYTES)
    hash: str
    length: Count


class KeptManifest(Record):
    """The manifest of a snapshot that a prune kept, which is the first `size` bytes of a pack."""

    number: int = Field(gt=0, lt=10**12)
    pack: Digest
    size: int = Field(gt=0, le=_MAX_OBJECT_BYTES)


class Manifest(Record):
    """One snapshot: its place in the history, its catalog, and the tensors that it added."""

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
    checkpoints: list[FilePack] = Field(default=[])
    """All that its checkpoints need, with each file's parts in order."""
    erasures: str | None = None
    """A digest of what the store had erased. A snapshot of store format 1 has none."""
    pruned_at: Count = 0
    """The snapshot that the last prune wrote. Manifests before that one no longer count."""
    kept: list[KeptManifest] = Field(default=[])
    """In a prune's own snapshot, the earlier ones that it kept, oldest first."""

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(**self.model_dump(include=set(Snapshot.model_fields)))

    def encode(self) -> bytes:
        """Return the manifest as JSON, with the backup's format and a checksum."""
        body = self.model_dump(mode="json")
        checksum = sha256(_canonical_json(body))
        return _canonical_json({"format": BACKUP_FORMAT, "sha256": checksum, "snapshot": body})

    @classmethod
    def decode(cls, data: bytes, url: str) -> "Manifest | None":
        """Parse a manifest. Returns None for a damaged one, and raises for a newer format."""
        try:
            document = json.loads(data)
            if document["format"] > BACKUP_FORMAT and not _has_flipped_format(document):
                raise Incompatible(
                    f"{url} has backup format {document['format']}, and this Manifold reads up to "
                    f"{BACKUP_FORMAT}. Upgrade Manifold; nothing has been touched."
                )
            if document["format"] != BACKUP_FORMAT or not _passes_checksum(document):
                return None
            return cls.model_validate(document["snapshot"])
        except (ValueError, TypeError, LookupError, RecursionError):
            return None


def is_encoded_manifest(data: bytearray) -> bool:
    """Return whether this is exactly what `Manifest.encode` writes, without parsing it."""
    head = _ENVELOPE.match(data)
    if head is None or not data.endswith(b"}"):
        return False
    return sha256(data[head.end() : -1]) == head[1].decode()


def _passes_checksum(document: dict[str, Any]) -> bool:
    return bool(document.get("sha256") == sha256(_canonical_json(document.get("snapshot"))))


def _has_flipped_format(document: dict[str, Any]) -> bool:
    """Tell a flipped bit in the format's number, which the checksum omits, from a newer format.

    So a later format must include its number in its checksum.
    """
    return int(document["format"] ^ BACKUP_FORMAT).bit_count() == 1 and _passes_checksum(document)


def _canonical_json(document: object) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
