"""Converting other tools' layer numbers to Manifold's. See docs/reference/formats.md."""

from collections.abc import Sequence

from manifold import validation
from manifold.codecs import activation_names
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput
from manifold.schemas.ingest import IngestOptions, MissingOption, UnclearOption, parse_layers
from manifold.schemas.literals import LayerNumbering, Site

LayerSite = tuple[int, Site]

# By how much each number exceeds that of the block whose output it is.
_OFFSETS: dict[LayerNumbering, int] = {
    "block": 0,
    "repeng": 0,
    "block-input": 1,
    "vllm": 1,
    "cvector-generator": 1,
    "hf": 1,
}
ENDS_AFTER_THE_NORM = ("hf", "repeng")
"""The numberings whose last state is after the final norm, and so need the block count."""

_CHOICES = (
    "block if k is the output of block k; block-input or vllm if it is its input; hf for an index "
    "of Hugging Face's hidden_states"
)
_GGUF_CHOICES = (
    "writers differ by one layer, so repeng or cvector-generator after the writer (jukofyork's "
    "are as the latter), or block for EasySteer's, and for where llama.cpp applies it"
)


def resolve_layers(
    contents: ArrayFile, array: LazyArray, axes: Sequence[str], options: IngestOptions
) -> list[LayerSite]:
    """Return the layer and site of each step along an array's layer axis, or its only one."""
    if array.site and options.site not in (None, array.site):
        raise UnclearOption(f"It says that its site is {array.site}.", site=None)
    site = array.site or options.site
    is_placed = array.layer is not None or options.layer is not None or options.layers is not None
    if site == "final_norm" and not (is_placed or "layer" in axes or "layer" in contents.notes):
        if options.blocks is None:
            question = "It is after the final norm, so give the model's block count with --blocks."
            raise MissingOption(question, "blocks", 1)
        return [(options.blocks - 1, site)]
    found = _convert_all(contents, array, axes, options)
    if site == "residual" and any(own != site for _, own in found):
        raise UnclearOption("In that numbering, its last state is after the final norm.", site=None)
    if site == "final_norm":
        (layer, _), *others = found
        is_one_of_many = options.site and "layer" in axes and not options.key and array.numbers
        if others or is_one_of_many or options.blocks not in (None, layer + 1):
            raise InvalidInput(
                "Only the last layer is after the final norm. Take that alone, with --key or "
                "--layer, or use --numbering hf."
            )
        return [(layer, site)]
    return found


def _convert_all(
    contents: ArrayFile, array: LazyArray, axes: Sequence[str], options: IngestOptions
) -> list[LayerSite]:
    """Settle which numbering applies to the array, and convert each of its numbers."""
    numbers, is_from_user = _source_numbers(contents, array, axes, options)
    numbering = array.numbering or options.numbering
    if options.numbering not in (None, numbering):
        raise UnclearOption(f"It says that its numbering is {numbering}.", numbering=None)
    if (
        numbering is None
        and is_from_user
        and options.layers is None
        and not contents.has_layer_subset
    ):
        numbering = "block"  # As --layer means everywhere else.
    if numbering is None:
        usual = "hf" if activation_names.block_count(contents, array) else contents.usual_numbering
        if usual:
            raise UnclearOption(f"Its keys are those of {usual} numbering.", numbering=usual)
        choices = _GGUF_CHOICES if contents.format == "GGUF" else _CHOICES
        question = f"Say whose layer numbers these are with --numbering: {choices}."
        raise MissingOption(question, "numbering", "block")
    if numbering in ENDS_AFTER_THE_NORM and options.blocks is None:
        question = (
            f"In {numbering} numbering the last state is after the final norm, so give the "
            "model's block count with --blocks, or declare it."
        )
        if numbering == "hf" and (blocks := activation_names.block_count(contents, array)):
            raise UnclearOption(f"{question} The whole tuple has one state more.", blocks=blocks)
        blocks = _suggested_blocks(contents, numbers, numbering)
        question += f" If the file reaches the last state, that is --blocks {blocks}."
        raise MissingOption(question, "blocks", blocks)
    return [_convert(number, numbering, options.blocks) for number in numbers]


