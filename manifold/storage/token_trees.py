"""Token sequences as trees of shared chunks, so that a history's tokens are stored once.

A sequence is cut wherever its last few tokens hash to a chosen value. The same stretch is then cut
alike wherever it stands: in a reply, in each later prompt, in a branch, or after a template has
rewritten what comes before it. The chunks' keys are cut in the same way, level by level, up to one
root. A chunk is a byte for its level, and then U24 tokens at level 0 or 64-bit keys above that.

A migration builds these trees and must do so alike on every machine, so this recipe never changes.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from manifold.schemas.tensors import Array

ChunkWriter = Callable[[list[bytes]], list[int]]
"""Stores those chunks that are new, and returns the key of each."""

TOKEN_BYTES = 3
_TOKENS_PER_CHUNK = 64
_KEYS_PER_CHUNK = 8
_WINDOW = 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def build(tokens: bytes, write: ChunkWriter) -> int:
    """Store U24 tokens as a tree, and return the key of its root."""
    rows = np.frombuffer(tokens, np.uint8).reshape(-1, TOKEN_BYTES)
    ids = rows @ np.array([1, 2**8, 2**16])
    keys = write([b"\0" + rows[part].tobytes() for part in _cut(ids, _TOKENS_PER_CHUNK)])
    level = 0
    while len(keys) > 1:
        level, below = level + 1, np.array(keys, "<i8")
        keys = write([bytes([level]) + below[p].tobytes() for p in _cut(below, _KEYS_PER_CHUNK)])
    return keys[0]


def level(chunk: bytes) -> int:
    """Return a chunk's height in its tree. Only those of level 0 hold tokens."""
    return chunk[0]


def tokens(chunk: bytes) -> bytes:
    """Return the U24 tokens that a chunk holds itself."""
    return b"" if level(chunk) else chunk[1:]


def children(chunk: bytes) -> list[int]:
    """Return the keys of the chunks directly below a chunk, in order."""
    return np.frombuffer(chunk, "<i8", offset=1).tolist() if level(chunk) else []


def _cut(values: Array, usual: int) -> Iterator[slice]:
    """Cut values by their content, into parts of a quarter to four times the usual length."""
    shortest, longest = usual // 4, usual * 4
    padded = np.pad(values.astype(np.uint64), (_WINDOW - 1, 0))
    hashes = np.zeros(len(values), np.uint64)
    for offset in range(_WINDOW):
        hashes = (hashes + padded[offset : offset + len(values)] + np.uint64(1)) * _MULTIPLIER
    chosen = np.flatnonzero((hashes >> np.uint64(32)) % np.uint64(usual - shortest) == 0) + 1
    cuts = [0]
    for end in [*chosen.tolist(), len(values)]:
        cuts += range(cuts[-1] + longest, end, longest)
        if end - cuts[-1] >= shortest and end < len(values):
            cuts.append(end)
    return (slice(*bounds) for bounds in pairwise([*cuts, len(values)]))
