"""Attention that hides the entries which a compact checkpoint has dropped.

A restored cache has a column for every token, so that positions and windows work as usual. The
model's masks are the same for all heads and layers, and what is dropped is not.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from manifold.engines.torch.decoder import Decoder
from manifold.errors import Incompatible

Observer = Callable[[int, Tensor, Tensor], None]
"""Takes the layer that owns the keys, some queries, and their attention weights.

The last two are [key heads, queries of all that head's group, width or keys].
"""

_NAME = "manifold_masked"
_MOST_WEIGHTS = 2**25
"""How many attention weights, or cells of a mask, are made at a time."""


@dataclass(frozen=True, slots=True)
class MaskedAttention:
    """The dropped entries among a history's first `tokens` tokens."""

    decoder: Decoder
    tokens: int
    dropped: Mapping[int, Tensor]
    """For each layer that owns keys: [key heads, its last columns before `tokens`], boolean."""

    @contextmanager
    def installed(self, length: int, observer: Observer | None = None) -> Iterator[None]:
        """Use this attention in a pass that ends after `length` tokens. Hold the model's lock."""
        model = self.decoder.model
        config: Any = model.config.get_text_config()
        current = _Pass(self, length, config._attn_implementation, observer)
        token, config._attn_implementation = _PASS.set(current), _NAME
        try:
            yield
        finally:
            config._attn_implementation = current.implementation
            _PASS.reset(token)
        if current.seen != self.dropped.keys():
            raise Incompatible(
                f"A {type(model).__name__} does not use transformers' attention interface, which "
                "a compact checkpoint needs. Use an exact one."
            )

    def dropped_among(self, layer: int, length: int, columns: int) -> Tensor:
        """Return which entries are dropped, in so many last columns of `length` tokens."""
        return pad(self.dropped[layer], (0, length - self.tokens))[:, -columns:]

    def owner_of(self, module: Any) -> int:
        """Return the layer whose keys a module reads: its own, or the last earlier of its type."""
        if (layer := module.layer_idx) in self.dropped:
            return int(layer)
        types = module.config.layer_types
        return max(at for at in self.dropped if at < layer and types[at] == types[layer])


@dataclass(frozen=True, slots=True)
class _Pass:
    attention: MaskedAttention
    length: int
    implementation: str
    observer: Observer | None
    seen: set[int] = field(default_factory=set)


_PASS = ContextVar[_Pass]("masked_attention")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Call the model's own attention with a mask for each head, on a few queries at a time."""
    current = _PASS.get()
    layer = current.attention.owner_of(module)
    current.seen.add(layer)
    heads, columns = query.shape[1], key.shape[2]
    dropped = current.attention.dropped_among(layer, current.length, columns).to(key.device)
    dropped = dropped.repeat_interleave(heads // len(dropped), 0)
    # Only these two take such a mask, and each model's eager attention has its own extras.
    attend = (
        sdpa_attention_forward
        if current.implementation == "sdpa"
        else sys.modules[type(module).__module__].eager_attention_forward
    )
    outputs, step = [], max(1, _MOST_WEIGHTS // (heads * columns))
    for start in range(0, query.shape[2], step):
        queries, causal = (each[:, :, start : start + step] for each in (query, attention_mask))
        mask = torch.where(dropped[:, None], torch.finfo(causal.dtype).min, causal)
        outputs.append(attend(module, queries, key, value, mask, **options)[0])
        if current.observer:
            grouped = queries[0].reshape(key.shape[1], -1, key.shape[3]).float()
            current.observer(layer, grouped, _weights(grouped, key[0], mask, options))
    return torch.cat(outputs, 1), None


def _weights(queries: Tensor, keys: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    scaling: float = options.get("scaling") or keys.shape[-1] ** -0.5
    logits = (queries * scaling) @ keys.float().mT
    if cap := options.get("softcap"):
        logits = (logits / cap).tanh() * cap
    return logits.add_(mask.reshape(logits.shape)).softmax(-1)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, eager_mask)
