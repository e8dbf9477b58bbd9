"""Undo a single flipped bit in a small piece of data whose checksum is known.

A tensor's loss costs one State, but a manifest's or a catalog chunk's costs the whole snapshot.
These are small enough to try every bit, and their SHA-256 proves the result.
"""

from collections.abc import Callable

_MAX_BYTES = 2**16
"""The work grows with the square of the size."""


def undo(data: bytes, is_right: Callable[[bytearray], bool]) -> bytes | None:
    """Return the data one bit away from `data` that `is_right` accepts, if there is any."""
    if len(data) > _MAX_BYTES:
        return None
    trial = bytearray(data)
    for offset, byte in enumerate(data):
        for bit in range(8):
            trial[offset] = byte ^ 1 << bit
            if is_right(trial):
                return bytes(trial)
        trial[offset] = byte
    return None
