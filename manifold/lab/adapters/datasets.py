"""A data set of pairs as arrays and as a file, and the 64-bit labels that identify its rows."""

import io
import os
from collections.abc import Mapping
from numbers import Integral

import numpy as np

from manifold import files, validation
from manifold.codecs import array_formats, arrays, safetensors
from manifold.engines.protocol import Engine, HookPoint, ModelInternals, capabilities_of
from manifold.errors import Incompatible, InvalidInput, TooLarge
from manifold.ingest import sources
from manifold.lab.adapters.prompt_items import fold_prompt
from manifold.lab.adapters.records import Pairs, PairsProvenance
from manifold.lab.pairs import fold_text, group_name
from manifold.schemas import hashing, tensors
from manifold.schemas.adapters import AdapterSite
from manifold.schemas.base import validated
from manifold.schemas.tensors import Array

_FORMAT = "manifold-pairs-v1"
_LABEL_ARRAYS = ("group", "key", "source")
_ARRAYS = ("x", "y", "untouched", *_LABEL_ARRAYS)
_MAX_PROVENANCE_BYTES = 32 * 2**20  # Escaped, it must fit the 100 MB of a safetensors header.
_NO_GROUP_WARNING = (
    "The pairs came without a `group`, so rows were held out one by one. If several are from one "
    "text, the held-out figures are too good."
)


def pairs_from_arrays(
    x: object,
    y: object,
    model: str | Engine | None,
    *,
    layer: int | None = None,
    module: str | None = None,
    group: object = None,
) -> Pairs:
    """Make pairs from your own activations. Give either `layer` or `module`.

    Args:
        x: What the model has, as a [pairs, width] array or tensor. At a module, its input.
        y: What the model should give for each row of `x`. At a module, the wanted output.
        model: The model's name, or an engine that runs it. A module needs the engine, to work out
            what the projection makes of `x`.
        layer: The block whose output `x` and `y` are.
        module: A projection's name, such as "model.layers.12.mlp.down_proj".
        group: Text or a whole number for each row. The rows of one group are held out together.
            Without it each row stands alone, and the fit has a warning.

    Returns:
        The pairs, in float32, for `fit`. Attention sinks are not left out.

    Raises:
        InvalidInput: The model or the place is missing, the shapes disagree, or a value is not
            finite in float32.
        Incompatible: The place takes another width, or the engine gives no access to its model.
        NotFound: The model has no such module.
    """
    if model is None or (layer is None) == (module is None):
        raise InvalidInput("Say what X and Y are of: a model, and either a layer or a module.")
    inputs, outputs = _as_matrix(x, "X"), _as_matrix(y, "Y")
    if isinstance(model, str) and module is None:
        site = validated(AdapterSite, model=model, layer=layer, module=None)
        untouched, loaded_from, multimodal, fingerprint = inputs, None, None, {}
    else:
        internals = require_internals(model)
        point, site = find_site(internals, layer, module)
        if inputs.shape[1] != point.widths[0]:
            raise Incompatible(
                f"X is {inputs.shape[1]:,} wide, and {site} takes {point.widths[0]:,}. Check the "
                "place."
            )
        untouched = as_float32(point.project(inputs)) if module else inputs
        loaded_from, fingerprint = internals.loaded_from, internals.fingerprint()
        multimodal = internals.is_multimodal
    _require_matching_shapes(inputs, outputs, untouched)
    digest = hashing.stream_hash([inputs.tobytes(), outputs.tobytes()])
    groups = keys = np.array(row_keys(inputs))
    if group is not None:
        names = _group_names(group, len(inputs))
        groups = np.array([text_key(f"{digest}/{name}") for name in names])
    provenance = PairsProvenance(
        site=site,
        loaded_from=loaded_from,
        multimodal=multimodal,
        fingerprint=fingerprint,
        made_from="arrays",
        sources=[{"hash": digest}],
        warnings=[_NO_GROUP_WARNING] if group is None else [],
    )
    return Pairs(inputs, outputs, untouched, groups, keys, np.zeros_like(keys), provenance)


