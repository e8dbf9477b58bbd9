"""What each array means, from what the file says and what the user says. Nothing is guessed."""

import math
import re
from dataclasses import dataclass
from itertools import combinations

from manifold import limits, validation
from manifold.codecs import hugging_face, transformer_lens
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput, TooLarge
from manifold.ingest.activations import layers
from manifold.ingest.activations.questions import MissingOption, UnclearOption
from manifold.schemas import names, tensors
from manifold.schemas.ingest import IngestOptions
from manifold.schemas.literals import Policy

_MODEL_KEY = re.compile(r"(manifold\.|(metadata|meta|config)/)?model(_name|_id)?")
_LAYER_KEY = re.compile(r"[^*]*layer[a-z_]*[/.-]?\*[^*]*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ArrayLayout:
    """How one array becomes States."""

    array: LazyArray
    axes: tuple[str, ...]
    """Of the array itself, without its width."""
    sample: str
    """Its place in the file, apart from its layer."""
    levels: list[layers.Level]
    policy: Policy
    mask: LazyArray | None
    token_ids: LazyArray | None
    row: int | None
    """Which sample it is, in a table or a list that has an array for each."""

    @property
    def samples(self) -> tuple[int, ...]:
        lengths = zip(self.axes, self.array.shape, strict=False)
        return tuple(length for axis, length in lengths if axis == "sample")

    @property
    def states(self) -> int:
        lengths = zip(self.axes, self.array.shape, strict=False)
        return math.prod(length for axis, length in lengths if axis != "position")

    @property
    def size(self) -> int:
        return math.prod(self.array.shape) * tensors.dtype_named(self.array.dtype).itemsize


def stated_model(contents: ArrayFile) -> str | None:
    noted = [text for key, text in contents.notes.items() if _MODEL_KEY.fullmatch(key)]
    found = {a.model for a in contents.arrays if a.model} or set(filter(str.strip, noted[:1]))
    if len(found) > 1:
        raise InvalidInput(f"It mixes the models {validation.quoted(sorted(found))}. Split it.")
    return names.model_string(found.pop()) if found else None


def cuts(contents: ArrayFile, options: IngestOptions) -> list[ArrayLayout]:
    floats = _floats(contents)
    if not (options.model or options.as_model or stated_model(contents)):
        raise MissingOption("Say which model it is from with --model.", "model", "model")
    chosen = _chosen(contents, floats, options.key)
    if len({array.shape[-1] for array in chosen}) > 1:
        raise MissingOption("Those arrays differ in width, so narrow --key.", "key")
    if chosen[0].shape[-1] > limits.WIDTH:
        raise TooLarge(f"It is over {limits.WIDTH:,} wide. Check that its last axis is the width.")
    by_key = {array.key: array for array in contents.arrays}
    masks = [key for key in by_key if "mask" in key.lower()]
    return [_cut(contents, by_key, masks, array, len(chosen) == 1, options) for array in chosen]


def _floats(contents: ArrayFile) -> list[LazyArray]:
    floats = [array for array in contents.arrays if array.is_float]
    if floats:
        return [array for array in floats if "mask" not in array.key.lower()] or floats
    if any(transformer_lens.NO_OUTPUT in array.dtype for array in contents.arrays):
        raise InvalidInput(
            "Its arrays are from inside blocks, and a State is of the residual stream between "
            "them. Save the blocks' outputs, such as hook_resid_post."
        )
    raise InvalidInput(f"It has no array of {', '.join(tensors.DTYPES)}. Save one as such.")


def _chosen(contents: ArrayFile, floats: list[LazyArray], key: str | None) -> list[LazyArray]:
    families = {array.family: array for array in floats}
    if key is None and len(families) == 1:
        return floats
    question = "Say which arrays are activations with --key."
    if key is not None:
        found = [array for array in floats if key in (array.key, array.family)]
        if found := found or [array for array in floats if array.fits(key)]:
            return found
        question = f"No array fits --key {validation.quoted(key)}."
        if other := next((array for array in contents.arrays if array.fits(key)), None):
            question = f"{validation.quoted(other.key)} cannot be a State: it is {other.dtype}."
    named = [
        family
        for family, array in families.items()
        if hugging_face.is_hidden_state(array) or hugging_face.is_last_state(array)
    ]
    if len(likely := named or list(families)) == 1 and key in (None, "KEY"):
        raise UnclearOption(question, key=likely[0])
    choices = " or ".join(map(validation.quoted, list(families)[:12]))
    raise MissingOption(f"{question} KEY is a placeholder for {choices}.", "key")


def _cut(
    contents: ArrayFile,
    by_key: dict[str, LazyArray],
    masks: list[str],
    array: LazyArray,
    is_alone: bool,
    options: IngestOptions,
) -> ArrayLayout:
    axes = _axes(by_key, array, is_alone, options)
    own = axes[len(array.numbers) : -1]
    shape = tuple(n for axis, n in zip(own, array.shape, strict=False) if axis != "layer")
    in_key = [n for axis, n in zip(axes, array.numbers, strict=False) if axis != "layer"]
    if "position" in own:
        rows = array.shape[own.index("position")]
        size = rows * array.shape[-1] * tensors.dtype_named(array.dtype).itemsize
        if rows > limits.ROWS or size > limits.FILE_BYTES:
            raise TooLarge(f"A trace of {rows:,} rows is too large for one State. Split it.")
    tokens = (_beside(by_key, array, name) for name in ("token_ids", "input_ids"))
    return ArrayLayout(
        array,
        own,
        array.sample or f"{array.family}{in_key or ''}",
        layers.levels(contents, array, axes, options),
        _policy(array, own, options.policy),
        _mask(by_key, masks, array, shape, "position" in own, options.mask),
        next(
            (each for each in tokens if each and each.is_integer and has_shape(each, shape)), None
        ),
        in_key[0] if len(in_key) == 1 and not is_alone else array.row,
    )


def _axes(
    by_key: dict[str, LazyArray], array: LazyArray, is_alone: bool, options: IngestOptions
) -> tuple[str, ...]:
    """For the numbers in its key, and then for its shape."""
    given = tuple(options.axes.split(",")) if options.axes else None
    in_key, rank = len(array.numbers), len(array.shape)
    if array.axes:
        if given not in (None, array.axes, array.axes[in_key:]):
            raise UnclearOption(f"It says that its axes are {','.join(array.axes)}.", axes=None)
        return array.axes
    own = given or (("sample",) * (rank - 1) + ("width",) if _is_one_row(array) else ())
    if len(own) == rank and in_key:
        has_layer = "layer" in own or options.layer is not None or options.layers is not None
        says_layer = _LAYER_KEY.fullmatch(array.family)
        # A numbering is of layers, and only the key has a number that it could be for.
        by_elimination = options.numbering and not has_layer
        if is_alone and has_layer and (options.key or not says_layer):
            own = ("sample",) * in_key + own
        elif in_key == 1 and "layer" not in own and (says_layer or by_elimination):
            own = ("layer", *own)
    fits = len(own) == in_key + rank and "position" not in own[:in_key]
    if fits and not ("layer" in own and array.layer is not None):
        return own
    if evident := _evident_axes(by_key, array, options):
        raise UnclearOption(f"Its keys and shapes point to the axes {evident}.", axes=evident)
    stars = f", starting with {validation.counted(in_key, 'number')} in the key" * bool(in_key)
    example = ""
    if (in_key, rank) == (1, 3):
        example = " Hugging Face's hidden_states are layer,sample,position,width, numbered as hf."
    raise MissingOption(
        f"Say what its {in_key + rank} axes are with --axes{stars}: each is sample, layer or "
        f"position, and the last is width.{example}",
        "axes",
    )


def _is_one_row(array: LazyArray) -> bool:
    return math.prod(array.shape[:-1]) == 1


def _evident_axes(
    by_key: dict[str, LazyArray], array: LazyArray, options: IngestOptions
) -> str | None:
    """From Hugging Face's names, or the one way in which a mask or token ids fit the array."""
    found = set()
    may_have_layers = array.layer is None and options.layer is None and array.site is None
    if hugging_face.is_hidden_state(array):
        found.add("layer,sample,position,width")
    elif hugging_face.is_last_state(array) and len(array.shape) == 3 and not array.numbers:
        found.add("sample,position,width")
    elif not array.numbers or (len(array.numbers) == 1 and _LAYER_KEY.fullmatch(array.family)):
        marks = (_beside(by_key, array, n) for n in ("attention_mask", "input_ids", "token_ids"))
        shape = next((mark.shape for mark in marks if mark and len(mark.shape) == 2), None)
        for sample, position in combinations(range(len(array.shape) - 1), 2):
            named = {sample: "sample", position: "position"}
            axes = ["layer"] * len(array.numbers)
            axes += [named.get(axis, "layer") for axis in range(len(array.shape) - 1)]
            fits = (array.shape[sample], array.shape[position]) == shape
            if fits and axes.count("layer") <= may_have_layers:
                found.add(",".join([*axes, "width"]))
    return found.pop() if len(found) == 1 and options.axes not in found else None


def _policy(array: LazyArray, axes: tuple[str, ...], given: Policy | None) -> Policy:
    if "position" in axes:
        if given in ("derived", "unspecified"):
            raise UnclearOption(
                "Positions are kept (all) or reduced (last, first, mean).", policy=None
            )
        return given or "all"
    if array.policy and given not in (None, array.policy):
        raise UnclearOption(f"It says that its policy is {array.policy}.", policy=None)
    if given == "all":
        raise UnclearOption("The policy `all` needs a position axis.", policy=None)
    return array.policy or given or "unspecified"


def _mask(
    by_key: dict[str, LazyArray],
    masks: list[str],
    array: LazyArray,
    shape: tuple[int, ...],
    has_positions: bool,
    given: str | None,
) -> LazyArray | None:
    if given == "none" or not (given or masks):
        return None
    mask = _beside(by_key, array, given or "attention_mask")
    if mask and (mask.is_integer or mask.is_float) and has_shape(mask, shape):
        return mask
    if given or has_positions:
        fitting = [key for key in masks if key != given and has_shape(by_key[key], shape)][:12]
        choices = " or ".join(
            f"--mask {validation.quoted(key)[1:-1]}" for key in [*fitting, "none"]
        )
        question = f"Say which array of {list(shape)} is 0 at its padding: {choices}."
        if given == "MASK":
            question = f"MASK is a placeholder. {question}"
        if not fitting:
            question += " No mask has that shape, so check --axes."
        raise MissingOption(question, "mask", "none")
    return None


def _beside(by_key: dict[str, LazyArray], array: LazyArray, name: str) -> LazyArray | None:
    """The nearest of that name: in the array's own dict, or else in one around it."""
    folders = array.key.split("/")[:-1]
    keys = ("/".join([*folders[:depth], name]) for depth in range(len(folders), -1, -1))
    return next((by_key[key] for key in keys if key in by_key), None)


def has_shape(array: LazyArray, shape: tuple[int, ...]) -> bool:
    return [n for n in array.shape if n != 1] == [n for n in shape if n != 1]
