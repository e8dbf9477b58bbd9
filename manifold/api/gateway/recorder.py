"""The recorder, which takes the gateway's exchanges from the spool into the store.

It is a process of its own, `python -m manifold.api.gateway.recorder STORE [CAPTURES]`, so that
extraction and commits never hold the interpreter that relays replies. A byte on its standard input
wakes it, and the end of that input lets it finish.

An exchange's turns and receipts are stored and indexed at once, since the next request may wait to
recall them. Its deposits cost far more, so while requests keep coming they are put off for a moment
and share a commit. If one is missing then, a note without its words takes the entry's place. All
that waits is on disk, and a pass reads a bounded share of it, however long the backlog is.
"""

import heapq
import logging
import os
import select
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from manifold.api.gateway.deposit_finder import Arrival, DepositFinder
from manifold.errors import Damaged, ManifoldError, Unavailable
from manifold.ingest.sources import SourceFile
from manifold.lineage import edge_sync
from manifold.propositions import extractor, stored
from manifold.runs import recording
from manifold.schemas.exchanges import Recording, SpoolEntry
from manifold.storage import Storage, spool

WAKE, HURRY = b".", b"!"
"""What the gateway sends when it has spooled an entry, and when a request waits for a State."""

_log = logging.getLogger("manifold")
_SHUTDOWN_SECONDS = 3
"""How long the recorder still waits for deposits once the gateway is stopping."""
_QUIET_SECONDS = 0.05
"""Deposits are stored once no entry has come for this long,"""
_PUT_OFF_SECONDS = 1.0
"""or once the oldest has waited this long."""

_COMMITS_PER_PASS = 64
"""For new entries, and as many again for late deposits."""
_BYTES_PER_PASS = 2 * 2**20
"""A pass reads no further new entry, and a commit takes no further deposit, after this much."""
_NEWEST_NOTES = 128
"""These are looked at in every pass. The others take turns, a slice at a time."""
_SLICE_NOTES = 1_000
_SLICE_SECONDS = 1.0
_PASSING = (Unavailable, Damaged, OSError)
"""Errors that are no fault of an entry, which is therefore tried again."""


