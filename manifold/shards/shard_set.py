"""The driver's side of the shards: load each snapshot into them, ask them, and replace the lost.

A pull has three steps. The shards add the new States, the driver commits the new catalog, and the
shards remove what that lacks. A query runs in one read of the catalog, and counts the States that
the shards searched. If that is not the catalog's count, its answers are thrown away.

A shard is lost when it dies, when its files are damaged, and when it hangs.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from manifold.backup.manifest import Manifest
from manifold.backup.pull import pulling_catalog
from manifold.backup.push import Progress
from manifold.backup.repository import Repository, Superseded, grouped, retrying, save_remote
from manifold.backup.tensor_packs import PackRequest
from manifold.cluster import ActorLost, Cluster
from manifold.errors import Damaged, ManifoldError, Unavailable
from manifold.schemas.backup import DamagedBackup, Transfer
from manifold.schemas.states import Space
from manifold.schemas.tensors import Array
from manifold.shards import placement
from manifold.shards.placement import NOWHERE, Download, Placement
from manifold.shards.shard import Shard, SpaceAt, lacks_tensor, model_name
from manifold.storage import Storage, scrubbing, transfer_status
from manifold.storage.catalog.database import Database
from manifold.storage.catalog.models import ModelRow, Models
from manifold.storage.catalog.revisions import Remote, Revisions
from manifold.storage.catalog.search_pool import PoolFilter
from manifold.storage.catalog.states import States
from manifold.storage.catalog.tensor_locations import TensorLocations

T = TypeVar("T")

_ATTEMPTS = 3
_BYTES_PER_CALL = 16 * 2**20
_THREADS_PER_SHARD = 8
_SECONDS_PER_CALL, _SLOWEST_BYTES_PER_SECOND = 600, 10e6
"""A call hangs if it outlasts that time, and a pass over all that its shard holds at that rate."""
_NO_SEQS = np.zeros(0, np.int64)


class _Call(NamedTuple):
    """A call of an actor's method that has been started."""

    actor: Any
    reference: Any
    timeout: float


class _Incomplete(Unavailable):
    """A shard has failed, or the shards lack some of a snapshot. `actor` is the one that failed."""

    def __init__(self, message: str, actor: Any = None) -> None:
        super().__init__(message)
        self.actor = actor


class _Pulling(threading.local):
    """Whether the current thread is in a pull, and so holds the lock that mending needs."""

    is_active = False


