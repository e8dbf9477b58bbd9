"""Working out what the arrays of a file mean: which to take, and their axes, layers and mask.

Only what the file or the user says is used. Whatever is left open is asked, never guessed.
"""

import math
import re
import shlex
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

from manifold import limits, validation
from manifold.codecs import activation_names
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput, TooLarge
from manifold.ingest.layer_numbering import LayerSite, resolve_layers
from manifold.schemas import names, tensors
from manifold.schemas.ingest import ARRAY_OPTIONS, IngestOptions, MissingOption, UnclearOption
from manifold.schemas.literals import Policy

_MODEL_KEY = re.compile(r"(manifold\.|(metadata|meta|config)/)?model(_name|_id)?")
_LAYER_KEY = re.compile(r"[^*]*layer[a-z_]*[/.-]?\*[^*]*", re.IGNORECASE)
_FAMILIES_SHOWN = 12
_MAX_QUESTIONS = 10


@dataclass(frozen=True, slots=True)
class ArrayLayout:
    """How one array becomes States."""

    array: LazyArray
    axes: tuple[str, ...]
    """The axes of the array itself, without its width."""
    sample: str
    """Which sample of the file it is. This is the same at every layer."""
    layers: list[LayerSite]
    policy: Policy
    mask: LazyArray | None
    token_ids: LazyArray | None
    row: int | None
    """Its number in a table or list that has an array for each sample."""

    @property
    def samples(self) -> tuple[int, ...]:
        """The length of each sample axis."""
        lengths = zip(self.axes, self.array.shape, strict=False)
        return tuple(length for axis, length in lengths if axis == "sample")

    @property
    def states(self) -> int:
        """How many States it makes."""
        lengths = zip(self.axes, self.array.shape, strict=False)
        return math.prod(length for axis, length in lengths if axis != "position")

    @property
    def rows(self) -> int:
        """How many rows are read for each State."""
        return self.array.shape[self.axes.index("position")] if "position" in self.axes else 1

    @property
    def size(self) -> int:
        """The size of its values in bytes."""
        return math.prod(self.array.shape) * tensors.dtype_named(self.array.dtype).itemsize


def stated_model(contents: ArrayFile) -> str | None:
    """Return the model that a file names, if any. Of an export's several, return the first."""
    if contents.is_export and contents.arrays:
        return names.model_string(contents.arrays[0].model)
    noted = [text for key, text in contents.notes.items() if _MODEL_KEY.fullmatch(key)]
    found = {a.model for a in contents.arrays if a.model} or set(filter(str.strip, noted[:1]))
    if len(found) > 1:
        raise InvalidInput(f"It mixes the models {validation.quoted(sorted(found))}. Split it.")
    return names.model_string(found.pop()) if found else None


def resolve_layouts(contents: ArrayFile, options: IngestOptions, path: str) -> list[ArrayLayout]:
    """Return the layout of each array that is to become States.

    If options are missing, raises one `UnclearOption` that asks for them all and ends with a
    command for `path` to fill in. It finds the questions by trying each suggested answer in turn.
    """
    questions: list[str] = []
    unknown: list[str] = []
    for _ in range(_MAX_QUESTIONS):
        try:
            result = _layouts(contents, options)
        except UnclearOption as unclear:
            questions.append(str(unclear))
            options = options.model_copy(update=unclear.answer)
            if isinstance(unclear, MissingOption):
                unknown.append(unclear.option)
                if unclear.answer[unclear.option] is None:
                    break
        except InvalidInput as problem:
            if not questions:
                raise type(problem)(f"{problem} {_describe_file(contents)}") from None
            if not {*unknown} - {"model"}:  # No trial is to blame, so no command would work.
                raise UnclearOption(
                    f"{_describe_file(contents)} {' '.join(questions)} {problem}"
                ) from None
            break
        else:
            if not questions:
                return result
            break
    placeholders = {name: name.upper() for name in unknown}
    step = (
        f"Fill in {', '.join(placeholders.values())}"
        if placeholders
        else "Check that this is true of it"
    )
    offer = f"{step}, and run: `{_command(path, options.model_copy(update=placeholders))}`"
    raise UnclearOption(f"{_describe_file(contents)} {' '.join(dict.fromkeys(questions))} {offer}")


def _layouts(contents: ArrayFile, options: IngestOptions) -> list[ArrayLayout]:
    """Lay out the chosen arrays, or raise `UnclearOption` for the first open question."""
    floats = _float_arrays(contents)
    if not (options.model or options.as_model or stated_model(contents)):
        raise MissingOption("Say which model it is from with --model.", "model", "model")
    chosen = _select_arrays(contents, floats, options.key)
    if len({array.shape[-1] for array in chosen}) > 1:
        raise MissingOption("Those arrays differ in width, so narrow --key.", "key")
    if chosen[0].shape[-1] > limits.WIDTH:
        raise TooLarge(f"It is over {limits.WIDTH:,} wide. Check that its last axis is the width.")
    by_key = {array.key: array for array in contents.arrays}
    masks = [key for key in by_key if "mask" in key.lower()]
    return [_layout(contents, by_key, masks, array, len(chosen) == 1, options) for array in chosen]


