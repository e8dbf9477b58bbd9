"""Pairs from a file: a data set of Manifold's, or someone's own X and Y."""

import io
import os
from collections.abc import Mapping
from numbers import Integral

import numpy as np

from manifold import validation
from manifold.codecs import array_formats, arrays
from manifold.engines.torch import TorchEngine
from manifold.errors import Incompatible, InvalidInput
from manifold.ingest import sources
from manifold.lab.adapters import datasets, teaching
from manifold.lab.adapters.records import Pairs, PairsProvenance
from manifold.lab.pairs import group_name
from manifold.lab.readings import folded
from manifold.schemas import hashing, tensors
from manifold.schemas.adapters import AdapterSite
from manifold.schemas.base import validated
from manifold.schemas.tensors import Array

_NAMES = ("x", "y", "untouched", *datasets.LABELS)
_UNGROUPED = (
    "The pairs came without a `group`, so rows were held out one by one. If several are from one "
    "text, the held-out figures are too good."
)


def read_pairs(
    file: str | os.PathLike[str] | bytes,
    model: str | TorchEngine | None = None,
    *,
    layer: int | None = None,
    module: str | None = None,
) -> Pairs:
    """What `write_pairs` wrote, or your own safetensors, .npz or .pt with X, Y and maybe `group`.

    Your own needs a `model`, and a `layer` or a `module`. For a module, `model` is an engine.
    """
    try:
        found, notes = _opened(sources.read_bytes(file))
        if notes.get("format") != datasets.FORMAT:
            x, y, group = found["x"], found["y"], found.get("group")
            return pairs_from_arrays(x, y, model, layer=layer, module=module, group=group)
        if (model, layer, module) != (None, None, None):
            raise InvalidInput("It names its own model and place. Leave those arguments out.")
        return _restored(found, notes.get("provenance", ""))
    except (InvalidInput, Incompatible) as error:
        raise type(error)(str(error) if isinstance(file, bytes) else f"{file}: {error}") from None


def pairs_from_arrays(
    x: object,
    y: object,
    model: str | TorchEngine | None,
    *,
    layer: int | None = None,
    module: str | None = None,
    group: object = None,
) -> Pairs:
    """Your own [pairs, width] arrays. Rows of one `group`, text or a number, are held out together.

    With a `module`, X is its input and Y the output that you want, and `model` is an engine.
    """
    if model is None or (layer is None) == (module is None):
        raise InvalidInput("Say what X and Y are of: a model, and either a layer or a module.")
    given, wanted = _matrix(x, "X"), _matrix(y, "Y")
    if isinstance(model, str) and module is None:
        site, untouched = validated(AdapterSite, model=model, layer=layer, module=None), given
    else:
        site, untouched = teaching.untouched(model, given, layer, module)
    _require_paired(given, wanted, untouched)
    keys = np.array([datasets.number(row.tobytes()) for row in given])
    digest = hashing.stream_hash([given.tobytes(), wanted.tobytes()])
    groups = keys
    if group is not None:
        labels = _group_names(group, len(given))
        groups = np.array([datasets.number(f"{digest}/{each}") for each in labels])
    warnings = [_UNGROUPED] if group is None else []
    about = PairsProvenance(
        site=site,
        loaded_from=teaching.loaded_from(model),
        made_from="arrays",
        sources=[{"hash": digest}],
        warnings=warnings,
    )
    return Pairs(given, wanted, untouched, groups, keys, np.zeros_like(keys), about)


def _opened(data: bytes) -> tuple[dict[str, Array], dict[str, str]]:
    if (kind := array_formats.detect(data[: array_formats.HEAD_BYTES])) is None:
        raise InvalidInput("It is no safetensors, .npz or .pt file. Give one that has X and Y.")
    with arrays.parse_errors(kind.name):
        contents = kind.open(io.BytesIO(data))
        stored = [each for each in contents.arrays if each.key.lower() in _NAMES]
        found = {each.key.lower(): each.read_all() for each in stored}
    if len(found) < len(stored) or not {"x", "y"} <= found.keys():
        held = [each.key for each in contents.arrays]
        raise InvalidInput(f"It holds {validation.quoted(held)}. Name one array X, and one Y.")
    return found, contents.notes


def _restored(found: Mapping[str, Array], provenance: str) -> Pairs:
    with arrays.parse_errors("pairs"):
        about = PairsProvenance.model_validate_json(provenance)
        x, y = _matrix(found["x"], "X"), _matrix(found["y"], "Y")
        untouched = _matrix(found["untouched"], "`untouched`") if about.site.module else x
        group, key, source = (_labels(found[name], name, len(x)) for name in datasets.LABELS)
    _require_paired(x, y, untouched)
    return Pairs(x, y, untouched, group, key, source, about)


def _matrix(value: object, what: str) -> Array:
    try:
        return datasets.single(tensors.as_matrix(value))
    except InvalidInput as error:
        raise type(error)(f"{what}: {error}") from None


def _group_names(value: object, rows: int) -> list[str]:
    labels = np.asarray(value.tolist() if hasattr(value, "tolist") else value, dtype=object)
    if labels.shape != (rows,) or not all(isinstance(each, str | Integral) for each in labels):
        raise InvalidInput(
            f"`group` is {validation.quoted(value)}. Give text or a whole number for each of the "
            f"{rows:,} pairs."
        )
    return [folded(group_name(each)) for each in labels]


def _labels(labels: Array, what: str, rows: int) -> Array:
    if labels.shape != (rows,) or labels.dtype.kind not in "iu":
        raise InvalidInput(
            f"`{what}` is {list(labels.shape)} of {labels.dtype}. Give a whole number for each of "
            f"the {rows:,} pairs."
        )
    return labels.astype(np.int64)


def _require_paired(x: Array, y: Array, untouched: Array) -> None:
    if y.shape != untouched.shape or len(x) != len(y):
        raise InvalidInput(
            f"X is {list(x.shape)}, so Y must be {[len(x), untouched.shape[1]]}, and it is "
            f"{list(y.shape)}. Give a row of Y for each of X, as wide as the place's output."
        )
