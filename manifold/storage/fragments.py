"""A holder's part of a write: files that are on disk for good, and that nothing refers to yet.

The committing process has the write lock all the while, so no upkeep takes them for strays. A
holder that is killed, runs twice or outlives that process leaves only files that nobody reads.
"""

import uuid
from collections.abc import Sequence
from pathlib import Path

from manifold.schemas import tensors
from manifold.schemas.states import Draft
from manifold.storage import layout
from manifold.storage.catalog.states import Entry
from manifold.storage.outlines import Destination
from manifold.storage.tables import Table
from manifold.storage.tensor_files import TensorFiles

_UNFINISHED = "incoming-"


def write(destination: Destination, drafts: Sequence[tuple[int, Draft]]) -> list[object]:
    """Write these drafts, each after its seq. Returns their Lance fragments."""
    entries = [Entry.of(seq, 0, draft) for seq, draft in drafts]
    with layout.disk_errors(destination.root):
        for entry in entries:
            tensor = entry.draft.payload.tensor
            if not tensors.fits_in_vector(len(tensor), tensors.dtype_name(tensor.dtype)):
                _write_file(destination.root / layout.TENSORS, entry.hash, tensor.tobytes())
        return Table(destination.table, destination.width).write_fragments(entries)


def drop_unfinished(root: Path) -> None:
    """What killed holders left. It needs the write lock."""
    for leftover in (root / layout.TENSORS).glob(f"*/{_UNFINISHED}*"):
        leftover.unlink(missing_ok=True)


def _write_file(folder: Path, digest: str, data: bytes) -> None:
    """Holders write side by side, so each needs a draft of its own."""
    path = TensorFiles(folder).path(digest)
    layout.make_folder(path.parent)
    layout.sync(folder)  # The holder that made the subfolder may not have got this far.
    draft = path.with_name(_UNFINISHED + uuid.uuid4().hex)
    draft.write_bytes(data)
    layout.publish(draft, path)
