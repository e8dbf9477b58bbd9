"""A data set of pairs: putting one together, and its safetensors file."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manifold import files, limits, validation
from manifold.codecs import safetensors
from manifold.errors import InvalidInput, TooLarge
from manifold.lab.adapters import prompt_items
from manifold.lab.adapters.records import Pairs, PairsProvenance
from manifold.schemas import hashing, tensors
from manifold.schemas.tensors import Array

FORMAT = "manifold-pairs-v1"
LABELS = ("group", "key", "source")
_PROVENANCE_BYTES = 32 * 2**20  # Escaped, it must fit the 100 MB of a safetensors header.


class Part(NamedTuple):
    """The rows of one source."""

    x: Array
    y: Array
    untouched: Array
    group: str
    keys: Sequence[int]


def number(label: str | bytes) -> int:
    return hashing.checksum(label.encode() if isinstance(label, str) else label)


def common_ending(ours: list[int], theirs: list[int]) -> int:
    """How many tokens both end with."""
    backwards = zip(reversed(ours), reversed(theirs), strict=False)
    return next((n for n, (a, b) in enumerate(backwards) if a != b), min(len(ours), len(theirs)))


def require_room(values: int) -> None:
    if values * 4 > limits.FILE_BYTES:
        raise TooLarge(f"The pairs would take over {limits.FILE_BYTES:,} bytes. Collect fewer.")


def joined(parts: Sequence[Part], provenance: PairsProvenance) -> Pairs:
    """Without attention sinks, each of which would outweigh a hundred other rows."""
    sizes = [len(part.x) for part in parts]
    x, y = _stacked([p.x for p in parts]), _stacked([p.y for p in parts])
    untouched = _stacked([p.untouched for p in parts]) if provenance.site.module else x
    is_sink = tensors.are_sinks(tensors.row_norms(y)) | tensors.are_sinks(
        tensors.row_norms(untouched)
    )
    if sinks := int(is_sink.sum()):
        left_out = provenance.left_out | {"on an attention sink": sinks}
        provenance = provenance.model_copy(update={"left_out": left_out})
    x = x[~is_sink]
    return Pairs(
        x,
        y[~is_sink],
        untouched[~is_sink] if provenance.site.module else x,
        np.repeat([number(part.group) for part in parts], sizes)[~is_sink],
        np.concatenate([np.array(part.keys, np.int64) for part in parts])[~is_sink],
        np.repeat(np.arange(len(parts)), sizes)[~is_sink],
        provenance,
    )


def single(rows: Array) -> Array:
    """In float32, and finite there."""
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32, copy=False)
    tensors.require_finite(rows)
    return rows


def checked(pairs: Pairs) -> Pairs:
    if not isinstance(pairs, Pairs):
        raise InvalidInput(
            f"{validation.quoted(pairs)} is no data set. Give what manifold.adapters.read_pairs or "
            "one of the pairs_from calls returns."
        )
    return pairs


def prompt_number(prompt: object) -> int:
    return number(ascii(prompt_items.words_of(prompt)))


def prompt_numbers(pairs: Pairs) -> Array:
    """For each row. One that came from no prompt has its key."""
    sources = enumerate(pairs.provenance.sources)
    known = {place: prompt_number(each["prompt"]) for place, each in sources if "prompt" in each}
    return np.array(list(map(known.get, pairs.source.tolist(), pairs.key.tolist())), np.int64)


def is_chat(pairs: Pairs) -> bool | None:
    """None unless they came from prompts, all of one form."""
    forms = {isinstance(s["prompt"], list) for s in pairs.provenance.sources if "prompt" in s}
    return forms.pop() if len(forms) == 1 else None


def hash_of(pairs: Pairs) -> str:
    return hashing.stream_hash(a.tobytes() for a in (pairs.x, pairs.y, pairs.untouched))


def write_pairs(pairs: Pairs, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """As safetensors, with the provenance in the metadata."""
    content, path = encode(checked(pairs)), files.local_path(file)
    with files.disk_errors(path), files.write_new_file(path, overwrite=overwrite) as stream:
        stream.write(content)


def encode(pairs: Pairs) -> bytes:
    held = ("x", "y", *LABELS, *(["untouched"] if pairs.provenance.site.module else []))
    try:
        provenance = pairs.provenance.model_dump_json()
    except ValueError as error:
        raise InvalidInput(f"The prompts cannot be written as JSON ({error}). Mend them.") from None
    if len(provenance.encode()) > _PROVENANCE_BYTES:
        raise TooLarge(f"The prompts take over {_PROVENANCE_BYTES:,} bytes. Collect fewer.")
    metadata = {"format": FORMAT, "provenance": provenance}
    return safetensors.encode({name: getattr(pairs, name) for name in held}, metadata)


def _stacked(parts: list[Array]) -> Array:
    return np.concatenate([single(part) for part in parts])
