"""A server's log, as JSON Lines on standard error, so that no user's text can forge a line."""

import contextlib
import json
import logging
import os
import threading
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

request_log = logging.getLogger("manifold.requests")

_STDERR = 2
_MAX_QUEUED = 10_000
_FLUSH_SECONDS = 0.1
_CLOSE_TIMEOUT_SECONDS = 5


@contextlib.contextmanager
def to_stderr(secrets: Iterable[str | None], *, every_request: bool) -> Iterator[None]:
    """Log requests, and every library's warnings, while the block runs.

    Args:
        secrets: Strings that are replaced by `[key]` wherever they occur.
        every_request: If false, log only the requests that the server failed.
    """
    handler = _JsonLinesHandler(secrets)
    logging.root.addHandler(handler)
    request_log.setLevel(logging.INFO if every_request else logging.WARNING)
    try:
        yield
    finally:
        request_log.setLevel(logging.NOTSET)
        logging.root.removeHandler(handler)
        handler.close()


class _JsonLinesHandler(logging.Handler):
    """Writes from a thread of its own, so that a pipe that nobody reads cannot stop the server."""

    def __init__(self, secrets: Iterable[str | None]) -> None:
        super().__init__()
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._queue: deque[dict[str, object]] = deque()
        self._dropped = 0
        self._closing = threading.Event()
        self._writer = threading.Thread(
            target=self._write_until_closed, name="manifold-log", daemon=True
        )
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._queue) >= _MAX_QUEUED:
            self._dropped += 1
            return
        entry: dict[str, object] = {"time": record.created, "level": record.levelname.lower()}
        entry |= getattr(record, "fields", None) or {"message": record.getMessage()}
        if record.exc_info:
            entry["traceback"] = "".join(traceback.format_exception(*record.exc_info))
        if self._dropped:
            entry["lines_dropped"], self._dropped = self._dropped, 0
        self._queue.append(entry)

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            self._writer.join(_CLOSE_TIMEOUT_SECONDS)
        super().close()

    def _write_until_closed(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_FLUSH_SECONDS)
            lines = [self._format_entry(self._queue.popleft()) for _ in range(len(self._queue))]
            unwritten = "".join(lines).encode()
            with contextlib.suppress(OSError):  # A closed pipe or a full disk.
                while unwritten:
                    unwritten = unwritten[os.write(_STDERR, unwritten) :]

    def _format_entry(self, entry: dict[str, object]) -> str:
        for name, value in entry.items():
            if isinstance(value, str):
                for secret in self._secrets:
                    entry[name] = value = value.replace(secret, "[key]")
            elif name == "time" and isinstance(value, float):
                entry[name] = datetime.fromtimestamp(value, UTC).isoformat(timespec="milliseconds")
        return json.dumps(entry) + "\n"
