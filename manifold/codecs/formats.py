"""The formats of activations, other than sigcap. A new one is a module and an entry here."""

from collections.abc import Callable
from typing import IO, NamedTuple

from manifold.codecs import gguf, npy, npz, plain_safetensors, pt, tables, vllm_lens
from manifold.codecs.arrays import Contents
from manifold.schemas.tensors import DTYPES


class Writer(NamedTuple):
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


class Format(NamedTuple):
    name: str
    looks_like: Callable[[bytes], bool]
    """Given the start of a file."""
    open: Callable[[IO[bytes]], Contents]
    """It reads as little as it can. The arrays are good for as long as the stream is open."""
    writer: Writer | None = None
    """For `manifold export`, which knows it by its name in lower case, as `ExportFormat` lists."""


FORMATS = (
    Format("npy", npy.looks_like, npy.contents, Writer((".npy",), npy.write, is_bare=True)),
    Format("npz", npz.looks_like, npz.contents),
    Format(
        "pt", pt.looks_like, pt.contents, Writer((".pt", ".pth"), pt.write, DTYPES, is_bare=True)
    ),
    Format(
        "GGUF",
        gguf.looks_like,
        gguf.contents,
        Writer((".gguf",), gguf.write, ("float32",), steers_from=1),
    ),
    Format(
        "Parquet",
        tables.looks_like_parquet,
        tables.parquet,
        Writer((".parquet",), tables.write_parquet, takes_places=True),
    ),
    Format(
        "Arrow",
        tables.looks_like_arrow,
        tables.arrow,
        Writer((".arrow", ".feather"), tables.write_arrow, takes_places=True),
    ),
    Format("safetensors", plain_safetensors.looks_like, plain_safetensors.contents),
    Format(
        "vllm-lens",
        vllm_lens.looks_like,
        vllm_lens.contents,
        Writer((".json",), vllm_lens.write, ("float32",), steers_from=0),
    ),
)
HEAD_BYTES = 2**16


def of(head: bytes) -> Format | None:
    return next((format for format in FORMATS if format.looks_like(head)), None)
