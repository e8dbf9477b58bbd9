"""Read every byte that a backup's newest snapshot needs, and mend what is damaged by a push."""

from collections.abc import Iterator
from typing import NamedTuple

from manifold.backup import catalog_chunks, tensor_packs
from manifold.backup.manifest import Manifest
from manifold.backup.pull import open_catalog
from manifold.backup.push import Progress, push
from manifold.backup.repository import (
    Repository,
    StoredPack,
    manifest_key,
    pack_key,
    parallel_map,
    retrying,
)
from manifold.backup.tensor_download import TensorDownloader
from manifold.backup.tensor_packs import PackRequest
from manifold.errors import Conflict, Damaged, Forbidden, NotFound
from manifold.schemas.backup import DamagedBackup
from manifold.schemas.health import Fault
from manifold.storage import Storage, snapshot_export, transfer_status
from manifold.storage.catalog.models import Models
from manifold.storage.catalog.revisions import Revisions
from manifold.storage.catalog.tensor_locations import TensorLocations


class BackupReport(NamedTuple):
    """What a check of the backup found, and what it mended. A fault's `file` is an object's URL."""

    damaged: list[Fault]
    mended: list[Fault]
    notes: list[str]


@retrying
def verify_backup(storage: Storage, *, repair: bool, progress: Progress | None) -> BackupReport:
    """Check the newest snapshot of the backup that the store last used. Call it outside any lock.

    Damage is remembered, so that the next push mends it. With `repair`, that push is made now, and
    its snapshot is checked in turn.

    Raises:
        InvalidInput: The store has no backup.
        NotFound: No push to it has ever finished.
    """
    first = _BackupCheck(storage, set())
    found = first.run(progress)
    if not (found and repair):
        advice = ["The next `manifold push` mends the backup, and so does --repair."] * bool(found)
        return BackupReport(found, [], [first.summary, *advice])
    try:
        push(storage, first.url, None)
    except (Conflict, Damaged, Forbidden) as error:
        return BackupReport(found, [], [first.summary, f"The backup was not mended. {error}"])
    second = _BackupCheck(storage, first.sound_packs)
    remaining = second.run(None)
    mended = [f.model_copy(update={"mended_from": "store"}) for f in found if f not in remaining]
    advice = ["A push did not mend the backup. Push to a new prefix."] * bool(remaining)
    return BackupReport(remaining, mended, [second.summary, *advice])


class _BackupCheck:
    """One reading of the newest snapshot.

    Attributes:
        sound_packs: The tensor packs that were read and found sound. Those given are not read.
        summary: A sentence that says what was read.
    """

    def __init__(self, storage: Storage, sound_packs: set[str]) -> None:
        self._storage = storage
        self._repository = Repository.for_store(storage, None, None, tolerant=True)
        self._faults: list[Fault] = []
        self.url = self._repository.url
        self.sound_packs = sound_packs
        self.summary = f"No snapshot at {self.url} can be read."

    def run(self, progress: Progress | None) -> list[Fault]:
        """Return a fault for each damaged object, and for each State that the damage costs."""
        repository = self._repository
        if manifest := self._find_manifest():
            self._read_whole_packs(manifest)
            self._read_tensors(manifest, progress)
            is_current = manifest.revision == self._storage.revisions.current()
            holds = "holds the whole store" if is_current else "differs from the store"
            self.summary = f"Read snapshot {manifest.number} at {self.url}, which {holds}."
        faults = [
            Fault(file=repository.url_of(key), problem=f"It {problem}.")
            for key, problem in sorted(repository.damage.items())
        ] + self._faults
        with snapshot_export.transfer_lock(self._storage):  # Or a running push would clear it.
            transfer_status.record_damage(self._storage.root, self.url, is_damaged=bool(faults))
        return faults

    def _find_manifest(self) -> Manifest | None:
        repository = self._repository
        numbers, last_seen = repository.numbers(), repository.remote.snapshot
        if last_seen and last_seen.number > max(numbers, default=0):
            repository.damaged(manifest_key(last_seen.number), "is missing")
        elif not numbers:
            raise NotFound(f"No push to {self.url} has finished. Run `manifold push`.")
        return repository.newest_readable()

    def _read_whole_packs(self, manifest: Manifest) -> None:
        """Read the packs of the catalog and of the checkpoints."""
        repository = self._repository
        by_segment = parallel_map(
            lambda s: catalog_chunks.packs_of(repository, s), manifest.catalog
        )
        sizes = {name: listed.size for name, listed in repository.list_packs().items()}
        names = set[str]().union(*by_segment)
        repository.check_packs(StoredPack(name, sizes.get(name, 0)) for name in names)
        repository.check_packs(StoredPack(each.sha256, each.size) for each in manifest.checkpoints)

    def _read_tensors(self, manifest: Manifest, progress: Progress | None) -> None:
        repository = self._repository
        requests = [
            request
            for request in self._requests(manifest)
            if not (request.pack and request.pack.sha256 in self.sound_packs)
        ]
        downloader, done = TensorDownloader(repository, []), 0
        for fetched in downloader.read(requests):
            done += len(fetched)
            if progress:
                progress(done + len(downloader.lost), manifest.states)
        for pack, locations in requests:
            if pack is None and repository.has_damaged_manifest:
                continue  # That manifest is the fault, and their packs may well be sound.
            key = pack_key(pack.sha256) if pack else manifest_key(manifest.number)
            problem = "The backup has lost its tensor."
            lost = [location.id for location in locations if location.id in downloader.lost]
            self._faults += [
                Fault(state=state, file=repository.url_of(key), problem=problem) for state in lost
            ]
            if pack and not lost and key not in repository.damage:
                self.sound_packs.add(pack.sha256)

    def _requests(self, manifest: Manifest) -> list[PackRequest]:
        """List the snapshot's tensors by pack. Without its catalog, list every pack bare."""
        try:
            return list(self._requests_from_catalog(manifest))
        except DamagedBackup as error:
            if not self._repository.damage:  # Each object is as it was pushed, and yet of no use.
                url = self._repository.url_of(manifest_key(manifest.number))
                self._faults.append(Fault(file=url, problem=str(error)))
            return [PackRequest(pack, []) for pack in self._repository.tensor_packs(manifest, 0)]

    def _requests_from_catalog(self, manifest: Manifest) -> Iterator[PackRequest]:
        with (
            snapshot_export.transfer_lock(self._storage) as folder,
            open_catalog(self._storage, self._repository, manifest, folder) as db,
        ):
            packs = self._repository.tensor_packs(manifest, 0, Revisions(db).descends_from)
            for model in Models(db).all():
                wanted = (w for batch in TensorLocations(db).batches(model.key) for w in batch)
                yield from tensor_packs.match_with_packs(packs, model.key, wanted)
