"""A model's decoder blocks: finding them, and hooking the residual stream between them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from manifold.schemas.errors import Incompatible

Hook = Callable[[Tensor], Tensor]
"""Takes a layer's [batch, columns, width] residuals, and gives what the model goes on with."""


def find(model: Any, depth: int) -> nn.ModuleList:
    """The outermost list of `depth` modules in the language model, which leaves out any tower."""
    level = [model.get_decoder()]
    while level:
        lists = [each for each in level if isinstance(each, nn.ModuleList) and len(each) == depth]
        if len(lists) == 1:
            return lists[0]
        if lists:
            break
        level = [child for module in level for child in module.children()]
    raise unsupported(model, f"it has no single list of {depth} decoder blocks")


def unsupported(model: object, reason: str) -> Incompatible:
    return Incompatible(
        f"The engine cannot run a {type(model).__name__}: {reason}. Use a decoder-only language "
        "model, as AutoModelForCausalLM loads it, or capture it yourself and call store.add."
    )


@contextmanager
def hooked(blocks: nn.ModuleList, hooks: Iterable[tuple[int, Hook]]) -> Iterator[None]:
    """Hooks on one layer run in the order given."""
    with ExitStack() as handles:
        for layer, hook in hooks:
            if layer == -1:
                handle = blocks[0].register_forward_pre_hook(
                    partial(_before, hook), with_kwargs=True
                )
            else:
                handle = blocks[layer].register_forward_hook(partial(_after, hook))
            handles.enter_context(handle)
        yield


def changed(output: Any, hook: Hook) -> Any:
    """A block's output, which is its residuals or a tuple that starts with them."""
    return hook(output) if isinstance(output, Tensor) else (hook(output[0]), *output[1:])


def _before(
    hook: Hook, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (hook(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": hook(kwargs["hidden_states"])}


def _after(hook: Hook, block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return changed(output, hook)
