"""Take what a pulled snapshot has erased off this store's disk too.

Before its commit, a pull leaves an empty file in `remotes/` for each space that it must scrub. If
it is killed before the scrub has ended, the next pull finds them.
"""

import secrets
from pathlib import Path

from manifold import files
from manifold.errors import Unavailable
from manifold.storage import layout, scrubbing
from manifold.storage.catalog.database import Database
from manifold.storage.storage import Storage

_SUFFIX = "unscrubbed"
_ONLY_TEXT = 0  # No space has this key.


def mark_new(storage: Storage, pulled: Database) -> None:
    """Mark the erasures that `pulled` has and the store lacks."""
    states = "SELECT id, space FROM erased_states"
    turns = "SELECT turn FROM erased_turns"
    spaces = {space for _, space in set(pulled.all(states)) - set(storage.db.all(states))}
    if set(pulled.all(turns)) - set(storage.db.all(turns)):
        spaces.add(_ONLY_TEXT)
    if spaces:
        layout.make_folder(folder := storage.root / layout.REMOTES)
        for space in spaces:  # The random part keeps an earlier pull from deleting the mark.
            (folder / f"{space:d}.{secrets.token_hex(8)}.{_SUFFIX}").touch()
        files.sync(folder)


def find_marks(storage: Storage) -> list[Path]:
    """List the marks that wait for a scrub. The caller must hold the transfer lock."""
    return list((storage.root / layout.REMOTES).glob(f"*.{_SUFFIX}"))


def scrub(storage: Storage, marks: list[Path]) -> None:
    """Scrub the marked spaces and the catalog, and delete the marks. Call it outside all locks."""
    if not marks:
        return
    spaces = {int(mark.name.partition(".")[0]) for mark in marks}
    for model in storage.models.all():
        if not storage.table(model).version():  # None of its States has ever been here.
            spaces -= set(storage.models.space_keys(model))
    try:
        scrubbing.scrub(storage, spaces)
    except Unavailable as error:
        raise Unavailable(
            f"The snapshot is pulled, but what it erases is still on the disk of {storage.root}, "
            "because of a long read or a full disk. Pull again."
        ) from error
    for mark in marks:
        mark.unlink(missing_ok=True)
