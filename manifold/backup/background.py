"""Pushing and pulling beside a command that runs until it is stopped."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from manifold.backup.archive import Archive
from manifold.backup.pull import pull
from manifold.backup.push import push
from manifold.backup.status import status
from manifold.schemas.errors import ManifoldError
from manifold.storage import Storage

_log = logging.getLogger("manifold")
_PUSH_SECONDS = 10.0
_PULL_SECONDS = 5.0
_REST_PER_WORK = 4
"""A push copies the whole catalog, so a large store pushes less often."""
_LONGEST_REST = 300.0


@contextmanager
def pushing(storage: Storage, url: str, endpoint_url: str | None) -> Iterator[None]:
    """Push whenever there is something new. Leaving pushes once more, and raises if that fails."""
    url = Archive.of(storage, url, endpoint_url).url  # A malformed one is refused at once.
    has_asked = False

    def push_news() -> None:
        nonlocal has_asked
        now = status(storage)
        if not (has_asked and now.url == url and now.backed_up):
            push(storage, url, endpoint_url)
            has_asked = True

    with _repeating(push_news, _PUSH_SECONDS, "The backup is behind", patience=None):
        yield
    try:
        push_news()
    except ManifoldError as error:
        told = f"The last push failed, so the store at {storage.root} is not backed up. {error}"
        raise type(error)(told, error.candidates) from error


@contextmanager
def following(storage: Storage, url: str, endpoint_url: str | None) -> Iterator[None]:
    """Pull each new snapshot. One that is cut off by leaving is taken up by the next pull."""
    behind = "The replica goes on with the snapshot that it has"
    with _repeating(lambda: pull(storage, url, None, endpoint_url), _PULL_SECONDS, behind, 5):
        yield


@contextmanager
def _repeating(
    work: Callable[[], object], seconds: float, failure: str, patience: float | None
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
                if told != str(error):
                    _log.warning(
                        "%s. %s", failure, error, exc_info=not isinstance(error, ManifoldError)
                    )
                told = str(error)
            rest = max(seconds, min(_REST_PER_WORK * (time.monotonic() - began), _LONGEST_REST))

    thread = threading.Thread(target=repeat, name="manifold-backup", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(patience)
