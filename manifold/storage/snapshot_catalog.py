"""A snapshot's catalog in a file of its own: build it, check it, and migrate it."""

import re
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from manifold import limits
from manifold.errors import Damaged
from manifold.schemas import tensors
from manifold.schemas.backup import DamagedBackup
from manifold.storage import layout
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.revisions import IS_REVISION_TRIGGER, Revisions
from manifold.storage.catalog.tensor_locations import TensorLocation
from manifold.storage.migrations import steps
from manifold.storage.storage import Storage

FetchedTensors = list[tuple[TensorLocation, bytes]]
"""Tensors that came out of the bucket, and match their hashes."""

TensorFetcher = Callable[[Sequence[TensorLocation]], FetchedTensors]
"""Downloads what it can of some tensors of one model, given in the order of their seqs."""


class SnapshotCatalog:
    """A catalog that comes from a bucket. `patch`, `check` and `migrate` are its stages, in order.

    Args:
        folder: An empty folder, in which the catalog is built.
        origin: The snapshot's name, for messages.
    """

    def __init__(self, folder: Path, origin: str) -> None:
        self._origin = origin
        self.db = Database(folder / layout.CATALOG)
        self.db.path.touch()
        self.revisions = Revisions(self.db)

    def patch(self, size: int, segment_size: int, patch: Callable[[int, bytes], bytes]) -> None:
        """Turn whatever the file holds into the snapshot's catalog, a segment at a time.

        `patch` takes a segment's number and the bytes that are there, and returns the right ones.
        """
        with self.db.path.open("r+b") as file:
            for number, offset in enumerate(range(0, size, segment_size)):
                file.seek(offset)
                old = file.read(min(segment_size, size - offset))
                if (new := patch(number, old)) != old:
                    file.seek(offset)
                    file.write(new)
            file.truncate(size)

    def check(self, store_format: int) -> None:
        """Raise DamagedBackup unless the catalog is a sound one of this format."""
        if store_format < 1:
            raise self.damaged("its catalog is not Manifold's")
        empty = self.db.path.with_name(f"empty-{store_format}.sqlite")
        steps.create_catalog(empty, store_format)
        try:
            with closing(Database(empty)) as reference:
                flaw = _find_flaw(self.db, reference)
        except Damaged:
            flaw = "cannot be read"
        if flaw:
            raise self.damaged(f"its catalog {flaw}")

    def migrate(self, storage: Storage, fetch: TensorFetcher, *, tolerant: bool) -> None:
        """Bring a checked catalog to the current format, by the steps that a store would take.

        A step gets its tensors from `storage` if that has them, and else from `fetch`. One that
        neither has is damage, unless `tolerant` lets the step go without it.
        """
        if not (lacking := steps.current_format() - self.db.format()):
            return
        read_tensors = partial(self._read_tensors, storage, fetch, tolerant=tolerant)
        migration = steps.Migration(self.db, read_tensors)
        try:
            for _ in range(lacking):
                steps.apply_next_step(migration)
        except (sqlite3.DatabaseError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise self.damaged(f"its catalog cannot be migrated ({error})") from error
        self.check(steps.current_format())

    def close(self) -> None:
        self.db.close()

    def damaged(self, problem: str) -> DamagedBackup:
        """Build the error for a snapshot that has this problem."""
        return DamagedBackup(
            f"{self._origin} is damaged: {problem}. Nothing was pulled. If the store that it came "
            "from is whole, push that to a new prefix."
        )

    def lacks_tensor(self, state_id: str) -> DamagedBackup:
        """Build the error for a State whose tensor no pack gives."""
        return self.damaged(f"the tensor of {state_id[:8]} is missing or does not match its hash")

    def _read_tensors(
        self,
        storage: Storage,
        fetch: TensorFetcher,
        wanted: Sequence[TensorLocation],
        *,
        tolerant: bool,
    ) -> list[bytes | None]:
        found = dict[str, bytes]()
        for batch in storage.tensor_locations.batches_of([location.id for location in wanted]):
            with suppress(Damaged):  # The bucket may have a sound copy.
                ids = [location.id for location in batch]
                found |= zip(ids, storage.tensor_bytes(batch), strict=True)
        if lacking := [location for location in wanted if location.id not in found]:
            found |= {location.id: data for location, data in fetch(lacking)}
        for location in wanted:
            data = found.get(location.id, b"")
            if len(data) != location.size or not location.matches(data):
                if not tolerant:
                    raise self.lacks_tensor(location.id)
                found.pop(location.id, None)
        return [found.get(location.id) for location in wanted]


def _find_flaw(pulled: Database, reference: Database) -> str | None:
    """Say why a pulled catalog cannot be trusted, given a sound one of the same format.

    Its schema is code, and its values become paths and sizes. This runs before a migration as well
    as after it, so its queries must suit every format.
    """
    for pragma in ("PRAGMA user_version", "PRAGMA page_size"):
        if pulled.value(pragma) != reference.value(pragma):
            return "is not Manifold's"
    if _schema(pulled) != _schema(reference):
        return "has tables or triggers that are not Manifold's"
    try:
        pulled.require_sound()
    except Damaged:
        return "fails its checks"
    if pulled.value(
        "SELECT 1 FROM models WHERE typeof(table_name) != 'text' OR typeof(width) != 'integer' "
        "OR width NOT BETWEEN 1 AND ?",
        limits.WIDTH,
    ) or not all(
        re.fullmatch(r"[a-z0-9-]{1,100}", name)
        for name in pulled.column("SELECT table_name FROM models")
    ):
        return "lists an impossible model"
    if pulled.value(  # With `main.`, the rows' checksums are not checked a second time.
        "SELECT 1 FROM main.states WHERE typeof(hash) != 'text' "
        "OR length(CAST(hash AS BLOB)) != 32 "
        "OR length(hash) != 32 OR hash GLOB '*[^0-9a-f]*' OR typeof(rows) != 'integer' "
        f"OR rows NOT BETWEEN 1 AND ? OR dtype NOT IN {EACH} "
        "OR seq NOT IN (SELECT seq FROM main.details) "
        "OR space NOT IN (SELECT p.key FROM main.spaces p JOIN models m ON m.key = p.model) "
        "OR seq NOT BETWEEN 1 AND ?",
        limits.FILE_BYTES,
        each(tensors.DTYPES),
        Revisions(pulled).extent().last_seq,
    ):
        return "lists an impossible State"
    return None


def _schema(db: Database) -> set[tuple[str, str]]:
    """Return each object's name and SQL, less comments and spacing, which no format fixes."""
    rows = db.all(
        f"SELECT name, sql FROM sqlite_master WHERE sql NOT NULL AND NOT ({IS_REVISION_TRIGGER})"
    )
    return {(name, re.sub(r"--.*|\s", "", sql)) for name, sql in rows}
