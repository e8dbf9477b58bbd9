"""A push: tensors first, while writers run; then one moment's catalog; then the manifest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from manifold.backup import catalog_chunks, tensor_packs
from manifold.backup.manifest import Manifest, Segment, TensorPack
from manifold.backup.repository import Repository, remember, side_by_side
from manifold.errors import Conflict, Damaged
from manifold.schemas.backup import DamagedBackup, Transfer
from manifold.storage import Storage, snapshot_export, transfer_status
from manifold.storage.migrations import runner

# MERGED: Whether the bucket still has what a snapshot needs, by the names and sizes in a listing.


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


def audit(storage: Storage, archive: Repository, parent: Manifest) -> Footing:
    sizes = archive.pack_sizes()
    catalog = side_by_side(partial(catalog_chunks.if_whole, archive, sizes), parent.catalog)
    try:
        packs = archive.tensor_packs(parent, 0)
    except DamagedBackup:  # With an earlier manifest goes all knowledge of its packs.
        return Footing(catalog, kept=[])
    kept = [pack for pack in packs if sizes.get(pack.sha256) == pack.size]
    lost = [p for p in packs if sizes.get(p.sha256) != p.size and _is_needed(storage, p)]
    return Footing(catalog, parent.last_seq, lost, kept if lost else None)


def _is_needed(storage: Storage, pack: TensorPack) -> bool:
    """Not if all of its States have been removed."""
    later = next(storage.tensor_locations.batches(pack.model, pack.first_seq - 1), None)
    return later is not None and later[0].seq <= pack.last_seq


Progress = Callable[[int, int], None]
"""Told how many States are done, and how many there are."""

# What arrives during the last round is copied aside under the write lock, so it should be little.
_ROUNDS = 4
_BYTES_OF_A_SHORT_ROUND = 32 * 2**20


def push(
    storage: Storage,
    url: str | None,
    endpoint_url: str | None,
    progress: Progress | None = None,
    *,
    checking: bool = True,
) -> Transfer:
    """Without `checking`, whatever was pushed before is taken to be there still."""
    with snapshot_export.transfer_lock(storage) as folder:
        archive = Repository.for_store(storage, url, endpoint_url)
        parent = archive.newest()
        if parent and not storage.revisions.descends_from(parent.revision):
            raise _behind(archive, parent.number)
        footing = (
            audit(storage, archive, parent) if parent and checking else Footing.on_trust(parent)
        )
        if parent and parent.revision == storage.revisions.current() and not footing.has_gaps:
            remember(storage, archive.remote(parent))
            done = archive.report(parent, changed=False, counting="written")
        else:
            whole = None if footing.has_gaps else parent
            remember(storage, archive.remote(whole) if whole else archive.known.emptied())
            manifest = _send(storage, archive, parent, footing, folder, progress)
            if not archive.publish(manifest):
                raise _behind(archive, manifest.number)
            remember(storage, archive.remote(manifest))
            done = archive.report(manifest, changed=True, counting="written")
        transfer_status.succeeded(storage.root)
        return done.model_copy(update={"mended": footing.has_gaps})


def _send(
    storage: Storage,
    archive: Repository,
    parent: Manifest | None,
    footing: Footing,
    folder: Path,
    progress: Progress | None,
) -> Manifest:
    after = footing.last_seq
    tensors = _Tensors(storage, after)
    stored = [archive.put_pack(data) for data in tensors.again(footing.lost)]
    total, _ = storage.revisions.added_since(after, 0)
    for _ in range(_ROUNDS):
        sent = 0
        for data in tensors.unsent():
            stored.append(archive.put_pack(data))
            sent += len(data)
            if progress:
                progress(tensors.count, max(total, tensors.count))
        if sent < _BYTES_OF_A_SHORT_ROUND:
            break
    frozen = snapshot_export.freeze(storage, folder, tensors.unsent)
    stored += map(archive.put_pack, frozen.kept())
    packs = [p.model_copy(update=s._asdict()) for p, s in zip(tensors.packs, stored, strict=True)]
    if footing.kept is not None:
        after, packs = 0, sorted(footing.kept + packs, key=lambda pack: pack.first_seq)
    segments = frozen.catalog(catalog_chunks.SEGMENT)
    return Manifest(
        number=parent.number + 1 if parent else 1,
        revision=frozen.revision,
        parent=parent.revision if parent else None,
        created_at=datetime.now(UTC),
        store_format=runner.FORMAT,
        **frozen.extent._asdict(),
        catalog_size=frozen.catalog_size,
        catalog=catalog_chunks.store(archive, segments, footing.catalog),
        after_seq=after,
        tensors=packs,
    )


class _Tensors:
    def __init__(self, storage: Storage, after: int) -> None:
        self._storage = storage
        self._after = after
        self.packs: list[TensorPack] = []
        self.count = 0

    def unsent(self) -> Iterator[bytes]:
        """Packs of the States that have arrived since the last call."""
        with self._storage.read():
            last, models = self._storage.states.next_seq() - 1, self._storage.models.all()
        for model in models:
            yield from self._between(model.key, self._after, last)
        self._after = last

    def again(self, lost: list[TensorPack]) -> Iterator[bytes]:
        """What the store still has of these. One that is whole again mends old snapshots too."""
        for pack in lost:
            yield from self._between(pack.model, pack.first_seq - 1, pack.last_seq)

    def _between(self, model: int, after: int, last: int) -> Iterator[bytes]:
        while data := self._storage.read_tensors(partial(self._pack, model, after, last)):
            yield data
            after = self.packs[-1].last_seq

    def _pack(self, model: int, after: int, last: int) -> bytes | None:
        batch = next(self._storage.tensor_locations.batches(model, after), [])
        if not (batch := [holding for holding in batch if holding.seq <= last]):
            return None
        try:
            pack, data = tensor_packs.pack(batch, self._storage.tensor_bytes(batch))
        except Damaged as error:
            what = f"The tensor of {error.candidates[0][:8]}" if error.candidates else "A table"
            raise Damaged(
                f"{what} in {self._storage.root} is damaged, and damage is not backed up. Run "
                "`manifold verify --repair`, remove what it cannot mend, and push again.",
                error.candidates,
            ) from error
        self.packs.append(pack)
        self.count += len(batch)
        return data


def _behind(archive: Repository, number: int) -> Conflict:
    return Conflict(
        f"This store does not descend from snapshot {number}, the newest at {archive.url}, so a "
        "push would hide that snapshot's work. If the store has no work of its own, run `manifold "
        "pull` first. Otherwise push to a new prefix."
    )
