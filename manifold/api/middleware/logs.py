"""A server's log: a JSON object a line on standard error, so that users' text stays text."""

import contextlib
import json
import logging
import os
import threading
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

requests = logging.getLogger("manifold.requests")

_STDERR = 2
_BACKLOG = 10_000
_WRITE_EVERY_SECONDS = 0.1
_LAST_WRITE_SECONDS = 5


@contextlib.contextmanager
def to_stderr(secrets: Iterable[str | None], *, every_request: bool) -> Iterator[None]:
    """Log every library's warnings, and failed requests or all, with `secrets` blanked out."""
    handler = _Lines(secrets)
    logging.root.addHandler(handler)
    requests.setLevel(logging.INFO if every_request else logging.WARNING)
    try:
        yield
    finally:
        requests.setLevel(logging.NOTSET)
        logging.root.removeHandler(handler)
        handler.close()


class _Lines(logging.Handler):
    """Writes from a thread of its own: a pipe that nobody reads must not stop the server."""

    def __init__(self, secrets: Iterable[str | None]) -> None:
        super().__init__()
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._waiting: deque[dict[str, object]] = deque()
        self._dropped = 0
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="manifold-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._waiting) >= _BACKLOG:
            self._dropped += 1
            return
        entry: dict[str, object] = {"time": record.created, "level": record.levelname.lower()}
        entry |= getattr(record, "fields", None) or {"message": record.getMessage()}
        if record.exc_info:
            entry["traceback"] = "".join(traceback.format_exception(*record.exc_info))
        if self._dropped:
            entry["lines_dropped"], self._dropped = self._dropped, 0
        self._waiting.append(entry)

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            self._writer.join(_LAST_WRITE_SECONDS)
        super().close()

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_WRITE_EVERY_SECONDS)
            lines = [self._line(self._waiting.popleft()) for _ in range(len(self._waiting))]
            unwritten = "".join(lines).encode()
            with contextlib.suppress(OSError):  # A closed pipe or a full disk.
                while unwritten:
                    unwritten = unwritten[os.write(_STDERR, unwritten) :]

    def _line(self, entry: dict[str, object]) -> str:
        for name, value in entry.items():
            if isinstance(value, str):
                for secret in self._secrets:
                    entry[name] = value = value.replace(secret, "[key]")
            elif name == "time" and isinstance(value, float):
                entry[name] = datetime.fromtimestamp(value, UTC).isoformat(timespec="milliseconds")
        return json.dumps(entry) + "\n"
