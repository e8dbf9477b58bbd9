"""The safetensors container, with its metadata, with BF16, and without torch.

`decode` and `encode` work on whole files in memory, such as deposits. `read` opens any other
safetensors file lazily, among them those of stock vLLM's `extract_hidden_states`.
"""

import math
import re
from dataclasses import replace
from functools import lru_cache
from typing import IO, Any

import numpy as np
import pydantic_core
import safetensors
import safetensors.numpy
from pydantic_core.core_schema import dict_schema, str_schema

from manifold import limits, validation
from manifold.codecs import arrays, json_limits
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput, ManifoldError, TooLarge
from manifold.schemas.tensors import Array, dtype_named

_DTYPES = {"BF16": "bfloat16", "BOOL": "bool"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_DEPOSIT_DTYPES = {"BF16", "F16", "F32", "F64", "I32", "I64"}
_HEADER_BYTES = 100_000_000  # The library's own limit.
_SPARE = 2**12  # Bytes and keys of a header that are kept for its few tensors.
_SMALL_FILE_BYTES = 2**17
_METADATA_FIRST = re.compile(rb'\{"__metadata__":(\{[^}]*\}),')
_METADATA = pydantic_core.SchemaValidator(dict_schema(str_schema(), str_schema()))


def header_end(head: bytes) -> int | None:
    """Return the offset at which the header ends, or None if `head` is not safetensors."""
    end = 8 + int.from_bytes(head[:8], "little")
    return end if head[8:9] == b"{" and end < _HEADER_BYTES else None


def read_header(data: bytes) -> dict[str, Any]:
    """Parse the JSON header at the start of `data`, which need not hold the tensors."""
    end = header_end(data)
    if end is None:
        raise InvalidInput(
            f"Its {len(data):,} bytes do not open like a safetensors file. {arrays.COPY_AGAIN}"
        )
    if len(data) < end:
        raise InvalidInput(f"The file ends early, inside its header. {arrays.COPY_AGAIN}")
    json_limits.require_within_limits(data[8:end], "Its safetensors header")
    try:
        header: dict[str, Any] = pydantic_core.from_json(data[8:end])
    except ValueError:
        raise InvalidInput(
            f"Its safetensors header is not valid JSON. {arrays.COPY_AGAIN}"
        ) from None
    return header


def decode(data: bytes, max_rows: int | None = None) -> tuple[dict[str, Array], dict[str, str]]:
    """Parse a whole file into its tensors, by name, and its metadata.

    A tensor may have `max_rows` rows, by default `limits.ROWS`.
    """
    max_rows = max_rows or limits.ROWS
    header = read_header(data)
    try:
        entries = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise InvalidInput(f"{_describe_error(error, header, data)} {arrays.COPY_AGAIN}") from None
    tensors = {}
    for name, entry in entries:
        if entry["dtype"] not in _DEPOSIT_DTYPES:
            raise InvalidInput(
                f"{_tensor_named(name)} is {entry['dtype']}. Save it as BF16, F16, F32 or F64."
            )
        if len(entry["shape"]) > 1 and entry["shape"][0] > max_rows:
            raise TooLarge(f"{_tensor_named(name)} has over {max_rows:,} rows. Split it.")
        try:
            values = np.frombuffer(entry["data"], dtype_named(_DTYPES[entry["dtype"]]))
            tensors[name] = values.reshape(entry["shape"])
        except ValueError:
            raise InvalidInput(f"{_tensor_named(name)} has an impossible shape.") from None
    return tensors, header.get("__metadata__") or {}


def decode_alike(data: bytes, max_rows: int) -> tuple[dict[str, Array], dict[str, str]]:
    """Like `decode`, but quick for small files that differ only in their metadata and values.

    Each layout of tensors is checked once. The arrays may be read-only views of `data`.
    """
    end = header_end(data) or 0
    parts = end <= len(data) <= _SMALL_FILE_BYTES and _METADATA_FIRST.match(data, 8, end)
    if parts:
        try:
            layout = _checked_layout(
                data[parts.end() : end].rstrip(b" "), len(data) - end, max_rows
            )
            metadata = _METADATA.validate_json(parts[1], strict=True)
        except (ManifoldError, ValueError):
            pass  # `decode` says what is wrong.
        else:
            return {
                name: np.ndarray(shape, dtype, data, end + offset)
                for name, shape, dtype, offset in layout
            }, metadata
    return decode(data, max_rows)


@lru_cache(maxsize=256)
def _checked_layout(
    entries: bytes, size: int, max_rows: int
) -> list[tuple[str, tuple[int, ...], np.dtype[Any], int]]:
    """Decode a file of zeros that has these entries. Return each name, shape, dtype and offset."""
    header = b'{"__metadata__":{},' + entries
    blank = len(header).to_bytes(8, "little") + header + bytes(size)
    tensors, stated = decode(blank, max_rows)[0], read_header(blank)
    return [(key, t.shape, t.dtype, stated[key]["data_offsets"][0]) for key, t in tensors.items()]


def view(data: bytes | bytearray | memoryview) -> tuple[dict[str, Array], dict[str, str]]:
    """Parse a file of Manifold's own like `decode`, but into views that copy nothing.

    A malformed entry raises ValueError, LookupError or TypeError.
    """
    start = header_end(bytes(data[:9])) or 0
    header = read_header(bytes(data[:start]))
    metadata = header.pop("__metadata__", None) or {}
    dtypes = {key: dtype_named(_DTYPES[key]) for key in {each["dtype"] for each in header.values()}}
    return {
        name: np.ndarray(
            each["shape"], dtypes[each["dtype"]], data, start + each["data_offsets"][0]
        )
        for name, each in header.items()
    }, metadata


def _tensor_named(name: str) -> str:
    return f"Its tensor {validation.quoted(name)}"


def _describe_error(error: Exception, header: dict[str, Any], data: bytes) -> str:
    """Say that the file is truncated if its header shows that, or else quote the library."""
    try:
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
        promised = (header_end(data) or 0) + max(ends)
    except (TypeError, LookupError, ValueError, OverflowError):
        promised = 0
    if isinstance(promised, int) and len(data) < promised < 2**64:
        return f"The file ends early: it has {len(data):,} of its {promised:,} bytes."
    return f"It is not a valid safetensors file ({validation.quoted(str(error))[1:-1]})."


def encode(tensors: dict[str, Array], metadata: dict[str, str] | None = None) -> bytes:
    """Serialise tensors and metadata as a file. Raises TooLarge if it could not be read back."""
    if metadata:
        _require_readable(metadata)
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    return safetensors.numpy.save(contiguous, metadata)


def _require_readable(metadata: dict[str, str]) -> None:
    size = len(pydantic_core.to_json(metadata))
    if size > _HEADER_BYTES - _SPARE or len(metadata) > limits.JSON_PARTS - _SPARE:
        raise TooLarge(
            f"Its metadata, of {len(metadata):,} keys and {size:,} bytes, is more than a "
            "safetensors header may hold."
        )


def looks_like(head: bytes) -> bool:
    return header_end(head) is not None


def read(stream: IO[bytes]) -> ArrayFile:
    """Open a file as lazy arrays. One that stock vLLM wrote also gets its axes."""
    size = arrays.size_of(stream)
    start = header_end(stream.read(9)) or 0
    stream.seek(0)
    header = read_header(stream.read(start))
    notes = {key: str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
    found = {key: _lazy_tensor(stream, size, start, key, entry) for key, entry in header.items()}
    if found.keys() == {"hidden_states", "token_ids"}:
        states, tokens = found["hidden_states"], found["token_ids"]
        if len(states.shape) == 3 and len(tokens.shape) == 1:
            both = [replace(states, axes=_vllm_axes(states, tokens)), tokens]
            return ArrayFile("vLLM", both, notes, usual_numbering="vllm", has_layer_subset=True)
    return ArrayFile("safetensors", list(found.values()), notes)


def _lazy_tensor(
    stream: IO[bytes], size: int, start: int, key: str, entry: dict[str, Any]
) -> LazyArray:
    shape, (first, end) = tuple(entry["shape"]), entry["data_offsets"]
    name = _DTYPES.get(entry["dtype"])
    dtype = dtype_named(name or "uint8")
    arrays.require_room(key, shape, dtype.itemsize if name else 0, size - start - first)
    if name and (first < 0 or end - first != math.prod(shape) * dtype.itemsize):
        raise ValueError("a tensor's offsets do not fit its shape")
    reader = arrays.stream_reader(lambda: (stream, start + first), shape, dtype)
    return arrays.lazy_array(key, shape, name or repr(entry["dtype"])[:16], reader)


def _vllm_axes(states: LazyArray, tokens: LazyArray) -> tuple[str, ...] | None:
    """Tell the position axis from the layer axis by the token count, or return None.

    An early vLLM connector put the layers first, and nothing else in the file says so.
    """
    first, second = (length == tokens.shape[0] for length in states.shape[:2])
    if first and (not second or tokens.shape[0] == 1):
        return "position", "layer", "width"
    return ("layer", "position", "width") if second and not first else None
