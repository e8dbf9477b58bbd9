"""numpy's `.npy`. An array of objects is listed and never read, since it is a pickle."""

import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import IO

import numpy as np
from numpy.lib import format as numpy_format

from manifold import limits
from manifold.codecs import arrays
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import TooLarge
from manifold.schemas.states import State
from manifold.schemas.tensors import Array

HEADER_BYTES = 2**14


def looks_like(head: bytes) -> bool:
    return head.startswith(numpy_format.MAGIC_PREFIX)


def read(stream: IO[bytes]) -> ArrayFile:
    """Open a `.npy` as one array, under the key `array`."""
    size = arrays.size_of(stream)
    return ArrayFile(
        "npy", [parse_header("array", stream.read(HEADER_BYTES), size, lambda: (stream, 0))]
    )


def parse_header(
    key: str, head: bytes, size: int, locate: Callable[[], tuple[IO[bytes], int]]
) -> LazyArray:
    """Make a lazy array from the start of a `.npy` of `size` bytes.

    `locate` returns a stream that holds the whole `.npy`, and the offset at which it starts.
    """
    header = io.BytesIO(head)
    with warnings.catch_warnings(action="ignore"):  # Of headers that Python 2 wrote.
        if numpy_format.read_magic(header) == (1, 0):
            shape, is_column_major, dtype = numpy_format.read_array_header_1_0(header)
        else:
            shape, is_column_major, dtype = numpy_format.read_array_header_2_0(header)
    offset = header.tell()
    arrays.require_room(key, shape, 0 if dtype.hasobject else dtype.itemsize, size - offset)

    def values() -> tuple[IO[bytes], int]:
        stream, start = locate()
        return stream, start + offset

    def transposed() -> Array:
        if size > limits.FILE_BYTES:
            raise TooLarge("It is too large to read in Fortran order. Save it in C order.")
        reader = arrays.stream_reader(values, shape[::-1], dtype)
        return LazyArray(key, shape[::-1], dtype.name, reader, key).read_all().T

    reader = (
        arrays.cached_reader(transposed)
        if is_column_major
        else arrays.stream_reader(values, shape, dtype)
    )
    return arrays.lazy_array(key, shape, dtype.name, reader)


def write(file: IO[bytes], states: Sequence[State], values: Iterable[Array], dtype: str) -> None:
    """Write one array, [rows, width], of every State's rows in order."""
    shape = (sum(state.rows for state in states), states[0].width)
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    numpy_format.write_array_header_1_0(file, header)
    file.writelines(tensor.tobytes() for tensor in values)