def _suggested_blocks(contents: ArrayFile, numbers: list[int], numbering: LayerNumbering) -> int:
    in_keys = (n for array in contents.arrays for n in (*array.numbers, array.layer or 0))
    return max(max([*numbers, *in_keys]) - _OFFSETS[numbering] + 1, 1)


def _convert(number: int, numbering: LayerNumbering, blocks: int | None) -> LayerSite:
    layer = number - _OFFSETS[numbering]
    if layer < -1 or (blocks is not None and layer >= blocks):
        model = "no model has" if layer < -1 else f"a model of {blocks} blocks does not have"
        raise InvalidInput(
            f"In {numbering} numbering, {number} is layer {layer}, which {model}. Check "
            "--numbering and --blocks."
        )
    is_normed = numbering in ENDS_AFTER_THE_NORM and layer + 1 == blocks
    return validation.layer_number(layer), "final_norm" if is_normed else "residual"


def _source_numbers(
    contents: ArrayFile, array: LazyArray, axes: Sequence[str], options: IngestOptions
) -> tuple[list[int], bool]:
    """Return the layer numbers as the file or the user gives them, and whether it is the user."""
    given = [options.layer] if options.layer is not None else None
    given = parse_layers(options.layers) if options.layers is not None else given
    axis = axes.index("layer") - len(array.numbers) if "layer" in axes else None
    if axis is None:
        noted = contents.notes.get("layer", "")
        stated = [int(noted)] if noted.isdecimal() and len(noted) < 9 else None
        stated, count = stated if array.layer is None else [array.layer], 1
    elif axis < 0:
        stated, count = [array.numbers[axis]], 1
        if min(stated) < 0 and (array.numbering or options.numbering) != "block":
            raise InvalidInput(
                f"Its key {validation.quoted(array.key)} may count from the last layer. Give it to "
                "--key alone, with --layer and without `layer` in --axes."
            )
    else:
        count = array.shape[axis]
        stated = _layers_array(contents, count)
    if stated is not None:
        if given not in (None, stated):
            raise UnclearOption(
                f"It says layer {validation.quoted(stated)[1:-1]}, and --layer and --layers only "
                "fill "
                "in what a file omits. To take one layer of many, use --key.",
                layer=None,
                layers=None,
            )
        return stated, False
    if given is None and axis is not None and _holds_every_layer(contents, count, options):
        return list(range(count)), False
    if given is None or len(given) != count:
        if count == 1:
            raise MissingOption("Say which layer it is from with --layer.", "layer", 0, layers=None)
        question = f"Say which {count:,} layers it holds, in order, with --layers."
        raise MissingOption(question, "layers", f"0-{count - 1}", layer=None)
    if contents.has_layer_subset and given != sorted(given):
        ascending = ",".join(map(str, sorted(given)))
        raise UnclearOption("Its layers ascend, whatever order was asked for.", layers=ascending)
    return given, True


def _holds_every_layer(contents: ArrayFile, count: int, options: IngestOptions) -> bool:
    """Whether an index along a layer axis of this length can be taken for the layer's number."""
    if contents.has_layer_subset:
        return False
    if options.blocks is None:
        return count > 1
    return count == options.blocks + 1 or (count == options.blocks and options.numbering != "hf")


def _layers_array(contents: ArrayFile, count: int) -> list[int] | None:
    """Read the file's `layers` array, if it has one of this length."""
    for array in contents.arrays:
        if array.key == "layers" and array.is_integer and array.shape == (count,):
            numbers: list[int] = array.read_all().tolist()
            if len(set(numbers)) < count or min(numbers) < 0:
                raise InvalidInput("Its `layers` repeat, or count from the end. Correct them.")
            return numbers
    return None
