"""Shed a backup's old snapshots, and every byte that the others do not need.

A prune overwrites nothing. It writes packs, commits one new snapshot, and then deletes. That
snapshot lists all its own packs, and the rewritten manifests of the earlier ones that are kept.

Its commit takes the number that any push or prune under way was to take, so those start over. Only
objects that were listed before the commit are deleted, and no pack that is written after it can
have one of their names (`Repository.salt`). So the deletions are harmless however late they come.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from manifold import validation
from manifold.backup import catalog_chunks, push, tensor_packs
from manifold.backup.audit import Baseline, audit
from manifold.backup.manifest import KeptManifest, Manifest, TensorPack
from manifold.backup.pull import open_catalog, patch_catalog
from manifold.backup.repository import Location, Repository, manifest_key, pack_key, retrying
from manifold.backup.tensor_download import TensorDownloader
from manifold.backup.tensor_packs import PackRequest
from manifold.errors import NotFound
from manifold.schemas.backup import DamagedBackup, Pruning
from manifold.storage import Storage, snapshot_export, transfer_status
from manifold.storage.catalog.database import Database
from manifold.storage.catalog.models import Models
from manifold.storage.catalog.tensor_locations import TensorLocations
from manifold.storage.snapshot_catalog import SnapshotCatalog

_SMALL_PACK_BYTES = 2**20
"""Smaller packs are joined, or a manifest would list one for each push that was ever made."""


@retrying
def prune(
    storage: Storage,
    url: Location | None,
    endpoint_url: str | None,
    keep: int,
    progress: push.Progress | None = None,
    *,
    dry_run: bool = False,
) -> Pruning:
    """Push the store as a self-contained snapshot, and keep it with the `keep - 1` before it.

    No snapshot from before the store's last erasure is kept.
    """
    validation.whole_number(keep, "The number of snapshots to keep", 1, 10_000)
    with snapshot_export.transfer_lock(storage) as folder:
        repository = Repository.for_store(storage, url, endpoint_url, tolerant=True)
        parent, number = push.find_parent(storage, repository)
        if not (history := repository.history()):
            raise NotFound(f"There is no backup at {repository.url}. Check the URL.")
        if dry_run:
            revision, erasures = storage.revisions.current(), storage.erasures.digest()
        else:
            repository.salt(f"prune {number}")
            baseline = audit(storage, repository, parent, list_all=True) if parent else Baseline()
            baseline = replace(baseline, segments=[])  # Their packs hold old chunks too.
            newest = push.upload(storage, repository, number, parent, baseline, folder, progress)
            revision, erasures = newest.revision, newest.erasures or ""
        repository.tolerant = False
        with _naming_cure(keep):
            wanted = _newest_distinct(repository, history, revision, keep - 1)
            kept = _since_erasure(storage, wanted, erasures)
            plan = Pruning(
                url=repository.url,
                snapshot=number,
                kept=[each.snapshot for each in kept],
                shed=sorted(set(history) - {each.number for each in kept}),
                before_erasure=[each.number for each in wanted[: len(wanted) - len(kept)]],
            )
            if dry_run:
                return plan
            newest, needed = _repack(storage, repository, kept, newest, folder)
        unneeded = repository.list_unneeded(needed, before=number)
        push.commit(storage, repository, newest)
        repository.delete(unneeded)
        transfer_status.record_success(storage.root)
        written = repository.report(newest, changed=True, counting="written").bytes
        deleted = sum(each.size for each in unneeded)
        return plan.model_copy(update={"bytes_written": written, "bytes_deleted": deleted})


@contextmanager
def _naming_cure(keep: int) -> Iterator[None]:
    try:
        yield
    except DamagedBackup as error:
        cure = " If only an earlier snapshot needs it, prune with a lower --keep." * (keep > 1)
        raise DamagedBackup(f"Nothing was pruned. {error}{cure}") from error


def _newest_distinct(
    repository: Repository, history: list[int], revision: str | None, count: int
) -> list[Manifest]:
    """Fetch the last `count` snapshots that differ from `revision` and each other, oldest first."""
    found: dict[str, Manifest] = {}
    for number in reversed(history):
        if len(found) == count:
            break
        if (manifest := repository.manifest(number)).revision != revision:
            found.setdefault(manifest.revision, manifest)
    return [*reversed(found.values())]


def _since_erasure(storage: Storage, manifests: list[Manifest], erasures: str) -> list[Manifest]:
    """Keep the snapshots that were pushed after the last erasure."""
    # Format 1 had no digest, and kept no record of whether a State was removed or erased.
    sound = {erasures} if storage.erasures.may_have_occurred() else {erasures, None}
    before = [place for place, each in enumerate(manifests, 1) if each.erasures not in sound]
    return manifests[max(before, default=0) :]


def _repack(
    storage: Storage, repository: Repository, kept: list[Manifest], newest: Manifest, folder: Path
) -> tuple[Manifest, set[str]]:
    """Move what these snapshots need out of the packs that hold anything else.

    `folder` holds the catalog of `newest`. Returns the manifest to commit, and all packs to keep.
    """
    oldest = (kept or [newest])[0]
    catalogs = [newest.catalog]
    with closing(SnapshotCatalog(folder, repository.url)) as catalog:
        for manifest in reversed(kept):
            patch_catalog(repository, manifest, catalog)
            segments = snapshot_export.read_segments(catalog.db.path, catalog_chunks.SEGMENT)
            catalogs.append(catalog_chunks.upload(repository, segments, catalogs[-1]))
    # Whatever was erased is missing from the oldest, so no pack of later States can hold it.
    with open_catalog(storage, repository, oldest, folder) as db:
        base = list(_repack_tensors(repository, oldest, db))

    needed, stored, later, after = set[str](), [], list[TensorPack](), oldest.last_seq
    for manifest in [*kept, newest]:
        if not manifest.after_seq:  # It lists every pack itself, and may have replaced some.
            later, after = [], oldest.last_seq
        later += repository.tensor_packs(manifest, after)
        after = manifest.last_seq
        changes = {"catalog": catalogs.pop(), "after_seq": 0, "tensors": base + later, "kept": []}
        rewritten = manifest.model_copy(update=changes)
        needed |= _packs_of(repository, rewritten)
        if manifest is not newest:
            name = repository.put_pack(data := rewritten.encode()).sha256
            stored.append(KeptManifest(number=manifest.number, pack=name, size=len(data)))
    needed.update(each.pack for each in stored)
    listed = repository.list_packs()
    for name in needed - repository.sound_packs({n: listed[n] for n in needed & listed.keys()}):
        raise repository.damaged(pack_key(name), "is missing or damaged")
    return rewritten.model_copy(update={"pruned_at": newest.number, "kept": stored}), needed


def _repack_tensors(
    repository: Repository, manifest: Manifest, db: Database
) -> Iterator[TensorPack]:
    """Yield packs that hold the tensors of a snapshot's catalog and no others."""
    packs, downloader = repository.tensor_packs(manifest, 0), TensorDownloader(repository, [])
    for model in Models(db).all():
        wanted = (each for batch in TensorLocations(db).batches(model.key) for each in batch)
        requests = tensor_packs.match_with_packs(packs, model.key, wanted)
        for may_stay, run in groupby(requests, _may_stay):
            if may_stay:
                yield from (request.pack for request in run if request.pack)
                continue
            for fetched in downloader.read(run):
                if downloader.lost:
                    raise repository.damaged(manifest_key(manifest.number), "lacks a tensor")
                pack, data = tensor_packs.pack([w for w, _ in fetched], [t for _, t in fetched])
                yield pack.model_copy(update=repository.put_pack(data)._asdict())


def _may_stay(request: PackRequest) -> bool:
    pack, wanted = request
    return bool(pack and pack.size >= _SMALL_PACK_BYTES and tensor_packs.holds_only(pack, wanted))


def _packs_of(repository: Repository, manifest: Manifest) -> set[str]:
    """Name every pack that a self-contained snapshot needs."""
    names = {pack.sha256 for pack in manifest.tensors} | {p.sha256 for p in manifest.checkpoints}
    return names.union(*(catalog_chunks.packs_of(repository, each) for each in manifest.catalog))
