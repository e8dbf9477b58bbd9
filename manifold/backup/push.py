"""Push a snapshot: check the last one, send new tensors, then the catalog, then the manifest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from manifold.backup import catalog_chunks, tensor_packs
from manifold.backup.manifest import Manifest, Segment, TensorPack
from manifold.backup.repository import Repository, parallel_map, save_remote
from manifold.errors import Conflict, Damaged
from manifold.schemas.backup import DamagedBackup, Transfer
from manifold.storage import Storage, snapshot_export, transfer_status

Progress = Callable[[int, int], None]
"""Called with how many States are done, and how many there are."""

# Tensors go in rounds while writers run. What arrives during the last round is copied aside under
# the write lock, so it should be little.
_MAX_ROUNDS = 4
_SHORT_ROUND_BYTES = 32 * 2**20


def push(
    storage: Storage,
    url: str | None,
    endpoint_url: str | None,
    progress: Progress | None = None,
    *,
    audit: bool = True,
) -> Transfer:
    """Add a snapshot to the backup, if the store has changed or the bucket has lost something.

    Without `audit`, whatever was pushed before is taken to be there still.
    """
    with snapshot_export.transfer_lock(storage) as folder:
        repository = Repository.for_store(storage, url, endpoint_url)
        baseline = _Baseline()
        if parent := repository.newest():
            repository.require_known_format(parent)
            if not storage.revisions.descends_from(parent.revision):
                raise _diverged(repository, parent.number)
            baseline = _Baseline([*parent.catalog], parent.last_seq)
            if audit:
                baseline = _audit(storage, repository, parent)

        intact = None if baseline.has_losses else parent
        if intact:
            save_remote(storage, repository.remote_at(intact))
        else:
            save_remote(storage, repository.remote.without_snapshot())
        if intact and intact.revision == storage.revisions.current():
            result = repository.report(intact, changed=False, counting="written")
        else:
            manifest = _upload(storage, repository, parent, baseline, folder, progress)
            if not repository.publish(manifest):
                raise _diverged(repository, manifest.number)
            save_remote(storage, repository.remote_at(manifest))
            result = repository.report(manifest, changed=True, counting="written")
        transfer_status.record_success(storage.root)
        return result.model_copy(update={"mended": baseline.has_losses})


@dataclass
class _Baseline:
    """The parts of the last snapshot that the next one can build on."""

    segments: list[Segment | None] = field(default_factory=list)
    """None for a segment of the catalog that must be sent anew."""
    last_seq: int = 0
    """Tensors past this one are to be sent."""
    lost_packs: list[TensorPack] = field(default_factory=list)
    surviving_packs: list[TensorPack] | None = None
    """Set after a loss of tensors. The next manifest then lists these itself."""

    @property
    def has_losses(self) -> bool:
        return self.surviving_packs is not None or None in self.segments


def _audit(storage: Storage, repository: Repository, parent: Manifest) -> _Baseline:
    """Find what the bucket still has of a snapshot, by the names and sizes in a listing."""
    sizes = repository.pack_sizes()
    segments = parallel_map(
        lambda each: each if catalog_chunks.is_complete(repository, each, sizes) else None,
        parent.catalog,
    )
    try:
        packs = repository.tensor_packs(parent, 0)
    except DamagedBackup:  # An earlier manifest is lost, and with it the list of its packs.
        return _Baseline(segments, surviving_packs=[])
    surviving = [pack for pack in packs if sizes.get(pack.sha256) == pack.size]
    lost = [p for p in packs if sizes.get(p.sha256) != p.size and _has_live_states(storage, p)]
    return _Baseline(segments, parent.last_seq, lost, surviving if lost else None)


def _has_live_states(storage: Storage, pack: TensorPack) -> bool:
    later = next(storage.tensor_locations.batches(pack.model, pack.first_seq - 1), None)
    return later is not None and later[0].seq <= pack.last_seq


def _upload(
    storage: Storage,
    repository: Repository,
    parent: Manifest | None,
    baseline: _Baseline,
    folder: Path,
    progress: Progress | None,
) -> Manifest:
    """Send all that the next snapshot needs, and return its manifest."""
    after = baseline.last_seq
    packer = _TensorPacker(storage, after)
    stored = [repository.put_pack(data) for data in packer.repack(baseline.lost_packs)]
    total, _ = storage.revisions.added_since(after, 0)
    for _ in range(_MAX_ROUNDS):
        sent = 0
        for data in packer.pack_new():
            stored.append(repository.put_pack(data))
            sent += len(data)
            if progress:
                progress(packer.count, max(total, packer.count))
        if sent < _SHORT_ROUND_BYTES:
            break
    export = snapshot_export.export(storage, folder, packer.pack_new)
    stored += map(repository.put_pack, export.read_packs())
    packs = [p.model_copy(update=s._asdict()) for p, s in zip(packer.packs, stored, strict=True)]
    if baseline.surviving_packs is not None:
        after, packs = 0, sorted(baseline.surviving_packs + packs, key=lambda pack: pack.first_seq)
    segments = export.read_catalog(catalog_chunks.SEGMENT)
    return Manifest(
        number=parent.number + 1 if parent else 1,
        revision=export.revision,
        parent=parent.revision if parent else None,
        created_at=datetime.now(UTC),
        store_format=export.store_format,
        **export.extent._asdict(),
        catalog_size=export.catalog_size,
        catalog=catalog_chunks.upload(repository, segments, baseline.segments),
        after_seq=after,
        tensors=packs,
    )


class _TensorPacker:
    """Builds packs of the store's tensors, and lists those that it has built."""

    def __init__(self, storage: Storage, after: int) -> None:
        self._storage = storage
        self._after = after
        self.packs: list[TensorPack] = []
        self.count = 0

    def pack_new(self) -> Iterator[bytes]:
        """Pack the States that have arrived since the last call."""
        with self._storage.read():
            last, models = self._storage.states.next_seq() - 1, self._storage.models.all()
        for model in models:
            yield from self._pack_range(model.key, self._after, last)
        self._after = last

    def repack(self, lost: list[TensorPack]) -> Iterator[bytes]:
        """Pack what the store still has of lost packs. A whole one mends old snapshots too."""
        for pack in lost:
            yield from self._pack_range(pack.model, pack.first_seq - 1, pack.last_seq)

    def _pack_range(self, model: int, after: int, last: int) -> Iterator[bytes]:
        while data := self._storage.read_tensors(partial(self._next_pack, model, after, last)):
            yield data
            after = self.packs[-1].last_seq

    def _next_pack(self, model: int, after: int, last: int) -> bytes | None:
        batch = next(self._storage.tensor_locations.batches(model, after), [])
        if not (batch := [location for location in batch if location.seq <= last]):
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


def _diverged(repository: Repository, number: int) -> Conflict:
    return Conflict(
        f"This store does not descend from snapshot {number}, the newest at {repository.url}, so a "
        "push would hide that snapshot's work. If the store has no work of its own, run `manifold "
        "pull` first. Otherwise push to a new prefix."
    )
