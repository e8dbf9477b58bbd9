"""The form that every file of activations is opened into: lazy arrays, and what the file says."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import IO, Any

import numpy as np

from manifold import limits, validation
from manifold.errors import InvalidInput, ManifoldError, TooLarge
from manifold.schemas import tensors
from manifold.schemas.literals import LayerNumbering, Policy, Site
from manifold.schemas.tensors import Array

Shape = tuple[int, ...]
Reader = Callable[[range], Array]
"""Gives these rows of an array that is seen as [everything else, its last axis]."""

PLAIN = "plain values"
"""The dtype of a list or a column of text or single numbers."""
COPY_AGAIN = "If it is still being written, ingest it later; otherwise copy it again."

# A number that stands apart in a key, as in `3`, `layer12` and `acts/-1`, but not `llama3`.
_NUMBER = re.compile(r"(?:(?<![^/_])-|(?<=layer)|(?<![^\W_]))[0-9]{1,9}(?![^\W_])", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class LazyArray:
    """One array. Whatever the file does not say of it is None."""

    key: str
    shape: Shape
    dtype: str
    read: Reader
    family: str
    """What it has in common with the arrays that belong with it, such as `layer_*`."""
    numbers: tuple[int, ...] = ()
    """What the stars stand for. Each is one more axis, ahead of the array's own."""
    axes: tuple[str, ...] | None = None
    layer: int | None = None
    numbering: LayerNumbering | None = None
    site: Site | None = None
    policy: Policy | None = None
    model: str | None = None
    request_id: str | None = None
    sample: str | None = None
    """Its place in the file, if its family and numbers do not tell."""
    row: int | None = None
    """Of the table that it is one row of."""
    token_ids: Array | None = None
    notes: Mapping[str, str] | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype in tensors.DTYPES and len(self.shape) > 0 and math.prod(self.shape) > 0

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith(("int", "uint", "bool"))

    def fits(self, key: str) -> bool:
        """In `key`, only `*` is special."""
        return fnmatchcase(self.key, re.sub(r"[\[?]", r"[\g<0>]", key))

    def read_all(self) -> Array:
        if math.prod(self.shape) > limits.FILE_BYTES // 8:
            raise TooLarge(
                f"Its {validation.quoted(self.key)} is too large to read whole. Split it."
            )
        return self.read(range(math.prod(self.shape[:-1]))).reshape(self.shape)


@dataclass(frozen=True, slots=True)
class ArrayFile:
    format: str
    arrays: list[LazyArray]
    notes: dict[str, str] = field(default_factory=dict)
    """Its text and single numbers, by key."""
    columns: list[LazyArray] = field(default_factory=list)
    """Of a table whose rows are the arrays, the columns that were not used for that."""
    usual_numbering: LayerNumbering | None = None
    """That of the program which writes such files. It is offered, and never assumed."""
    some_layers: bool = False
    """A layer axis holds the layers that were asked for, ascending, and does not say which."""


def lazy_array(key: str, shape: Shape, dtype: str, read: Reader, **said: Any) -> LazyArray:
    if len(key) > limits.LABEL_LENGTH or len(shape) > 16:
        raise TooLarge(
            f"Its {validation.quoted(key)} has too long a key or too many axes. Mend it."
        )
    key = key.encode(errors="backslashreplace").decode()
    numbers = tuple(map(int, _NUMBER.findall(key)))
    return LazyArray(key, shape, dtype, read, _NUMBER.sub("*", key), numbers, **said)


def in_memory(array: Array) -> Reader:
    """Only the rows that are asked for are copied, whatever the array's strides."""
    array = np.atleast_2d(array)
    return lambda rows: array[np.unravel_index(np.array(rows, np.intp), array.shape[:-1])]


def on_disk(place: Callable[[], tuple[IO[bytes], int]], shape: Shape, dtype: Any) -> Reader:
    """Of row-major values. It reads and does not map, as a file cut short would end the process."""
    width = shape[-1] if shape else 1

    def read(rows: range) -> Array:
        stream, start = place()
        found = np.empty((len(rows), width), dtype)
        for row, part in zip(rows, [found] if rows.step == 1 else found, strict=False):
            stream.seek(start + row * width * found.itemsize)
            if stream.readinto(part.reshape(-1).view(np.uint8)) < part.nbytes:  # type: ignore[attr-defined]
                raise InvalidInput(f"The file ends early. {COPY_AGAIN}")
        return tensors.as_array(found)

    return read


def once(load: Callable[[], Array]) -> Reader:
    """Of an array that can only be read whole."""
    reader = cache(lambda: in_memory(load()))
    return lambda rows: reader()(rows)


def size_of(stream: IO[bytes]) -> int:
    size = stream.seek(0, 2)
    stream.seek(0)
    return size


def require_room(key: str, shape: Shape, itemsize: int, room: int) -> None:
    if not all(type(length) is int and length >= 0 for length in shape):
        raise InvalidInput(f"Its {validation.quoted(key)} has an impossible shape. Save it again.")
    if math.prod(shape) * itemsize > room:
        raise InvalidInput(
            f"The file ends early: {validation.quoted(key)} is {validation.quoted(list(shape))}, and has "
            f"only {max(room, 0):,} bytes. {COPY_AGAIN}"
        )


def require_no_bomb(unpacked: int, packed: int) -> None:
    if unpacked > max(limits.UNPACKED_BYTES, limits.UNPACKED_RATIO * packed):
        raise TooLarge(
            f"Its {packed:,} bytes would unpack to over {limits.UNPACKED_RATIO} times as many, "
            "which activations do not. If it is sound, save it without compression."
        )


@contextmanager
def parse_errors(what: str) -> Iterator[None]:
    """Libraries meet a broken file with any exception at all."""
    try:
        yield
    except ManifoldError:
        raise
    except Exception as error:
        cause = validation.quoted(str(error).partition("\n")[0] or type(error).__name__)[1:-1]
        raise InvalidInput(f"It is not a valid {what} file ({cause}). {COPY_AGAIN}") from None