def read_pairs(
    file: str | os.PathLike[str] | bytes,
    model: str | Engine | None = None,
    *,
    layer: int | None = None,
    module: str | None = None,
) -> Pairs:
    """Read pairs that `write_pairs` wrote, or a file of your own.

    Your own is a safetensors, .npz or .pt file with the arrays X, Y and optionally `group`. Only
    it takes `model` with `layer` or `module`, which mean what they do in `pairs_from_arrays`.

    Args:
        file: The file's path, or its contents.
        model: The model's name, or an engine that runs it. A module needs the engine.
        layer: The block whose output X and Y are.
        module: The projection whose input X is, and whose wanted output Y is.

    Returns:
        The pairs, for `fit` or `evaluate`.

    Raises:
        InvalidInput: The file is of another format or lacks X or Y, or the model and place are
            missing for your own file or given for one of `write_pairs`.
        Incompatible: The place takes another width, or the engine gives no access to its model.
    """
    try:
        found, metadata = _read_arrays(sources.read_bytes(file, any_size=True))
        if metadata.get("format") != _FORMAT:
            x, y, group = found["x"], found["y"], found.get("group")
            return pairs_from_arrays(x, y, model, layer=layer, module=module, group=group)
        if (model, layer, module) != (None, None, None):
            raise InvalidInput("It names its own model and place. Leave those arguments out.")
        return _decode(found, metadata.get("provenance", ""))
    except (InvalidInput, Incompatible) as error:
        raise type(error)(str(error) if isinstance(file, bytes) else f"{file}: {error}") from None


def write_pairs(pairs: Pairs, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write pairs as a safetensors file, with their provenance in its metadata.

    The tensors have the names of the fields of `Pairs`. The provenance of `pairs_from_prompts`
    holds the prompts' text, and no erasure reaches the file.

    Args:
        pairs: What `read_pairs` or one of the `pairs_from` calls returned.
        file: The path to write. The file appears whole or not at all.
        overwrite: Replace a file that exists.

    Raises:
        Conflict: The file exists, and `overwrite` is not set.
        TooLarge: The prompts in the provenance take over 32 MiB.
        Unavailable: The file cannot be written.
    """
    require_pairs(pairs)
    content, path = encode(pairs), files.local_path(file)
    with files.disk_errors(path), files.write_new_file(path, overwrite=overwrite) as stream:
        stream.write(content)


def encode(pairs: Pairs) -> bytes:
    """Return the contents of the file that `write_pairs` writes."""
    try:
        provenance = pairs.provenance.model_dump_json()
    except ValueError as error:
        raise InvalidInput(f"The prompts cannot be written as JSON ({error}). Mend them.") from None
    if len(provenance.encode()) > _MAX_PROVENANCE_BYTES:
        raise TooLarge(f"The prompts take over {_MAX_PROVENANCE_BYTES:,} bytes. Collect fewer.")
    stored = {name: getattr(pairs, name) for name in _ARRAYS}
    if not pairs.provenance.site.module:
        del stored["untouched"]  # It is x.
    return safetensors.encode(stored, {"format": _FORMAT, "provenance": provenance})


def require_pairs(pairs: object) -> None:
    if not isinstance(pairs, Pairs):
        raise InvalidInput(
            f"{validation.quoted(pairs)} is no data set. Give what manifold.adapters.read_pairs or "
            "one of the pairs_from calls returns."
        )


def require_internals(engine: object) -> ModelInternals:
    """Return an engine's direct access to its model. Raises Incompatible if it offers none."""
    if (internals := capabilities_of(engine).internals) is None:
        raise Incompatible(
            f"That needs the inside of a model, which {validation.quoted(engine)} does not give. "
            "Pass manifold.TorchEngine(model)."
        )
    return internals


def find_site(
    internals: ModelInternals, layer: int | None, module: str | None
) -> tuple[HookPoint, AdapterSite]:
    """Find a layer or a projection in a model, and describe it for a data set's provenance."""
    if (layer is None) == (module is None):
        raise InvalidInput("Give either a layer, for the residual stream, or a module.")
    point = internals.hook_point(layer, module)
    return point, AdapterSite(
        model=internals.card.model, layer=point.layer, module=module, transposed=point.is_transposed
    )


def as_float32(rows: Array) -> Array:
    """Cast to float32. Raises InvalidInput unless every value is finite there."""
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32, copy=False)
    tensors.require_finite(rows)
    return rows


def text_key(text: str) -> int:
    """Hash a label, such as a group's, to 64 bits."""
    return hashing.checksum(text.encode())


