"""The formats of activations, other than sigcap. A new one is a module and an entry here."""

from collections.abc import Callable
from typing import IO, NamedTuple

from manifold.codecs import arrow_parquet, gguf, npy, npz, plain_safetensors, pt, vllm_lens
from manifold.codecs.arrays import ArrayFile
from manifold.schemas.tensors import DTYPES


class FormatWriter(NamedTuple):
    suffixes: tuple[str, ...]
    write: Callable[..., None]
    """Takes the file, the States, their tensors one after another, and the dtype of those."""
    dtypes: tuple[str, ...] = ("float16", "float32", "float64")
    """Narrowest first."""
    steers_from: int | None = None
    """For a steering format, the first block that its engine can add to."""
    is_bare: bool = False
    """Nothing in the file tells one State's rows from the next one's."""
    takes_places: bool = False
    """`write` is also given each State's `Place`."""


class ArrayFormat(NamedTuple):
    name: str
    looks_like: Callable[[bytes], bool]
    """Given the start of a file."""
    open: Callable[[IO[bytes]], ArrayFile]
    """It reads as little as it can. The arrays are good for as long as the stream is open."""
    writer: FormatWriter | None = None
    """For `manifold export`, which knows it by its name in lower case, as `ExportFormat` lists."""


FORMATS = (
    ArrayFormat(
        "npy", npy.looks_like, npy.contents, FormatWriter((".npy",), npy.write, is_bare=True)
    ),
    ArrayFormat("npz", npz.looks_like, npz.contents),
    ArrayFormat(
        "pt",
        pt.looks_like,
        pt.contents,
        FormatWriter((".pt", ".pth"), pt.write, DTYPES, is_bare=True),
    ),
    ArrayFormat(
        "GGUF",
        gguf.looks_like,
        gguf.contents,
        FormatWriter((".gguf",), gguf.write, ("float32",), steers_from=1),
    ),
    ArrayFormat(
        "Parquet",
        arrow_parquet.looks_like_parquet,
        arrow_parquet.parquet,
        FormatWriter((".parquet",), arrow_parquet.write_parquet, takes_places=True),
    ),
    ArrayFormat(
        "Arrow",
        arrow_parquet.looks_like_arrow,
        arrow_parquet.arrow,
        FormatWriter((".arrow", ".feather"), arrow_parquet.write_arrow, takes_places=True),
    ),
    ArrayFormat("safetensors", plain_safetensors.looks_like, plain_safetensors.contents),
    ArrayFormat(
        "vllm-lens",
        vllm_lens.looks_like,
        vllm_lens.contents,
        FormatWriter((".json",), vllm_lens.write, ("float32",), steers_from=0),
    ),
)
HEAD_BYTES = 2**16


def detect(head: bytes) -> ArrayFormat | None:
    return next((format for format in FORMATS if format.looks_like(head)), None)
