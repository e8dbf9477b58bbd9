"""Pushing and pulling beside a command that runs until it is stopped."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from manifold.backup.pull import pull
from manifold.backup.push import Progress, push
from manifold.backup.repository import Repository
from manifold.backup.status import status
from manifold.errors import Conflict, Damaged, Incompatible, ManifoldError, Unavailable
from manifold.schemas.backup import DamagedBackup
from manifold.storage import Storage, layout, snapshot_export, transfer_status
from manifold.validation import counted

_log = logging.getLogger("manifold")
_PUSH_SECONDS = 10.0
_PULL_SECONDS = 5.0
_REST_PER_WORK = 4
"""A push copies the whole catalog, so a large store pushes less often."""
_LONGEST_REST = 300.0


@contextmanager
def push_in_background(storage: Storage, url: str, endpoint_url: str | None) -> Iterator[None]:
    """Push whenever there is something new. Leaving pushes once more.

    It raises unless the bucket then has everything. Only the first push, the last, and one after a
    failure check what was pushed before.
    """
    url = Repository.for_store(
        storage, url, endpoint_url
    ).url  # A malformed one is refused at once.
    is_trusted = False

    def push_news() -> None:
        nonlocal is_trusted
        now = status(storage)
        if not (is_trusted and now.url == url and now.backed_up):
            checking, is_trusted = not is_trusted, False
            push(storage, url, endpoint_url, checking=checking)
            is_trusted = True

    with _repeating(storage, push_news, _PUSH_SECONDS, "The backup is behind", patience=None):
        yield
    _push_last(storage, url, endpoint_url)


def _push_last(storage: Storage, url: str, endpoint_url: str | None) -> None:
    # Counted first, because an exchange that is recorded during the push may miss it.
    waiting, refused = (
        snapshot_export.count_spooled(storage),
        snapshot_export.count_spooled(storage, "refused"),
    )
    try:
        push(storage, url, endpoint_url)
    except ManifoldError as error:
        transfer_status.failed(storage.root, str(error))
        now = status(storage)
        so = "has an unchecked backup" if now.backed_up and now.url == url else "is not backed up"
        told = f"The last push failed, so the store at {storage.root} {so}. {error}"
        raise type(error)(told, error.candidates) from error
    if waiting or refused:
        raise Unavailable(
            f"The store is pushed, but the backup lacks {counted(waiting + refused, 'exchange')} "
            f"in {storage.root / layout.SPOOL}: {waiting:,} not yet recorded, {refused:,} refused. "
            "Run `manifold gateway --push` until the deposits have come, or keep a copy of that "
            "folder and of the captures."
        )


@contextmanager
def pull_in_background(storage: Storage, url: str, endpoint_url: str | None) -> Iterator[None]:
    """Pull each new snapshot. One that is cut off by leaving is taken up by the next pull."""

    def catch_up() -> None:
        try:
            pull(storage, url, None, endpoint_url)
        except Conflict as error:
            raise Conflict(
                f"{url} now holds another history than the one being served. If that is meant, "
                "restart the replica, which then discards its cache and pulls afresh."
            ) from error
        except DamagedBackup:
            raise
        except Damaged as error:
            raise Damaged(
                f"The replica's cache is damaged. Stop the replica, delete {storage.root}, and "
                "start it again."
            ) from error

    behind = "The replica goes on with the snapshot that it has"
    with _repeating(storage, catch_up, _PULL_SECONDS, behind, patience=5):
        yield


@contextmanager
def _repeating(
    storage: Storage, work: Callable[[], None], seconds: float, failure: str, patience: float | None
) -> Iterator[None]:
    """`patience` is how long leaving waits for work in hand."""
    stopping = threading.Event()

    def repeat() -> None:
        told, rest = None, 0.0
        while not stopping.wait(rest):
            began = time.monotonic()
            try:
                work()
                told = None
            except Exception as error:  # Whatever it was, the next try may go better.
                is_expected = isinstance(error, ManifoldError)
                if told != str(error):
                    _log.warning("%s. %s", failure, error, exc_info=not is_expected)
                why = str(error) if is_expected else f"{type(error).__name__}; the log has more."
                transfer_status.failed(storage.root, why)
                told = str(error)
            rest = max(seconds, min(_REST_PER_WORK * (time.monotonic() - began), _LONGEST_REST))

    thread = threading.Thread(target=repeat, name="manifold-backup", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(patience)


# MERGED: A copy of a backup that keeps up with it. Nothing in it is anyone's work.


_replica_log = logging.getLogger("manifold")


@contextmanager
def open_replica(
    home: Path, url: str, endpoint_url: str | None, progress: Progress | None = None
) -> Iterator[Storage]:
    """The copy is kept under `home`, so that the next start fetches only what is new."""
    archive = Repository(url, endpoint_url, [])
    with layout.replica_folder(home, f"{archive.endpoint_url} {archive.url}") as folder:
        try:
            Storage(folder).close()
        except (Damaged, Incompatible):
            layout.delete_replica(folder)
        try:
            _catch_up(folder, url, endpoint_url, progress)
        except Conflict:  # The bucket holds another history by now.
            layout.delete_replica(folder)
            _catch_up(folder, url, endpoint_url, progress)
        with closing(Storage(folder)) as storage, pull_in_background(storage, url, endpoint_url):
            yield storage


def _catch_up(folder: Path, url: str, endpoint_url: str | None, progress: Progress | None) -> None:
    with closing(Storage(folder)) as storage:
        try:
            pull(storage, url, None, endpoint_url, progress)
        except Unavailable as error:
            if storage.revisions.current() is None:
                raise
            transfer_status.failed(folder, str(error))
            _replica_log.warning("The replica starts with the snapshot that it has. %s", error)
