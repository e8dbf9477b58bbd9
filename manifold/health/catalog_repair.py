"""Restore a catalog's damaged rows, taking only what matches the checksums that it has now.

An erasure or an edit changes a row's checksum, so an older row from the backup never comes back.
"""

import shutil
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice, product
from pathlib import Path

from manifold.backup import bit_flips
from manifold.errors import Damaged, ManifoldError
from manifold.lineage import ancestry
from manifold.schemas.health import Remedy
from manifold.storage import Storage, catalog_rebuild, layout
from manifold.storage.catalog import checksums
from manifold.storage.catalog.checksums import Table, Value
from manifold.storage.catalog.inspection import Flaw
from manifold.storage.catalog.salvage import Fields
from manifold.storage.catalog_rebuild import Doubt, Gap, Rebuild

_MAX_ROWS_SEARCHED = 100
"""For a flipped bit. More damaged rows than this have another cause."""
_SEARCH_SECONDS = 60
_MAX_MIXTURES = 1024


class CatalogRepair:
    """One repair of a store's catalog.

    Attributes:
        remedies: Where each restored row came from, by its table and its key as a Flaw has it.
        accepted: The rows that were kept as they are or given up, and so were not mended.
        notes: What was given up, or stood in the way.
        backup_was_unreachable: Whether the backup may still have what is missing.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.remedies: dict[tuple[str | None, str | None], Remedy] = {}
        self.accepted: set[tuple[str, str]] = set()
        self.notes: list[str] = []
        self.backup_was_unreachable = False

    def run(self, flaws: list[Flaw], *, accept: bool) -> None:
        """Replace the catalog with a rebuilt one. Raises Damaged if it is beyond repair."""
        root = self._storage.root
        with self._locked() as folder, catalog_rebuild.rebuilding(root, folder) as rebuild:
            self._from_checksums(rebuild)
            if rebuild.gaps or rebuild.doubts:
                self._from_backup(rebuild, folder)
            broken = {flaw.table for flaw in flaws if flaw.is_structural}
            rebuild.settle(broken, accept=accept and not self.backup_was_unreachable)
            with closing(Storage(folder, keep_tensors=False)) as draft, draft.write():
                _require_readable(draft, [flaw.state for flaw in flaws if flaw.state])
                ancestry.refresh(draft, rebuild.stale_states)
            rebuild.install(self._storage.db)
            self.notes += rebuild.notes
            self.accepted = rebuild.accepted

    @contextmanager
    def _locked(self) -> Iterator[Path]:
        """Keep out writers and transfers, and yield their folder, which an erasure empties."""
        root = self._storage.root
        folder = root / layout.CACHE / "transfer"
        self._storage.require_catalog_file()
        with (
            layout.disk_errors(root),
            layout.file_lock(root / layout.TRANSFER_LOCK),
            layout.file_lock(root / layout.WRITE_LOCK),
        ):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def _from_checksums(self, rebuild: Rebuild) -> None:
        """Undo one flipped bit in a row or in its checksum, and restore rows that are all key."""
        deadline = time.monotonic() + _SEARCH_SECONDS
        for doubt in rebuild.doubts[:_MAX_ROWS_SEARCHED]:
            own = doubt.table.checksum_of(doubt.fields)
            if flipped := bit_flips.undo(own, lambda trial: bytes(trial) in rebuild.gaps):
                self._note(rebuild.gaps.pop(flipped), "checksum")
                rebuild.vouch_for(doubt)
            elif time.monotonic() < deadline and (found := _unflip_row(rebuild, doubt)):
                self._note(rebuild.offer(doubt.table, found, doubt), "checksum")
            elif doubt.table.name == "remotes" and rebuild.lost_checksums:
                rebuild.vouch_for(doubt)  # Or the backup could not vouch for the rest.
        for gap in list(rebuild.gaps.values()):
            table = rebuild.tables[gap.source]
            if from_key := _row_from_key(table, gap.key):
                self._note(rebuild.offer(table, from_key), "checksum")

    def _from_backup(self, rebuild: Rebuild, folder: Path) -> None:
        if (backup := self._fetch(rebuild, folder)) is None:
            return
        doubts = {(d.table.name, d.table.key_of(d.fields)): d for d in rebuild.doubts}
        gaps = {gap[:2] for gap in rebuild.gaps.values()}
        for table, fields in catalog_rebuild.matching_rows(backup, rebuild):
            doubt = doubts.get(place := (table.name, table.key_of(fields)))
            if doubt and rebuild.lost_checksums and place not in gaps:
                # With its checksum gone, a second copy that agrees is the proof.
                if table.checksum_of(fields) == table.checksum_of(doubt.fields):
                    rebuild.vouch_for(doubt)
                    self.remedies[table.name, checksums.key_label(place[1])] = "backup"
                continue
            for candidate in _mixtures(fields, doubt):
                if gap := rebuild.offer(table, candidate, doubt):
                    self._note(gap, "backup")
                    break

    def _fetch(self, rebuild: Rebuild, folder: Path) -> Path | None:
        """Download the catalog of the newest snapshot, by way of a blank store that knows where."""
        if not (remotes := rebuild.remotes()):
            return None
        from manifold.backup.pull import fetch_catalog  # boto3 takes long to import.

        (folder / "snapshot").mkdir()
        with closing(Storage(folder / "blank")) as blank:
            with blank.write():
                blank.revisions.save_remote(remotes[0])
            try:
                return fetch_catalog(blank, folder / "snapshot")
            except ManifoldError as error:
                self.notes.append(f"The backup could not be read. {error}")
                self.backup_was_unreachable = not isinstance(error, Damaged)
                return None

    def _note(self, gap: Gap | None, remedy: Remedy) -> None:
        if gap:
            self.remedies[gap.source, checksums.key_label(gap.key)] = remedy


def _require_readable(draft: Storage, ids: list[str]) -> None:
    """Refuse to accept a State's record that would break every listing."""
    try:
        draft.states.by_ids(ids)
    except (ArithmeticError, OSError, ValueError) as error:
        raise Damaged(
            "A damaged row of states holds an impossible value, so nothing was accepted. Correct "
            "or delete that row with sqlite3, and try again."
        ) from error


