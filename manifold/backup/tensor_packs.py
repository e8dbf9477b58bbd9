"""Many tensors as one object: a line of JSON that lists them, then their raw bytes in turn."""

import json
from collections.abc import Iterable, Iterator, Sequence

from manifold.backup.manifest import TensorPack, sha256
from manifold.errors import Damaged
from manifold.storage import Storage
from manifold.storage.catalog.tensor_locations import TensorLocation


def pack(holdings: Sequence[TensorLocation], contents: Sequence[bytes]) -> tuple[TensorPack, bytes]:
    """The same States always make the same pack, which is how a push resumes."""
    listing = [[each.id, each.dtype, each.rows, each.width, each.size] for each in holdings]
    data = b"".join([json.dumps(listing, separators=(",", ":")).encode(), b"\n", *contents])
    first, last = holdings[0], holdings[-1]
    where = {"model": first.model, "first_seq": first.seq, "last_seq": last.seq}
    return TensorPack(sha256=sha256(data), size=len(data), **where), data


def unpack(data: bytes) -> dict[str, bytes]:
    """Each State's bytes by its id, unchecked. Nothing, if the listing cannot be read."""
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


# MERGED: Single tensors out of the backup, to mend a store with.


def salvage_tensors(
    storage: Storage,
    holdings: Iterable[TensorLocation],
    url: str | None = None,
    endpoint_url: str | None = None,
) -> Iterator[tuple[TensorLocation, bytes]]:
    """Those that the backup has, each checked against its hash. Nothing if there is no backup.

    A pack that is damaged elsewhere still gives up the tensors that are whole.
    """
    wanted = list(holdings)
    if not wanted or (url is None and not storage.revisions.remotes()):
        return
    from manifold.backup.repository import Repository  # boto3 takes long to import.

    archive = Repository.for_store(storage, url, endpoint_url)
    if (newest := archive.newest()) is None:
        return
    for pack in archive.tensor_packs(newest, min(each.seq for each in wanted) - 1):
        seqs = range(pack.first_seq, pack.last_seq + 1)
        if not (here := [h for h in wanted if h.model == pack.model and h.seq in seqs]):
            continue
        try:
            contents = unpack(archive.read_pack(pack.sha256, range(pack.size)))
        except Damaged:
            continue
        for holding in here:
            if holding.matches(data := contents.get(holding.id, b"")):
                yield holding, data
