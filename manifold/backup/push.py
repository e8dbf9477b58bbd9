"""Push a snapshot: check the last one, send new tensors, then the catalog, then the manifest."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from manifold.backup import catalog_chunks, tensor_packs
from manifold.backup.audit import Baseline, SeqRange, audit
from manifold.backup.checkpoint_packs import CheckpointUploader
from manifold.backup.manifest import Manifest, TensorPack
from manifold.backup.repository import Location, Repository, manifest_key, retrying, save_remote
from manifold.errors import Conflict, Damaged
from manifold.schemas.backup import DamagedBackup, Transfer
from manifold.storage import Storage, snapshot_export, transfer_status
from manifold.validation import counted

Progress = Callable[[int, int], None]
"""Called with how many States are done, and how many there are."""

# Tensors go in rounds while writers run. What arrives during the last round is copied aside under
# the write lock, so it should be little.
_MAX_ROUNDS = 4
_SHORT_ROUND_BYTES = 32 * 2**20


@retrying
def push(
    storage: Storage,
    url: Location | None,
    endpoint_url: str | None,
    progress: Progress | None = None,
    *,
    skip_audit: bool = False,
) -> Transfer:
    """Add a snapshot to the backup, if the store has changed or the bucket has damage to mend.

    With `skip_audit`, what was pushed before is taken to be sound, unless damage is known.
    """
    with snapshot_export.transfer_lock(storage) as folder:
        repository = Repository.for_store(storage, url, endpoint_url, tolerant=True)
        parent, number = find_parent(storage, repository)
        if parent and parent.pruned_at:
            repository.salt(f"after {parent.pruned_at}")
        is_suspect = repository.damage or transfer_status.is_damaged(storage.root, repository.url)
        if parent is None:
            baseline = Baseline()
        elif skip_audit and not is_suspect:
            baseline = Baseline([*parent.catalog], parent.last_seq)
        else:
            baseline = audit(storage, repository, parent)
        is_mending = baseline.has_losses or repository.has_damaged_manifest
        last_seen = repository.remote.snapshot
        has_lost_newest = last_seen is not None and last_seen.number >= number

        transfer_status.record_damage(storage.root, repository.url, is_damaged=is_mending)
        if is_mending:
            save_remote(storage, repository.remote)  # A second try will need it, if this one fails.
        elif parent:
            save_remote(storage, repository.remote_at(parent))
        else:
            save_remote(storage, repository.remote.without_snapshot())
        if parent and not is_mending and parent.revision == storage.revisions.current():
            result = repository.report(parent, changed=False, counting="written")
        else:
            manifest = upload(storage, repository, number, parent, baseline, folder, progress)
            commit(storage, repository, manifest)
            result = repository.report(manifest, changed=True, counting="written")
        transfer_status.record_success(storage.root)
        mended = result.changed and (is_mending or has_lost_newest)
        return result.model_copy(update={"mended": mended})


def commit(storage: Storage, repository: Repository, manifest: Manifest) -> None:
    """Make a snapshot exist, and record it as the store's last."""
    repository.publish(manifest)
    save_remote(storage, repository.remote_at(manifest))
    transfer_status.record_damage(storage.root, repository.url, is_damaged=False)


def find_parent(storage: Storage, repository: Repository) -> tuple[Manifest | None, int]:
    """Return the snapshot to build on and the next one's number, unless that would hide work.

    If the newest manifest cannot be read, only a store that last pushed or pulled that snapshot may
    go on. Any other cannot tell whose work it would hide.
    """
    try:
        parent = repository.newest()
        number = parent.number if parent else 0
    except DamagedBackup:
        number, known = repository.numbers()[-1], repository.remote
        # The store's own record of that snapshot stands in for its manifest.
        is_own = known.snapshot and known.snapshot.number == number
        if not (is_own and storage.revisions.descends_from(known.revision)):
            raise DamagedBackup(
                f"The backup is damaged: {repository.url_of(manifest_key(number))} cannot be read, "
                "and this store does not hold that snapshot, so a push might hide its work. Push "
                "from the store that made it, or else push this one to a new prefix."
            ) from None
        parent = repository.newest_readable()
    if parent:
        repository.require_known_format(parent)
        if not storage.revisions.descends_from(parent.revision):
            raise _diverged(storage, repository, number)
    return parent, number + 1


def upload(
    storage: Storage,
    repository: Repository,
    number: int,
    parent: Manifest | None,
    baseline: Baseline,
    folder: Path,
    progress: Progress | None,
) -> Manifest:
    """Send all that the next snapshot needs, and return its manifest."""
    earlier = [p for p in parent.checkpoints if p.hash not in baseline.lost_files] if parent else []
    checkpoints = CheckpointUploader(storage, repository, earlier)
    checkpoints.send_new()
    after = baseline.last_seq
    packer = _TensorPacker(storage, after)
    stored = [repository.put_pack(data) for data in packer.repack(baseline.lost)]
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

    def unsent_packs() -> Iterator[bytes]:
        checkpoints.hold_rest()
        return packer.pack_new()

    erasures = parent.erasures if parent else None
    export = snapshot_export.export(storage, folder, unsent_packs, erasures)
    stored += map(repository.put_pack, export.read_packs())
    packs = [p.model_copy(update=s._asdict()) for p, s in zip(packer.packs, stored, strict=True)]
    if baseline.surviving_packs is not None:
        after, packs = 0, sorted(baseline.surviving_packs + packs, key=lambda pack: pack.first_seq)
    segments = snapshot_export.read_segments(export.catalog_file, catalog_chunks.SEGMENT)
    return Manifest(
        number=number,
        revision=export.revision,
        parent=parent.revision if parent else None,
        created_at=datetime.now(UTC),
        store_format=export.store_format,
        **export.extent._asdict(),
        catalog_size=export.catalog_size,
        catalog=catalog_chunks.upload(repository, segments, baseline.segments),
        after_seq=after,
        tensors=packs,
        checkpoints=checkpoints.finish(),
        erasures=export.erasures,
        pruned_at=parent.pruned_at if parent else 0,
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

    def repack(self, lost: list[SeqRange]) -> Iterator[bytes]:
        """Pack what the store still has of lost packs. A whole one mends old snapshots too."""
        for model, first_seq, last_seq in lost:
            yield from self._pack_range(model, first_seq - 1, last_seq)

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


def _diverged(storage: Storage, repository: Repository, number: int) -> Conflict:
    if (pulled := storage.revisions.partial_pull()) and pulled.url == repository.url:
        lacking = counted(len(pulled.lost), "State") if pulled.lost else "checkpoints"
        return Conflict(
            f"This store is a partial copy of {repository.url}, so a push would hide the {lacking} "
            "that it lacks. Pull again once that backup is mended, or push to a new prefix."
        )
    return Conflict(
        f"This store does not descend from snapshot {number}, the newest at {repository.url}, so a "
        "push would hide that snapshot's work. If the store has no work of its own, run `manifold "
        "pull` first. Otherwise push to a new prefix."
    )