def _unflip_row(rebuild: Rebuild, doubt: Doubt) -> Fields | None:
    """Return the row that is one bit away from this one and fills a gap, if there is any."""

    def fits(column: str, value: Value) -> bool:
        return rebuild.gap_for(doubt.table, doubt.fields | {column: value}) is not None

    for column, damaged in doubt.fields.items():
        for value in _near(damaged, partial(fits, column)):
            if fits(column, value):
                return doubt.fields | {column: value}
    return None


def _near(value: Value, fits: Callable[[Value], bool]) -> Iterator[Value]:
    """Yield what a value may have been, before a bit flipped in it or in its stored type."""
    yield from (None, 0, 1)
    if isinstance(value, int):
        near = (value + sign * 2**bit for bit in range(63) for sign in (1, -1))
        yield from (number for number in near if abs(number) < 2**63)
    elif isinstance(value, float):
        (bits,) = struct.unpack("<Q", struct.pack("<d", value))
        yield from (struct.unpack("<d", struct.pack("<Q", bits ^ 1 << n))[0] for n in range(64))
        yield from (value + sign * 2**bit for bit in range(48) for sign in (1, -1))
    elif value is not None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        yield from (data, checksums.text(data))
        kind = bytes if type(value) is bytes else checksums.text
        if found := bit_flips.undo(data, lambda trial: fits(kind(bytes(trial)))):
            yield kind(found)


def _row_from_key(table: Table, key: Value) -> Fields | None:
    """Return the row that a key spells out, if its table has no other columns."""
    parts = str(key).split(checksums.KEY_SEPARATOR)
    if not len(parts) == len(table.key) == len(table.types):
        return None
    return {
        column: int(part) if table.types[column] == "INTEGER" and part.isdecimal() else part
        for column, part in zip(table.key, parts, strict=True)
    }


def _mixtures(backup: Fields, doubt: Doubt | None) -> Iterator[Fields]:
    """Yield the backup's row, and its mixtures with a row that was edited before its damage."""
    newer = doubt.fields if doubt else backup
    choices = [dict.fromkeys((value, newer[column])) for column, value in backup.items()]
    for values in islice(product(*choices), _MAX_MIXTURES):
        yield dict(zip(backup, values, strict=True))
