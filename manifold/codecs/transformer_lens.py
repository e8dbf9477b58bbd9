"""TransformerLens has no file of its own, but its hook names say what an array is in any file."""

import re
from dataclasses import replace

from manifold.codecs.arrays import ArrayFile, LazyArray

_HOOK = re.compile(r"(.*/|)blocks\.([0-9]{1,9})\.hook_(resid_post|out|resid_pre|in)")
# Also as a module's path, which is how other tools name what a hook caught.
_INSIDE_A_BLOCK = re.compile(
    r"(.*[/.]|)(hook_(?!resid_p)\w+|(mlp|attn)_out\w*)|.*[0-9]\.(mlp|attn|self_attn)([./].*)?"
)
NO_OUTPUT = "not a block's output"


def interpreted(contents: ArrayFile, key: str | None) -> ArrayFile:
    """A cache's residual stream, each layer once. Its other hooks are no States."""
    hooks = [(match, a) for a in contents.arrays if (match := _HOOK.fullmatch(a.key))]
    layers: dict[tuple[str, int], LazyArray] = {}
    # A block's input is the output of the one before, which is preferred unless `key` says.
    hooks.sort(key=lambda hook: (not hook[1].fits(key or "*"), _is_input(hook[0])))
    for match, array in hooks:
        place = match[1], int(match[2]) - _is_input(match)
        layers.setdefault(place, _residual(array, *place))
    rest = [
        replace(array, dtype=f"({array.dtype}, {NO_OUTPUT})")
        if _INSIDE_A_BLOCK.fullmatch(array.key)
        else array
        for array in contents.arrays
        if not _HOOK.fullmatch(array.key)
    ]
    return replace(contents, arrays=[*map(layers.__getitem__, sorted(layers)), *rest])


def _is_input(match: re.Match[str]) -> bool:
    return match[3] in ("resid_pre", "in")


def _residual(array: LazyArray, folder: str, layer: int) -> LazyArray:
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
