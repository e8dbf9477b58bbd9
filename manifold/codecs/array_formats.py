"""The table of activation formats other than sigcap. To add one, write a module and an entry."""

from collections.abc import Callable
from typing import IO, NamedTuple

from manifold.codecs import arrow_parquet, gguf, npy, npz, pt, safetensors, vllm_lens
from manifold.codecs.arrays import ArrayFile
from manifold.schemas.tensors import DTYPES


class FormatWriter(NamedTuple):
    """How `manifold export` writes a format."""

    suffixes: tuple[str, ...]
    write: Callable[..., None]
    """Takes the file, the States, their tensors one after another, and the dtype of those."""
    dtypes: tuple[str, ...] = ("float16", "float32", "float64")
    """The dtypes that it can hold, narrowest first."""
    steers_from: int | None = None
    """For a steering format, the first block that its engine can add to."""
    is_bare: bool = False
    """Whether the file is one matrix, in which nothing marks where a State's rows end."""
    takes_places: bool = False
    """Whether `write` also takes each State's `Place`."""


class ArrayFormat(NamedTuple):
    """How to recognise, open and perhaps write one format."""

    name: str
    looks_like: Callable[[bytes], bool]
    """Says whether a file is of this format, from its first `HEAD_BYTES`."""
    open: Callable[[IO[bytes]], ArrayFile]
    """Lists the arrays, reading as little as it can. They are valid while the stream is open."""
    writer: FormatWriter | None = None
    """Export finds it by the format's name in lower case, which `ExportFormat` must list."""


FORMATS = (
    ArrayFormat("npy", npy.looks_like, npy.read, FormatWriter((".npy",), npy.write, is_bare=True)),
    ArrayFormat("npz", npz.looks_like, npz.read),
    ArrayFormat(
        "pt",
        pt.looks_like,
        pt.read,
        FormatWriter((".pt", ".pth"), pt.write, DTYPES, is_bare=True),
    ),
    ArrayFormat(
        "GGUF",
        gguf.looks_like,
        gguf.read,
        FormatWriter((".gguf",), gguf.write, ("float32",), steers_from=1),
    ),
    ArrayFormat(
        "Parquet",
        arrow_parquet.looks_like_parquet,
        arrow_parquet.read_parquet,
        FormatWriter((".parquet",), arrow_parquet.write_parquet, takes_places=True),
    ),
    ArrayFormat(
        "Arrow",
        arrow_parquet.looks_like_arrow,
        arrow_parquet.read_arrow,
        FormatWriter((".arrow", ".feather"), arrow_parquet.write_arrow, takes_places=True),
    ),
    ArrayFormat("safetensors", safetensors.looks_like, safetensors.read),
    ArrayFormat(
        "vllm-lens",
        vllm_lens.looks_like,
        vllm_lens.read,
        FormatWriter((".json",), vllm_lens.write, ("float32",), steers_from=0),
    ),
)
HEAD_BYTES = 2**16


def detect(head: bytes) -> ArrayFormat | None:
    """Return the format of the file that starts with `head`, or None."""
    return next((format for format in FORMATS if format.looks_like(head)), None)
