"""The common form of a file of activations: arrays that are read on demand, and metadata.

Each format in `array_formats` opens a stream as an `ArrayFile`. The row readers and size checks
that those formats share are here too.
"""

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
from manifold.schemas.metadata import Value
from manifold.schemas.tensors import Array

Shape = tuple[int, ...]
Reader = Callable[[range], Array]
"""Reads the given rows of an array that is viewed as [all leading axes, last axis]."""

PLAIN = "plain values"
"""The dtype of a list or column that holds text or single numbers."""
COPY_AGAIN = "If it is still being written, ingest it later; otherwise copy it again."

# A number that stands apart in a key, as in `3`, `layer12` and `acts/-1`, but not `llama3`.
_NUMBER = re.compile(r"(?:(?<![^/_])-|(?<=layer)|(?<![^\W_]))[0-9]{1,9}(?![^\W_])", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class LazyArray:
    """One array of a file, read on demand. Whatever the file does not say of it is None."""

    key: str
    shape: Shape
    dtype: str
    read: Reader
    family: str
    """Its key with each number as `*`, such as `layer_*`, which related arrays share."""
    numbers: tuple[int, ...] = ()
    """The numbers in its key. Each counts as one more axis, ahead of the array's own."""
    axes: tuple[str, ...] | None = None
    layer: int | None = None
    numbering: LayerNumbering | None = None
    site: Site | None = None
    policy: Policy | None = None
    model: str | None = None
    request_id: str | None = None
    sample: str | None = None
    """Which sample of the file it is, if its family and numbers do not tell."""
    row: int | None = None
    """Its row number, if it is one row of a table."""
    token_ids: Array | None = None
    notes: Mapping[str, Value] | None = None
    """Metadata for the States of this array alone."""
    text: str | None = None

    @property
    def is_float(self) -> bool:
        """Whether it has values, at least one axis, and a dtype that a State can have."""
        return self.dtype in tensors.DTYPES and len(self.shape) > 0 and math.prod(self.shape) > 0

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith(("int", "uint", "bool"))

    def matches(self, key: str) -> bool:
        """Whether its key matches a pattern, in which only `*` is special."""
        return fnmatchcase(self.key, re.sub(r"[\[?]", r"[\g<0>]", key))

    def read_all(self, *, any_size: bool = False) -> Array:
        """Read the whole array, in its own shape. `any_size` lifts the limit on its values."""
        if not any_size and math.prod(self.shape) > limits.FILE_BYTES // 8:
            raise TooLarge(
                f"Its {validation.quoted(self.key)} is too large to read whole. Split it."
            )
        return self.read(range(math.prod(self.shape[:-1]))).reshape(self.shape)


@dataclass(frozen=True, slots=True)
class ArrayFile:
    """An opened file: its format's name, its arrays, and what else it says."""

    format: str
    arrays: list[LazyArray]
    notes: dict[str, str] = field(default_factory=dict)
    """Its text and single numbers, by key."""
    columns: list[LazyArray] = field(default_factory=list)
    """For a table whose rows became the arrays, its other columns. They may hold labels."""
    usual_numbering: LayerNumbering | None = None
    """The layer numbering of the program that writes such files. It is suggested, never assumed."""
    has_layer_subset: bool = False
    """Whether a layer axis holds only the requested layers, ascending, without naming them."""
    is_export: bool = False
    """Whether it is a table that Manifold exported, in which each array is a State."""


def lazy_array(key: str, shape: Shape, dtype: str, read: Reader, **fields: Any) -> LazyArray:
    """Make a `LazyArray`, with the family and numbers that its key implies."""
    if len(key) > limits.LABEL_LENGTH or len(shape) > 16:
        raise TooLarge(
            f"Its {validation.quoted(key)} has too long a key or too many axes. Mend it."
        )
    key = key.encode(errors="backslashreplace").decode()
    numbers = tuple(map(int, _NUMBER.findall(key)))
    return LazyArray(key, shape, dtype, read, _NUMBER.sub("*", key), numbers, **fields)


def memory_reader(array: Array) -> Reader:
    """Make a reader of an array in memory. It copies only the rows asked for, at any strides."""
    array = np.atleast_2d(array)
    return lambda rows: array[np.unravel_index(np.array(rows, np.intp), array.shape[:-1])]


def stream_reader(locate: Callable[[], tuple[IO[bytes], int]], shape: Shape, dtype: Any) -> Reader:
    """Make a reader of row-major values. `locate` returns their stream and their offset in it.

    It reads instead of mapping, since a mapped file that is truncated would end the process.
    """
    width = shape[-1] if shape else 1

    def read(rows: range) -> Array:
        stream, start = locate()
        found = np.empty((len(rows), width), dtype)
        for row, part in zip(rows, [found] if rows.step == 1 else found, strict=False):
            stream.seek(start + row * width * found.itemsize)
            if stream.readinto(part.reshape(-1).view(np.uint8)) < part.nbytes:  # type: ignore[attr-defined]
                raise InvalidInput(f"The file ends early. {COPY_AGAIN}")
        return tensors.as_array(found)

    return read


def cached_reader(load: Callable[[], Array]) -> Reader:
    """Make a reader of an array that can only be loaded whole. The first read loads it."""
    reader = cache(lambda: memory_reader(load()))
    return lambda rows: reader()(rows)


def size_of(stream: IO[bytes]) -> int:
    """Return a stream's size, and rewind it."""
    size = stream.seek(0, 2)
    stream.seek(0)
    return size


def require_room(key: str, shape: Shape, itemsize: int, room: int) -> None:
    """Check that `shape` is valid, and that its values fit in the `room` bytes that are left."""
    if not all(type(length) is int and length >= 0 for length in shape):
        raise InvalidInput(f"Its {validation.quoted(key)} has an impossible shape. Save it again.")
    if math.prod(shape) * itemsize > room:
        raise InvalidInput(
            f"The file ends early: {validation.quoted(key)} is {validation.quoted(list(shape))}, "
            f"and has only {max(room, 0):,} bytes. {COPY_AGAIN}"
        )


def require_no_bomb(unpacked: int, packed: int) -> None:
    """Refuse a file that would unpack to far more than its own size."""
    if unpacked > max(limits.UNPACKED_BYTES, limits.UNPACKED_RATIO * packed):
        raise TooLarge(
            f"Its {packed:,} bytes would unpack to over {limits.UNPACKED_RATIO} times as many, "
            "which activations do not. If it is sound, save it without compression."
        )


@contextmanager
def parse_errors(format_name: str) -> Iterator[None]:
    """Raise any error of the block as `InvalidInput`, naming the format.

    Libraries meet a broken file with exceptions of every kind.
    """
    try:
        yield
    except ManifoldError:
        raise
    except Exception as error:
        cause = validation.quoted(str(error).partition("\n")[0] or type(error).__name__)[1:-1]
        raise InvalidInput(
            f"It is not a valid {format_name} file ({cause}). {COPY_AGAIN}"
        ) from None
