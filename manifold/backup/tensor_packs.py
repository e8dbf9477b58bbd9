"""Tensor packs: build one, read one, and salvage single tensors from a backup's packs.

A pack is a line of JSON that lists its tensors, followed by their raw bytes. No store format
changes that, so snapshots of different formats share their packs.
"""

import json
from collections.abc import Iterable, Iterator, Sequence

from manifold.backup.manifest import TensorPack, sha256
from manifold.errors import Damaged
from manifold.storage import Storage
from manifold.storage.catalog.tensor_locations import TensorLocation


def pack(
    locations: Sequence[TensorLocation], contents: Sequence[bytes]
) -> tuple[TensorPack, bytes]:
    """Build a pack. The same States always make the same one, which is how a push resumes."""
    listing = [[each.id, each.dtype, each.rows, each.width, each.size] for each in locations]
    data = b"".join([json.dumps(listing, separators=(",", ":")).encode(), b"\n", *contents])
    first, last = locations[0], locations[-1]
    where = {"model": first.model, "first_seq": first.seq, "last_seq": last.seq}
    return TensorPack(sha256=sha256(data), size=len(data), **where), data


def unpack(data: bytes) -> dict[str, bytes]:
    """Return each State's bytes by its id, unchecked. An unreadable listing gives nothing."""
    found = {}
    try:
        offset = data.index(b"\n") + 1
        for state_id, *_, size in json.loads(data[:offset]):
            if size < 0:
                return {}
            found[state_id] = data[offset : offset + size]
            offset += size
    except (ValueError, TypeError, RecursionError):
        return {}
    return found


def salvage_tensors(
    storage: Storage, locations: Iterable[TensorLocation]
) -> Iterator[tuple[TensorLocation, bytes]]:
    """Yield those of these tensors that the store's backup has, each checked against its hash.

    A pack that is damaged elsewhere still gives up its whole tensors. With no backup, none come.
    """
    wanted = list(locations)
    if not wanted or not storage.revisions.remotes():
        return
    from manifold.backup.repository import Repository  # boto3 takes long to import.

    repository = Repository.for_store(storage, None, None)
    if (newest := repository.newest()) is None:
        return
    for entry in repository.tensor_packs(newest, min(each.seq for each in wanted) - 1):
        seqs = range(entry.first_seq, entry.last_seq + 1)
        if not (inside := [w for w in wanted if w.model == entry.model and w.seq in seqs]):
            continue
        try:
            contents = unpack(repository.read_pack(entry.sha256, range(entry.size)))
        except Damaged:
            continue
        for location in inside:
            if location.matches(data := contents.get(location.id, b"")):
                yield location, data
