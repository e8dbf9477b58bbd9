"""State ids, content hashes and checksums, all xxh3.

Stored values depend on every byte of these recipes, so they never change.
"""

from collections.abc import Iterable

import xxhash

from manifold.schemas.tensors import Array, dtype_name

_VERSION = b"manifold-state-1"


def state_id(tensor: Array, *, layer: int, site: str, policy: str, model: str, origin: str) -> str:
    """Compute a State's id.

    It is the xxh3-128 of the fields, each after its length as 8 little-endian bytes.
    """
    rows, width = tensor.shape
    fields = (
        _VERSION,
        dtype_name(tensor.dtype).encode(),
        b"%d,%d" % (rows, width),
        tensor.tobytes(),
        b"%d" % layer,
        site.encode(),
        policy.encode(),
        model.encode(),
        origin.encode(),
    )
    prefixed = [part for field in fields for part in (len(field).to_bytes(8, "little"), field)]
    return content_hash(b"".join(prefixed))


def content_hash(data: bytes | memoryview) -> str:
    """Return the xxh3-128 of some bytes, as 32 hex digits."""
    return xxhash.xxh3_128_hexdigest(data)


def stream_hash(parts: Iterable[bytes | memoryview]) -> str:
    """Return the `content_hash` of the parts joined, without joining them."""
    running = xxhash.xxh3_128()
    for part in parts:
        running.update(part)
    return running.hexdigest()


def checksum(data: bytes) -> int:
    """Return a 63-bit hash, which fits SQLite's signed integers."""
    return xxhash.xxh3_64_intdigest(data) >> 1
