"""The gateway's side of recording: spool each exchange, and keep a recorder running.

An exchange that the disk will not take is held in memory, and spooled in its turn once there is
room. While too much is held, requests are refused before the engine sees them. So no reply is ever
failed for its record's sake, and no exchange is dropped while the gateway lives.
"""

import heapq
import itertools
import logging
import math
import os
import subprocess
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.to_thread import run_sync

from manifold.api.gateway import spool_entries
from manifold.api.gateway.recorder import HURRY, WAKE
from manifold.api.gateway.request_context import RequestContext
from manifold.errors import ManifoldError, Unavailable
from manifold.schemas import names
from manifold.schemas.exchanges import SpoolEntry
from manifold.storage import spool
from manifold.validation import counted

_log = logging.getLogger("manifold")
_HELD_BYTES = 64 * 2**20
"""With this much held in memory, new requests are refused."""
_OVERDUE_SECONDS = 15
"""How long a later request waits for a spooled exchange's States."""
_WORDS_SECONDS = 60
"""And for its words, which take that long only if the recorder is starting on a busy machine."""
_WATCH_SECONDS = 1.0
_STOP_SECONDS = 30
_WRITERS = 16
_LEFT_OVER_READ = 64
"""How many of an earlier gateway's entries are read to find one that resumed a history."""


class _Origin(NamedTuple):
    """The scope of an entry's request, and when that began."""

    scope: str | None
    started: float


