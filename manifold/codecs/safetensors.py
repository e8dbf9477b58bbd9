"""The safetensors container, with its metadata, with BF16, and without torch."""

from typing import Any

import numpy as np
import pydantic_core
import safetensors
import safetensors.numpy

from manifold import limits, validation
from manifold.codecs import json_limits
from manifold.errors import InvalidInput, TooLarge
from manifold.schemas.tensors import Array, dtype_named

_DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "I32": "int32",
    "I64": "int64",
}
_COPY_AGAIN = "If it is still being written, ingest it later; otherwise copy it again."


def header_end(head: bytes) -> int | None:
    """Where the header ends, if `head` opens like a safetensors file."""
    end = 8 + int.from_bytes(head[:8], "little")
    return end if head[8:9] == b"{" and end < 100_000_000 else None


def read_header(data: bytes) -> dict[str, Any]:
    end = header_end(data)
    if end is None:
        raise InvalidInput(
            f"Its {len(data):,} bytes do not open like a safetensors file. {_COPY_AGAIN}"
        )
    if len(data) < end:
        raise InvalidInput(f"The file ends early, inside its header. {_COPY_AGAIN}")
    json_limits.require_within_limits(data[8:end], "Its safetensors header")
    try:
        header: dict[str, Any] = pydantic_core.from_json(data[8:end])
    except ValueError:
        raise InvalidInput(f"Its safetensors header is not valid JSON. {_COPY_AGAIN}") from None
    return header


def decode(data: bytes) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors and the metadata."""
    header = read_header(data)
    try:
        entries = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise InvalidInput(f"{_explain(error, header, data)} {_COPY_AGAIN}") from None
    tensors = {}
    for name, entry in entries:
        if entry["dtype"] not in _DTYPES:
            raise InvalidInput(
                f"{_its(name)} is {entry['dtype']}. Save it as BF16, F16, F32 or F64."
            )
        if len(entry["shape"]) > 1 and entry["shape"][0] > limits.ROWS:
            raise TooLarge(f"{_its(name)} has over {limits.ROWS:,} rows. Split it.")
        try:
            values = np.frombuffer(entry["data"], dtype_named(_DTYPES[entry["dtype"]]))
            tensors[name] = values.reshape(entry["shape"])
        except ValueError:
            raise InvalidInput(f"{_its(name)} has an impossible shape.") from None
    return tensors, header.get("__metadata__") or {}


def _its(name: str) -> str:
    return f"Its tensor {validation.quoted(name)}"


def _explain(error: Exception, header: dict[str, Any], data: bytes) -> str:
    try:
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
        promised = (header_end(data) or 0) + max(ends)
    except (TypeError, LookupError, ValueError, OverflowError):
        promised = 0
    if isinstance(promised, int) and len(data) < promised < 2**64:
        return f"The file ends early: it has {len(data):,} of its {promised:,} bytes."
    return f"It is not a valid safetensors file ({validation.quoted(str(error))[1:-1]})."


def encode(tensors: dict[str, Array], metadata: dict[str, str] | None = None) -> bytes:
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    return safetensors.numpy.save(contiguous, metadata)
