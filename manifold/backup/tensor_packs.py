"""Many tensors as one object: a line of JSON that lists them, then their raw bytes in turn."""

import json
from collections.abc import Sequence

from manifold.backup.manifest import TensorPack, sha256
from manifold.storage.catalog.holdings import Holding


def pack(holdings: Sequence[Holding], contents: Sequence[bytes]) -> tuple[TensorPack, bytes]:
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
