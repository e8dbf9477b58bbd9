"""What the array names of Hugging Face and TransformerLens say of an array.

Neither library has a file format of its own, so these names are recognised in any file.
"""

import re
from dataclasses import replace

from manifold.codecs.arrays import ArrayFile, LazyArray

_HOOK = re.compile(r"(.*/|)blocks\.([0-9]{1,9})\.hook_(resid_post|out|resid_pre|in)")
# Also as a module's path, which is how other tools name what a hook caught.
_INSIDE_A_BLOCK = re.compile(
    r"(.*[/.]|)(hook_(?!resid_p)\w+|(mlp|attn)_out\w*)|.*[0-9]\.(mlp|attn|self_attn)([./].*)?"
)
NOT_A_BLOCK_OUTPUT = "not a block's output"
"""Added to the dtype of an array from inside a block, so that it is listed but never taken."""


def annotate(contents: ArrayFile, key: str | None) -> ArrayFile:
    """Fill in the layer, site and axes that each array's name implies.

    `key` is the user's `--key`. It chooses between two hooks that hold the same layer.
    """
    contents = _with_transformer_lens_hooks(contents, key)
    found = [
        replace(array, site="final_norm") if is_last_hidden_state(array) else array
        for array in contents.arrays
    ]
    return replace(contents, arrays=found)


def is_last_hidden_state(array: LazyArray) -> bool:
    """Whether this is Hugging Face's `last_hidden_state`, which is after the final norm."""
    return array.key.rpartition("/")[2] == "last_hidden_state"


def is_hidden_state(array: LazyArray) -> bool:
    """Whether this is from Hugging Face's `hidden_states`, a tuple of [batch, tokens, width]."""
    is_named = f"/{array.family}".endswith("/hidden_states/*")
    return is_named and len(array.numbers) == 1 and len(array.shape) == 3


def block_count(contents: ArrayFile, array: LazyArray) -> int | None:
    """Count the model's blocks from the `hidden_states` tuple that `array` belongs to.

    The tuple holds the embedding and then each block. Returns None if it has gaps, or if the array
    is from no such tuple.
    """
    if not is_hidden_state(array):
        return None
    numbers = sorted(each.numbers[0] for each in contents.arrays if each.family == array.family)
    return len(numbers) - 1 or None if numbers == list(range(len(numbers))) else None


def _with_transformer_lens_hooks(contents: ArrayFile, key: str | None) -> ArrayFile:
    """Keep each layer of a cache's residual stream once, and mark its other hooks as no States."""
    hooks = [(match, a) for a in contents.arrays if (match := _HOOK.fullmatch(a.key))]
    layers: dict[tuple[str, int], LazyArray] = {}
    # A block's input is the output of the one before, which is preferred unless `key` says.
    hooks.sort(key=lambda hook: (not hook[1].matches(key or "*"), _is_input(hook[0])))
    for match, array in hooks:
        place = match[1], int(match[2]) - _is_input(match)
        layers.setdefault(place, _as_block_output(array, *place))
    rest = [
        replace(array, dtype=f"({array.dtype}, {NOT_A_BLOCK_OUTPUT})")
        if _INSIDE_A_BLOCK.fullmatch(array.key)
        else array
        for array in contents.arrays
        if not _HOOK.fullmatch(array.key)
    ]
    return replace(contents, arrays=[*map(layers.__getitem__, sorted(layers)), *rest])


def _is_input(match: re.Match[str]) -> bool:
    return match[3] in ("resid_pre", "in")


def _as_block_output(array: LazyArray, folder: str, layer: int) -> LazyArray:
    return replace(
        array,
        family=f"{array.family.rpartition('blocks.')[0]}blocks.*",
        numbers=(),
        axes=("sample", "position", "width") if len(array.shape) == 3 else None,
        layer=layer,
        numbering="block",
        site="residual",
        sample=f"{folder}blocks.*",
    )
