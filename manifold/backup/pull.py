"""A pull moves a store forward along its own history, and in no other direction."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

from manifold.backup import catalog_chunks, tensor_packs
from manifold.backup.manifest import Manifest, TensorPack, sha256
from manifold.backup.push import Progress
from manifold.backup.repository import Repository, remember, side_by_side
from manifold.errors import Conflict
from manifold.schemas.backup import DamagedBackup, Transfer
from manifold.storage import Storage, snapshot_export, transfer_status
from manifold.storage.catalog.models import ModelRow
from manifold.storage.catalog.tensor_locations import TensorLocation
from manifold.storage.snapshot_import import SnapshotImport

_Wanted = tuple[TensorPack, list[TensorLocation]]
_BYTES_PER_COMMIT = 8 * 2**20
"""Small packs, as pushes in the background leave them, go into the table together."""


def pull(
    storage: Storage,
    url: str | None,
    number: int | None,
    endpoint_url: str | None,
    progress: Progress | None = None,
) -> Transfer:
    with snapshot_export.transfer_lock(storage) as folder:
        archive = Repository.for_store(storage, url, endpoint_url)
        with suggest_earlier_snapshot(archive, number):
            manifest = archive.choose(number)
            if changed := manifest.revision != storage.revisions.current():
                _become(storage, archive, manifest, folder, progress)
            else:
                remember(storage, archive.remote(manifest))
        transfer_status.end_first_pull(storage.root)
        transfer_status.succeeded(storage.root)
        return archive.report(manifest, changed=changed, counting="read")


@contextmanager
def suggest_earlier_snapshot(archive: Repository, number: int | None) -> Iterator[None]:
    """If the snapshot is damaged, advise an earlier one, provided that there is one."""
    try:
        yield
    except DamagedBackup as error:
        if not archive.has_earlier(number):
            raise
        hint = "An earlier snapshot may be whole: try `manifold pull --snapshot N`."
        raise DamagedBackup(f"{error} {hint}") from error


def _become(
    storage: Storage,
    archive: Repository,
    manifest: Manifest,
    folder: Path,
    progress: Progress | None,
) -> None:
    origin = f"Snapshot {manifest.number} at {archive.url}"
    with closing(SnapshotImport(storage, folder, origin)) as incoming:
        if incoming.onto_blank:
            transfer_status.begin_first_pull(storage.root, archive.url)
        elif not incoming.base:
            raise _would_overwrite(storage, archive, manifest)
        _fetch_catalog(archive, manifest, incoming)
        if not (incoming.onto_blank or incoming.revisions.descends_from(incoming.base)):
            raise _would_overwrite(storage, archive, manifest)
        _fetch_tensors(archive, manifest, incoming, progress)
        incoming.commit(archive.remote(manifest))


def _fetch_catalog(archive: Repository, manifest: Manifest, incoming: SnapshotImport) -> None:
    if len(manifest.catalog) != -(-manifest.catalog_size // catalog_chunks.SEGMENT):
        raise incoming.damaged("its catalog is not of the size that it states")
    incoming.patch_catalog(
        manifest.catalog_size,
        catalog_chunks.SEGMENT,
        lambda number, old: catalog_chunks.patched(archive, manifest.catalog[number], old),
    )
    found = incoming.revisions.current(), incoming.revisions.extent().last_seq
    if found != (manifest.revision, manifest.last_seq):
        raise incoming.damaged("its catalog belongs to another snapshot")


def _fetch_tensors(
    archive: Repository, manifest: Manifest, incoming: SnapshotImport, progress: Progress | None
) -> None:
    packs = archive.tensor_packs(manifest, incoming.after)
    done, (total, _) = 0, incoming.revisions.added_since(incoming.after, 0)
    for model in incoming.models.all():
        own = [pack for pack in packs if pack.model == model.key]
        for group in _groups(_wanted(incoming, model, own)):
            held = list(chain.from_iterable(side_by_side(partial(_unpacked, archive), group)))
            incoming.put(model, held)
            done += len(held)
            if progress:
                progress(done, total)


def _wanted(
    incoming: SnapshotImport, model: ModelRow, packs: list[TensorPack]
) -> Iterator[_Wanted]:
    """The packs that hold missing tensors. Both come in the order of their seqs."""
    missing = incoming.missing(model)
    holding = next(missing, None)
    for pack in packs:
        inside = []
        while holding and holding.seq <= pack.last_seq:
            inside.append(holding)
            holding = next(missing, None)
        if inside:
            yield pack, inside
    if holding:
        raise incoming.damaged(f"it lacks the tensor of {holding.id[:8]}")


def _groups(wanted: Iterator[_Wanted]) -> Iterator[list[_Wanted]]:
    group, size = [], 0
    for pack, holdings in wanted:
        group.append((pack, holdings))
        if (size := size + pack.size) >= _BYTES_PER_COMMIT:
            yield group
            group, size = [], 0
    if group:
        yield group


def _unpacked(archive: Repository, wanted: _Wanted) -> list[tuple[TensorLocation, bytes]]:
    pack, holdings = wanted
    data = archive.read_pack(pack.sha256, range(pack.size))
    if sha256(data) != pack.sha256:
        raise archive.damaged(f"packs/{pack.sha256}", "fails its checksum")
    contents = tensor_packs.unpack(data)
    return [(holding, contents.get(holding.id, b"")) for holding in holdings]


def _would_overwrite(storage: Storage, archive: Repository, manifest: Manifest) -> Conflict:
    return Conflict(
        f"The store at {storage.root} has work that snapshot {manifest.number} at {archive.url} "
        "lacks, and a pull never overwrites work. Pull into a new folder with --store."
    )