def _float_arrays(contents: ArrayFile) -> list[LazyArray]:
    floats = [array for array in contents.arrays if array.is_float]
    if floats:
        return [array for array in floats if "mask" not in array.key.lower()] or floats
    if any(activation_names.NOT_A_BLOCK_OUTPUT in array.dtype for array in contents.arrays):
        raise InvalidInput(
            "Its arrays are from inside blocks, and a State is of the residual stream between "
            "them. Save the blocks' outputs, such as hook_resid_post."
        )
    raise InvalidInput(f"It has no array of {', '.join(tensors.DTYPES)}. Save one as such.")


def _select_arrays(
    contents: ArrayFile, floats: list[LazyArray], key: str | None
) -> list[LazyArray]:
    families = {array.family: array for array in floats}
    if key is None and len(families) == 1:
        return floats
    question = "Say which arrays are activations with --key."
    if key is not None:
        found = [array for array in floats if key in (array.key, array.family)]
        if found := found or [array for array in floats if array.matches(key)]:
            return found
        question = f"No array fits --key {validation.quoted(key)}."
        if other := next((array for array in contents.arrays if array.matches(key)), None):
            question = f"{validation.quoted(other.key)} cannot be a State: it is {other.dtype}."
    named = [
        family
        for family, array in families.items()
        if activation_names.is_hidden_state(array) or activation_names.is_last_hidden_state(array)
    ]
    if len(likely := named or list(families)) == 1 and key in (None, "KEY"):
        raise UnclearOption(question, key=likely[0])
    choices = " or ".join(map(validation.quoted, list(families)[:12]))
    raise MissingOption(f"{question} KEY is a placeholder for {choices}.", "key")


def _layout(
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
    tokens = (_nearest(by_key, array, name) for name in ("token_ids", "input_ids"))
    return ArrayLayout(
        array,
        own,
        array.sample or f"{array.family}{in_key or ''}",
        resolve_layers(contents, array, axes, options),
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
    """Name an array's axes: one for each number in its key, and then those of its shape."""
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
    if likely := _likely_axes(by_key, array, options):
        raise UnclearOption(f"Its keys and shapes point to the axes {likely}.", axes=likely)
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


def _likely_axes(
    by_key: dict[str, LazyArray], array: LazyArray, options: IngestOptions
) -> str | None:
    """Suggest axes from Hugging Face's names, or the one way that a mask or token ids fit."""
    found = set()
    may_have_layers = array.layer is None and options.layer is None and array.site is None
    if activation_names.is_hidden_state(array):
        found.add("layer,sample,position,width")
    elif (
        activation_names.is_last_hidden_state(array) and len(array.shape) == 3 and not array.numbers
    ):
        found.add("sample,position,width")
    elif not array.numbers or (len(array.numbers) == 1 and _LAYER_KEY.fullmatch(array.family)):
        marks = (_nearest(by_key, array, n) for n in ("attention_mask", "input_ids", "token_ids"))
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
    """Find the array's padding mask, given the keys of the file's `masks` and the user's choice."""
    if given == "none" or not (given or masks):
        return None
    mask = _nearest(by_key, array, given or "attention_mask")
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


def _nearest(by_key: dict[str, LazyArray], array: LazyArray, name: str) -> LazyArray | None:
    """Find the array of that name in the array's own dict, or else in a dict around it."""
    folders = array.key.split("/")[:-1]
    keys = ("/".join([*folders[:depth], name]) for depth in range(len(folders), -1, -1))
    return next((by_key[key] for key in keys if key in by_key), None)


def has_shape(array: LazyArray, shape: tuple[int, ...]) -> bool:
    """Whether an array has this shape, apart from axes of length 1."""
    return [n for n in array.shape if n != 1] == [n for n in shape if n != 1]


def _describe_file(contents: ArrayFile) -> str:
    """List a file's keys, shapes and dtypes for an error message."""
    families: defaultdict[str, list[LazyArray]] = defaultdict(list)
    for array in contents.arrays:
        families[array.family].append(array)
    ordered = sorted(families.values(), key=lambda family: not family[0].is_float)
    shown = [_describe_family(family) for family in ordered[:_FAMILIES_SHOWN]]
    if len(families) > len(shown):
        shown.append(f"{len(families) - len(shown):,} more")
    return f"This {contents.format} file holds {'; '.join(shown) or 'no arrays'}."


def _describe_family(family: list[LazyArray]) -> str:
    first, last = family[0], family[-1]
    form = f"{validation.quoted(list(first.shape))} {first.dtype}"
    if len(family) == 1:
        return f"{validation.quoted(first.key)} {form}"
    keys = f", {validation.quoted(first.key)} to {validation.quoted(last.key)}" * (
        first.key != last.key
    )
    which = "each" if all(array.shape == first.shape for array in family) else "the first"
    return f"{validation.quoted(first.family)} ({len(family):,} arrays{keys}), {which} {form}"


def _command(path: str, options: IngestOptions) -> str:
    """Spell these options as a `manifold ingest` command."""
    words = ["manifold", "ingest", f"./{path}" if path.startswith("-") else path]
    for name in ("model", "as_model", "layer", *ARRAY_OPTIONS):
        if (value := getattr(options, name)) is not None:
            words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(words)
