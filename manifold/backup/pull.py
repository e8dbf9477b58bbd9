"""Pull a snapshot into an empty store, or into one that it descends from."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

from manifold.backup import catalog_chunks, tensor_packs
from manifold.backup.manifest import Manifest, TensorPack, sha256
from manifold.backup.push import Progress
from manifold.backup.repository import Repository, parallel_map, save_remote
from manifold.errors import Conflict
from manifold.schemas.backup import DamagedBackup, Transfer
from manifold.storage import Storage, snapshot_export, transfer_status
from manifold.storage.catalog.tensor_locations import TensorLocation
from manifold.storage.snapshot_import import FetchedTensors, SnapshotImport

_PackRequest = tuple[TensorPack, list[TensorLocation]]
"""A pack, and the tensors that are wanted from it."""

_BYTES_PER_COMMIT = 8 * 2**20
"""Small packs, such as pushes in the background leave, go into the table together."""


def pull(
    storage: Storage,
    url: str | None,
    number: int | None,
    endpoint_url: str | None,
    progress: Progress | None = None,
) -> Transfer:
    """Restore the snapshot with this number into the store, or else the newest.

    One of an older format is migrated on the way. Raises Conflict if the store has changes that
    the snapshot lacks.
    """
    with snapshot_export.transfer_lock(storage) as folder:
        repository = Repository.for_store(storage, url, endpoint_url)
        with suggest_earlier_snapshot(repository, number):
            manifest = repository.choose(number)
            if changed := manifest.revision != storage.revisions.current():
                _restore(storage, repository, manifest, folder, progress)
            else:
                save_remote(storage, repository.remote_at(manifest))
        transfer_status.end_first_pull(storage.root)
        transfer_status.record_success(storage.root)
        return repository.report(manifest, changed=changed, counting="read")


@contextmanager
def suggest_earlier_snapshot(repository: Repository, number: int | None) -> Iterator[None]:
    """Add to a DamagedBackup the advice to try an earlier snapshot, if there is one."""
    try:
        yield
    except DamagedBackup as error:
        if not repository.has_earlier(number):
            raise
        hint = "An earlier snapshot may be whole: try `manifold pull --snapshot N`."
        raise DamagedBackup(f"{error} {hint}") from error


def _restore(
    storage: Storage,
    repository: Repository,
    manifest: Manifest,
    folder: Path,
    progress: Progress | None,
) -> None:
    origin = f"Snapshot {manifest.number} at {repository.url}"
    with closing(SnapshotImport(storage, folder, origin)) as snapshot:
        if snapshot.is_first_pull:
            transfer_status.begin_first_pull(storage.root, repository.url)
        elif not snapshot.base_revision:
            raise _would_overwrite(storage, repository, manifest)
        _fetch_catalog(repository, manifest, snapshot)
        if not (snapshot.is_first_pull or snapshot.revisions.descends_from(snapshot.base_revision)):
            raise _would_overwrite(storage, repository, manifest)
        downloader = _TensorDownloader(repository, manifest, snapshot)
        snapshot.migrate_catalog(downloader.fetch)
        downloader.add_missing(progress)
        snapshot.commit(repository.remote_at(manifest))


def _fetch_catalog(repository: Repository, manifest: Manifest, snapshot: SnapshotImport) -> None:
    if len(manifest.catalog) != -(-manifest.catalog_size // catalog_chunks.SEGMENT):
        raise snapshot.damaged("its catalog is not of the size that it states")
    snapshot.patch_catalog(
        manifest.catalog_size,
        catalog_chunks.SEGMENT,
        lambda number, old: catalog_chunks.download(repository, manifest.catalog[number], old),
    )
    snapshot.check_catalog(manifest.store_format)
    found = snapshot.revisions.current(), snapshot.revisions.extent().last_seq
    if found != (manifest.revision, manifest.last_seq):
        raise snapshot.damaged("its catalog belongs to another snapshot")


class _TensorDownloader:
    """Downloads tensors that a snapshot has and the store lacks."""

    def __init__(self, repository: Repository, manifest: Manifest, into: SnapshotImport) -> None:
        self._repository = repository
        self._snapshot = into
        self._packs = repository.tensor_packs(manifest, into.base_seq)

    def add_missing(self, progress: Progress | None) -> None:
        """Download all of them into the store."""
        snapshot = self._snapshot
        done, (total, _) = 0, snapshot.revisions.added_since(snapshot.base_seq, 0)
        for model in snapshot.models.all():
            for fetched in self._download(model.key, snapshot.missing_tensors(model)):
                snapshot.add_tensors(model, fetched)
                done += len(fetched)
                if progress:
                    progress(done, total)

    def fetch(self, wanted: Sequence[TensorLocation]) -> FetchedTensors:
        """Download some tensors of one model, given in the order of their seqs."""
        return list(chain.from_iterable(self._download(wanted[0].model, wanted)))

    def _download(self, model: int, wanted: Iterable[TensorLocation]) -> Iterator[FetchedTensors]:
        for group in _grouped(self._requests(model, iter(wanted))):
            yield list(chain.from_iterable(parallel_map(self._read_pack, group)))

    def _requests(self, model: int, wanted: Iterator[TensorLocation]) -> Iterator[_PackRequest]:
        """Match tensors with their packs. Both come in the order of their seqs."""
        location = next(wanted, None)
        for pack in (pack for pack in self._packs if pack.model == model):
            inside = []
            while location and location.seq <= pack.last_seq:
                inside.append(location)
                location = next(wanted, None)
            if inside:
                yield pack, inside
        if location:
            raise self._snapshot.damaged(f"it lacks the tensor of {location.id[:8]}")

    def _read_pack(self, request: _PackRequest) -> FetchedTensors:
        pack, locations = request
        data = self._repository.read_pack(pack.sha256, range(pack.size))
        if sha256(data) != pack.sha256:
            raise self._repository.damaged(f"packs/{pack.sha256}", "fails its checksum")
        contents = tensor_packs.unpack(data)
        return [(location, contents.get(location.id, b"")) for location in locations]


def _grouped(requests: Iterator[_PackRequest]) -> Iterator[list[_PackRequest]]:
    group, size = [], 0
    for pack, locations in requests:
        group.append((pack, locations))
        if (size := size + pack.size) >= _BYTES_PER_COMMIT:
            yield group
            group, size = [], 0
    if group:
        yield group


def _would_overwrite(storage: Storage, repository: Repository, manifest: Manifest) -> Conflict:
    return Conflict(
        f"The store at {storage.root} has work that snapshot {manifest.number} at {repository.url} "
        "lacks, and a pull never overwrites work. Pull into a new folder with --store."
    )
