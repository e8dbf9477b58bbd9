import struct
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from manifold.schemas.states import State
from manifold.schemas.tensors import Array

_ALIGNMENT = 32
_UINT32, _STRING, _F32 = 4, 8, 0


def write(file: BinaryIO, states: Sequence[State], values: Iterable[Array], dtype: str) -> None:
    """A control vector, from one float32 row for each layer. Block i is `direction.i`."""
    texts = {
        "general.architecture": "controlvector",
        "controlvector.model_hint": states[0].architecture or "unknown",
        "manifold.model": states[0].model,
        "manifold.numbering": "block",
    }
    head = struct.pack("<4sIQQ", b"GGUF", 3, len(states), len(texts) + 1)
    for key, text in texts.items():
        head += _packed(key) + struct.pack("<I", _STRING) + _packed(text)
    head += _packed("controlvector.layer_count") + struct.pack("<II", _UINT32, len(states))
    data = [_aligned(row.tobytes()) for row in values]
    for number, state in enumerate(states):
        place = struct.pack("<IQIQ", 1, state.width, _F32, number * len(data[0]))
        head += _packed(f"direction.{state.layer}") + place
    file.writelines([_aligned(head), *data])


def _packed(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _aligned(data: bytes) -> bytes:
    return data + bytes(-len(data) % _ALIGNMENT)
