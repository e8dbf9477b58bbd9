"""A State's id. Stored ids depend on every byte of this recipe, so it never changes."""

from collections.abc import Iterable

import xxhash

from manifold.schemas.tensors import Array, dtype_name

_VERSION = b"manifold-state-1"


def state_id(tensor: Array, *, layer: int, site: str, policy: str, model: str, origin: str) -> str:
    """xxh3-128 over the fields, each after its length as 8 little-endian bytes."""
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


def content_hash(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def stream_hash(parts: Iterable[bytes]) -> str:
    """The `content_hash` of the parts joined."""
    running = xxhash.xxh3_128()
    for part in parts:
        running.update(part)
    return running.hexdigest()


def checksum(data: bytes) -> int:
    """A short hash that fits SQLite's signed integers."""
    return xxhash.xxh3_64_intdigest(data) >> 1
