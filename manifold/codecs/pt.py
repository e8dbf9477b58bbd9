"""PyTorch's `.pt`. It is loaded with `weights_only`, since a full unpickle runs the file's code."""

import pickle
import pickletools
import re
import struct
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from itertools import islice
from typing import IO, Any

import numpy as np

from manifold import extras, limits, validation
from manifold.codecs import arrays, npz
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput, TooLarge
from manifold.schemas import tensors
from manifold.schemas.states import State
from manifold.schemas.tensors import Array

_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_STORAGE_OF = {"bfloat16": "BFloat16", "float16": "Half", "float32": "Float", "float64": "Double"}
_PLAIN = (str, int, float, bool, type(None))
_ALIGNMENT = 64
_ENTRY_HEADER = 30 + 20 + 4  # The fixed part, the zip64 field, and the start of the padding field.


def looks_like(head: bytes) -> bool:
    return npz.first_member_name(head).endswith(b"/data.pkl") or head[2:].startswith(_LEGACY_MAGIC)


def read(stream: IO[bytes]) -> ArrayFile:
    """Open what `torch.save` wrote. Tensors and lists become arrays, and single values notes."""
    size = arrays.size_of(stream)
    torch = _import_torch()
    found: list[LazyArray] = []
    notes: dict[str, str] = {}
    unpacked = 0
    parts = _walk(_load(torch, stream, size), ())
    for key, value in islice(parts, limits.ARRAYS):
        if isinstance(value, torch.Tensor):
            unpacked += value.numel() * value.element_size()
            found.append(_lazy_tensor(key, value))
        elif isinstance(value, np.ndarray):
            unpacked += value.nbytes
            dtype = arrays.PLAIN if value.dtype.hasobject else "int64"
            found.append(arrays.lazy_array(key, value.shape, dtype, arrays.memory_reader(value)))
        elif isinstance(value, str | int | float):
            notes[key] = str(value)
        # Views and repeats let a small file stand for any number of values.
        arrays.require_no_bomb(unpacked, size)
    if next(parts, None):
        raise TooLarge(f"It has over {limits.ARRAYS:,} parts. Stack its tensors, or split it.")
    return ArrayFile("pt", found, notes)


def _import_torch() -> Any:
    try:
        torch = import_module("torch")
    except ImportError as error:
        problem = str(error)
    else:
        if torch.__version__ >= "2.6":  # It compares as a version.
            return torch
        problem = f"{torch.__version__} can be made to run a file's code"
    raise extras.missing("torch", "Reading a .pt file", "torch 2.6 or later", problem)


def _load(torch: Any, stream: IO[bytes], size: int) -> object:
    """Call `torch.load`, memory-mapping the file if it is on disk and uncompressed."""
    path, can_map = getattr(stream, "name", None), False
    if stream.read(2) == b"PK":
        members = npz.open_zip(stream).infolist()
        can_map = path is not None and not any(member.compress_type for member in members)
        can_map = can_map and not str(path).endswith(".safetensors")  # Torch would trust that.
    if size > limits.FILE_BYTES and not can_map:
        raise TooLarge("It is too large to read whole. Save it again with a recent torch.")
    stream.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            source = path if can_map else stream
            return torch.load(source, weights_only=True, map_location="cpu", mmap=can_map)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        what = validation.quoted(culprit[1]) if culprit else "something other than tensors"
        raise InvalidInput(
            f"It pickles {what}, which weights_only refuses, and a full unpickle would run the "
            "file's code. Where you trust it, load it and save plain tensors, or a .npy."
        ) from None


def _walk(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    """Yield every container and leaf under a key such as `hidden_states/3`.

    A list of integers, or of other plain values, is one leaf.
    """
    if len(path) > 16:
        raise InvalidInput("It is nested over 16 deep, or holds itself. Flatten it.")
    key = "/".join(path) or "tensor"
    if isinstance(value, list | tuple) and value and all(type(each) is int for each in value):
        yield key, np.array(value, np.int64) if max(map(abs, value)) < 2**63 else None
        return
    if isinstance(value, list | tuple) and value and all(type(each) in _PLAIN for each in value):
        yield key, np.array(value, object)
        return
    yield key, value
    if isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            step = str(name) if isinstance(name, str | int | float) else type(name).__name__
            yield from _walk(inner, (*path, step[: limits.LABEL_LENGTH]))


def _lazy_tensor(key: str, tensor: Any) -> LazyArray:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return arrays.lazy_array(
        key, tuple(tensor.shape), dtype, arrays.cached_reader(lambda: _view(tensor))
    )


def _view(tensor: Any) -> tensors.Array:
    return tensors.as_array(tensor.resolve_neg())


def write(file: IO[bytes], states: Sequence[State], values: Iterable[Array], dtype: str) -> None:
    """Write one tensor, [rows, width], of every State's rows. It streams, and needs no torch."""
    rows = sum(state.rows for state in states)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(
            zipfile.ZipInfo("archive/data.pkl"), _tensor_pickle(rows, states[0].width, dtype)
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


def _tensor_pickle(rows: int, width: int, dtype: str) -> bytes:
    """Pickle the call by which torch rebuilds a contiguous tensor from the storage named 0."""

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
