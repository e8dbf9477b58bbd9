"""A backup's objects in its bucket: numbered manifests, and packs named by their SHA-256."""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, TypeVar

from manifold import validation
from manifold.backup.manifest import Manifest, TensorPack, sha256
from manifold.buckets import Bucket
from manifold.errors import Damaged, Incompatible, InvalidInput, NotFound
from manifold.schemas.backup import DamagedBackup, Snapshot, Transfer
from manifold.storage import Storage
from manifold.storage.catalog.revisions import Remote
from manifold.storage.migrations.steps import current_format

T = TypeVar("T")
R = TypeVar("R")
Direction = Literal["read", "written"]

_PACKS = "packs/"
_SNAPSHOTS = "snapshots/"
_MANIFEST_KEY = re.compile(rf"{_SNAPSHOTS}([0-9]{{12}})\.json")
_MAX_MANIFEST_BYTES = 64 * 2**20
_BYTES_WORTH_A_LOOKUP = 2**18
"""It is quicker to send a smaller pack again than to ask whether the bucket has it."""
_THREADS = 8


class StoredPack(NamedTuple):
    """A pack in the bucket."""

    sha256: str
    size: int


class Repository:
    """One backup. It counts its traffic, so make a new one for each push or pull.

    Args:
        url: `s3://bucket/prefix`.
        endpoint_url: The default is the one that `remotes` has for this URL.
        remotes: The backups that the store has used.

    Attributes:
        remote: What the store remembers of this backup.
    """

    def __init__(self, url: str, endpoint_url: str | None, remotes: list[Remote]) -> None:
        self._bucket = Bucket(url, endpoint_url)
        self.url = self._bucket.url
        self.remote = next((r for r in remotes if r.url == self.url), Remote(self.url, None))
        if endpoint_url is not None:
            self.remote = self.remote._replace(endpoint_url=endpoint_url)
        elif self.remote.endpoint_url is not None:
            self._bucket = Bucket(url, self.remote.endpoint_url)
        self.endpoint_url = self._bucket.endpoint_url
        self._traffic: list[tuple[Direction, str, int]] = []

    @classmethod
    def for_store(cls, storage: Storage, url: str | None, endpoint_url: str | None) -> "Repository":
        """Open the backup at `url`, or else the one that the store last used."""
        remotes = storage.revisions.remotes()
        if url is None and not remotes:
            raise InvalidInput(
                f"The store at {storage.root} has no backup yet. Name one, as s3://bucket/prefix."
            )
        return cls(remotes[0].url if url is None else url, endpoint_url, remotes)

    def snapshots(self) -> list[Snapshot]:
        """List every snapshot, oldest first."""
        return parallel_map(lambda number: self.manifest(number).snapshot, self._numbers())

    def newest(self) -> Manifest | None:
        """Fetch the newest manifest, whatever its store format. None if there is no backup."""
        seen = self.remote.snapshot
        numbers = (seen and self._numbers(after=seen.number - 1)) or self._numbers()
        return self.manifest(numbers[-1]) if numbers else None

    def choose(self, number: int | None) -> Manifest:
        """Fetch the manifest to pull: the one with this number, or else the newest.

        Raises NotFound if there is none, and Incompatible if its store is newer than this Manifold.
        """
        manifest = None
        if number is None:
            manifest = self.newest()
        else:
            validation.whole_number(number, "The snapshot", 1, 10**12 - 1)
            if number in (numbers := self._numbers()):
                manifest = self.manifest(number)
            elif numbers:
                raise NotFound(f"{self.url} has no snapshot {number}. Its newest is {numbers[-1]}.")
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
        numbers = self._numbers()
        return bool(numbers) and numbers[0] < (number or numbers[-1])

    def manifest(self, number: int) -> Manifest:
        """Fetch and check the manifest of a snapshot that should exist."""
        key = _manifest_key(number)
        manifest = Manifest.decode(self._get(key, range(_MAX_MANIFEST_BYTES)), f"{self.url}/{key}")
        if manifest is None or manifest.number != number:
            raise self.damaged(key, "fails its checksum")
        return manifest

    def tensor_packs(self, manifest: Manifest, after: int) -> list[TensorPack]:
        """List the packs of a snapshot and its ancestors past the seq `after`, oldest first."""
        packs, ancestors = manifest.tensors[::-1], self._manifests_before(manifest.number)
        while manifest.after_seq > after and manifest.number > 1:
            parent = next(ancestors)
            if parent.revision != manifest.parent:
                raise self.damaged(_manifest_key(parent.number), "belongs to another history")
            packs += parent.tensors[::-1]
            manifest = parent
        return [pack for pack in reversed(packs) if pack.last_seq > after]

    def publish(self, manifest: Manifest) -> bool:
        """Commit a snapshot by writing its manifest. False if another push has taken the number."""
        key, data = _manifest_key(manifest.number), manifest.encode()
        self._traffic.append(("written", key, len(data)))
        return self._bucket.create(key, data)

    def put_pack(self, data: bytes) -> StoredPack:
        """Upload a pack, unless it is a large one that an unfinished push has already sent."""
        pack = StoredPack(sha256(data), len(data))
        if pack.size >= _BYTES_WORTH_A_LOOKUP and pack in self.pack_sizes(pack.sha256).items():
            return pack
        if not self._bucket.create(key := f"{_PACKS}{pack.sha256}", data):
            # A damaged object has the name, and none is ever rewritten. Readers ignore a tail.
            return self.put_pack(data + b"\0")
        self._traffic.append(("written", key, pack.size))
        return pack

    def pack_sizes(self, prefix: str = "") -> dict[str, int]:
        """List the packs whose names begin with `prefix`, with their sizes."""
        listed = self._bucket.list(_PACKS + prefix)
        return {each.key.removeprefix(_PACKS): each.size for each in listed}

    def read_pack(self, name: str, part: range) -> bytes:
        """Download a range of a pack's bytes. The caller must check them."""
        return self._get(_PACKS + name, part)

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

    def damaged(self, key: str, problem: str) -> DamagedBackup:
        """Build the error for an object that has this problem."""
        return DamagedBackup(
            f"The backup is damaged: {self.url}/{key} {problem}. Run `manifold push` on the store "
            "that it came from, and if that does not mend it, push that store to a new prefix."
        )

    def _manifests_before(self, number: int) -> Iterator[Manifest]:
        """Yield earlier manifests, newest first, fetching more at a time the further it goes."""
        count = 1
        while numbers := range(number - 1, 0, -1)[:count]:
            yield from parallel_map(self.manifest, numbers)
            number, count = numbers[-1], min(2 * count, 4 * _THREADS)

    def _numbers(self, after: int = 0) -> list[int]:
        listed = self._bucket.list(_SNAPSHOTS, after=_manifest_key(after))
        matches = (_MANIFEST_KEY.fullmatch(each.key) for each in listed)
        return sorted(int(match[1]) for match in matches if match)

    def _get(self, key: str, part: range) -> bytes:
        try:
            data = self._bucket.get(key, part)
        except NotFound:
            raise self.damaged(key, "is missing") from None
        except Damaged:
            raise self.damaged(key, "is cut short") from None
        self._traffic.append(("read", key, len(data)))
        return data


def parallel_map(fetch: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map on several threads. A long history is many small objects, whose requests mostly wait."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(fetch, items))


def save_remote(storage: Storage, remote: Remote) -> None:
    """Record a backup as the store's last one, without a write if it already is."""
    if storage.revisions.remotes()[:1] != [remote]:
        with storage.write():
            storage.revisions.save_remote(remote)


def _manifest_key(number: int) -> str:
    return f"{_SNAPSHOTS}{number:012d}.json"
