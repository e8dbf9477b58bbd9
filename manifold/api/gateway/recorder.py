"""The recorder, which takes the gateway's exchanges from the spool into the store.

It is a process of its own, `python -m manifold.api.gateway.recorder STORE CAPTURES`, so that
extraction and commits never hold the interpreter that relays replies. A byte on its standard input
wakes it, and the end of that input lets it finish.

An exchange's turns and receipts are stored at once. If a deposit is missing then, a note without
its words takes the entry's place. All that waits is on disk, and a pass reads a bounded share of
it, however long the backlog is.
"""

import heapq
import logging
import os
import select
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from manifold.engines.vllm import deposits
from manifold.errors import Damaged, InvalidInput, ManifoldError, Unavailable
from manifold.ingest.sources import SourceFile
from manifold.lineage import edge_sync
from manifold.propositions import stored
from manifold.runs import recording
from manifold.schemas.exchanges import AWAITED, Recording, SpoolEntry
from manifold.storage import Storage, spool
from manifold.validation import counted

_log = logging.getLogger("manifold")
_DEPOSIT_SECONDS = 24 * 3600
"""How long the recorder waits for an exchange's deposits, unless they cannot be read."""
_SHUTDOWN_SECONDS = 3
"""How long it still waits for them once the gateway is stopping."""

_COMMITS_PER_PASS = 64
"""For new entries, and as many again for late deposits."""
_BYTES_PER_PASS = 2 * 2**20
"""A pass reads no further new entry once it has this much."""
_NEWEST_NOTES = 128
"""These are looked at in every pass. The others take turns, a slice at a time."""
_SLICE_NOTES = 1_000
_SLICE_SECONDS = 1.0
_FILES_NAMED = 1_000
"""The most unreadable deposits that the log has named, and that still wait, at any one time."""


class _Arrival(NamedTuple):
    """The deposits of one entry that have come."""

    files: list[SourceFile]
    full_ids: dict[str, str]
    """For client-chosen ids, once each has exactly one new deposit: that deposit's id."""
    is_final: bool
    """There is nothing more to wait for."""


_NOTHING = _Arrival([], {}, is_final=False)
_Listing = Mapping[str, list[str]] | None
"""The files that may belong to each request, or None if the capture folder cannot be read."""


