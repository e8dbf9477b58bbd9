"""Record the gateway's exchanges: `Outbox` spools them, and `Recorder` stores them.

The recorder is a process of its own, `python -m manifold.api.gateway.recorder STORE CAPTURES`, so
that extraction and commits never hold the interpreter that relays replies. A byte on its standard
input wakes it, and the end of that input lets it finish.
"""

import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio
from pydantic import ValidationError

from manifold.engines.vllm import deposits
from manifold.errors import Damaged, ManifoldError, Unavailable
from manifold.ingest.sources import SourceFile
from manifold.lineage import edge_sync
from manifold.propositions import stored
from manifold.runs import recording
from manifold.schemas import names
from manifold.schemas.exchanges import AWAITED, Recording, SpoolEntry
from manifold.storage import Storage
from manifold.storage.spool import Spool

_log = logging.getLogger("manifold")
_OVERDUE_SECONDS = 15
"""How long a later request waits for a spooled exchange, and leaves its name to it."""
_WATCH_SECONDS = 1.0
_DEPOSIT_SECONDS = 24 * 3600
"""How long the recorder waits for an exchange's deposits."""
_SHUTDOWN_SECONDS = 3
"""How long it still waits for them once the gateway is stopping."""


class Outbox:
    """The gateway's side: it writes the spool and keeps a recorder running.

    No failure here fails a reply.
    """

    def __init__(self, root: Path, captures: Path) -> None:
        self._spool = Spool(root, str(captures))
        self._command = [sys.executable, "-P", "-m", "manifold.api.gateway.recorder"]
        self._command += [str(root), str(captures)]
        self._recorder: subprocess.Popen[bytes] | None = None
        self._entry_by_name: dict[str, str] = {}
        """The entry that last carried each name."""
        self._entry_by_id: dict[str, str] = {}
        """The waiting entry of each completion id that a client chose."""

    def put(self, build: Callable[[], Recording], client_id: str | None = None) -> None:
        """Spool the recording that `build` returns, and wake the recorder. Errors are logged."""
        try:
            recording = build()
            if not (recording.exchanges or recording.mounts):
                return
            entry = self._spool.put(recording.model_dump_json().encode())
        except Exception:
            _log.exception("An exchange could not be recorded. Its deposit can still be ingested.")
            return
        self._entry_by_name |= {
            names.name_key(e.name): entry for e in recording.exchanges if e.name
        }
        if client_id:
            waiting = set(self._spool.entries())
            self._entry_by_id = {
                key: each for key, each in self._entry_by_id.items() if each in waiting
            }
            self._entry_by_id[client_id] = entry
        self.wake()

    def has_pending_id(self, client_id: str) -> bool:
        """Return whether an exchange with this client-chosen id is still in the spool."""
        entry = self._entry_by_id.get(client_id)
        return entry is not None and entry in self._spool.entries()

    def has_pending_name(self, name: str) -> bool:
        """Return whether a State that is on its way to the store is to have this name."""
        entry = self._entry_by_name.get(names.name_key(name))
        return entry in self._spool.entries() and self._spool.age(str(entry)) < _OVERDUE_SECONDS

    def wake(self) -> None:
        """Tell the recorder that there is work, starting it if it is not running."""
        try:
            if self._recorder is None or self._recorder.poll() is not None:
                self._recorder = self._spawn()
        except OSError as error:
            _log.error("The recorder could not be started; the exchanges are kept. %s", error)
            return
        assert self._recorder.stdin is not None
        os.set_blocking(self._recorder.stdin.fileno(), False)
        with suppress(BrokenPipeError):
            self._recorder.stdin.write(b".")

    async def watch(self) -> None:
        """Keep replacing a recorder that has died with work left."""
        while True:
            await anyio.sleep(_WATCH_SECONDS)
            if self._needs_restart():
                self.wake()

    def wait_for_earlier(self, until: Callable[[], bool] = lambda: False) -> None:
        """Block until all that is spooled so far is stored or overdue, or `until()` is true.

        This lets a request see the States of the replies before it.
        """
        earlier = set(self._spool.entries())
        while not until() and any(
            self._spool.age(entry) < _OVERDUE_SECONDS
            for entry in earlier & set(self._spool.entries())
        ):
            time.sleep(0.02)

    def close(self) -> None:
        """Let the recorder finish. What it cannot store in time is left for the next gateway."""
        if self._wait_for_exit() and self._needs_restart():
            self.wake()
            self._wait_for_exit()

    def _spawn(self) -> "subprocess.Popen[bytes]":
        if self._recorder and self._recorder.stdin:
            self._recorder.stdin.close()
        # In a group of its own, so that a terminal's Ctrl-C reaches only the gateway.
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, bufsize=0, process_group=0)

    def _needs_restart(self) -> bool:
        has_died = self._recorder is None or bool(self._recorder.poll())
        return has_died and bool(self._spool.entries())

    def _wait_for_exit(self) -> bool:
        """Close the recorder's input, and return whether it ended in time. If not, kill it."""
        if self._recorder is not None:
            try:
                self._recorder.communicate(timeout=2 * _OVERDUE_SECONDS)
            except subprocess.TimeoutExpired:
                self._recorder.kill()
                self._recorder.wait()
                return False
        return True