class Recorder:
    """Stores each spooled exchange at once, and its deposits as they come."""

    def __init__(self, storage: Storage, captures: Path | None) -> None:
        self._storage = storage
        self._spool = spool.Spool(storage.root, captures)
        self._finder = DepositFinder(captures)
        self._is_recovered = False
        self._newest: list[str] = []
        self._round: Iterator[str] | None = None
        """The notes that are yet to have their turn, while a round is under way."""
        self._next_slice = 0.0
        self._left_over: list[str] = []
        """The notes that the last pass had no commits left for."""
        self._is_behind = False

    def step(self, *, may_put_off: bool = False) -> float | None:
        """Make one pass. Returns the age of the newest entry that waits, or None if none does."""
        with self._spool.worker_lock():
            if not self._is_recovered:
                self._spool.recover()
                self._finder.list_folder([])  # To name one that cannot be read before any request.
                self._is_recovered = True
            entries = self._store_words(self._spool.oldest(_COMMITS_PER_PASS))
            self._is_behind = False
            if may_put_off and _can_wait(entries):
                return spool.age(entries[-1])
            self._store_deposits(entries, self._due_notes())
        self._finder.log_given_up()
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
        return longest if age is None else min(longest, 0.02 + max(age, 0) / 20)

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

    # Words

    def _store_words(self, entries: Sequence[str]) -> list[str]:
        """Store, index and mark the entries that are new, and return all that are marked now."""
        marked = self._spool.marked().intersection(entries)
        new: set[str] = set()
        for entry, spooled in self._read(entry for entry in entries if entry not in marked):
            # A ref finds a request by its States, so those must come first.
            while _has_refs(spooled) and (earlier := sorted(marked | new)):
                self._store_deposits(earlier, {})
                marked, new = (own.intersection(self._spool) for own in (marked, new))
            with self._setting_aside(self._spool, entry):
                self._record(spooled)
                new.add(entry)
        if new:
            stored.try_index_pending(self._storage)
        for entry in sorted(new):
            self._spool.mark(entry)
        return sorted(marked | new)

    def _read(self, entries: Iterable[str]) -> Iterator[tuple[str, SpoolEntry]]:
        """Read as many of these entries as one pass may."""
        size = 0
        for entry in entries:
            if size >= _BYTES_PER_PASS:
                return
            spooled = None
            with self._setting_aside(self._spool, entry):
                size += len(data := self._spool.read(entry))
                spooled = SpoolEntry.model_validate_json(data)
            if spooled:
                yield entry, spooled

    # Deposits

    def _store_deposits(self, entries: Sequence[str], notes: dict[str, SpoolEntry]) -> None:
        """Store the deposits of entries whose words are stored, and those that notes waited for."""
        new = {entry: spooled.without_words() for entry, spooled in self._read(entries)}
        if any(note.awaited for note in (*notes.values(), *new.values())):
            self._finder.list_folder([*notes.values(), *new.values()])
        waiting = {*self._newest, *self._finish_notes(notes)}
        for batch in self._batches(new):
            waiting.update(self._finish_entries(batch, new))
        if new:
            self._spool.sync()  # Or words that are erased later could come back.
        self._newest = heapq.nlargest(_NEWEST_NOTES, waiting)

    def _batches(self, new: dict[str, SpoolEntry]) -> Iterator[dict[str, Arrival]]:
        """Yield the entries' deposits, a commit's worth at a time."""
        batch, size = {}, 0
        for entry, note in new.items():
            arrival = batch[entry] = self._finder.arrival(entry, note, is_new=True)
            size += sum(len(file.data) for file in arrival.files)
            if size >= _BYTES_PER_PASS:
                yield batch
                batch, size = {}, 0
        yield batch

    def _finish_entries(self, batch: dict[str, Arrival], new: dict[str, SpoolEntry]) -> list[str]:
        """Store a batch and remove its entries. Returns those that leave a note to wait on."""
        usual = [e for e, arrival in batch.items() if not (arrival.full_ids or new[e].as_model)]
        done = usual if len(usual) > 1 and self._try_together(batch[e] for e in usual) else []
        waiting = []
        for entry, arrival in batch.items():
            with self._setting_aside(self._spool, entry, leaving=new[entry]):
                if entry not in done:
                    self._store_arrival(new[entry], arrival)
                if not arrival.is_final:
                    self._spool.waiting.put(new[entry].model_dump_json().encode(), entry)
                    waiting.append(entry)
                self._spool.remove(entry)
        return waiting

    def _try_together(self, arrivals: Iterable[Arrival]) -> bool:
        """Store deposits in one commit. If that fails, storing each alone shows which is bad."""
        try:
            if files := [file for arrival in arrivals for file in arrival.files]:
                self._record(Recording(), files)
        except _PASSING:
            raise
        except Exception:
            return False
        return True

    def _due_notes(self) -> dict[str, SpoolEntry]:
        notes = {}
        due, self._newest = sorted({*self._newest, *(self._left_over or self._slice())}), []
        self._left_over = []
        for entry in due:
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

    def _finish_notes(self, notes: dict[str, SpoolEntry]) -> list[str]:
        """Store the deposits that these notes waited for, and return those that still wait."""
        commits, waiting = 0, []
        for entry, note in notes.items():
            if commits >= _COMMITS_PER_PASS:
                self._left_over.append(entry)
            elif (arrival := self._finder.arrival(entry, note, is_new=False)).is_final:
                with self._setting_aside(self._spool.waiting, entry):
                    commits += bool(arrival.files)
                    self._store_arrival(note, arrival)
                    self._spool.waiting.remove(entry)
            else:
                waiting.append(entry)
        return waiting + self._left_over

    def _store_arrival(self, note: SpoolEntry, arrival: Arrival) -> None:
        if full_ids := arrival.full_ids:
            with self._storage.write():
                for old, new in full_ids.items():
                    self._storage.exchanges.rename_request(old, new)
                    self._storage.receipts.rename_request(old, new)
                # Someone may have ingested the deposits first.
                ids = list(full_ids.values())
                edge_sync.relink_mounts(self._storage, ids)
                edge_sync.relink_around(self._storage, ids)
                edge_sync.resolve_branches(self._storage, self._storage.turns.waiting_for(ids))
        if arrival.files:
            self._record(note, arrival.files)

    # Both

    def _record(self, recorded: Recording, files: Sequence[SourceFile] = ()) -> None:
        """Commit a recording with its deposits. It is on disk when this returns."""
        for warning in recording.record(self._storage, recorded, files).warnings:
            _log.warning("%s", warning)

    @contextmanager
    def _setting_aside(
        self, queue: spool.Queue, entry: str, leaving: SpoolEntry | None = None
    ) -> Iterator[None]:
        """Set an entry aside if it can never be stored, so that it holds up no other.

        `leaving` is what is left of an entry that is stored in part.
        """
        try:
            yield
        except _PASSING:
            raise
        except Exception as error:
            if leaving:
                queue.put(leaving.model_dump_json().encode(), entry)
            kept = queue.set_aside(entry)
            _log.error("An exchange was not recorded in full, and is kept as %s. %s", kept, error)


def _can_wait(entries: Sequence[str]) -> bool:
    """Return whether the deposits of these entries can wait for those of the next."""
    return (
        0 < len(entries) < _COMMITS_PER_PASS
        and 0 <= spool.age(entries[-1]) < _QUIET_SECONDS
        and spool.age(entries[0]) < _PUT_OFF_SECONDS
    )


def _has_refs(spooled: SpoolEntry) -> bool:
    return any(each.parent or each.previous_request for each in spooled.exchanges)


def _load_extractor() -> None:
    """Load spaCy before a request waits for it, and without torch, which it would import too."""
    hidden = {} if "torch" in sys.modules else {"torch": None}
    sys.modules.update(hidden)  # type: ignore[arg-type]
    try:
        extractor.extract_propositions("It starts. It runs.")
    finally:
        for name in hidden:
            del sys.modules[name]


def main(root: Path, captures: Path | None = None) -> None:
    """Run the recorder until its standard input ends, and then store what is left."""
    # These signals are meant for the gateway, which closes our input once it has spooled all.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    logging.basicConfig(format="%(message)s")
    _load_extractor()
    recorder, heard, last_error = Recorder(Storage(root, create=False), captures), WAKE, ""
    while True:
        try:
            if not heard:
                return recorder.finish()
            pause, last_error = recorder.pause(recorder.step(may_put_off=HURRY not in heard)), ""
        except (ManifoldError, OSError) as error:
            if str(error) != last_error:
                _log.error("Recording is put off; the exchanges are kept. %s", error)
            if not heard:
                return None
            pause, last_error = 1, str(error)
        heard = os.read(0, 2**16) if select.select([0], [], [], pause)[0] else WAKE


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
