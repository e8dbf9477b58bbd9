"""A backup's objects in a bucket or a folder: numbered manifests, and packs named by SHA-256."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, wraps
from pathlib import Path
from typing import Literal, NamedTuple, ParamSpec, TypeVar

from manifold import files, validation
from manifold.backup import bit_flips
from manifold.backup.folder import Folder
from manifold.backup.manifest import KeptManifest, Manifest, TensorPack, is_encoded_manifest, sha256
from manifold.buckets import Bucket, ObjectInfo
from manifold.errors import Damaged, Forbidden, Incompatible, InvalidInput, NotFound, Unavailable
from manifold.schemas.backup import DamagedBackup, Snapshot, Transfer
from manifold.storage import Storage
from manifold.storage.catalog.revisions import Remote
from manifold.storage.migrations.steps import current_format
from manifold.storage.pack_etags import PackEtags

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")
Direction = Literal["read", "written"]
Location = str | os.PathLike[str]
"""Where a backup is: `s3://bucket/prefix`, or a folder."""

_PACKS = "packs/"
_SNAPSHOTS = "snapshots/"
_MANIFEST_KEY = re.compile(rf"{_SNAPSHOTS}([0-9]{{12}})\.json")
_PACK_KEY = re.compile(rf"{_PACKS}([0-9a-f]{{64}})")
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.partial$")
"""How the name ends of what a killed writer has left in a folder."""
_MAX_MANIFEST_BYTES = 64 * 2**20
_BYTES_WORTH_A_LOOKUP = 2**18
"""It is quicker to send a smaller pack again than to ask whether the bucket has it."""
_THREADS = 8
_BYTES_AT_ONCE = 64 * 2**20
_ATTEMPTS = 4


class Superseded(Unavailable):
    """A push or a prune has changed the backup under a job, which must start over."""


def retrying(job: Callable[P, R]) -> Callable[P, R]:
    """Have a job that opens its own Repository start over when it is superseded."""

    @wraps(job)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        for _ in range(_ATTEMPTS - 1):
            with suppress(Superseded):
                return job(*args, **kwargs)
        return job(*args, **kwargs)

    return run


class StoredPack(NamedTuple):
    """A pack in the bucket."""

    sha256: str
    size: int


class Repository:
    """One backup. It counts its traffic and its damage, so make a new one for each job.

    Args:
        url: `s3://bucket/prefix`, or a folder.
        endpoint_url: The default is the one that `remotes` has for this URL.
        remotes: The backups that the store has used.
        root: The store's folder, which keeps the ETags of sound packs.
        tolerant: Read on past damage wherever that can be done, and only note it in `damage`.
        first_seen: The snapshot that the job works from, if another process has looked it up.

    Attributes:
        remote: What the store remembers of this backup.
        damage: What is wrong with each damaged object that has been met so far, by its key.
    """

    def __init__(
        self,
        url: Location,
        endpoint_url: str | None,
        remotes: list[Remote],
        *,
        root: Path | None = None,
        tolerant: bool = False,
        first_seen: int = 0,
    ) -> None:
        self._bucket = _open(url, endpoint_url)
        self.url = self._bucket.url
        self.remote = next((r for r in remotes if r.url == self.url), Remote(self.url, None))
        if endpoint_url is not None:
            self.remote = self.remote._replace(endpoint_url=endpoint_url)
        elif self.remote.endpoint_url is not None:
            self._bucket = _open(url, self.remote.endpoint_url)
        if isinstance(self._bucket, Folder):
            self._bucket.must_exist = self.remote.snapshot is not None
        self.endpoint_url = self._bucket.endpoint_url
        self.tolerant = tolerant
        self.damage: dict[str, str] = {}
        self._etag_file = PackEtags(root, self.url) if root else None
        self._traffic: list[tuple[Direction, str, int]] = []
        self._kept: dict[int, KeptManifest] = {}
        self._first_seen = first_seen  # The newest snapshot when the job began.
        self._tail = b""

    @classmethod
    def for_store(
        cls,
        storage: Storage,
        url: Location | None,
        endpoint_url: str | None,
        *,
        tolerant: bool = False,
    ) -> "Repository":
        """Open the backup at `url`, or else the one that the store last used."""
        remotes = storage.revisions.remotes()
        if url is None and not remotes:
            raise InvalidInput(
                f"The store at {storage.root} has no backup yet. Name a folder for one, or "
                "s3://bucket/prefix."
            )
        url = remotes[0].url if url is None else url
        return cls(url, endpoint_url, remotes, root=storage.root, tolerant=tolerant)

    def numbers(self, after: int = 0) -> list[int]:
        """List the numbers in `snapshots/`, oldest first. The last is the newest snapshot's."""
        listed = self._bucket.list(_SNAPSHOTS, after=manifest_key(after))
        matches = (_MANIFEST_KEY.fullmatch(each.key) for each in listed)
        numbers = sorted(int(match[1]) for match in matches if match)
        self._first_seen = self._first_seen or max(numbers, default=0)
        return numbers

    def history(self) -> list[int]:
        """List the numbers of all snapshots, with those that a prune kept, oldest first."""
        numbers = self.numbers()
        if pruned_at := self._last_prune(numbers):
            with suppress(DamagedBackup):
                self._kept = {each.number: each for each in self.manifest(pruned_at).kept}
        return [*self._kept, *(number for number in numbers if number >= pruned_at)]

    def snapshots(self) -> list[Snapshot]:
        """List the snapshots whose manifests can be read, oldest first."""
        return [each.snapshot for each in parallel_map(self._readable, self.history()) if each]

    def newest(self) -> Manifest | None:
        """Fetch the newest manifest, whatever its store format. None if there is no backup."""
        seen = self.remote.snapshot
        numbers = (seen and self.numbers(after=seen.number - 1)) or self.numbers()
        return self.manifest(numbers[-1]) if numbers else None

    def newest_readable(self) -> Manifest | None:
        """Like `newest`, but pass over damaged manifests."""
        with suppress(DamagedBackup):
            return self.newest()
        return next(filter(None, map(self._readable, reversed(self.numbers()))), None)

    def choose(self, number: int | None) -> Manifest:
        """Fetch the manifest to pull: the one with this number, or else the newest.

        Raises NotFound if there is none, and Incompatible if its store is newer than this Manifold.
        """
        manifest = None
        if number is None:
            manifest = self.newest()
        else:
            validation.whole_number(number, "The snapshot", 1, 10**12 - 1)
            if number in (numbers := self.history()):
                manifest = self.manifest(number)
            elif numbers:
                raise NotFound(
                    f"{self.url} has no snapshot {number}. Its oldest is {numbers[0]}, and its "
                    f"newest is {numbers[-1]}."
                )
        if manifest is None:
            raise NotFound(f"There is no backup at {self.url}. Check the URL, or push to it first.")
        self.require_known_format(manifest)
        return manifest

    def require_known_format(self, manifest: Manifest) -> None:
        """Raise Incompatible if a Manifold with a newer store format pushed this snapshot."""
        if manifest.store_format > (known := current_format()):
            raise Incompatible(
                f"Snapshot {manifest.number} at {self.url} has store format "
                f"{manifest.store_format}, and this Manifold reads up to {known}. Upgrade "
                "Manifold; nothing has been touched."
            )

    def has_earlier(self, number: int | None) -> bool:
        """Return whether there is a snapshot before this one, or before the newest."""
        numbers = self.history()
        return bool(numbers) and numbers[0] < (number or numbers[-1])

    def manifest(self, number: int) -> Manifest:
        """Fetch and check the manifest of a snapshot that should exist."""
        kept = self._kept.get(number)
        key = pack_key(kept.pack) if kept else manifest_key(number)
        data, _ = self._get(key, range(kept.size if kept else _MAX_MANIFEST_BYTES))
        if (manifest := Manifest.decode(data, self.url_of(key))) is None:
            data = self.undo_flip(key, data, is_encoded_manifest)
            manifest = Manifest.decode(data, self.url_of(key))
        if manifest is None or manifest.number != number:
            raise self.damaged(key, "fails its checksum")
        return manifest

    def tensor_packs(
        self, manifest: Manifest, after: int, is_ancestor: Callable[[str], bool] = lambda _: True
    ) -> list[TensorPack]:
        """List the packs of a snapshot and its ancestors past the seq `after`, oldest first.

        A tolerant repository leaves out those of damaged manifests. That breaks the chain of
        parents, so `is_ancestor` must vouch for the revision of the manifest before the break.
        """
        numbers = range(max(1, manifest.pruned_at), manifest.number)[::-1]
        packs, ancestors = manifest.tensors[::-1], self._manifests(numbers)
        for number in numbers:
            if manifest.after_seq <= after:
                break
            if (earlier := next(ancestors)) is None:
                continue
            is_next = number == manifest.number - 1
            if earlier.revision == manifest.parent if is_next else is_ancestor(earlier.revision):
                packs += earlier.tensors[::-1]
                manifest = earlier
            else:
                self.tolerate(self.damaged(manifest_key(number), "belongs to another history"))
        return [pack for pack in reversed(packs) if pack.last_seq > after]

    @property
    def has_damaged_manifest(self) -> bool:
        return any(key.startswith(_SNAPSHOTS) for key in self.damage)

    def publish(self, manifest: Manifest) -> None:
        """Commit a snapshot by writing its manifest. Raises Superseded if its number was taken."""
        key, data = manifest_key(manifest.number), manifest.encode()
        self._traffic.append(("written", key, len(data)))
        if self._bucket.create(key, data) is None:
            raise self._superseded()
        if self._is_pruned_since(manifest.number):  # The number may be free only because of that.
            with suppress(Forbidden):
                self._bucket.delete(key)
            raise self._superseded()

    def salt(self, text: str) -> None:
        """End each new pack with this text, so that none has the name of one that is being pruned.

        Readers ignore a pack's tail, which must stay under 32 bytes.
        """
        self._tail = text.encode()

    def put_pack(self, data: bytes) -> StoredPack:
        """Upload a pack, unless it is a large one that an unfinished push has already sent."""
        return self._put_pack(data + self._tail)

    def _put_pack(self, data: bytes) -> StoredPack:
        pack = StoredPack(name := sha256(data), len(data))
        key = pack_key(name)
        is_worth_a_lookup = pack.size >= _BYTES_WORTH_A_LOOKUP and key not in self.damage
        found = self.list_packs(name).get(name) if is_worth_a_lookup else None
        if found and self.sound_packs({name: found}):
            return pack
        if (etag := self._bucket.create(key, data)) is None:
            try:  # The name is this data's hash, so other data under it can only be damage.
                etag = self._bucket.overwrite(key, data)
            except Forbidden:  # The bucket locks its objects.
                return self._put_pack(data + b"\0")
        self._traffic.append(("written", key, pack.size))
        if self._etag_file:
            self._etag_file.trust(name, etag)
        return pack

    def list_packs(self, prefix: str = "") -> dict[str, ObjectInfo]:
        """List the packs whose names begin with `prefix`, by name."""
        listed = self._bucket.list(pack_key(prefix))
        return {match[1]: each for each in listed if (match := _PACK_KEY.fullmatch(each.key))}

    def list_unneeded(self, packs: set[str], *, before: int) -> list[ObjectInfo]:
        """List the manifests before a number, all packs but these, and killed writers' drafts."""
        needed = set(map(pack_key, packs))
        manifests = (
            each for each in self._bucket.list(_SNAPSHOTS) if each.key < manifest_key(before)
        )
        return [
            each
            for each in (*manifests, *self._bucket.list(_PACKS))
            if each.key not in needed
            and any(form.fullmatch(_DRAFT.sub("", each.key)) for form in (_MANIFEST_KEY, _PACK_KEY))
        ]

    def delete(self, objects: list[ObjectInfo]) -> None:
        """Delete these objects."""
        for group in grouped(objects, lambda _: 1, 4 * _THREADS):  # So that Ctrl-C is heard.
            parallel_map(self._bucket.delete, [each.key for each in group])

    def sound_packs(self, listed: dict[str, ObjectInfo]) -> set[str]:
        """Return those of these packs that are sound. Those with a recorded ETag are not read."""
        unknown = {
            name: each for name, each in listed.items() if self._etags.get(name) != each.etag
        }
        self.check_packs(StoredPack(name, each.size) for name, each in unknown.items())
        return {name for name in listed if pack_key(name) not in self.damage}

    def check_packs(self, packs: Iterable[StoredPack]) -> None:
        """Read whole packs for the sake of `damage`, in bounded memory."""
        for group in grouped(packs, lambda pack: pack.size, _BYTES_AT_ONCE):
            parallel_map(lambda pack: self.read_whole_pack(*pack), group)

    def read_whole_pack(self, name: str, size: int) -> bytes:
        """Download a pack and check it against its name. Later pushes trust a sound one's ETag.

        A tolerant repository returns whatever there is of a damaged one.
        """
        data, key = b"", pack_key(name)
        try:
            data, etag = self._get(key, range(size))
            if sha256(data) != name:
                raise self.damaged(
                    key, "is cut short" if len(data) < size else "fails its checksum"
                )
        except DamagedBackup as error:
            self.tolerate(error)
        else:
            if self._etag_file and self._etags.get(name) != etag:
                self._etag_file.trust(name, etag)
        return data

    def read_pack(self, name: str, part: range) -> bytes:
        """Download a range of a pack's bytes. The caller must check them."""
        return self._get(pack_key(name), part)[0]

    def undo_flip(self, key: str, data: bytes, is_right: Callable[[bytearray], bool]) -> bytes:
        """Correct a part of an object that has failed its checksum by one bit, or else raise."""
        self.tolerate(error := self.damaged(key, "fails its checksum"))
        if (corrected := bit_flips.undo(data, is_right)) is None:
            raise error
        return corrected

    def remote_at(self, manifest: Manifest) -> Remote:
        """Return what the store should remember once it and the bucket both hold this snapshot."""
        held = manifest.snapshot, manifest.revision, manifest.last_seq, manifest.last_turn
        return Remote(self.url, self.remote.endpoint_url, *held)

    def report(self, manifest: Manifest, *, changed: bool, counting: Direction) -> Transfer:
        """Sum up the traffic so far in one direction, as the result of a push or a pull."""
        moved = [(key, size) for way, key, size in self._traffic if way == counting and changed]
        return Transfer(
            url=self.url,
            snapshot=manifest.snapshot,
            changed=changed,
            objects=len(dict(moved)),
            bytes=sum(size for _, size in moved),
        )

    @property
    def damaged_urls(self) -> list[str]:
        return sorted(map(self.url_of, self.damage))

    def url_of(self, key: str) -> str:
        return f"{self.url}/{key}"

    def damaged(self, key: str, problem: str) -> DamagedBackup:
        """Note that an object has this problem, also for later pushes, and build the error."""
        self.damage.setdefault(key, problem)
        if self._etag_file and self._etags.pop(name := key.removeprefix(_PACKS), None):
            self._etag_file.distrust(name)
        return DamagedBackup(
            f"The backup is damaged: {self.url_of(key)} {problem}. To mend it, run `manifold "
            "verify --backup --repair` on the store that it came from."
        )

    def tolerate(self, error: DamagedBackup) -> None:
        """Raise the error, unless this repository reads on past damage."""
        if not self.tolerant:
            raise error

    @cached_property
    def _etags(self) -> dict[str, str]:
        return self._etag_file.load() if self._etag_file else {}

    def _readable(self, number: int) -> Manifest | None:
        """Fetch a manifest. A tolerant repository returns None if it cannot be corrected."""
        try:
            return self.manifest(number)
        except DamagedBackup as error:
            self.tolerate(error)
            return None

    def _manifests(self, numbers: range) -> Iterator[Manifest | None]:
        """Yield these manifests, fetching more at a time the further it goes."""
        count = 1
        while numbers:
            yield from parallel_map(self._readable, numbers[:count])
            numbers, count = numbers[count:], min(2 * count, 4 * _THREADS)

    def _last_prune(self, numbers: list[int]) -> int:
        """Return `pruned_at` of the newest of these manifests that can be read. Notes no damage."""
        for key in map(manifest_key, reversed(numbers)):
            with suppress(NotFound, Damaged, Incompatible):
                data, _ = self._bucket.get_with_etag(key, range(_MAX_MANIFEST_BYTES))
                if manifest := Manifest.decode(data, key):
                    return manifest.pruned_at
        return 0

    def _is_pruned_since(self, number: int) -> bool:
        return self._last_prune(self.numbers(after=number)) > number

    def _superseded(self) -> Superseded:
        return Superseded(f"A push or a prune changed {self.url} meanwhile. Try again.")

    def _get(self, key: str, part: range) -> tuple[bytes, str]:
        try:
            data, etag = self._bucket.get_with_etag(key, part)
        except NotFound:
            if self._is_pruned_since(self._first_seen):
                raise self._superseded() from None
            raise self.damaged(key, "is missing") from None
        except Damaged:
            raise self.damaged(key, "is cut short") from None
        self._traffic.append(("read", key, len(data)))
        return data, etag


def _open(url: Location, endpoint_url: str | None) -> Bucket | Folder:
    if isinstance(url, os.PathLike):
        url = os.fspath(url)
    if not isinstance(url, str) or files.is_url(url):
        return Bucket(url, endpoint_url)
    if endpoint_url is not None:
        raise InvalidInput(
            f"{validation.quoted(url)} is a folder, which has no endpoint. For a bucket, write "
            "s3://bucket/prefix."
        )
    return Folder(url)


def parallel_map(fetch: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map on several threads. A long history is many small objects, whose requests mostly wait."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(fetch, items))


def grouped(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Split items into groups, each of which ends as soon as its size reaches `limit`."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= limit:
            yield group
            group, size = [], 0
    if group:
        yield group


def save_remote(storage: Storage, remote: Remote) -> None:
    """Record a backup as the store's last one, without a write if it already is."""
    if storage.revisions.remotes()[:1] != [remote]:
        with storage.write():
            storage.revisions.save_remote(remote)


def manifest_key(number: int) -> str:
    return f"{_SNAPSHOTS}{number:012d}.json"


def pack_key(name: str) -> str:
    return f"{_PACKS}{name}"
