"""State ids, content hashes and checksums, all xxh3.

Stored values depend on every byte of these recipes, so they never change.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

from manifold.schemas.tensors import Array

_VERSION = "manifold-state-1"


def state_id(tensor: Array, *, layer: int, site: str, policy: str, model: str, origin: str) -> str:
    """Compute a State's id.

    It is the xxh3-128 of the fields, each after its length as 8 little-endian bytes.
    """
    before, after = _shared_fields(tensor.dtype, tensor.shape, layer, site, policy, model)
    return content_hash(b"".join((before, tensor.tobytes(), after, _field(origin))))


@lru_cache(maxsize=256)
def _shared_fields(
    dtype: np.dtype[Any], shape: tuple[int, int], layer: int, *names: str
) -> tuple[bytes, bytes]:
    """Encode what stands before a tensor's bytes, and what stands between them and the origin."""
    rows, width = shape
    before = b"".join(map(_field, (_VERSION, dtype.name, f"{rows},{width}")))
    size = (rows * width * dtype.itemsize).to_bytes(8, "little")
    return before + size, b"".join(map(_field, (f"{layer:d}", *names)))


def _field(text: str) -> bytes:
    data = text.encode()
    return len(data).to_bytes(8, "little") + data


def content_hash(data: bytes | bytearray | memoryview) -> str:
    """Return the xxh3-128 of some bytes, as 32 hex digits."""
    return xxhash.xxh3_128_hexdigest(data)


def stream_hash(parts: Iterable[bytes | bytearray | memoryview]) -> str:
    """Return the `content_hash` of the parts joined, without joining them."""
    running = xxhash.xxh3_128()
    for part in parts:
        running.update(part)
    return running.hexdigest()


def checksum(data: bytes | memoryview) -> int:
    """Return a 63-bit hash, which fits SQLite's signed integers."""
    return xxhash.xxh3_64_intdigest(data) >> 1
