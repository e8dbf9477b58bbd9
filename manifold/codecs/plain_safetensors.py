"""Safetensors files that are not deposits, among them stock vLLM's `extract_hidden_states`."""

import math
from dataclasses import replace
from typing import IO, Any

from manifold.codecs import arrays, safetensors
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.schemas import tensors

_DTYPES = {"BF16": "bfloat16", "BOOL": "bool"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}


def looks_like(head: bytes) -> bool:
    return safetensors.header_end(head) is not None


def contents(stream: IO[bytes]) -> ArrayFile:
    size = arrays.size_of(stream)
    start = safetensors.header_end(stream.read(9)) or 0
    stream.seek(0)
    header = safetensors.read_header(stream.read(start))
    notes = {key: str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
    found = {key: _tensor(stream, size, start, key, entry) for key, entry in header.items()}
    if found.keys() == {"hidden_states", "token_ids"}:
        states, tokens = found["hidden_states"], found["token_ids"]
        if len(states.shape) == 3 and len(tokens.shape) == 1:
            both = [replace(states, axes=_vllm_axes(states, tokens)), tokens]
            return ArrayFile("vLLM", both, notes, usual_numbering="vllm", some_layers=True)
    return ArrayFile("safetensors", list(found.values()), notes)


def _tensor(stream: IO[bytes], size: int, start: int, key: str, entry: dict[str, Any]) -> LazyArray:
    shape, (first, end) = tuple(entry["shape"]), entry["data_offsets"]
    name = _DTYPES.get(entry["dtype"])
    dtype = tensors.dtype_named(name or "uint8")
    arrays.require_room(key, shape, dtype.itemsize if name else 0, size - start - first)
    if name and (first < 0 or end - first != math.prod(shape) * dtype.itemsize):
        raise ValueError("a tensor's offsets do not fit its shape")
    read = arrays.on_disk(lambda: (stream, start + first), shape, dtype)
    return arrays.lazy_array(key, shape, name or repr(entry["dtype"])[:16], read)


def _vllm_axes(states: LazyArray, tokens: LazyArray) -> tuple[str, ...] | None:
    """An early connector put the layers first, and only the count of tokens tells."""
    first, second = (length == tokens.shape[0] for length in states.shape[:2])
    if first and (not second or tokens.shape[0] == 1):
        return "position", "layer", "width"
    return ("layer", "position", "width") if second and not first else None