def row_keys(rows: Array) -> list[int]:
    """Identify each input by its values."""
    return [hashing.checksum(row.tobytes()) for row in rows]


def token_key(tokens: list[int]) -> int:
    """Identify an input by the tokens up to it, from which it follows but for rounding."""
    return hashing.checksum(np.array(tokens, "<i8").tobytes())


def prompt_key(prompt: object) -> int:
    """Identify a prompt by its words, in any case or spacing."""
    return text_key(ascii(fold_prompt(prompt)))


def prompt_keys(pairs: Pairs) -> Array:
    """Return each row's `prompt_key`. A row that came from no prompt gets its own `key`."""
    by_source = {
        index: prompt_key(source["prompt"])
        for index, source in enumerate(pairs.provenance.sources)
        if "prompt" in source
    }
    return np.array(list(map(by_source.get, pairs.source.tolist(), pairs.key.tolist())), np.int64)


def known_prompts(pairs: Pairs, rows: Array) -> Array:
    """Return the distinct keys of these rows' prompts, also of those behind stored States."""
    used = set(pairs.source[rows].tolist())
    stored = (s.get("prompt_key") for n, s in enumerate(pairs.provenance.sources) if n in used)
    keys = [key for key in stored if type(key) is int and -(2**63) <= key < 2**63]
    return np.union1d(prompt_keys(pairs)[rows], np.array(keys, np.int64))


def _read_arrays(data: bytes) -> tuple[dict[str, Array], dict[str, str]]:
    """Return a file's known arrays by their lower-case names, and its metadata."""
    if (file_format := array_formats.detect(data[: array_formats.HEAD_BYTES])) is None:
        raise InvalidInput("It is no safetensors, .npz or .pt file. Give one that has X and Y.")
    with arrays.parse_errors(file_format.name):
        contents = file_format.open(io.BytesIO(data))
        known = [each for each in contents.arrays if each.key.lower() in _ARRAYS]
        is_own = contents.notes.get("format") == _FORMAT and file_format.name == "safetensors"
        found = {each.key.lower(): each.read_all(any_size=is_own) for each in known}
    if len(found) < len(known) or not {"x", "y"} <= found.keys():
        names = [each.key for each in contents.arrays]
        raise InvalidInput(f"It holds {validation.quoted(names)}. Name one array X, and one Y.")
    return found, contents.notes


def _decode(found: Mapping[str, Array], provenance_json: str) -> Pairs:
    with arrays.parse_errors("pairs"):
        provenance = PairsProvenance.model_validate_json(provenance_json)
        x, y = _as_matrix(found["x"], "X"), _as_matrix(found["y"], "Y")
        untouched = _as_matrix(found["untouched"], "`untouched`") if provenance.site.module else x
        group, key, source = (_as_labels(found[name], name, len(x)) for name in _LABEL_ARRAYS)
    _require_matching_shapes(x, y, untouched)
    return Pairs(x, y, untouched, group, key, source, provenance)


def _as_matrix(value: object, name: str) -> Array:
    try:
        return as_float32(tensors.as_matrix(value))
    except InvalidInput as error:
        raise type(error)(f"{name}: {error}") from None


def _as_labels(labels: Array, name: str, rows: int) -> Array:
    if labels.shape != (rows,) or labels.dtype.kind not in "iu":
        raise InvalidInput(
            f"`{name}` is {list(labels.shape)} of {labels.dtype}. Give a whole number for each of "
            f"the {rows:,} pairs."
        )
    return labels.astype(np.int64)


def _group_names(value: object, rows: int) -> list[str]:
    labels = np.asarray(value.tolist() if hasattr(value, "tolist") else value, dtype=object)
    if labels.shape != (rows,) or not all(isinstance(each, str | Integral) for each in labels):
        raise InvalidInput(
            f"`group` is {validation.quoted(value)}. Give text or a whole number for each of the "
            f"{rows:,} pairs."
        )
    return [fold_text(group_name(each)) for each in labels]


def _require_matching_shapes(x: Array, y: Array, untouched: Array) -> None:
    if y.shape != untouched.shape or len(x) != len(y):
        raise InvalidInput(
            f"X is {list(x.shape)}, so Y must be {[len(x), untouched.shape[1]]}, and it is "
            f"{list(y.shape)}. Give a row of Y for each of X, as wide as the place's output."
        )
