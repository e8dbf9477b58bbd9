"""A copy of a backup that keeps up with it. Nothing in it is anyone's work."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from manifold.backup import background
from manifold.backup.archive import Archive
from manifold.backup.pull import pull
from manifold.backup.push import Progress
from manifold.schemas.errors import Conflict, Damaged, Incompatible, Unavailable
from manifold.storage import Storage, disposable, transfer_notes

_log = logging.getLogger("manifold")


@contextmanager
def replica(
    home: Path, url: str, endpoint_url: str | None, progress: Progress | None = None
) -> Iterator[Storage]:
    """The copy is kept under `home`, so that the next start fetches only what is new."""
    archive = Archive(url, endpoint_url, [])
    with disposable.folder(home, f"{archive.endpoint_url} {archive.url}") as folder:
        try:
            Storage(folder).close()
        except (Damaged, Incompatible):
            disposable.discard(folder)
        try:
            _catch_up(folder, url, endpoint_url, progress)
        except Conflict:  # The bucket holds another history by now.
            disposable.discard(folder)
            _catch_up(folder, url, endpoint_url, progress)
        with closing(Storage(folder)) as storage, background.following(storage, url, endpoint_url):
            yield storage


def _catch_up(folder: Path, url: str, endpoint_url: str | None, progress: Progress | None) -> None:
    with closing(Storage(folder)) as storage:
        try:
            pull(storage, url, None, endpoint_url, progress)
        except Unavailable as error:
            if storage.revisions.current() is None:
                raise
            transfer_notes.failed(folder, str(error))
            _log.warning("The replica starts with the snapshot that it has. %s", error)
