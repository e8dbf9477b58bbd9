"""llama.cpp's control vectors: a GGUF file of `direction.<k>` tensors.

The `gguf` package maps a path and walks whatever counts the file claims, so it suits neither an
upload nor a stray model of many gigabytes. The tests check this reader against its writer.
"""

import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import IO, Any

from manifold import limits, validation
from manifold.codecs import arrays
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput, TooLarge
from manifold.schemas import tensors
from manifold.schemas.literals import LayerNumbering
from manifold.schemas.states import State
from manifold.schemas.tensors import Array

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_DTYPES = {0: "float32", 1: "float16", 28: "float64", 30: "bfloat16"}
_HEADER_BYTES = 2**22
_ALIGNMENT = 32
_UINT32, _TENSOR_F32 = 4, 0


def looks_like(head: bytes) -> bool:
    return head.startswith(b"GGUF") and b"\0" in head[4:8]


def read(stream: IO[bytes]) -> ArrayFile:
    """Open a control vector, with an array for each direction. Any other GGUF is refused."""
    size = arrays.size_of(stream)
    header = _HeaderReader(stream.read(_HEADER_BYTES))
    _, version, tensor_count, key_count = header.numbers("IIQQ")
    if version not in (2, 3):
        raise InvalidInput("It is not little-endian GGUF of version 2 or 3. Convert it.")
    notes = {}
    for _ in range(key_count):
        key, value = header.text(), header.value(*header.numbers("I"))
        if key == "general.architecture" and value != "controlvector":
            raise InvalidInput(
                f"It is a GGUF of {validation.quoted(value)}, not a control vector. Leave it out."
            )
        if value is not None:
            notes[key] = str(value)
    if tensor_count > limits.LAYER:
        raise TooLarge(f"It claims {tensor_count:,} tensors, too many for a control vector.")
    listed = [header.tensor() for _ in range(tensor_count)]
    start = header.offset + -header.offset % int(notes.get("general.alignment", 32))
    if len({key for key, *_ in listed}) < len(listed):
        raise InvalidInput("It repeats a direction, which llama.cpp would sum. Sum them first.")
    found = [
        _direction(stream, size, key, shape, kind, start + offset)
        for key, shape, kind, offset in listed
    ]
    stated = notes.get("manifold.numbering")
    numbering = validation.one_of(stated, LayerNumbering, "numbering") if stated else None
    return ArrayFile("GGUF", [replace(each, numbering=numbering) for each in found], notes)


def _direction(
    stream: IO[bytes], size: int, key: str, shape: arrays.Shape, kind: int, start: int
) -> LazyArray:
    if not re.fullmatch(r"direction\.[0-9]{1,9}", key) or len(shape) != 1 or kind not in _DTYPES:
        raise InvalidInput(
            f"Its tensor {validation.quoted(key)} is not a 1-D float `direction.<k>`, so it is no "
            "control vector. Check the program that wrote it."
        )
    dtype = tensors.dtype_named(_DTYPES[kind])
    arrays.require_room(key, shape, dtype.itemsize, size - start)
    reader = arrays.stream_reader(lambda: (stream, start), shape, dtype)
    return arrays.lazy_array(
        key, shape, dtype.name, reader, axes=("layer", "width"), policy="derived"
    )


class _HeaderReader:
    """Reads a header's values one after another."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def text(self) -> str:
        return self._take(*self.numbers("Q")).decode(errors="replace")

    def value(self, kind: int) -> object:
        """Read a metadata value of this GGUF type. An array is skipped, and gives None."""
        if kind != _ARRAY:
            return self.text() if kind == _STRING else self.numbers(_SCALARS[kind])[0]
        inner, count = self.numbers("IQ")
        for _ in range(count):
            self.value(inner)
        return None

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Read a tensor's name, shape, type and offset."""
        key, shape = self.text(), self.numbers(f"{self.numbers('I')[0]}Q")
        kind, offset = self.numbers("IQ")
        return key, shape, kind, offset

    def _take(self, size: int) -> bytes:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self._data):
            raise InvalidInput(f"Its GGUF header is cut short, or too long. {arrays.COPY_AGAIN}")
        return self._data[start : self.offset]


def write(file: IO[bytes], states: Sequence[State], values: Iterable[Array], dtype: str) -> None:
    """Write a control vector from one float32 row for each layer. Block i is `direction.i`."""
    texts = {
        "general.architecture": "controlvector",
        "controlvector.model_hint": states[0].architecture or "unknown",
        "manifold.model": states[0].model,
        "manifold.numbering": "block",
    }
    head = struct.pack("<4sIQQ", b"GGUF", 3, len(states), len(texts) + 1)
    for key, text in texts.items():
        head += _pack_string(key) + struct.pack("<I", _STRING) + _pack_string(text)
    head += _pack_string("controlvector.layer_count") + struct.pack("<II", _UINT32, len(states))
    data = [_pad(row.tobytes()) for row in values]
    for number, state in enumerate(states):
        place = struct.pack("<IQIQ", 1, state.width, _TENSOR_F32, number * len(data[0]))
        head += _pack_string(f"direction.{state.layer}") + place
    file.writelines([_pad(head), *data])


def _pack_string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _pad(data: bytes) -> bytes:
    return data + bytes(-len(data) % _ALIGNMENT)
