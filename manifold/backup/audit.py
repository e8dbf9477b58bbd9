"""Before a push, find out which parts of the last snapshot the bucket still holds unharmed.

That costs a request for each earlier snapshot, each segment of the catalog and each page of the
listing. Bytes that rot under an unchanged ETag show in no listing, and only `verification` finds
them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from manifold.backup import catalog_chunks
from manifold.backup.manifest import Manifest, Segment, TensorPack
from manifold.backup.repository import Repository, parallel_map
from manifold.storage import Storage


class SeqRange(NamedTuple):
    """One model's States from `first_seq` to `last_seq`, inclusive."""

    model: int
    first_seq: int
    last_seq: int


@dataclass
class Baseline:
    """The parts of the last snapshot that the next one can build on."""

    segments: list[Segment | None] = field(default_factory=list)
    """None for a segment of the catalog that must be sent anew."""
    last_seq: int = 0
    """Tensors past this one are to be sent."""
    lost: list[SeqRange] = field(default_factory=list)
    """Earlier tensors that must be sent again."""
    surviving_packs: list[TensorPack] | None = None
    """Set after a loss of tensors or of a manifest. The next manifest then lists these itself."""
    lost_files: set[str] = field(default_factory=set)
    """The hashes of the checkpoints' files that must be sent again."""

    @property
    def has_losses(self) -> bool:
        return self.surviving_packs is not None or None in self.segments or bool(self.lost_files)


def audit(
    storage: Storage, repository: Repository, parent: Manifest, *, list_all: bool = False
) -> Baseline:
    """Hold all that a snapshot needs to a listing of the bucket. `repository` must be tolerant.

    The manifests and the catalog's indexes are always read. A pack is read only if its ETag is
    not the one that this store recorded for it. `list_all` always sets `surviving_packs`.
    """
    listed = repository.list_packs()
    catalog_packs = parallel_map(lambda s: catalog_chunks.packs_of(repository, s), parent.catalog)
    packs = repository.tensor_packs(parent, 0, storage.revisions.descends_from)
    needed = {pack.sha256: pack for pack in packs if storage.revisions.has_states(*_seqs(pack))}
    names = set(needed).union(*catalog_packs, (pack.sha256 for pack in parent.checkpoints))
    sound = repository.sound_packs({name: listed[name] for name in names if name in listed})

    segments = [
        segment if its_packs <= sound else None
        for segment, its_packs in zip(parent.catalog, catalog_packs, strict=True)
    ]
    files = {pack.hash for pack in parent.checkpoints if pack.sha256 not in sound}
    lost = [_seqs(pack) for name, pack in needed.items() if name not in sound]
    if repository.has_damaged_manifest:
        lost += _unlisted(storage, packs, parent.last_seq)
    elif not (lost or list_all):
        return Baseline(segments, parent.last_seq, lost_files=files)
    return Baseline(segments, parent.last_seq, lost, [p for p in packs if p.sha256 in sound], files)


def _seqs(pack: TensorPack) -> SeqRange:
    return SeqRange(pack.model, pack.first_seq, pack.last_seq)


def _unlisted(storage: Storage, packs: list[TensorPack], last_seq: int) -> Iterator[SeqRange]:
    """Yield the ranges that hold States and lie between these packs."""
    for model in storage.models.all():
        own = [pack for pack in packs if pack.model == model.key]
        starts = [1, *(pack.last_seq + 1 for pack in own)]
        ends = [*(pack.first_seq - 1 for pack in own), last_seq]
        gaps = (SeqRange(model.key, *span) for span in zip(starts, ends, strict=True))
        yield from (gap for gap in gaps if storage.revisions.has_states(*gap))
