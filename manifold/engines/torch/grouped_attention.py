"""Attend from a few new tokens to a long cache without copying it.

Under a mask, transformers repeats each key head for every query head that shares it. After a
checkpoint those copies take longer than the rest of the pass. Here the queries of a group are
stacked instead, as if they were more tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "manifold_grouped_sdpa"


@contextmanager
def installed(model: Any) -> Iterator[None]:
    """Use it until exit, if the model would use plain SDPA. Hold the model's lock."""
    config = model.config.get_text_config()
    if config._attn_implementation != "sdpa" or not model._can_set_attn_implementation():
        yield
        return
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = "sdpa"


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    (batch, heads, tokens, width), key_heads = query.shape, key.shape[1]
    is_plain = all(options.get(name) is None for name in ("position_bias", "softcap"))
    # With more tokens than this, the mask's copies would be larger than the cache's.
    is_cheaper = heads > key_heads and tokens <= 2 * key_heads * width
    if mask is None or mask.shape[1] > 1 or not (is_plain and is_cheaper):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    output = torch.nn.functional.scaled_dot_product_attention(
        query.reshape(batch, key_heads, -1, width),
        key,
        value,
        mask.repeat(1, 1, heads // key_heads, 1),
        scale=options.get("scaling"),
    )
    return output.reshape(batch, heads, tokens, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
