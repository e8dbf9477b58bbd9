"""Rebuild keys and values from the residuals that enter each block.

The model's own code does it, so its norms, rotary embeddings and adapters all apply. Each block is
given its residuals and is stopped as soon as it hands its keys and values to the cache.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from manifold.engines.torch.adapter_hooks import AdapterHooks, DeviceAdapter
from manifold.engines.torch.decoder import Decoder, Hook, Step

_TOKENS_AT_ONCE = 1024  # The model makes masks of this size squared, though nothing attends.
_PROBE_TOKENS = 4
_PROBE_TOLERANCE = 0.02  # Above BF16's rounding, and far below the effect of a wrong position.


class _Projected(Exception):
    """Ends a block, or the pass, whose keys and values are known."""


class _CatchingCache(DynamicCache):
    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.caught: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        self.caught.setdefault(layer, []).append((keys, values))
        raise _Projected


class Reprojector:
    """Turns residuals into keys and values. `output` is any output of a block, for its form."""

    def __init__(self, decoder: Decoder, output: object) -> None:
        self._decoder = decoder
        self._output = output

    @classmethod
    @torch.inference_mode()
    def probed(cls, decoder: Decoder, layers: Sequence[int]) -> Self | None:
        """Return one, if a small pass shows that it rebuilds these layers of this model."""
        if not layers or decoder.rope_switch is not None:
            return None
        residuals: dict[int, Tensor] = {}
        outputs: list[object] = []

        def keep(layer: int, rows: Tensor) -> Tensor:
            residuals[layer] = rows[:, -1:].clone()
            return rows

        ids = torch.arange(1, _PROBE_TOKENS + 1, device=decoder.device)[None]
        hooks: list[tuple[int, Hook]] = [(layer - 1, partial(keep, layer)) for layer in layers]
        with decoder.lock:
            with decoder.blocks[0].register_forward_hook(lambda *call: outputs.append(call[2])):
                _, cache = decoder.forward(
                    ids, torch.ones_like(ids), [0], hooks, cache=None, use_cache=True
                )
            reprojector = cls(decoder, outputs[0])
            try:
                rebuilt = reprojector.run(residuals, _PROBE_TOKENS, ())
            except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
                return None
        parts = (cache.layers[layer] for layer in layers)
        is_right = all(
            (ours - real[:, :, -1:]).norm() <= _PROBE_TOLERANCE * ours.norm()
            for pair, part in zip(rebuilt, parts, strict=True)
            for ours, real in zip(pair, (part.keys, part.values), strict=True)
        )
        return reprojector if is_right else None

    def run(
        self, residuals: Mapping[int, Tensor], end: int, adapters: Sequence[DeviceAdapter]
    ) -> list[list[Tensor]]:
        """Return each layer's keys and values, given equally many rows that end at token `end`."""
        decoder, count = self._decoder, next(iter(residuals.values())).shape[1]
        cache = _CatchingCache(decoder.model.config)
        for start in range(0, count, _TOKENS_AT_ONCE):
            own = slice(start, start + _TOKENS_AT_ONCE)
            positions = torch.arange(end - count, end, device=decoder.device)[None, own]
            columns = {-1 - column: column for column in range(positions.shape[1])}
            step = Step({0: columns}, device=decoder.device)
            hooks = [(at - 1, partial(_swap, rows[:, own])) for at, rows in residuals.items()]
            ones = torch.ones_like(positions)
            with self._shortened(residuals), AdapterHooks(adapters).installed(step):
                decoder.forward(
                    ones, ones, [0], hooks, cache=cache, use_cache=True, positions=positions
                )
        return [
            [torch.cat(parts, -2) for parts in zip(*cache.caught.pop(layer), strict=True)]
            for layer in residuals
        ]

    @contextmanager
    def _shortened(self, layers: Mapping[int, object]) -> Iterator[None]:
        """Make the blocks of `layers` only project, skip the others, and stop after the last."""

        def skip(forward: Any, *args: Any, **kwargs: Any) -> object:
            if forward:
                with suppress(_Projected):
                    forward(*args, **kwargs)
            return self._output

        with ExitStack() as undo, suppress(_Projected):
            for layer, block in enumerate(self._decoder.blocks[: max(layers) + 1]):
                if layer < max(layers):
                    forward = block.forward if layer in layers else None
                    undo.enter_context(_with_forward(block, partial(skip, forward)))
                queries = getattr(getattr(block, "self_attn", None), "q_proj", None)
                if isinstance(queries, nn.Linear):  # They cost as much as both, and none is used.
                    undo.enter_context(_with_forward(queries, partial(_zeros, queries)))
            yield


def _swap(saved: Tensor, given: Tensor) -> Tensor:
    return saved


def _zeros(linear: nn.Linear, given: Tensor) -> Tensor:
    return given.new_zeros((*given.shape[:-1], linear.out_features))


@contextmanager
def _with_forward(module: nn.Module, forward: Any) -> Iterator[None]:
    replaced = vars(module).get("forward")  # As on a model that lies on several devices.
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if replaced:
            module.forward = replaced
