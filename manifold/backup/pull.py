"""Pull a snapshot into an empty store, or into one that it descends from.

A damaged snapshot never makes a pull fall back to an earlier one by itself, since that would bring
back what has been erased since.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from itertools import chain
from pathlib import Path

from manifold.backup import catalog_chunks, checkpoint_packs
from manifold.backup.manifest import Manifest
from manifold.backup.push import Progress
from manifold.backup.repository import Location, Repository, retrying, save_remote
from manifold.backup.tensor_download import TensorDownloader
from manifold.errors import Conflict
from manifold.lineage import edge_sync
from manifold.schemas.backup import DamagedBackup, Transfer
from manifold.storage import Storage, pending_scrubs, snapshot_export, transfer_status
from manifold.storage.catalog.database import Database
from manifold.storage.catalog.tensor_locations import TensorLocation
from manifold.storage.snapshot_catalog import FetchedTensors, SnapshotCatalog
from manifold.storage.snapshot_import import SnapshotImport
from manifold.storage.storage import Arrival


@retrying
def pull(
    storage: Storage,
    url: Location | None,
    number: int | None,
    endpoint_url: str | None,
    progress: Progress | None = None,
    *,
    partial: bool = False,
) -> Transfer:
    """Restore the snapshot with this number into the store, or else the newest.

    One of an older format is migrated on the way. With `partial`, damage in the bucket costs only
    the States that it has hit. Raises Conflict if the store has changes that the snapshot lacks.
    """
    lost: dict[str, list[str]] = {}
    with snapshot_export.transfer_lock(storage) as folder:
        repository = Repository.for_store(storage, url, endpoint_url, tolerant=partial)
        with suggest_cures(repository, number):
            manifest = repository.choose(number)
            if changed := manifest.revision != storage.revisions.current():
                lost = _restore(storage, repository, manifest, folder, progress)
            else:
                save_remote(storage, repository.remote_at(manifest))
        transfer_status.end_first_pull(storage.root)
        marks = pending_scrubs.find_marks(storage)
    pending_scrubs.scrub(storage, marks)
    transfer_status.record_success(storage.root)
    if changed:  # Any of the States may be new.
        storage.announce({row.key: Arrival(row.size) for row in storage.models.space_rows(None)})
    result = repository.report(manifest, changed=changed, counting="read")
    return result.model_copy(update={"damaged": repository.damaged_urls, **lost})


def fetch_catalog(storage: Storage, folder: Path) -> Path | None:
    """Download the newest catalog of the store's last backup into an empty folder, for a repair.

    Returns the file, checked and migrated, or None if there is no backup. It takes no lock.
    """
    if not storage.revisions.remotes():
        return None
    repository = Repository.for_store(storage, None, None, tolerant=True)
    if (manifest := repository.newest_readable()) is None:
        return None
    with open_catalog(storage, repository, manifest, folder) as db:
        return db.path


@contextmanager
def open_catalog(
    storage: Storage, repository: Repository, manifest: Manifest, folder: Path
) -> Iterator[Database]:
    """Download what `folder` lacks of a snapshot's catalog, check it, and migrate it."""
    repository.require_known_format(manifest)
    with closing(SnapshotCatalog(folder, _name(repository, manifest))) as catalog:
        _load_catalog(repository, manifest, catalog)
        _migrate_catalog(storage, repository, manifest, catalog)
        yield catalog.db


@contextmanager
def pulling_catalog(
    storage: Storage, repository: Repository, manifest: Manifest
) -> Iterator[Database]:
    """Yield a snapshot's catalog, and then make it that of a store whose tensors are elsewhere."""
    with (
        snapshot_export.transfer_lock(storage) as folder,
        closing(SnapshotCatalog(folder, _name(repository, manifest))) as catalog,
    ):
        snapshot = SnapshotImport(storage, catalog)
        _load_catalog(repository, manifest, catalog)
        if not snapshot.loses_no_work():
            raise Conflict(
                f"{repository.url} now holds another history than the one being searched. If "
                "that is meant, open it anew."
            )
        _migrate_catalog(storage, repository, manifest, catalog)
        yield catalog.db
        snapshot.commit_catalog(repository.remote_at(manifest))


@contextmanager
def suggest_cures(repository: Repository, number: int | None) -> Iterator[None]:
    """Add to a DamagedBackup what else a pull can try."""
    try:
        yield
    except DamagedBackup as error:
        hints = [str(error)]
        if repository.damage and not repository.tolerant:
            hints.append(
                "Without that store, `manifold pull --partial` restores all that is sound."
            )
        if repository.has_earlier(number):
            hints.append("An earlier snapshot may be whole: try `manifold pull --snapshot N`.")
        raise DamagedBackup(" ".join(hints)) from error


