"""A pull moves a store forward along its own history, and in no other direction."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

from manifold.backup import chunks, tensor_packs
from manifold.backup.archive import Archive, remember, side_by_side
from manifold.backup.manifest import Manifest, TensorPack, sha256
from manifold.backup.push import Progress
from manifold.schemas.backup import DamagedBackup, Transfer
from manifold.schemas.errors import Conflict
from manifold.storage import Storage, outgoing, transfer_notes
from manifold.storage.catalog.holdings import Holding
from manifold.storage.catalog.models import ModelRow
from manifold.storage.incoming import Incoming

_Wanted = tuple[TensorPack, list[Holding]]
_BYTES_PER_COMMIT = 8 * 2**20
"""Small packs, as pushes in the background leave them, go into the table together."""


def pull(
    storage: Storage,
    url: str | None,
    number: int | None,
    endpoint_url: str | None,
    progress: Progress | None = None,
) -> Transfer:
    with outgoing.transferring(storage) as folder:
        archive = Archive.of(storage, url, endpoint_url)
        with pointing_back(archive, number):
            manifest = archive.choose(number)
            if changed := manifest.revision != storage.revisions.current():
                _become(storage, archive, manifest, folder, progress)
            else:
                remember(storage, archive.remote(manifest))
        transfer_notes.end_first_pull(storage.root)
        transfer_notes.succeeded(storage.root)
        return archive.report(manifest, changed=changed, counting="read")


@contextmanager
def pointing_back(archive: Archive, number: int | None) -> Iterator[None]:
    """If the snapshot is damaged, advise an earlier one, provided that there is one."""
    try:
        yield
    except DamagedBackup as error:
        if not archive.has_earlier(number):
            raise
        hint = "An earlier snapshot may be whole: try `manifold pull --snapshot N`."
        raise DamagedBackup(f"{error} {hint}") from error


def _become(
    storage: Storage, archive: Archive, manifest: Manifest, folder: Path, progress: Progress | None
) -> None:
    origin = f"Snapshot {manifest.number} at {archive.url}"
    with closing(Incoming(storage, folder, origin)) as incoming:
        if incoming.onto_blank:
            transfer_notes.begin_first_pull(storage.root, archive.url)
        elif not incoming.base:
            raise _would_overwrite(storage, archive, manifest)
        _fetch_catalog(archive, manifest, incoming)
        if not (incoming.onto_blank or incoming.revisions.descends_from(incoming.base)):
            raise _would_overwrite(storage, archive, manifest)
        _fetch_tensors(archive, manifest, incoming, progress)
        incoming.commit(archive.remote(manifest))


def _fetch_catalog(archive: Archive, manifest: Manifest, incoming: Incoming) -> None:
    if len(manifest.catalog) != -(-manifest.catalog_size // chunks.SEGMENT):
        raise incoming.damaged("its catalog is not of the size that it states")
    incoming.patch_catalog(
        manifest.catalog_size,
        chunks.SEGMENT,
        lambda number, old: chunks.patched(archive, manifest.catalog[number], old),
    )
    found = incoming.revisions.current(), incoming.revisions.extent().last_seq
    if found != (manifest.revision, manifest.last_seq):
        raise incoming.damaged("its catalog belongs to another snapshot")


def _fetch_tensors(
    archive: Archive, manifest: Manifest, incoming: Incoming, progress: Progress | None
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


def _wanted(incoming: Incoming, model: ModelRow, packs: list[TensorPack]) -> Iterator[_Wanted]:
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


def _unpacked(archive: Archive, wanted: _Wanted) -> list[tuple[Holding, bytes]]:
    pack, holdings = wanted
    data = archive.read_pack(pack.sha256, range(pack.size))
    if sha256(data) != pack.sha256:
        raise archive.damaged(f"packs/{pack.sha256}", "fails its checksum")
    contents = tensor_packs.unpack(data)
    return [(holding, contents.get(holding.id, b"")) for holding in holdings]


def _would_overwrite(storage: Storage, archive: Archive, manifest: Manifest) -> Conflict:
    return Conflict(
        f"The store at {storage.root} has work that snapshot {manifest.number} at {archive.url} "
        "lacks, and a pull never overwrites work. Pull into a new folder with --store."
    )
