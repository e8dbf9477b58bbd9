"""Slicing arrays into drafts of States, one at a time, each with its sample's labels."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from manifold import limits, validation
from manifold.codecs import arrays, chat
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput
from manifold.ingest.array_layout import ArrayLayout, has_shape
from manifold.schemas import names, tensors
from manifold.schemas.metadata import Metadata, Value, column_key, value_of
from manifold.schemas.states import Payload, StateDraft
from manifold.schemas.tensors import Array

Index = tuple[Any, ...]
"""Selects one State: a number for each axis but the width, and a slice for the positions."""

SINKS_IN_MEAN = "sinks_in_mean"
"""The metadata key for how many attention sinks a mean includes, if it includes any."""

_MAX_LABELS = 32


@dataclass(frozen=True, slots=True)
class FileInfo:
    """What all the States of one file share."""

    content_hash: str
    model: str
    source: str
    notes: Mapping[str, str]
    labels: "FileLabels"
    created_at: float = field(default_factory=time.time)


def make_drafts(layouts: list[ArrayLayout], file: FileInfo) -> Iterator[StateDraft]:
    """Yield a draft for each sample at each layer. Only one is in memory at a time."""
    for layout in layouts:
        shape = layout.array.shape[:-1]
        per_token = [n for axis, n in zip(layout.axes, shape, strict=True) if axis != "layer"]
        mask = None if layout.mask is None else _read_mask(layout.mask).reshape(per_token)
        ids = layout.array.token_ids if layout.token_ids is None else layout.token_ids.read_all()
        ids = None if ids is None else ids.reshape(per_token)
        steps = [
            [slice(None)] if axis == "position" else range(length)
            for axis, length in zip(layout.axes, shape, strict=True)
        ]
        for index in product(*steps):
            token: Index = tuple(
                i for axis, i in zip(layout.axes, index, strict=True) if axis != "layer"
            )
            kept = None if mask is None else np.flatnonzero(mask[token])
            if kept is not None and not len(kept) and "position" not in layout.axes:
                continue  # Each token is a State, and this one is padding.
            try:
                yield _draft(
                    layout, file, index, kept, None if ids is None else np.ravel(ids[token])
                )
            except InvalidInput as error:
                where = f"{validation.quoted(layout.array.key)}{_index_text(index)}"
                raise type(error)(f"In {where}: {error}") from None


def _read_mask(array: LazyArray) -> Array:
    values = array.read_all()
    if not ((values == 0) | (values == 1)).all():
        raise InvalidInput(
            f"Its mask {validation.quoted(array.key)} is not all 0 (padding) and 1. Give another "
            "with --mask, or say none."
        )
    return np.asarray(values == 1)


def _index_text(index: Index) -> str:
    return f"[{', '.join([*(str(i) if isinstance(i, int) else ':' for i in index), ':'])}]"


def _draft(
    layout: ArrayLayout, file: FileInfo, index: Index, kept: Array | None, ids: Array | None
) -> StateDraft:
    """Read one State. `kept` lists the positions that are not padding, and `ids` has the tokens."""
    array, rows = layout.array, _row_range(layout, index)
    along = dict(zip(layout.axes, index, strict=True))
    positions = np.arange(len(rows)) if kept is None else kept
    if not len(positions):
        raise InvalidInput("Its mask leaves no position. Drop that sample.")
    positions = {"last": positions[-1:], "first": positions[:1]}.get(layout.policy, positions)
    first, last = int(positions[0]), int(positions[-1])
    tensor = array.read(rows[first : last + 1])
    if len(tensor) > len(positions):
        tensor = tensor[positions - first]
    is_averaged = layout.policy == "mean" and "position" in along
    samples = [i for axis, i in zip(layout.axes, index, strict=True) if axis == "sample"]
    metadata = {**file.notes, **(array.notes or {}), **file.labels.for_sample(layout, samples)}
    metadata |= {"key": array.key, "place": _index_text(index)}
    metadata |= {"sample": array.sample} if array.sample else {}
    metadata |= {"mask": layout.mask.key} if layout.mask else {}
    # Leaving sinks out would change the id, so that a file stored before would be stored again.
    values = _mean(tensor) if is_averaged else tensor
    if is_averaged and (sinks := int(tensors.are_sinks(tensors.row_norms(tensor)).sum())):
        metadata[SINKS_IN_MEAN] = str(sinks)
    payload = Payload(
        values,
        origin=array.request_id or f"content:{file.content_hash}#{layout.sample}{samples}",
        source_model=names.model_string(array.model) if array.model else file.model,
        metadata=metadata,
        positions=positions.astype(np.int32) if "position" in along and not is_averaged else None,
        token_ids=None if ids is None or is_averaged else _token_ids(ids[positions]),
        text=array.text,
    )
    step = along.get("layer")
    layer, site = layout.layers[step if isinstance(step, int) else 0]
    return StateDraft(
        payload, layer, layout.policy, file.created_at, site, array.request_id, source=file.source
    )


def _row_range(layout: ArrayLayout, index: Index) -> range:
    """Return one State's rows in the array viewed as a matrix."""
    shape = layout.array.shape[:-1]
    start, count, step = 0, 1, 1
    for axis, i in enumerate(index):
        stride = math.prod(shape[axis + 1 :])
        if isinstance(i, int):
            start += i * stride
        else:
            count, step = shape[axis], stride
    return range(start, start + count * step, step)