def _restore(
    storage: Storage,
    repository: Repository,
    manifest: Manifest,
    folder: Path,
    progress: Progress | None,
) -> dict[str, list[str]]:
    """Make the store that snapshot, and return the fields of `Transfer` that say what it lacks."""
    with closing(SnapshotCatalog(folder, _name(repository, manifest))) as catalog:
        snapshot = SnapshotImport(storage, catalog)
        if snapshot.is_first_pull:
            transfer_status.begin_first_pull(storage.root, repository.url)
        elif not snapshot.base_revision:
            raise _would_overwrite(storage, repository, manifest)
        _load_catalog(repository, manifest, catalog)
        if not snapshot.loses_no_work():
            raise _would_overwrite(storage, repository, manifest)
        _migrate_catalog(storage, repository, manifest, catalog)
        packs = repository.tensor_packs(
            manifest, snapshot.after_seq, catalog.revisions.descends_from
        )
        downloader = TensorDownloader(repository, packs)
        _add_tensors(snapshot, downloader, progress)
        if (lost := list(downloader.lost)) and not repository.tolerant:
            raise catalog.lacks_tensor(lost[0])
        unusable = snapshot.add_checkpoints(
            partial(checkpoint_packs.download, repository, manifest)
        )
        if unusable and not repository.tolerant:
            raise catalog.damaged(f"a file of the checkpoint {unusable[0].id[:8]} is missing")
        if lost or unusable:
            snapshot.leave_out(lost, unusable, repository.url, edge_sync.on_states_removed)
        snapshot.commit(repository.remote_at(manifest))
    return {"lost": lost, "lost_checkpoints": [row.id for row in unusable if not row.is_removed]}


def patch_catalog(repository: Repository, manifest: Manifest, catalog: SnapshotCatalog) -> None:
    """Turn whatever a catalog's file holds into this snapshot's, by the chunks that differ."""
    if len(manifest.catalog) != -(-manifest.catalog_size // catalog_chunks.SEGMENT):
        raise catalog.damaged("its catalog is not of the size that it states")
    catalog.patch(
        manifest.catalog_size,
        catalog_chunks.SEGMENT,
        lambda number, old: catalog_chunks.download(repository, manifest.catalog[number], old),
    )


def _load_catalog(repository: Repository, manifest: Manifest, catalog: SnapshotCatalog) -> None:
    patch_catalog(repository, manifest, catalog)
    catalog.check(manifest.store_format)
    found = catalog.revisions.current(), catalog.revisions.extent().last_seq
    if found != (manifest.revision, manifest.last_seq):
        raise catalog.damaged("its catalog belongs to another snapshot")


def _migrate_catalog(
    storage: Storage, repository: Repository, manifest: Manifest, catalog: SnapshotCatalog
) -> None:
    @cache  # Few steps ask for tensors, and listing the packs reads every manifest.
    def downloader() -> TensorDownloader:
        return TensorDownloader(repository, repository.tensor_packs(manifest, 0))

    def fetch(wanted: Sequence[TensorLocation]) -> FetchedTensors:
        listed = downloader().download(wanted[0].model, wanted)
        return list(chain.from_iterable(chain(listed, downloader().search_unlisted_packs())))

    catalog.migrate(storage, fetch, tolerant=repository.tolerant)


def _add_tensors(
    snapshot: SnapshotImport, downloader: TensorDownloader, progress: Progress | None
) -> None:
    models = {model.key: model for model in snapshot.models.all()}
    listed = (
        fetched
        for model in models.values()
        for fetched in downloader.download(model.key, snapshot.missing_tensors(model))
    )
    done, total = 0, snapshot.count_missing()
    for fetched in filter(None, chain(listed, downloader.search_unlisted_packs())):
        snapshot.add_tensors(models[fetched[0][0].model], fetched)
        done += len(fetched)
        if progress:
            progress(done, total)


def _name(repository: Repository, manifest: Manifest) -> str:
    return f"Snapshot {manifest.number} at {repository.url}"


def _would_overwrite(storage: Storage, repository: Repository, manifest: Manifest) -> Conflict:
    return Conflict(
        f"The store at {storage.root} has work that snapshot {manifest.number} at {repository.url} "
        "lacks, and a pull never overwrites work. Pull into a new folder with --store."
    )
