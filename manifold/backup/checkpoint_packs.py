"""Checkpoints' files in a backup. Each is cut into packs that hold nothing but its bytes."""

from collections.abc import Iterator

from manifold.backup.manifest import FilePack, Manifest
from manifold.backup.repository import Repository
from manifold.codecs.segments import Content
from manifold.errors import Damaged
from manifold.storage import Storage
from manifold.storage.checkpoint_files import CheckpointFiles, in_parts


class CheckpointUploader:
    """Sends the files that a snapshot needs and `earlier` lacks. Its methods are the stages."""

    def __init__(self, storage: Storage, repository: Repository, earlier: list[FilePack]) -> None:
        self._storage = storage
        self._repository = repository
        self._packs = list(earlier)
        self._needed: dict[str, int] = {}
        self._held: dict[str, Content] = {}

    def send_new(self) -> None:
        """Send what there is now, while writers go on."""
        for digest in self._unsent():
            if content := self._storage.checkpoint_files.view(digest):
                self._send(digest, content)

    def hold_rest(self) -> None:
        """Under the write lock, open the files still to send, which a removal then cannot take."""
        for digest in self._unsent():
            if (content := self._storage.checkpoint_files.view(digest)) is None:
                raise Damaged(
                    f"A checkpoint in {self._storage.root} is damaged, and damage is not backed "
                    "up. Run `manifold verify --repair`, remove what it cannot mend, and push "
                    "again."
                )
            self._held[digest] = content

    def finish(self) -> list[FilePack]:
        """Send the rest, and return all the snapshot's packs."""
        for digest, content in self._held.items():
            self._send(digest, content)
        return [pack for pack in self._packs if pack.hash in self._needed]

    def _unsent(self) -> list[str]:
        self._needed = self._storage.checkpoints.files()
        return sorted(self._needed.keys() - {pack.hash for pack in self._packs})

    def _send(self, digest: str, content: Content) -> None:
        for part in in_parts(content):
            stored = self._repository.put_pack(part)
            self._packs.append(FilePack(**stored._asdict(), hash=digest, length=len(part)))


def download(
    repository: Repository, manifest: Manifest, digest: str, into: CheckpointFiles
) -> bool:
    """Fetch one file of a snapshot. Returns whether it came whole; if not, nothing is written."""

    def parts() -> Iterator[bytes]:
        for pack in manifest.checkpoints:
            if pack.hash == digest:
                yield repository.read_whole_pack(pack.sha256, pack.size)[: pack.length]

    return into.write_checked(digest, parts())


def salvage(storage: Storage, digests: list[str]) -> Iterator[str]:
    """Restore what the store's backup has of these files, and yield each one's hash."""
    if digests and storage.revisions.remotes():
        repository = Repository.for_store(storage, None, None, tolerant=True)
        if newest := repository.newest_readable():
            files = storage.checkpoint_files
            yield from (each for each in digests if download(repository, newest, each, files))