class Recorder:
    """Stores each spooled exchange at once, and its deposits as they come."""

    def __init__(self, storage: Storage, captures: Path) -> None:
        self._storage = storage
        self._captures = captures
        self._spool = spool.Spool(storage.root, str(captures))
        self._is_recovered = False
        self._newest: list[str] = []
        self._round: Iterator[str] | None = None
        """The notes that are yet to have their turn, while a round is under way."""
        self._next_slice = 0.0
        self._left_over: list[str] = []
        """The notes that the last pass had no commits left for."""
        self._is_behind = False
        self._given_up = 0
        self._unreadable_folder: str | None = None
        self._unreadable_files: dict[str, str] = {}
        """What the log has said of each entry, so that it says it once."""

    def step(self) -> float | None:
        """Make one pass. Returns the age of the newest entry that waits, or None if none does."""
        with self._spool.worker_lock():
            if not self._is_recovered:
                self._spool.recover()
                self._list([])  # To name a capture folder that cannot be read before any request.
                self._is_recovered = True
            notes, entries = self._due_notes(), self._new_entries()
            listing = self._list([*notes.values(), *entries.values()])
            waiting = self._store_deposits(notes, listing)
            for entry, spooled in entries.items():
                if self._store_entry(entry, spooled, listing):
                    waiting.append(entry)
            if entries:
                self._spool.sync()  # Or words that are erased later could come back.
        if self._given_up:
            _log.warning(
                "No deposit came to %s within a day for %s. Their turns are stored, and `manifold "
                "ingest` still puts a later deposit in its place.",
                *(self._captures, counted(self._given_up, "exchange")),
            )
            self._given_up = 0
        self._newest = heapq.nlargest(_NEWEST_NOTES, set(waiting))
        if entries:
            stored.try_index_pending(self._storage)
        self._is_behind = bool(self._left_over) or any(self._spool)
        if self._is_behind:
            return 0
        newest = next(iter(self._newest or self._spool.waiting), None)
        return None if newest is None else spool.age(newest)

    def pause(self, age: float | None) -> float:
        """Return the seconds until the next pass, given what the last one returned."""
        if self._is_behind:
            return 0
        longest = _SLICE_SECONDS if self._round else 5
        return longest if age is None else min(longest, 0.02 + age / 20)

    def finish(self) -> None:
        """Store all that has come, and give the newest exchanges' deposits a moment more."""
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        self._is_recovered = False  # The gateway may have been killed inside a write.
        self._round, self._left_over = None, []  # A whole round begins now.
        while True:
            self._next_slice = 0
            age = self.step()
            if self._is_behind or self._round:
                continue
            if age is None or age > _SHUTDOWN_SECONDS or time.monotonic() > deadline:
                return
            time.sleep(self.pause(age))

    def _new_entries(self) -> dict[str, SpoolEntry]:
        entries, size = {}, 0
        for entry in self._spool.oldest(_COMMITS_PER_PASS):
            if size >= _BYTES_PER_PASS:
                break
            with self._setting_aside(self._spool, entry):
                size += len(data := self._spool.read(entry))
                entries[entry] = SpoolEntry.model_validate_json(data)
        return entries

    def _due_notes(self) -> dict[str, SpoolEntry]:
        notes = {}
        for entry in sorted({*self._newest, *(self._left_over or self._slice())}):
            # Another gateway's recorder may have finished it.
            if entry in self._spool.waiting:
                with self._setting_aside(self._spool.waiting, entry):
                    notes[entry] = SpoolEntry.model_validate_json(self._spool.waiting.read(entry))
        return notes

    def _slice(self) -> list[str]:
        """Return the next notes of the round, if it is time for them."""
        if time.monotonic() < self._next_slice:
            return []
        self._next_slice = time.monotonic() + _SLICE_SECONDS
        self._round = self._round or iter(self._spool.waiting)
        entries = list(islice(self._round, _SLICE_NOTES))
        if len(entries) < _SLICE_NOTES:
            self._round = None
        return entries

    def _store_deposits(self, notes: dict[str, SpoolEntry], listing: _Listing) -> list[str]:
        """Store the deposits that these notes waited for, and return those that still wait."""
        commits, waiting, self._left_over = 0, [], []
        for entry, note in notes.items():
            if commits >= _COMMITS_PER_PASS:
                self._left_over.append(entry)
            elif (arrival := self._arrival(entry, note, listing, is_new=False)).is_final:
                with self._setting_aside(self._spool.waiting, entry):
                    if arrival.files:
                        commits += 1
                        self._store(note, arrival)
                    self._spool.waiting.remove(entry)
            else:
                waiting.append(entry)
        return waiting + self._left_over

    def _store_entry(self, entry: str, spooled: SpoolEntry, listing: _Listing) -> bool:
        """Store a new entry with the deposits that have come, and return whether it still waits."""
        note = spooled.without_words()
        arrival = self._arrival(entry, note, listing, is_new=True)
        with self._setting_aside(self._spool, entry):
            try:
                self._store(spooled, arrival)
            except (Unavailable, Damaged):
                raise
            except ManifoldError:
                if not self._has_turns(spooled):
                    raise
                # Only a deposit was refused. Its note fails again, and is set aside without words.
                arrival = _NOTHING
            if not arrival.is_final:
                self._spool.waiting.put(note.model_dump_json().encode(), entry)
            self._spool.remove(entry)
            return not arrival.is_final
        return False

    def _store(self, recorded: Recording, arrival: _Arrival) -> None:
        """Commit a recording with its deposits. It is on disk when this returns."""
        if full_ids := arrival.full_ids:
            with self._storage.write():
                for old, new in full_ids.items():
                    self._storage.exchanges.rename_request(old, new)
                    self._storage.receipts.rename_request(old, new)
                # Someone may have ingested the deposits first.
                edge_sync.relink_mounts(self._storage, list(full_ids.values()))
                edge_sync.relink_around(self._storage, list(full_ids.values()))
            recorded = recorded.with_request_ids(full_ids)
        for warning in recording.record(self._storage, recorded, arrival.files).warnings:
            _log.warning("%s", warning)

    def _has_turns(self, spooled: SpoolEntry) -> bool:
        with self._storage.read():
            return any(self._storage.exchanges.by_id(each.id) for each in spooled.exchanges)

    def _list(self, notes: Iterable[SpoolEntry]) -> _Listing:
        requests = [request for note in notes for request in _sent_ids(note)]
        if not requests and self._is_recovered:
            return {}
        try:
            listing = deposits.file_names(self._captures, requests)
        except Unavailable as error:
            if str(error) != self._unreadable_folder:
                _log.error("%s The exchanges are kept, and get their States after that.", error)
            self._unreadable_folder = str(error)
            return None
        self._unreadable_folder = None
        return listing

    def _arrival(
        self, entry: str, note: SpoolEntry, listing: _Listing, *, is_new: bool
    ) -> _Arrival:
        """Read an entry's deposits. Those of a note are read only if they may be its last."""
        if listing is None:
            return _NOTHING
        is_overdue = spool.age(entry) > _DEPOSIT_SECONDS
        earlier = note.earlier_deposits or ()
        named = {sent: set(listing.get(sent, ())).difference(earlier) for sent in _sent_ids(note)}
        if not (is_new or is_overdue or all(named.values())):
            self._unreadable_files.pop(entry, None)
            return _NOTHING
        try:
            found = [deposits.read(self._captures, sent, named[sent]) for sent in _sent_ids(note)]
        except (InvalidInput, Unavailable) as error:
            self._name_unreadable(entry, str(error))
            return _NOTHING
        self._unreadable_files.pop(entry, None)
        self._given_up += is_overdue and not all(found)
        full_ids = {}
        if note.earlier_deposits is not None and all(
            len({deposit.request_id for deposit in each}) == 1 for each in found
        ):
            pairs = zip(note.awaited_requests(), found, strict=True)
            full_ids = {request: each[0].request_id for request, each in pairs}
        files = [SourceFile(one.name, "deposit", one.data) for each in found for one in each]
        return _Arrival(files, full_ids, is_final=all(found) or is_overdue)

    def _name_unreadable(self, entry: str, problem: str) -> None:
        named = self._unreadable_files
        if named.get(entry) != problem and (entry in named or len(named) < _FILES_NAMED):
            named[entry] = problem
            _log.error("%s Its exchange is kept, and gets its States after that.", problem)
            if len(named) == _FILES_NAMED:
                _log.error("Further unreadable deposits are not named until some can be read.")

    @contextmanager
    def _setting_aside(self, queue: spool.Queue, entry: str) -> Iterator[None]:
        """Set an entry aside if it can never be stored, so that it holds up no other."""
        try:
            yield
        except (Unavailable, Damaged, OSError):
            raise
        except Exception as error:
            kept = queue.set_aside(entry)
            _log.error("An exchange was not recorded in full, and is kept as %s. %s", kept, error)


def _sent_ids(spooled: SpoolEntry) -> list[str]:
    """Return the awaited request ids as the engine knows them."""
    return [request.removesuffix(AWAITED) for request in spooled.awaited_requests()]


def main(root: Path, captures: Path) -> None:
    """Run the recorder until its standard input ends, and then store what is left."""
    # These signals are meant for the gateway, which closes our input once it has spooled all.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    os.nice(10)
    logging.basicConfig(format="%(message)s")
    recorder, is_stopping, last_error = Recorder(Storage(root, create=False), captures), False, ""
    while True:
        try:
            if is_stopping:
                return recorder.finish()
            pause, last_error = recorder.pause(recorder.step()), ""
        except (ManifoldError, OSError) as error:
            if str(error) != last_error:
                _log.error("Recording is put off; the exchanges are kept. %s", error)
            if is_stopping:
                return None
            pause, last_error = 1, str(error)
        is_stopping = bool(select.select([0], [], [], pause)[0]) and not os.read(0, 2**16)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
