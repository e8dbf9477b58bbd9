"""The formats that activations come in, other than sigcap. A new one is a module and a line."""

from collections.abc import Callable
from typing import IO, NamedTuple

from manifold.codecs import gguf, npy, npz, plain_safetensors, pt, tables, vllm_lens
from manifold.codecs.arrays import Contents


class Format(NamedTuple):
    name: str
    looks_like: Callable[[bytes], bool]
    """Given the start of a file."""
    open: Callable[[IO[bytes]], Contents]
    """It reads as little as it can. The arrays are good for as long as the stream is open."""


FORMATS = (
    Format("npy", npy.looks_like, npy.contents),
    Format("npz", npz.looks_like, npz.contents),
    Format("pt", pt.looks_like, pt.contents),
    Format("GGUF", gguf.looks_like, gguf.contents),
    Format("Parquet", tables.looks_like_parquet, tables.parquet),
    Format("Arrow", tables.looks_like_arrow, tables.arrow),
    Format("safetensors", plain_safetensors.looks_like, plain_safetensors.contents),
    Format("vllm-lens", vllm_lens.looks_like, vllm_lens.contents),
)
HEAD_BYTES = 2**16


def of(head: bytes) -> Format | None:
    return next((format for format in FORMATS if format.looks_like(head)), None)
