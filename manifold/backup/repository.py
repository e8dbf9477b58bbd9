"""A backup in its bucket: numbered manifests, and packs that are named by their SHA-256."""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from manifold import validation
from manifold.backup.manifest import Manifest, TensorPack, sha256
from manifold.buckets import Bucket
from manifold.errors import Damaged, InvalidInput, NotFound
from manifold.schemas.backup import DamagedBackup, Snapshot, Transfer
from manifold.storage import Storage
from manifold.storage.catalog.revisions import Remote

T = TypeVar("T")
R = TypeVar("R")

_PACKS = "packs/"
_SNAPSHOTS = "snapshots/"
_SNAPSHOT = re.compile(rf"{_SNAPSHOTS}([0-9]{{12}})\.json")
_MANIFEST_BYTES = 64 * 2**20
_BYTES_WORTH_A_LOOK = 2**18
"""A smaller pack is sent again sooner than asked about."""
_THREADS = 8


class Stored(NamedTuple):
    """A pack in the bucket."""

    sha256: str
    size: int


class Repository:
    """It counts its traffic, so make one for each push or pull."""

    def __init__(self, url: str, endpoint_url: str | None, known: list[Remote]) -> None:
        self._bucket = Bucket(url, endpoint_url)
        self.url = self._bucket.url
        self.known = next((r for r in known if r.url == self.url), Remote(self.url, None))
        """What the store remembers of it."""
        if endpoint_url is not None:
            self.known = self.known._replace(endpoint_url=endpoint_url)
        elif self.known.endpoint_url is not None:
            self._bucket = Bucket(url, self.known.endpoint_url)
        self.endpoint_url = self._bucket.endpoint_url
        self._traffic: list[tuple[str, str, int]] = []

    @classmethod
    def for_store(cls, storage: Storage, url: str | None, endpoint_url: str | None) -> "Repository":
        """By default, the one that the store last used."""
        known = storage.revisions.remotes()
        if url is None and not known:
            raise InvalidInput(
                f"The store at {storage.root} has no backup yet. Name one, as s3://bucket/prefix."
            )
        return cls(known[0].url if url is None else url, endpoint_url, known)

    def newest(self) -> Manifest | None:
        seen = self.known.snapshot
        numbers = (seen and self._numbers(after=seen.number - 1)) or self._numbers()
        return self.manifest(numbers[-1]) if numbers else None

    def choose(self, number: int | None) -> Manifest:
        """The snapshot with this number, or the newest."""
        if number is None:
            if newest := self.newest():
                return newest
        elif validation.whole_number(number, "The snapshot", 1, 10**12 - 1) in (
            have := self._numbers()
        ):
            return self.manifest(number)
        elif have:
            raise NotFound(f"{self.url} has no snapshot {number}. Its newest is {have[-1]}.")
        raise NotFound(f"There is no backup at {self.url}. Check the URL, or push to it first.")

    def snapshots(self) -> list[Snapshot]:
        return side_by_side(lambda number: self.manifest(number).snapshot, self._numbers())

    def has_earlier(self, number: int | None) -> bool:
        """Whether there is a snapshot before this one, or before the newest."""
        have = self._numbers()
        return bool(have) and have[0] < (number or have[-1])

    def manifest(self, number: int) -> Manifest:
        key = _key(number)
        manifest = Manifest.decode(self._get(key, range(_MANIFEST_BYTES)), f"{self.url}/{key}")
        if manifest is None or manifest.number != number:
            raise self.damaged(key, "fails its checksum")
        return manifest

    def tensor_packs(self, manifest: Manifest, after: int) -> list[TensorPack]:
        """Those of a snapshot and its ancestors that reach past the seq `after`, oldest first."""
        packs, ancestors = manifest.tensors[::-1], self._before(manifest.number)
        while manifest.after_seq > after and manifest.number > 1:
            parent = next(ancestors)
            if parent.revision != manifest.parent:
                raise self.damaged(_key(parent.number), "belongs to another history")
            packs += parent.tensors[::-1]
            manifest = parent
        return [pack for pack in reversed(packs) if pack.last_seq > after]

    def publish(self, manifest: Manifest) -> bool:
        """The one commit point. False if another push has taken the number."""
        key, data = _key(manifest.number), manifest.encode()
        self._traffic.append(("written", key, len(data)))
        return self._bucket.create(key, data)

    def put_pack(self, data: bytes) -> Stored:
        """A large one that an unfinished push has left is not sent again."""
        pack = Stored(sha256(data), len(data))
        if pack.size >= _BYTES_WORTH_A_LOOK and pack in self.pack_sizes(pack.sha256).items():
            return pack
        if not self._bucket.create(key := f"{_PACKS}{pack.sha256}", data):
            # A damaged object has the name, and none is ever rewritten. Readers ignore a tail.
            return self.put_pack(data + b"\0")
        self._traffic.append(("written", key, pack.size))
        return pack

    def pack_sizes(self, beginning: str = "") -> dict[str, int]:
        listed = self._bucket.list(_PACKS + beginning)
        return {each.key.removeprefix(_PACKS): each.size for each in listed}

    def read_pack(self, name: str, part: range) -> bytes:
        """Unchecked."""
        return self._get(_PACKS + name, part)

    def remote(self, manifest: Manifest) -> Remote:
        """The note that the store keeps once it and the bucket both hold this snapshot."""
        held = manifest.snapshot, manifest.revision, manifest.last_seq, manifest.last_turn
        return Remote(self.url, self.known.endpoint_url, *held)

    def report(self, manifest: Manifest, *, changed: bool, counting: str) -> Transfer:
        moved = [(key, size) for way, key, size in self._traffic if way == counting and changed]
        return Transfer(
            url=self.url,
            snapshot=manifest.snapshot,
            changed=changed,
            objects=len(dict(moved)),
            bytes=sum(size for _, size in moved),
        )

    def damaged(self, key: str, problem: str) -> DamagedBackup:
        return DamagedBackup(
            f"The backup is damaged: {self.url}/{key} {problem}. Run `manifold push` on the store "
            "that it came from, and if that does not mend it, push that store to a new prefix."
        )

    def _before(self, number: int) -> Iterator[Manifest]:
        """Newest first, and more at a time the further it goes."""
        count = 1
        while numbers := range(number - 1, 0, -1)[:count]:
            yield from side_by_side(self.manifest, numbers)
            number, count = numbers[-1], min(2 * count, 4 * _THREADS)

    def _numbers(self, after: int = 0) -> list[int]:
        listed = self._bucket.list(_SNAPSHOTS, after=_key(after))
        return sorted(int(found[1]) for each in listed if (found := _SNAPSHOT.fullmatch(each.key)))

    def _get(self, key: str, part: range) -> bytes:
        try:
            data = self._bucket.get(key, part)
        except NotFound:
            raise self.damaged(key, "is missing") from None
        except Damaged:
            raise self.damaged(key, "is cut short") from None
        self._traffic.append(("read", key, len(data)))
        return data


def side_by_side(fetch: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """A long history is many small objects, and each request is mostly waiting."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(fetch, items))


def _key(number: int) -> str:
    return f"{_SNAPSHOTS}{number:012d}.json"


def remember(storage: Storage, remote: Remote) -> None:
    if storage.revisions.remotes()[:1] != [remote]:
        with storage.write():
            storage.revisions.note(remote)
