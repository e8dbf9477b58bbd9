"""Remember, across a kill, that erased bytes are still on the disk.

A pull, an ingest or a recording can learn of an erasure, and `rm --until` gives disk back. Before
its commit, each leaves an empty file in `remotes/` for each space that it must scrub. If it is
killed before the scrub has ended, the next one finds them.
"""

import secrets
from pathlib import Path

from manifold import files
from manifold.errors import Unavailable
from manifold.storage import layout, scrubbing, snapshot_export
from manifold.storage.catalog.database import Database
from manifold.storage.storage import Storage

_SUFFIX = "unscrubbed"
_ONLY_TEXT = 0  # No space has this key.


def mark_pulled(storage: Storage, pulled: Database) -> None:
    """Mark the erasures that `pulled` has and the store lacks."""
    states = "SELECT id, space FROM erased_states"
    turns = "SELECT turn FROM erased_turns"
    spaces = {space for _, space in set(pulled.all(states)) - set(storage.db.all(states))}
    if set(pulled.all(turns)) - set(storage.db.all(turns)):
        spaces.add(_ONLY_TEXT)
    mark(storage, spaces)


def mark(storage: Storage, spaces: set[int]) -> list[Path]:
    """Note that these spaces must be scrubbed once the write in progress has committed."""
    folder = storage.root / layout.REMOTES
    # The random part keeps an earlier scrub from deleting the mark.
    marks = [folder / f"{space:d}.{secrets.token_hex(8)}.{_SUFFIX}" for space in spaces]
    if marks:
        layout.make_folder(folder)
        for path in marks:
            path.touch()
        files.sync(folder)
    return marks


def find_marks(storage: Storage) -> list[Path]:
    """List the marks that wait for a scrub. Only under the transfer lock are they all due."""
    return list((storage.root / layout.REMOTES).glob(f"*.{_SUFFIX}"))


def scrub_marked(storage: Storage) -> None:
    """Do every scrub that waits. Call it outside all locks."""
    if find_marks(storage):
        with snapshot_export.transfer_lock(storage):  # A pull marks before it commits.
            marks = find_marks(storage)
        scrub(storage, marks)


def scrub(storage: Storage, marks: list[Path]) -> None:
    """Scrub the marked spaces and the catalog, and delete the marks. Call it outside all locks."""
    if not marks:
        return
    spaces = {int(path.name.partition(".")[0]) for path in marks}
    for model in storage.models.all():
        if not storage.table(model).version():  # None of its States has ever been here.
            spaces -= set(storage.models.space_keys(model))
    try:
        scrubbing.scrub(storage, spaces)
    except Unavailable as error:
        raise Unavailable(
            f"The change is stored, but what it removes is still on the disk of {storage.root}, "
            "because of a long read or a full disk. Repeat the command."
        ) from error
    for path in marks:
        path.unlink(missing_ok=True)