def _mean(rows: Array) -> Array:
    """Average rows in F64, and keep F32 or wider, since a mean has more digits than its rows."""
    tensors.require_finite(rows)
    with np.errstate(over="ignore", invalid="ignore"):
        mean: Array = rows.mean(axis=0, keepdims=True, dtype=np.float64)
    return mean if rows.dtype == np.float64 else mean.astype(np.float32)


def _token_ids(ids: Array) -> Array:
    if ids.min() < 0 or int(ids.max()) >= 2**31:
        raise InvalidInput("Its token ids are negative or too large. Mask them, or drop them.")
    return ids.astype(np.int32)


class FileLabels:
    """A file's other arrays that have one value for each sample, such as its class or prompt.

    `left_out` describes the arrays and values that are not kept, for a warning.
    """

    def __init__(self, contents: ArrayFile, layouts: Sequence[ArrayLayout]) -> None:
        used = {
            a.key for layout in layouts for a in (layout.array, layout.mask, layout.token_ids) if a
        }
        used |= {*contents.notes, "layers"}
        widths = {layout.array.shape[-1:] for layout in layouts}
        # Other activations are for --key to choose.
        rest = [
            array
            for array in (*contents.arrays, *contents.columns)
            if array.key not in used and not (array.is_float and array.shape[-1:] in widths)
        ]
        self._is_a_table = bool(contents.columns)
        self._rows = len({layout.row for layout in layouts})
        self._is_a_list = {layout.row for layout in layouts} == set(range(self._rows))
        shapes = {self._shape(layout): layout for layout in layouts}.values()
        fitting = [
            a for a in rest if _can_be_label(a) and any(self._fits(a, layout) for layout in shapes)
        ]
        self._kept = [(array, _values(array)) for array in fitting[:_MAX_LABELS]]
        kept = {array.key for array, _ in self._kept}
        self.left_out = list(
            {a.family: _why_left_out(a) for a in rest if a.key not in kept}.values()
        )
        for array, values in self._kept:
            if long := sum(map(_is_long, values)):
                self.left_out.append(
                    f"{validation.counted(long, 'value')} of {validation.quoted(array.key)} (over "
                    f"{limits.LABEL_LENGTH:,} characters)"
                )

    def for_sample(self, layout: ArrayLayout, samples: Sequence[int]) -> Metadata:
        """Return a sample's labels, given its index along each sample axis."""
        found = {}
        for array, values in self._kept:
            folder, _, name = array.key.rpartition("/")
            if folder and not layout.array.key.startswith(f"{folder}/"):
                if any(a.key.endswith(f"/{name}") for a, _ in self._kept if a is not array):
                    continue  # Each dict has its own.
                name = array.key
            if self._fits(array, layout):
                at = layout.row or 0
                for step, length in zip(samples, layout.samples, strict=True):
                    at = at * length + step if layout.row is None else at
                if (value := values[at]) is not None and not _is_long(value):
                    found[column_key(name)] = value
        return found

    def _shape(self, layout: ArrayLayout) -> tuple[int, ...]:
        return layout.samples if layout.row is None else (self._rows,)

    def _fits(self, array: LazyArray, layout: ArrayLayout) -> bool:
        if self._is_a_table:
            return len(array.shape) == 1
        if layout.row is not None and not (self._is_a_list and math.prod(layout.samples) == 1):
            return False
        return has_shape(array, self._shape(layout))


def _can_be_label(array: LazyArray) -> bool:
    is_text = array.dtype == arrays.PLAIN or array.dtype.startswith(("str", "bytes"))
    is_small = 0 < math.prod(array.shape) <= limits.ROWS
    return is_small and (is_text or array.is_integer or array.is_float)


def _values(array: LazyArray) -> list[Value | None]:
    """Read an array's values. An overlong text is cut, but stays too long to be kept."""

    def plain(cell: object) -> Value | None:
        text = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell
        if isinstance(text, str):
            return chat.escape_surrogates(text[: limits.LABEL_LENGTH + 1])
        return value_of(cell, array.key)

    return [plain(cell) for cell in array.read_all().ravel()]


def _is_long(value: Value | None) -> bool:
    return isinstance(value, str) and len(value) > limits.LABEL_LENGTH


def _why_left_out(array: LazyArray) -> str:
    form = f"{validation.quoted(list(array.shape))} {array.dtype}"
    if array.dtype == "object":
        return f"{validation.quoted(array.family)} (a pickle; save text as dtype=str)"
    why = f", not among {_MAX_LABELS} with a value for each sample" if _can_be_label(array) else ""
    return f"{validation.quoted(array.family)} ({form}{why})"