class Recorder:
    """The worker's side: it stores each spooled exchange at once, and its deposits as they come."""

    def __init__(self, storage: Storage, captures: Path) -> None:
        self._storage = storage
        self._captures = captures
        self._spool = Spool(storage.root, str(captures))
        self._awaiting_deposits: dict[str, SpoolEntry] = {}
        """Entries whose turns are stored, and whose deposits are not."""

    def step(self) -> float | None:
        """Store what can be stored, and return the age of the newest entry that still waits."""
        with self._spool.worker_lock():
            entries = self._spool.entries()
            due = {
                entry: self._awaiting_deposits.get(entry) or self._read(entry) for entry in entries
            }
            requests = [
                exchange.request_id
                for each in due.values()
                if each and each.earlier_deposits is None
                for exchange in each.exchanges
            ]
            found = deposits.find(self._captures, requests) if requests else {}
            for entry, each in due.items():
                try:
                    if each is not None:
                        self._record(entry, each, found)
                except (Unavailable, Damaged, OSError):
                    raise
                except Exception as error:  # One entry must not hold up all that follow it.
                    self._set_aside(entry, error)
            waiting = self._spool.entries()
        self._awaiting_deposits = {
            entry: self._awaiting_deposits[entry]
            for entry in waiting
            if entry in self._awaiting_deposits
        }
        if entries:
            stored.try_index_pending(self._storage)
        return self._spool.age(waiting[-1]) if waiting else None

    def _record(
        self, entry: str, spooled: SpoolEntry, found: dict[str, list[deposits.DepositFile]]
    ) -> None:
        current: Recording = spooled
        if spooled.earlier_deposits is None:
            arrived = [found.get(exchange.request_id, []) for exchange in spooled.exchanges]
        else:
            current, arrived = self._resolve_ids(spooled, spooled.earlier_deposits)
        is_final = all(arrived) or self._spool.age(entry) > _DEPOSIT_SECONDS
        if is_final or entry not in self._awaiting_deposits:
            files = [SourceFile(d.name, "deposit", d.data) for each in arrived for d in each]
            for warning in recording.record(self._storage, current, files).warnings:
                _log.warning("%s", warning)
            self._awaiting_deposits[entry] = spooled
        if is_final:
            self._spool.remove(entry)

    def _resolve_ids(
        self, spooled: Recording, earlier: list[str]
    ) -> tuple[Recording, list[list[deposits.DepositFile]]]:
        """Find the new deposits of client-chosen ids, and return the recording with them.

        Once each request has exactly one, the recording takes their full ids.
        """
        sent = {request: request.removesuffix(AWAITED) for request in spooled.all_request_ids()}
        found = deposits.find(self._captures, sent.values(), earlier)
        arrived = [found.get(request, []) for request in sent.values()]
        if all(len({deposit.request_id for deposit in each}) == 1 for each in arrived):
            full_ids = {old: found[request][0].request_id for old, request in sent.items()}
            self._rename_stored(full_ids)
            spooled = spooled.with_request_ids(full_ids)
        return spooled, arrived

    def _rename_stored(self, full_ids: dict[str, str]) -> None:
        with self._storage.write():
            for old, new in full_ids.items():
                self._storage.exchanges.rename_request(old, new)
                self._storage.receipts.rename_request(old, new)
            # Someone may have ingested the deposits first.
            edge_sync.relink_mounts(self._storage, list(full_ids.values()))
            edge_sync.relink_around(self._storage, list(full_ids.values()))

    def _read(self, entry: str) -> SpoolEntry | None:
        try:
            return SpoolEntry.model_validate_json(self._spool.read(entry))
        except (ValidationError, ManifoldError) as error:
            self._set_aside(entry, error)
            return None

    def _set_aside(self, entry: str, error: Exception) -> None:
        kept = self._spool.set_aside(entry)
        _log.error("An exchange was not recorded in full, and is kept as %s. %s", kept, error)


def main(root: Path, captures: Path) -> None:
    """Run the recorder until its standard input ends and the newest entries are stored."""
    # These signals are meant for the gateway, which closes our input once it has spooled all.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    os.nice(10)
    logging.basicConfig(format="%(message)s")
    recorder, deadline, last_error = Recorder(Storage(root, create=False), captures), None, ""
    while True:
        try:
            age, last_error = recorder.step(), ""
        except (ManifoldError, OSError) as error:
            if str(error) != last_error:
                _log.error("Recording is put off; the exchanges are kept. %s", error)
            age, last_error = _SHUTDOWN_SECONDS * 10, str(error)
        if deadline and (age is None or age > _SHUTDOWN_SECONDS or time.monotonic() > deadline):
            return
        pause = 5 if age is None else min(5, 0.02 + age / 20)
        if deadline:
            time.sleep(pause)
        elif select.select([0], [], [], pause)[0] and not os.read(0, 2**16):
            deadline = time.monotonic() + _SHUTDOWN_SECONDS


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
