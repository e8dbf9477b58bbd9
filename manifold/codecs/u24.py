"""Token ids as unsigned 24-bit words: three bytes a token, for any vocabulary up to 16.7M."""

from typing import Literal

import numpy as np

from manifold import validation
from manifold.errors import InvalidInput
from manifold.schemas import tensors

__all__ = ["decode", "encode"]

ByteOrder = Literal["little", "big"]

_LARGEST = 2**24 - 1


def encode(token_ids: object, *, byteorder: ByteOrder = "little") -> bytes:
    """Pack token ids into three bytes each.

    Args:
        token_ids: A flat sequence of integers: a list, a numpy array or a torch tensor.
        byteorder: The order of each id's three bytes.

    Returns:
        The packed ids.

    Raises:
        InvalidInput: The sequence is not flat, or an id is not from 0 to 2**24 - 1.
    """
    dtype, kept = _layout(byteorder)
    words = _checked(token_ids).astype(dtype)
    return words.view(np.uint8).reshape(-1, 4)[:, kept].tobytes()


def decode(data: bytes | bytearray | memoryview, *, byteorder: ByteOrder = "little") -> list[int]:
    """Unpack the token ids that `encode` packed.

    Args:
        data: Three bytes for each token.
        byteorder: The order in which they were packed.

    Returns:
        The token ids.

    Raises:
        InvalidInput: `data` is not bytes, or its length is not a multiple of three.
    """
    dtype, kept = _layout(byteorder)
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidInput(f"U24 data must be bytes, not {type(data).__name__}.")
    packed = np.frombuffer(bytes(data), np.uint8)
    if len(packed) % 3:
        raise InvalidInput(
            f"U24 data has three bytes a token, but this has {len(packed):,} bytes. "
            "It is cut short, or is not U24."
        )
    words = np.zeros((len(packed) // 3, 4), np.uint8)
    words[:, kept] = packed.reshape(-1, 3)
    token_ids: list[int] = words.view(dtype).ravel().tolist()
    return token_ids


def _layout(byteorder: ByteOrder) -> tuple[str, slice]:
    """Return the 32-bit dtype of that byte order, and which of its bytes a 24-bit word keeps."""
    validation.one_of(byteorder, ByteOrder, "byte order")
    return ("<u4", slice(0, 3)) if byteorder == "little" else (">u4", slice(1, 4))


def _checked(token_ids: object) -> tensors.Array:
    if isinstance(token_ids, list | tuple | range):
        # numpy would take True for 1, and a huge id for a float.
        odd = {kind for kind in set(map(type, token_ids)) if not _is_integer_type(kind)}
        if odd:
            raise _not_an_id(next(value for value in token_ids if type(value) in odd))
        try:
            ids = np.array(token_ids, dtype=np.int64)
        except OverflowError:
            raise _not_an_id(max(token_ids, key=abs)) from None
    else:
        ids = tensors.as_array(token_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidInput(
            f"Token ids must be a flat sequence of integers, not {ids.dtype} of shape "
            f"{list(ids.shape)}. Encode one sequence at a time."
        )
    outside = (ids < 0) | (ids > _LARGEST)
    if outside.any():
        raise _not_an_id(ids[outside][0].item())
    return ids


def _is_integer_type(kind: type) -> bool:
    return issubclass(kind, int | np.integer) and kind is not bool


def _not_an_id(value: object) -> InvalidInput:
    return InvalidInput(
        f"A token id is a whole number from 0 to {_LARGEST:,}, not {validation.quoted(value)}. "
        "Give one flat sequence, without padding or label masks."
    )
