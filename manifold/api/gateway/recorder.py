"""Working off the gateway's spool: each exchange is stored at once, and its deposits as they come.

This runs as a process of its own, `python -m manifold.api.gateway.recorder STORE CAPTURES`, so that
extraction and commits never hold the interpreter that relays replies. A byte on its standard input
wakes it, and the end of that input lets it finish.
"""

import logging
import os
import select
import signal
import sys
import time
from pathlib import Path

from pydantic import ValidationError

from manifold.api.gateway import pinning
from manifold.engines.vllm import deposits
from manifold.errors import Damaged, ManifoldError, Unavailable
from manifold.ingest.sources import SourceFile
from manifold.propositions import indexing
from manifold.runs import recording
from manifold.schemas.exchanges import AWAITED, Recording, SpoolEntry
from manifold.storage import Storage
from manifold.storage.spool import Spool

_log = logging.getLogger("manifold")
_DEPOSIT_PATIENCE = 24 * 3600
_FINAL_PATIENCE = 3


class Recorder:
    def __init__(self, storage: Storage, captures: Path) -> None:
        self._storage = storage
        self._captures = captures
        self._spool = Spool(storage.root, str(captures))
        self._awaited: dict[str, SpoolEntry] = {}
        """Entries whose turns are stored, and whose deposits are not."""

    def step(self) -> float | None:
        """Do what can be done now. Returns the age of the newest entry that still waits."""
        with self._spool.worker_lock():
            entries = self._spool.entries()
            due = {entry: self._awaited.get(entry) or self._read(entry) for entry in entries}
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
                        self._take(entry, each, found)
                except (Unavailable, Damaged, OSError):
                    raise
                except Exception as error:  # One entry must not hold up all that follow it.
                    self._refuse(entry, error)
            waiting = self._spool.entries()
        self._awaited = {entry: self._awaited[entry] for entry in waiting if entry in self._awaited}
        if entries:
            indexing.try_index_pending(self._storage)
        return self._spool.age(waiting[-1]) if waiting else None

    def _take(
        self, entry: str, what: SpoolEntry, found: dict[str, list[deposits.DepositFile]]
    ) -> None:
        current: Recording = what
        if what.earlier_deposits is None:
            arrived = [found.get(exchange.request_id, []) for exchange in what.exchanges]
        else:
            current, arrived = self._pinned(what, what.earlier_deposits)
        is_final = all(arrived) or self._spool.age(entry) > _DEPOSIT_PATIENCE
        if is_final or entry not in self._awaited:
            files = [SourceFile(d.name, "deposit", d.data) for each in arrived for d in each]
            for warning in recording.record(self._storage, current, files).warnings:
                _log.warning("%s", warning)
            self._awaited[entry] = what
        if is_final:
            self._spool.remove(entry)

    def _pinned(
        self, what: Recording, earlier: list[str]
    ) -> tuple[Recording, list[list[deposits.DepositFile]]]:
        """Under its deposits' full ids, once each of its requests has just one that is new."""
        sent = {request: request.removesuffix(AWAITED) for request in pinning.requests(what)}
        found = deposits.find(self._captures, sent.values(), earlier)
        arrived = [found.get(request, []) for request in sent.values()]
        if all(len({deposit.request_id for deposit in each}) == 1 for each in arrived):
            full_ids = {old: found[request][0].request_id for old, request in sent.items()}
            what = pinning.pin(self._storage, what, full_ids)
        return what, arrived

    def _read(self, entry: str) -> SpoolEntry | None:
        try:
            return SpoolEntry.model_validate_json(self._spool.read(entry))
        except (ValidationError, ManifoldError) as error:
            self._refuse(entry, error)
            return None

    def _refuse(self, entry: str, error: Exception) -> None:
        kept = self._spool.set_aside(entry)
        _log.error("An exchange was not recorded in full, and is kept as %s. %s", kept, error)


def main(root: Path, captures: Path) -> None:
    # These are for the gateway, which closes our input once its last replies are spooled.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    os.nice(10)
    logging.basicConfig(format="%(message)s")
    recorder, deadline, complaint = Recorder(Storage(root, create=False), captures), None, ""
    while True:
        try:
            age, complaint = recorder.step(), ""
        except (ManifoldError, OSError) as error:
            if str(error) != complaint:
                _log.error("Recording is put off; the exchanges are kept. %s", error)
            age, complaint = _FINAL_PATIENCE * 10, str(error)
        if deadline and (age is None or age > _FINAL_PATIENCE or time.monotonic() > deadline):
            return
        pause = 5 if age is None else min(5, 0.02 + age / 20)
        if deadline:
            time.sleep(pause)
        elif select.select([0], [], [], pause)[0] and not os.read(0, 2**16):
            deadline = time.monotonic() + _FINAL_PATIENCE


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
