"""Find the deposits of a spool entry: in the entry itself, or in the patched vLLM's folder.

A deposit that is given up can still be ingested later, and then takes its place in the lineage. It
is the engine's file, so if a power cut takes it, the exchange keeps its turns and has no State.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from manifold.engines.vllm import deposits
from manifold.errors import InvalidInput, Unavailable
from manifold.ingest.sources import SourceFile
from manifold.schemas.exchanges import AWAITED, SpoolEntry
from manifold.storage import spool
from manifold.validation import counted

_log = logging.getLogger("manifold")
_DEPOSIT_SECONDS = 24 * 3600
"""How long an exchange's deposits are waited for, unless they cannot be read."""
_LATE_SECONDS = 60
"""After this long without a deposit, the log says so."""
_FILES_NAMED = 1_000
"""The most unreadable deposits that the log has named, and that still wait, at any one time."""


class Arrival(NamedTuple):
    """The deposits of one entry that have come."""

    files: list[SourceFile]
    full_ids: dict[str, str]
    """Where a reply's id does not name its deposit, and exactly one is new: that deposit's id."""
    is_final: bool
    """There is nothing more to wait for."""


_NOTHING = Arrival([], {}, is_final=False)


class DepositFinder:
    """Looks for deposits, and logs each reason for not finding them once."""

    def __init__(self, captures: Path | None) -> None:
        self._captures = captures
        self._listing: Mapping[str, list[str]] | None = None
        """The files that may belong to each request, or None if the folder cannot be read."""
        self._given_up = 0
        self._is_late = False
        self._unreadable_folder: str | None = None
        self._unreadable_files: dict[str, str] = {}
        """What the log has said of each entry."""

    def list_folder(self, notes: Iterable[SpoolEntry]) -> None:
        """Read the capture folder once for all these entries, before `arrival` is asked of them."""
        if self._captures is None:
            return
        requests = [each for note in notes for ids in _spellings(note).values() for each in ids]
        try:
            self._listing = deposits.file_names(self._captures, requests)
            self._unreadable_folder = None
        except Unavailable as error:
            if str(error) != self._unreadable_folder:
                _log.error("%s The exchanges are kept, and get their States after that.", error)
            self._listing, self._unreadable_folder = None, str(error)

    def arrival(self, entry: str, note: SpoolEntry, *, is_new: bool) -> Arrival:
        """Read an entry's deposits. Those of an old one are read only if they may be its last."""
        if not (spellings := _spellings(note)):
            held = [data for own in note.deposits.values() for data in own]
            return Arrival([SourceFile("", "deposit", data) for data in held], {}, is_final=True)
        if self._captures is None or self._listing is None:
            return _NOTHING
        is_overdue = spool.age(entry) > _DEPOSIT_SECONDS
        named = [_new_files(self._listing, ids, note) for ids in spellings.values()]
        if not (is_new or is_overdue or all(files for _, files in named)):
            self._unreadable_files.pop(entry, None)
            self._name_late(entry, next(sought for sought, files in named if not files))
            return _NOTHING
        try:
            found = [deposits.read(self._captures, sought, files) for sought, files in named]
        except (InvalidInput, Unavailable) as error:
            self._name_unreadable(entry, str(error))
            return _NOTHING
        self._unreadable_files.pop(entry, None)
        self._given_up += is_overdue and not all(found)
        is_renamed = any(sought in note.sent_ids.values() for sought, _ in named)
        full_ids = {}
        if (is_renamed or note.earlier_deposits is not None) and all(
            len({deposit.request_id for deposit in each}) == 1 for each in found
        ):
            pairs = zip(spellings, found, strict=True)
            full_ids = {request: each[0].request_id for request, each in pairs}
        files = [SourceFile(one.name, "deposit", one.data) for each in found for one in each]
        return Arrival(files, full_ids, is_final=all(found) or is_overdue)

    def log_given_up(self) -> None:
        """Count in the log the exchanges that were given up since the last call."""
        if self._given_up:
            _log.warning(
                "No deposit came to %s within a day for %s. Their turns are stored, and `manifold "
                "ingest` still puts a later deposit in its place.",
                *(self._captures, counted(self._given_up, "exchange")),
            )
            self._given_up = 0

    def _name_late(self, entry: str, request: str) -> None:
        if not self._is_late and spool.age(entry) > _LATE_SECONDS:
            self._is_late = True
            _log.warning(
                "No deposit of %s has come to %s after a minute. Check that the engine captures "
                "into that folder, and that no proxy in front of it changes request ids.",
                *(request, self._captures),
            )

    def _name_unreadable(self, entry: str, problem: str) -> None:
        named = self._unreadable_files
        if named.get(entry) != problem and (entry in named or len(named) < _FILES_NAMED):
            named[entry] = problem
            _log.error("%s Its exchange is kept, and gets its States after that.", problem)
            if len(named) == _FILES_NAMED:
                _log.error("Further unreadable deposits are not named until some can be read.")


def _spellings(note: SpoolEntry) -> dict[str, list[str]]:
    """Return each awaited request with the ids by which the engine may know it, its own first."""
    own = {request: request.removesuffix(AWAITED) for request in note.awaited_requests()}
    return {
        request: [seen, note.sent_ids[seen]] if seen in note.sent_ids else [seen]
        for request, seen in own.items()
    }


def _new_files(
    listing: Mapping[str, list[str]], ids: Sequence[str], note: SpoolEntry
) -> tuple[str, set[str]]:
    """Return the last of a request's ids that has new files, with those. A sent id is surest."""
    for sought in reversed(ids):
        if files := set(listing.get(sought, ())).difference(note.earlier_deposits or ()):
            return sought, files
    return ids[0], set()
