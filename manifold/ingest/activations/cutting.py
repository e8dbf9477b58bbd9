"""Cutting arrays into drafts, with one State in memory at a time."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from manifold import validation
from manifold.codecs.arrays import LazyArray
from manifold.errors import InvalidInput
from manifold.ingest.activations.labels import Labels
from manifold.ingest.activations.plans import ArrayLayout
from manifold.schemas import tensors
from manifold.schemas.states import Payload, StateDraft
from manifold.schemas.tensors import Array

Index = tuple[Any, ...]
"""A number for each axis but the width, and a slice for the positions."""


@dataclass(frozen=True, slots=True)
class Provenance:
    """What all the States of one file share."""

    content: str
    model: str
    source: str
    notes: Mapping[str, str]
    labels: Labels
    created_at: float = field(default_factory=time.time)


def drafts(cuts: list[ArrayLayout], file: Provenance) -> Iterator[StateDraft]:
    for cut in cuts:
        shape = cut.array.shape[:-1]
        per_token = [n for axis, n in zip(cut.axes, shape, strict=True) if axis != "layer"]
        mask = None if cut.mask is None else _mask(cut.mask).reshape(per_token)
        ids = cut.array.token_ids if cut.token_ids is None else cut.token_ids.read_all()
        ids = None if ids is None else ids.reshape(per_token)
        steps = [
            [slice(None)] if axis == "position" else range(length)
            for axis, length in zip(cut.axes, shape, strict=True)
        ]
        for index in product(*steps):
            token: Index = tuple(
                i for axis, i in zip(cut.axes, index, strict=True) if axis != "layer"
            )
            kept = None if mask is None else np.flatnonzero(mask[token])
            if kept is not None and not len(kept) and "position" not in cut.axes:
                continue  # Each token is a State, and this one is padding.
            try:
                yield _draft(cut, file, index, kept, None if ids is None else np.ravel(ids[token]))
            except InvalidInput as error:
                where = f"{validation.quoted(cut.array.key)}{_place(index)}"
                raise type(error)(f"In {where}: {error}") from None


def _mask(array: LazyArray) -> Array:
    values = array.read_all()
    if not ((values == 0) | (values == 1)).all():
        raise InvalidInput(
            f"Its mask {validation.quoted(array.key)} is not all 0 (padding) and 1. Give another with "
            "--mask, or say none."
        )
    return np.asarray(values == 1)


def _place(index: Index) -> str:
    return f"[{', '.join([*(str(i) if isinstance(i, int) else ':' for i in index), ':'])}]"


def _draft(
    cut: ArrayLayout, file: Provenance, index: Index, kept: Array | None, ids: Array | None
) -> StateDraft:
    array, rows = cut.array, _rows(cut, index)
    along = dict(zip(cut.axes, index, strict=True))
    positions = np.arange(len(rows)) if kept is None else kept
    if not len(positions):
        raise InvalidInput("Its mask leaves no position. Drop that sample.")
    positions = {"last": positions[-1:], "first": positions[:1]}.get(cut.policy, positions)
    first, last = int(positions[0]), int(positions[-1])
    tensor = array.read(rows[first : last + 1])
    if len(tensor) > len(positions):
        tensor = tensor[positions - first]
    is_averaged = cut.policy == "mean" and "position" in along
    samples = [i for axis, i in zip(cut.axes, index, strict=True) if axis == "sample"]
    metadata = {**file.notes, **file.labels.of(cut, samples), **(array.notes or {})}
    metadata |= {"key": array.key, "place": _place(index)}
    metadata |= {"sample": array.sample} if array.sample else {}
    metadata |= {"mask": cut.mask.key} if cut.mask else {}
    payload = Payload(
        _mean(tensor) if is_averaged else tensor,
        origin=array.request_id or f"content:{file.content}#{cut.sample}{samples}",
        source_model=file.model,
        metadata=metadata,
        positions=positions.astype(np.int32) if "position" in along and not is_averaged else None,
        token_ids=None if ids is None or is_averaged else _token_ids(ids[positions]),
    )
    step = along.get("layer")
    layer, site = cut.levels[step if isinstance(step, int) else 0]
    return StateDraft(
        payload, layer, cut.policy, file.created_at, site, array.request_id, source=file.source
    )


def _rows(cut: ArrayLayout, index: Index) -> range:
    """Of one State, in the array seen as a matrix."""
    shape = cut.array.shape[:-1]
    start, count, step = 0, 1, 1
    for axis, i in enumerate(index):
        stride = math.prod(shape[axis + 1 :])
        if isinstance(i, int):
            start += i * stride
        else:
            count, step = shape[axis], stride
    return range(start, start + count * step, step)


def _mean(rows: Array) -> Array:
    """Summed in F64 and kept in F32 or wider, since a mean has more digits than its rows."""
    tensors.require_finite(rows)
    with np.errstate(over="ignore", invalid="ignore"):
        mean: Array = rows.mean(axis=0, keepdims=True, dtype=np.float64)
    return mean if rows.dtype == np.float64 else mean.astype(np.float32)


def _token_ids(ids: Array) -> Array:
    if ids.min() < 0 or int(ids.max()) >= 2**31:
        raise InvalidInput("Its token ids are negative or too large. Mask them, or drop them.")
    return ids.astype(np.int32)
