"""Continuous backup: push in the background, and keep a read-only replica up to date."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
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
_AUDIT_SECONDS = 3600.0


@contextmanager
def push_in_background(storage: Storage, url: str, endpoint_url: str | None) -> Iterator[None]:
    """Push whenever there is something new, and once more on leaving the block.

    Leaving raises unless the bucket then has everything. What was pushed before is audited at the
    start, at the end, every hour, after a failure, and once damage has been found.
    """
    url = Repository.for_store(storage, url, endpoint_url).url  # A bad URL is refused at once.
    next_audit = -math.inf

    def push_if_changed() -> None:
        nonlocal next_audit
        now, skip_audit = status(storage), time.monotonic() < next_audit
        if not (skip_audit and now.url == url and now.backed_up):
            planned, next_audit = next_audit, -math.inf  # In case the push fails.
            push(storage, url, endpoint_url, skip_audit=skip_audit)
            next_audit = planned if skip_audit else time.monotonic() + _AUDIT_SECONDS

    with _repeat(storage, push_if_changed, _PUSH_SECONDS, "The backup is behind", timeout=None):
        yield
    _final_push(storage, url, endpoint_url)


@contextmanager
def open_replica(
    home: Path, url: str, endpoint_url: str | None, progress: Progress | None = None
) -> Iterator[Storage]:
    """Open a copy of a backup that keeps up with it.

    The copy is kept under `home`, so that the next start fetches only what is new. It holds
    nobody's work, so one that is damaged, or that a newer Manifold wrote, is deleted. An older one
    is migrated like any store.
    """
    repository = Repository(url, endpoint_url, [])
    url = repository.url
    with layout.replica_folder(home, f"{repository.endpoint_url} {repository.url}") as folder:
        try:
            with closing(Storage(folder)) as kept:
                kept.db.require_sound()
        except (Damaged, Incompatible):
            layout.delete_replica(folder)
        try:
            _pull_at_start(folder, url, endpoint_url, progress)
        except Conflict:  # The bucket holds another history by now.
            layout.delete_replica(folder)
            _pull_at_start(folder, url, endpoint_url, progress)
        with closing(Storage(folder)) as storage, pull_in_background(storage, url, endpoint_url):
            yield storage


@contextmanager
def pull_in_background(storage: Storage, url: str, endpoint_url: str | None) -> Iterator[None]:
    """Pull each new snapshot into a replica. If leaving cuts a pull off, the next resumes it."""

    def pull_newest() -> None:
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

    with follow(storage, pull_newest):
        yield


def follow(storage: Storage, pull_newest: Callable[[], object]) -> AbstractContextManager[None]:
    """Call `pull_newest` every few seconds until the block ends. Failures go in the status."""
    warning = "The replica goes on with the snapshot that it has"
    return _repeat(storage, pull_newest, _PULL_SECONDS, warning, timeout=5)


def _final_push(storage: Storage, url: str, endpoint_url: str | None) -> None:
    # Counted first, because an exchange that is recorded during the push may miss it.
    waiting = snapshot_export.count_spooled(storage)
    refused = snapshot_export.count_spooled(storage, "refused")
    try:
        push(storage, url, endpoint_url)
    except ManifoldError as error:
        transfer_status.record_failure(storage.root, str(error))
        now = status(storage)
        so = "has an unchecked backup" if now.backed_up and now.url == url else "is not backed up"
        message = f"The last push failed, so the store at {storage.root} {so}. {error}"
        raise type(error)(message, error.candidates) from error
    if waiting or refused:
        raise Unavailable(
            f"The store is pushed, but the backup lacks {counted(waiting + refused, 'exchange')} "
            f"in {storage.root / layout.SPOOL}: {waiting:,} not yet recorded, {refused:,} refused. "
            "Run `manifold gateway --push` until the deposits have come, or keep a copy of that "
            "folder and of the captures."
        )


def _pull_at_start(
    folder: Path, url: str, endpoint_url: str | None, progress: Progress | None
) -> None:
    """Catch up. An outage, or a damaged or newer snapshot, stops only a replica with nothing."""
    with closing(Storage(folder)) as storage:
        try:
            pull(storage, url, None, endpoint_url, progress)
        except (Unavailable, Incompatible, DamagedBackup) as error:
            if storage.revisions.current() is None:
                raise
            transfer_status.record_failure(folder, str(error))
            _log.warning("The replica starts with the snapshot that it has. %s", error)


@contextmanager
def _repeat(
    storage: Storage,
    work: Callable[[], object],
    seconds: float,
    warning: str,
    timeout: float | None,
) -> Iterator[None]:
    """Run `work` on a thread, with rests of at least `seconds`, until the block ends.

    A failure is logged once, after `warning`. Leaving waits `timeout` seconds for work in hand.
    """
    stopping = threading.Event()

    def loop() -> None:
        last_logged, rest = None, 0.0
        while not stopping.wait(rest):
            began = time.monotonic()
            try:
                work()
                last_logged = None
            except Exception as error:  # Whatever it was, the next try may go better.
                is_expected = isinstance(error, ManifoldError)
                if last_logged != str(error):
                    _log.warning("%s. %s", warning, error, exc_info=not is_expected)
                why = str(error) if is_expected else f"{type(error).__name__}; the log has more."
                transfer_status.record_failure(storage.root, why)
                last_logged = str(error)
            rest = max(seconds, min(_REST_PER_WORK * (time.monotonic() - began), _LONGEST_REST))

    thread = threading.Thread(target=loop, name="manifold-backup", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(timeout)
