"""Whether the bucket still has what a snapshot needs, by the names and sizes in a listing."""

from dataclasses import dataclass, field
from functools import partial

from manifold.backup import chunks
from manifold.backup.archive import Archive, side_by_side
from manifold.backup.manifest import Manifest, Segment, TensorPack
from manifold.schemas.backup import DamagedBackup
from manifold.storage import Storage


@dataclass
class Footing:
    """What the next snapshot can build on."""

    catalog: list[Segment | None] = field(default_factory=list)
    """None for a segment that must be sent anew."""
    last_seq: int = 0
    """Tensors past this one are to be sent."""
    lost: list[TensorPack] = field(default_factory=list)
    kept: list[TensorPack] | None = None
    """After a loss of tensors, the packs that remain. The next manifest lists them itself."""

    @classmethod
    def on_trust(cls, parent: Manifest | None) -> "Footing":
        return cls([*parent.catalog], parent.last_seq) if parent else cls()

    @property
    def has_gaps(self) -> bool:
        return self.kept is not None or None in self.catalog


def audit(storage: Storage, archive: Archive, parent: Manifest) -> Footing:
    sizes = archive.pack_sizes()
    catalog = side_by_side(partial(chunks.if_whole, archive, sizes), parent.catalog)
    try:
        packs = archive.tensor_packs(parent, 0)
    except DamagedBackup:  # With an earlier manifest goes all knowledge of its packs.
        return Footing(catalog, kept=[])
    kept = [pack for pack in packs if sizes.get(pack.sha256) == pack.size]
    lost = [p for p in packs if sizes.get(p.sha256) != p.size and _is_needed(storage, p)]
    return Footing(catalog, parent.last_seq, lost, kept if lost else None)


def _is_needed(storage: Storage, pack: TensorPack) -> bool:
    """Not if all of its States have been removed."""
    later = next(storage.holdings.batches(pack.model, pack.first_seq - 1), None)
    return later is not None and later[0].seq <= pack.last_seq