class ShardSet:
    """The actors that hold one backup's tensors. Thread-safe.

    Args:
        cluster: Where they run.
        count: How many there are.
        storage: The driver's store, which gets each snapshot's catalog.
        backup: The backup's URL and endpoint.
    """

    def __init__(self, cluster: Cluster, count: int, storage: Storage, backup: Remote) -> None:
        self._cluster = cluster
        self._storage = storage
        self._backup = backup
        self._actors = [cluster.start_actor(Shard, _THREADS_PER_SHARD) for _ in range(count)]
        self._placement = Placement(count)
        self._loaded_bytes = [0] * count
        self._changing = threading.RLock()
        self._manifest: Manifest | None = None
        self._removed: dict[str | None, Array] = {}
        """By revision, the States that shards may still hold although that snapshot lacks them."""
        self._scrubbed_shards = self._scrubbed_catalog = ""
        """The digest of the erasures whose bytes are gone from there."""
        self._staged: str | None = None
        """The newest revision of which the shards may hold something."""
        self._pulling = _Pulling()
        self._is_whole = False
        self._is_closed = False

    def close(self) -> None:
        """Have each shard delete its files, and end its actor."""
        self._is_closed = True
        for call in [self._start(n, Shard.close) for n in range(len(self._actors))]:
            with suppress(ManifoldError):
                self._result(call)
            self._cluster.kill(call.actor)

    def pull(self, progress: Progress | None = None) -> Transfer:
        """Move to the newest snapshot, and replace any shard that is lost."""
        storage, is_first = self._storage, self._manifest is None
        result = self._advance(progress)
        # This waits for the catalog's readers, so it must not hold the lock that they may wait for.
        if (erasures := storage.erasures.digest()) != self._scrubbed_catalog and not is_first:
            spaces = [space.key for space in storage.models.space_rows(None)]
            scrubbing.scrub(storage, spaces, has_tables=False)
        self._scrubbed_catalog = erasures
        transfer_status.record_success(storage.root)
        return result

    def ask(self, space: Space, method: Callable[..., object], *arguments: object) -> list[Any]:
        """Run a query of `Shard` on all that hold some of a space. Call it in a catalog read."""
        storage = self._storage
        model, row = storage.models.get(space.model), storage.space_row(space)
        removed = self._removed.get(storage.revisions.current(), _NO_SEQS)
        at = SpaceAt(space._replace(model=model_name(model)), row.last_seq, removed)
        expected = storage.search_pool.count(PoolFilter(row.key))

        def attempt() -> list[Any]:
            calls = [self._start(n, method, at, *arguments) for n in range(len(self._actors))]
            answers = [self._result(call) for call in calls]
            if (found := sum(count for count, _ in answers)) != expected:
                raise _Incomplete(f"The shards hold {found:,} of {expected:,} States of {space}.")
            return [answer for count, answer in answers if count]

        return self._mending(attempt)

    def read(
        self, method: Callable[..., object], model: ModelRow, refs: Sequence[Any]
    ) -> list[Any]:
        """Run a read of `Shard` on those that hold these States, and return a result for each."""

        def attempt() -> list[Any]:
            owners = self._placement.owners(np.array([ref.seq for ref in refs], np.int64))
            if NOWHERE in owners:
                raise _Incomplete("No shard holds one of these States.")
            places = {n: np.flatnonzero(owners == n).tolist() for n in set(owners.tolist())}
            calls = [self._start(n, method, model, [refs[i] for i in places[n]]) for n in places]
            found: dict[int, Any] = {}
            for own, call in zip(places.values(), calls, strict=True):
                found |= zip(own, self._result(call), strict=True)
            return [found[place] for place in range(len(refs))]

        return self._mending(attempt)

    def _mending(self, attempt: Callable[[], T]) -> T:
        """Run a read, and make the shards whole again for as long as it finds that they are not."""
        revision = self._storage.revisions.current()
        for _ in range(_ATTEMPTS):
            try:
                return attempt()
            except _Incomplete as failure:
                if self._pulling.is_active:  # A migration asks, and then turns to the backup.
                    raise Damaged(str(failure)) from failure
                self._require_snapshot(revision)
                with ThreadPoolExecutor(1) as other:  # This thread is in a read of the catalog.
                    other.submit(self._mend, failure.actor).result()
                self._require_snapshot(revision)
        return attempt()

    def _require_snapshot(self, revision: str | None) -> None:
        if self._manifest is None or self._manifest.revision != revision:
            raise Superseded("A new snapshot came during the query. Try again.")

    def _mend(self, failed: Any) -> None:
        """Replace the actor that failed, if any, and load what the shards lack of this snapshot."""
        with self._changing:
            assert self._manifest is not None
            self._replace(failed)
            try:
                repository = self._open_backup(self._manifest.number)
                self._load(self._storage.db, repository, self._manifest, [], None)
            except Superseded:  # A prune has taken this snapshot's packs.
                self._advance(None)

    @retrying
    def _advance(self, progress: Progress | None) -> Transfer:
        """Do all of a pull but for scrubbing the catalog."""
        storage, fetched = self._storage, list[int]()
        with self._changing:
            repository = self._open_backup()
            manifest = repository.choose(None)
            if changed := manifest.revision != storage.revisions.current():
                self._pulling.is_active = True
                try:
                    with pulling_catalog(storage, repository, manifest) as db:
                        self._stage(db, manifest.revision)
                        self._load(db, repository, manifest, fetched, progress)
                finally:
                    self._pulling.is_active = False
            else:
                save_remote(storage, repository.remote_at(manifest))
                self._replace_lost()
                if not self._is_whole:
                    self._load(storage.db, repository, manifest, fetched, progress)
            self._manifest = manifest
            self._remove(manifest.revision)
        own = repository.report(manifest, changed=changed, counting="read")
        traffic = {"objects": own.objects + len(fetched), "bytes": own.bytes + sum(fetched)}
        return own.model_copy(update=traffic)

    def _stage(self, db: Database, revision: str) -> None:
        """Start afresh if a failed pull has left States from a history that this one is not."""
        if self._staged and not Revisions(db).descends_from(self._staged):
            for actor in list(self._actors):
                self._replace(actor)
        self._staged = revision

    def _open_backup(self, first_seen: int = 0) -> Repository:
        remotes = self._storage.revisions.remotes()
        return Repository(
            self._backup.url, self._backup.endpoint_url, remotes, first_seen=first_seen
        )

    def _load(
        self,
        db: Database,
        repository: Repository,
        manifest: Manifest,
        fetched: list[int],
        progress: Progress | None,
    ) -> None:
        """Have the shards add what they lack of a catalog. `fetched` gets each pack's size."""
        models, states = Models(db), States(db, self._storage.loader)
        seqs = {
            m.key: np.array(states.seqs_in(models.space_keys(m)), np.int64) for m in models.all()
        }
        backup = repository.remote_at(manifest)._replace(endpoint_url=repository.endpoint_url)
        self._placement.reserve(manifest.last_seq)
        for attempts_left in reversed(range(_ATTEMPTS)):
            self._replace_lost()
            lacking = {m: own[self._placement.owners(own) == NOWHERE] for m, own in seqs.items()}
            after = min([manifest.last_seq, *(own[0] - 1 for own in lacking.values() if len(own))])
            wanted = list(placement.downloads(repository.tensor_packs(manifest, after), lacking))
            for unlisted in filter(len, lacking.values()):
                raise lacks_tensor(backup, states.by_seqs([int(unlisted[0])])[0].id)
            try:
                self._download(db, backup, wanted, fetched, progress)
                break
            except _Incomplete as failure:
                self._replace(failure.actor)
                if not attempts_left:
                    raise
        self._removed[manifest.revision] = self._placement.held_except(
            seqs.values(), manifest.last_seq
        )
        self._is_whole = True

    def _download(
        self,
        db: Database,
        backup: Remote,
        wanted: list[Download],
        fetched: list[int],
        progress: Progress | None,
    ) -> None:
        """Have the shards download these packs side by side."""
        tensors, done = TensorLocations(db), list[int]()
        total, stopping = sum(len(each.seqs) for each in wanted), threading.Event()

        def feed(shard: int, own: list[Download]) -> None:
            for key, of_model in groupby(own, lambda each: each.pack.model):
                model = Models(db).by_key(key)
                for group in grouped(of_model, lambda each: each.pack.size, _BYTES_PER_CALL):
                    if stopping.is_set():
                        return
                    requests = [PackRequest(pack, tensors.by_seqs(s.tolist())) for pack, s in group]
                    seqs = np.concatenate([each.seqs for each in group])
                    provenance = tensors.provenance(seqs.tolist())
                    self._result(self._start(shard, Shard.add, backup, model, requests, provenance))
                    self._placement.add(shard, key, seqs)
                    self._loaded_bytes[shard] += sum(each.pack.size for each in group)
                    fetched.extend(each.pack.size for each in group)
                    done.append(len(seqs))
                    if progress:
                        progress(sum(done), total)

        if (assigned := self._placement.assign(wanted)) is None:
            raise _Incomplete("No shard can take States as old as these.", self._actors[0])
        with ThreadPoolExecutor(len(assigned)) as pool:
            try:
                wait(feeds := [pool.submit(feed, shard, own) for shard, own in enumerate(assigned)])
            finally:
                stopping.set()  # So that Ctrl-C is heard.
        for each in feeds:
            each.result()

    def _remove(self, revision: str) -> None:
        """Have the shards remove what the snapshot lacks, and scrub it if anything was erased."""
        if (removed := self._removed.get(revision)) is None:
            return
        owners, erasures = self._placement.owners(removed), self._storage.erasures.digest()
        for n in range(len(self._actors)):
            own, scrub = removed[owners == n].tolist(), erasures != self._scrubbed_shards
            try:
                self._result(self._start(n, Shard.remove, own, scrub))
            except _Incomplete as failure:
                self._replace(failure.actor)
        self._placement.remove(removed)
        self._removed, self._scrubbed_shards = {}, erasures

    def _replace_lost(self) -> None:
        for call in [self._start(n, Shard.ping) for n in range(len(self._actors))]:
            try:
                self._result(call)
            except _Incomplete:
                self._replace(call.actor)

    def _replace(self, actor: Any) -> None:
        """Start an empty actor in place of this one, unless that has been done."""
        for shard, held in enumerate(self._actors):
            if held is actor and not self._is_closed:
                self._cluster.kill(actor)
                self._placement.clear(shard)
                self._loaded_bytes[shard] = 0
                self._is_whole = False
                self._actors[shard] = self._cluster.start_actor(Shard, _THREADS_PER_SHARD)

    def _start(self, shard: int, method: Callable[..., object], *arguments: object) -> _Call:
        if self._is_closed and method is not Shard.close:
            raise Unavailable("The store is closed, and its shards are gone. Open it anew.")
        actor = self._actors[shard]
        timeout = _SECONDS_PER_CALL + self._loaded_bytes[shard] / _SLOWEST_BYTES_PER_SECOND
        return _Call(actor, self._cluster.call(actor, method, *arguments), timeout)

    def _result(self, call: _Call) -> Any:
        try:
            return self._cluster.result(call.reference, call.actor, call.timeout)
        except DamagedBackup:
            raise
        except (ActorLost, Damaged) as error:  # A shard is only a copy, so a damaged one is lost.
            message = f"A shard failed, and so did its replacements. {error}"
            raise _Incomplete(message, call.actor) from error
