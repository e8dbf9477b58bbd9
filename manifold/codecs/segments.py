"""The segments of a checkpoint: safetensors files that each hold what the one before it lacks.

A tensor's name says how it joins its namesakes along a chain:

| name | holds | along a chain |
|---|---|---|
| `tokens` | the ids of the segment's own tokens | joined |
| `rows.*` | on axis -2, a row for each of those tokens, or only for the last ones | joined |
| `state.*` | recurrent state after the last token | the last counts |
| `compact.*` | what is left of a compacted past | only in the first |
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash
from pydantic import BaseModel, ConfigDict

from manifold.codecs import safetensors
from manifold.errors import InvalidInput
from manifold.schemas.tensors import Array

Content = bytes | bytearray | memoryview
"""A segment's bytes. They are never written to, but torch copies any that are read-only."""

_KEY = "manifold.checkpoint"


class Identity(BaseModel):
    """What a cache depends on, beside its tokens."""

    model_config = ConfigDict(frozen=True)

    weights: str
    """A hash of all the weights, and of the settings that say how they are used."""
    dtype: str
    mounts: str = ""
    """A hash of the prefixes and adapters that acted on the history, if any did."""
    long_rope: bool = False
    """Whether the keys were rotated as LongRoPE does in a prompt beyond its original length."""


class Compaction(BaseModel):
    """How the start of a chain was shrunk."""

    method: str
    ratio: float
    tokens: int
    """How many tokens the `compact.*` tensors stand for."""
    digest: str
    """A hash of those tensors, which ties later segments to them."""
    settings: dict[str, Any] = {}


class Header(BaseModel):
    """What a segment says of itself."""

    version: Literal[1] = 1
    model: str
    identity: Identity
    start: int
    """How many tokens come before its own. That may be fewer than its parent ends with."""
    end: int
    past: str
    """The `digest` of the tokens before its own."""
    kept_rows: dict[str, int] = {}
    """For each tensor of a sliding window, how many of the last rows are worth keeping."""
    compaction: Compaction | None = None
    """Set in a compact segment and in all that follow one."""


class Segment(NamedTuple):
    """A parsed segment. Its tensors are views of its content."""

    header: Header
    tensors: Mapping[str, Array]

    def encode(self) -> bytes:
        return safetensors.encode(dict(self.tensors), {_KEY: self.header.model_dump_json()})


def digest(tokens: Sequence[int] | Array) -> str:
    """Hash token ids."""
    return xxhash.xxh3_128_hexdigest(np.asarray(tokens, "<i4").tobytes())


def decode(content: Content) -> Segment:
    """Parse a segment without reading its rows. Raises InvalidInput if it is not one."""
    try:
        tensors, metadata = safetensors.view(content)
        header = Header.model_validate_json(metadata[_KEY])
        if tensors["tokens"].shape != (header.end - header.start,):
            raise ValueError("the tokens do not fit the header")
    except (ValueError, LookupError, TypeError, InvalidInput):
        raise InvalidInput(
            "This is not a checkpoint's segment, or it is damaged, or a later release of Manifold "
            "wrote it. Make the checkpoint again."
        ) from None
    return Segment(header, tensors)


def rows_before(
    chain: Sequence[Segment], name: str, end: int, most: float = math.inf
) -> list[Array]:
    """Return in parts a tensor's unbroken run of rows that ends at token `end`, up to `most`."""
    parts: list[Array] = []
    for header, tensors in reversed(chain):
        if header.start >= end:
            continue
        if (rows := tensors.get(name)) is None:
            break
        first = header.end - rows.shape[-2]
        start = int(max(first, end - most))
        if start >= end:
            break
        parts.append(rows[..., start - first : end - first, :])
        most, end = most - (end - start), start
        if start > header.start:
            break
    return parts[::-1]


def join(parent: Segment, child: Segment) -> Segment:
    """Return one segment that stands for both, after the parent's own parent.

    What the parent holds beyond the child's start is left out.
    """
    above, below = parent.header, child.header
    if (above.identity, above.compaction) != (below.identity, below.compaction) or not (
        above.start <= below.start <= above.end
    ):
        raise InvalidInput("The second segment does not go on from the first. Give its own parent.")
    shared = parent.tensors["tokens"][: below.start - above.start]
    tensors = {name: each for name, each in parent.tensors.items() if name.startswith("compact.")}
    tensors |= {**child.tensors, "tokens": np.concatenate([shared, child.tensors["tokens"]])}
    for name in (name for name in child.tensors if name.startswith("rows.")):
        parts = rows_before([parent, child], name, below.end, below.kept_rows.get(name, math.inf))
        tensors[name] = np.concatenate(parts, -2)
    return Segment(below.model_copy(update={"start": above.start, "past": above.past}), tensors)
