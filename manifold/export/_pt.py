import pickle
import pickletools
import struct
import zipfile
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from manifold.schemas.states import State
from manifold.schemas.tensors import Array

_STORAGE_OF = {"bfloat16": "BFloat16", "float16": "Half", "float32": "Float", "float64": "Double"}
_ALIGNMENT = 64
_ENTRY_HEADER = 30 + 20 + 4  # The fixed part, the zip64 field, and the start of the padding field.


def write(file: BinaryIO, states: Sequence[State], values: Iterable[Array], dtype: str) -> None:
    """One tensor, [rows, width], of every State's rows in order. It streams, and needs no torch."""
    rows = sum(state.rows for state in states)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(
            zipfile.ZipInfo("archive/data.pkl"), _pickled(rows, states[0].width, dtype)
        )
        archive.writestr(zipfile.ZipInfo("archive/byteorder"), "little")
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")
        entry = zipfile.ZipInfo("archive/data/0")
        # Padded as torch pads, so that `mmap=True` finds the values aligned.
        padding = -(file.tell() + _ENTRY_HEADER + len(entry.filename)) % _ALIGNMENT
        entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
        with archive.open(entry, "w", force_zip64=True) as storage:
            for tensor in values:
                storage.write(tensor.tobytes())


def _pickled(rows: int, width: int, dtype: str) -> bytes:
    """The call by which torch rebuilds a contiguous tensor from the storage named 0."""

    def plain(*values: object) -> bytes:
        return b"".join(pickletools.optimize(pickle.dumps(v, protocol=2))[2:-1] for v in values)

    def name(module: str, member: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{member}\n".encode()

    def tuple_of(*parts: bytes) -> bytes:
        return pickle.MARK + b"".join(parts) + pickle.TUPLE

    kind = name("torch", f"{_STORAGE_OF[dtype]}Storage")
    storage = tuple_of(plain("storage"), kind, plain("0", "cpu", rows * width)) + pickle.BINPERSID
    hooks = name("collections", "OrderedDict") + plain(()) + pickle.REDUCE
    arguments = tuple_of(storage, plain(0, (rows, width), (width, 1), False), hooks)
    call = name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
    return pickle.PROTO + b"\x02" + call + pickle.STOP