class Outbox:
    """Takes each exchange from the relay, and sees it to the spool."""

    def __init__(self, root: Path, captures: Path | None) -> None:
        self._spool = spool.Spool(root, captures)
        self._started = time.monotonic()
        self._has_captures = captures is not None
        self._recorder = RecorderProcess(root, captures)
        # Threads of its own, since the shared ones may all be waiting for these very writes.
        self._writers = anyio.CapacityLimiter(_WRITERS)
        self._lock = threading.Lock()
        self._held: OrderedDict[str, bytes] = OrderedDict()
        """The entries that could not be written, oldest first. Changed only under the lock."""
        self._held_bytes = 0
        self._failure = ""
        """Why the spool could last not be written."""
        self._unrecorded = 0
        """How many replies were such that no entry could be made of them."""
        self._running: dict[int, RequestContext] = {}
        self._claims: OrderedDict[tuple[str, str], str] = OrderedDict()
        """The entry of each name and client-chosen id that the catalog may not know yet."""
        # Entries are stored in order, so the newest stand for all.
        left_over = heapq.nlargest(_LEFT_OVER_READ, self._spool)
        self._scoped = deque(left_over[:1], _WRITERS)
        self._resumed = deque(itertools.islice(filter(self._is_resumed, left_over), 1), _WRITERS)
        self._opened = time.monotonic()
        self._origins: dict[str, _Origin] = {}
        """For each entry that this gateway has made, for as long as it is spooled."""
        self._first_seen: dict[str, float] = {}
        """When each State that had no exchange was first asked for, or 0 once none can come."""

    @property
    def held(self) -> int:
        """How many exchanges are only in memory."""
        return len(self._held)

    @contextmanager
    def admit(self, context: RequestContext) -> Iterator[None]:
        """Let a request run and be `put`. Raises Unavailable if there is no room to hold it."""
        if self._held_bytes >= _HELD_BYTES:
            raise Unavailable(
                f"The request was not sent to the engine, because it could not be recorded. "
                f"{self._failure} The gateway already holds {counted(self.held, 'exchange')} in "
                "memory. Make room on that disk, and it goes on by itself."
            )
        self._running[id(context)] = context
        try:
            yield
        finally:
            del self._running[id(context)]

    async def put(self, context: RequestContext) -> None:
        """Spool a request's exchanges and sync them, or else hold them and mark the `context`."""
        entry = await run_sync(self._spool_or_hold, context, limiter=self._writers)
        self._unrecorded += context.is_unrecorded
        if entry is None:
            return
        if entry in self._held:
            context.is_held = True
            context.warnings.append(
                f"This exchange is only in the gateway's memory so far. {self._failure}"
            )
        self._origins[entry] = _Origin(context.options.scope, context.started)
        if context.options.scope is not None:
            self._scoped.append(entry)
        if context.resumed:
            self._resumed.append(entry)
        name = (
            context.request_ids()
            and context.name
            and _name_key(context.name, context.options.scope)
        )
        for kind, key in (("name", name), ("id", context.client_id)):
            if key:
                self._claims[kind, key] = entry
                self._claims.move_to_end((kind, key))
        self._recorder.wake()

    def has_pending_id(self, client_id: str) -> bool:
        """Return whether a recent exchange with this client-chosen id lacks its States."""
        return self._is_pending(self._claims.get(("id", client_id)))

    def has_pending_name(self, name: str, scope: str | None) -> bool:
        """Return whether a recent exchange's State is still to come, and to have this name."""
        return self._is_pending(self._claims.get(("name", _name_key(name, scope))))

    def wait_for_earlier(self, until: Callable[[], bool] = lambda: False) -> None:
        """Block until every exchange so far has its States or is overdue, or `until()` is true.

        This lets a request see the States of the replies before it.
        """
        if until():
            return
        # In the order in which an entry moves, so that it is seen in one place at least.
        entries = itertools.chain(self._held.copy(), self._spool, self._spool.waiting)
        for entry in [entry for entry in entries if not _is_overdue(entry)]:
            while self._is_pending(entry) and not _is_overdue(entry):
                if until():
                    return
                if entry in self._spool:
                    self._recorder.hurry()
                time.sleep(0.02)

    def wait_for_words(self, scope: str | None) -> bool:
        """Block until a scope's exchanges so far can be recalled. False if that takes too long."""
        marked = self._spool.marked()
        return self._wait((e for e in self._entries_of(scope) if e not in marked), for_rows=False)

    def wait_for_rows(self, scope: str | None, until: float) -> bool:
        """Block until a scope's requests that began by then have the States that came with them.

        Returns whether any lacked them before, and none does now.
        """
        entries = self._entries_of(scope, until)
        return bool(entries) and self._wait(entries, for_rows=True)

    def wait_for_scoped(self) -> bool:
        """Block until the exchanges that have a scope are stored. False if that takes too long."""
        return self._wait(self._scoped.copy(), for_rows=True)

    def wait_for_resumed(self) -> bool:
        """Like `wait_for_words`, for the exchanges that resumed a history."""
        return self._wait(self._resumed.copy(), for_rows=False)

    def wait_for_owner(self, state_id: str) -> bool:
        """Block until no scoped exchange can turn out to be a stored State's. False on a timeout.

        Anyone may ingest a deposit while its request still runs, or waits in the spool.
        """
        if not (seen := self._first_seen.setdefault(state_id, time.time())):
            return True
        deadline = time.monotonic() + _OVERDUE_SECONDS
        while any(c.options.scope and c.started <= seen for c in self._running.copy().values()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        if is_stored := self.wait_for_scoped():
            self._first_seen[state_id] = 0
        return is_stored

    async def watch(self) -> None:
        """Keep trying to spool what is held, and replacing a recorder that died with work left."""
        self._recorder.wake()  # An earlier gateway may have left exchanges in the spool.
        while True:
            await anyio.sleep(_WATCH_SECONDS)
            written = await run_sync(self._spool_held, limiter=self._writers)
            if written or self._needs_new_recorder():
                self._recorder.wake()
            self._drop_old_claims()
            self._drop_old_origins()

    async def close(self) -> None:
        """Let the recorder finish. What it cannot store in time is left for the next gateway."""
        with anyio.move_on_after(_STOP_SECONDS):
            while self._running:  # The server cancels its last requests, and does not await them.
                await anyio.sleep(0.02)
        self._spool_held()
        if not self._recorder.stop():
            return
        # The recorder's work may have made room.
        if self._spool_held() or self._needs_new_recorder():
            self._recorder.wake()
            self._recorder.stop()

    def require_nothing_lost(self) -> None:
        """Try once more to spool what is held. Raises Unavailable if any exchange is not kept."""
        self._spool_held()
        causes = [self._failure] if self._held else []
        if self._unrecorded:
            causes.append(f"The store could not take {self._unrecorded:,}, as the log explains.")
        if causes:
            lost = counted(self.held + self._unrecorded, "exchange")
            if self._has_captures:
                causes.append(
                    "`manifold ingest` on the capture folder still stores the States, without "
                    "their words or lineage."
                )
            raise Unavailable(f"The gateway lost {lost}. {' '.join(causes)}")

    def _entries_of(self, scope: str | None, until: float = math.inf) -> list[str]:
        """List the unstored entries that may be a scope's, as any of another gateway may be."""
        entries, unknown = sorted({*self._held.copy(), *self._spool}), _Origin(scope, 0)
        origins = {entry: self._origins.get(entry, unknown) for entry in entries}
        return [e for e, own in origins.items() if own.scope == scope and own.started <= until]

    def _wait(self, entries: Iterable[str], *, for_rows: bool) -> bool:
        began = time.monotonic()
        for entry in entries:
            while self._is_unstored(entry) and (for_rows or not self._spool.is_marked(entry)):
                now = time.monotonic()
                waited = min(spool.age(entry), now - self._started)
                if entry in self._held or waited >= _WORDS_SECONDS:
                    return False
                if for_rows:
                    self._recorder.hurry()
                time.sleep(min(0.0005 + (now - began) / 20, 0.02))
        return True

    def _spool_or_hold(self, context: RequestContext) -> str | None:
        """Return the name of the request's entry, or None if there is nothing to keep."""
        try:
            recording = spool_entries.build(context)
            data = recording.model_dump_json().encode()
        except Exception as error:  # No fault in the record may cost the client its reply.
            context.give_up(error)
            return None
        if not (recording.exchanges or recording.mounts):
            return None
        entry = spool.new_entry()
        # It may continue an exchange that is held, so it must not overtake any.
        if self._held or not self._try_write(entry, data):
            with self._lock:
                if not self._held:
                    _log.error("Exchanges are held in memory for now. %s", self._failure)
                self._held[entry] = data
                self._held_bytes += len(data)
            self._spool_held()
        return entry

    def _spool_held(self) -> int:
        """Write the held entries in order, as far as there is room, and count them."""
        written = 0
        with self._lock:
            while self._held and self._try_write(*next(iter(self._held.items()))):
                self._held_bytes -= len(self._held.popitem(last=False)[1])
                written += 1
            if written and not self._held:
                _log.warning("The spool can be written again, and no exchange is held any more.")
        return written

    def _try_write(self, entry: str, data: bytes) -> bool:
        try:
            self._spool.put(data, entry)
        except OSError as error:
            cause = error.strerror or error
            self._failure = f"The spool {self._spool.folder} cannot be written ({cause})."
            return False
        return True

    def _is_resumed(self, entry: str) -> bool:
        with suppress(OSError, ValueError, ManifoldError):  # The recorder deals with a bad entry.
            spooled = SpoolEntry.model_validate_json(self._spool.read(entry))
            return any(exchange.resumes for exchange in spooled.exchanges)
        return False

    def _needs_new_recorder(self) -> bool:
        return self._recorder.has_died() and not self._spool.is_empty()

    def _is_pending(self, entry: str | None) -> bool:
        return entry is not None and (self._is_unstored(entry) or entry in self._spool.waiting)

    def _is_unstored(self, entry: str) -> bool:
        return entry in self._held or entry in self._spool

    def _drop_old_origins(self) -> None:
        for entry in [*itertools.takewhile(lambda e: not self._is_unstored(e), self._origins)]:
            del self._origins[entry]

    def _drop_old_claims(self) -> None:
        while entry := next(iter(self._claims.values()), None):
            if not _is_overdue(entry) or self._is_unstored(entry):
                return
            self._claims.popitem(last=False)


class RecorderProcess:
    """The gateway's handle on its recorder."""

    def __init__(self, root: Path, captures: Path | None) -> None:
        self._command = [sys.executable, "-P", "-m", "manifold.api.gateway.recorder"]
        self._command += [str(folder) for folder in (root, captures) if folder]
        self.process: subprocess.Popen[bytes] | None = None

    def wake(self) -> None:
        """Tell the recorder that there is work, starting it if it is not running."""
        try:
            if self.process is None or self.process.poll() is not None:
                self.process = self._spawn()
        except OSError as error:
            _log.error("The recorder could not be started; the exchanges are kept. %s", error)
            return
        assert self.process.stdin is not None
        os.set_blocking(self.process.stdin.fileno(), False)
        self._tell(WAKE)

    def hurry(self) -> None:
        """Tell it that a request waits for the States that it has put off. Any thread may."""
        self._tell(HURRY)

    def has_died(self) -> bool:
        """Return whether it failed or was killed, or could never be started."""
        return self.process is None or bool(self.process.poll())

    def stop(self) -> bool:
        """Close its input, and return whether it ended in time. If not, kill it."""
        if self.process is not None and self.process.stdin is not None:
            self.process.stdin.close()
            try:
                self.process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()
                return False
        return True

    def _tell(self, message: bytes) -> None:
        if (process := self.process) and process.stdin:
            with suppress(BrokenPipeError, ValueError):  # It has died, or is being stopped.
                process.stdin.write(message)

    def _spawn(self) -> "subprocess.Popen[bytes]":
        if self.process and self.process.stdin:
            self.process.stdin.close()
        # In a group of its own, so that a terminal's Ctrl-C reaches only the gateway.
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, bufsize=0, process_group=0)


def _name_key(name: str, scope: str | None) -> str:
    return f"{names.name_key(name)}/{scope or ''}"  # No name holds a slash.


def _is_overdue(entry: str) -> bool:
    return spool.age(entry) >= _OVERDUE_SECONDS
