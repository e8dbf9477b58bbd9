"""Store one attention layer's keys and values in a few bits, or none, for each entry.

An entry is one head's key and value for one token. At level 0 it is dropped. At level `n` its
value has `n` bits a number, and its key one more. Each vector is centred on its head's mean and
rotated, which spreads outliers over all its numbers, and then rounded to a uniform grid.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

TOP_LEVEL = 7
_LEVEL_BITS = 3
_NORMS_BITS = 32
# By bits, the grid's spacing that loses least of a standard normal variable.
_STEPS = (0, 1.596, 0.996, 0.586, 0.335, 0.188, 0.104, 0.057, 0.031)
_TINY = 1e-12


class QuantizedLayer(NamedTuple):
    """A layer as it is stored. The bytes are packed, and the other numbers are BF16."""

    levels: Tensor
    """Bytes that hold each entry's level, by head and then by token."""
    codes: Tensor
    """Bytes that hold, level by level, the kept keys and then their values."""
    norms: Tensor
    """[kept entries, 2]: what a key's codes and a value's are multiplied by."""
    means: Tensor
    """[heads, key width + value width]."""
    key_scales: Tensor
    """[heads, key width]."""

    def entry_levels(self, tokens: int) -> Tensor:
        """Return the levels, [heads, tokens]."""
        heads = len(self.means)
        return _unpack(self.levels, _LEVEL_BITS, heads * tokens).view(heads, tokens)


def entry_bytes(key_width: int, value_width: int) -> Tensor:
    """Return what an entry costs at each level."""
    bits = ((at + 1) * key_width + at * value_width for at in range(1, TOP_LEVEL + 1))
    return torch.tensor([0, *(each + _NORMS_BITS for each in bits)], dtype=torch.float64) / 8


def quantize(keys: Tensor, values: Tensor, levels: Tensor, query_rms: Tensor) -> QuantizedLayer:
    """Quantize keys and values, [heads, tokens, width], at their levels, [heads, tokens].

    `query_rms`, [heads, key width], says how strongly the queries read each channel of a key.
    """
    kept, width = (levels > 0)[..., None], keys.shape[-1]
    count = kept.sum(1).clamp(min=1)
    rows = torch.cat([keys, values], -1).float()
    means = ((rows * kept).sum(1) / count).bfloat16()
    rows -= means[:, None]
    spread = ((rows[..., :width] * kept).square().sum(1) / count).sqrt()
    # The rotation gives all channels one error, and this scale makes its effect on logits least.
    key_scales = ((spread + _TINY) / (query_rms + _TINY)).sqrt().bfloat16()
    rows[..., :width] /= key_scales[:, None]
    codes, norms = [], []
    for level in range(1, TOP_LEVEL + 1):
        own_keys, own_values = rows[levels == level].tensor_split([width], 1)
        key_codes, key_norms = _encode(own_keys, level + 1)
        value_codes, value_norms = _encode(own_values, level)
        codes += [key_codes, value_codes]
        norms.append(torch.cat([key_norms, value_norms], 1))
    packed = _pack(levels, _LEVEL_BITS)
    return QuantizedLayer(packed, torch.cat(codes), torch.cat(norms).bfloat16(), means, key_scales)


def dequantize(layer: QuantizedLayer, tokens: int) -> tuple[Tensor, Tensor]:
    """Return float32 keys and values, [heads, tokens, width]. Dropped entries hold the mean."""
    levels, width = layer.entry_levels(tokens), layer.key_scales.shape[-1]
    rows = torch.zeros((*levels.shape, layer.means.shape[-1]), device=levels.device)
    keys, values = rows.tensor_split([width], -1)
    codes, norms = layer.codes, layer.norms
    for level in range(1, TOP_LEVEL + 1):
        entries = (levels == level).nonzero(as_tuple=True)
        own_norms, norms = norms.tensor_split([len(entries[0])])
        for side, (into, bits) in enumerate([(keys, level + 1), (values, level)]):
            shape = (len(own_norms), into.shape[-1])
            own, codes = codes.tensor_split([math.ceil(math.prod(shape) / 8) * bits])
            grid = _unpack(own, bits, math.prod(shape)).view(shape) - (2**bits - 1) / 2
            into[entries] = _rotate(grid * own_norms[:, side, None])
    keys *= layer.key_scales[:, None]
    rows += layer.means[:, None]
    return keys, values


def _encode(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return the vectors' packed codes, and their norms as a column."""
    vectors, middle = _rotate(vectors), (2**bits - 1) / 2
    power = vectors.square().mean(1, keepdim=True)
    codes = (vectors / (power.sqrt() * _STEPS[bits] + _TINY) + middle).round().clamp(0, 2 * middle)
    # Least squares would shorten each key, and so lower the logit of the query that seeks it.
    norms = power / (((codes - middle) * vectors).mean(1, keepdim=True) + _TINY)
    return _pack(codes, bits), norms


def _rotate(vectors: Tensor) -> Tensor:
    """Apply the DCT-IV, which is orthogonal, is its own inverse, and exists for any width."""
    return vectors @ _cosines(vectors.shape[-1], vectors.device)


@cache
def _cosines(width: int, device: torch.device) -> Tensor:
    centres = torch.arange(width, dtype=torch.float64) + 0.5
    cosines = (torch.outer(centres, centres) * math.pi / width).cos()
    return (cosines * math.sqrt(2 / width)).float().to(device)


def _pack(numbers: Tensor, bits: int) -> Tensor:
    """Put every eight numbers into `bits` bytes."""
    eights = pad(numbers.flatten().long(), (0, -numbers.numel() % 8)).view(-1, 8)
    places = torch.arange(8, device=numbers.device)
    words = (eights << places * bits).sum(1, keepdim=True)
    return ((words >> places[:bits] * 8) & 255).byte().flatten()


def _unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    places = torch.arange(8, device=packed.device)
    words = (packed.view(-1, bits).long() << places[:bits] * 8).sum(1, keepdim=True)
    return ((words >> places * bits) & ((1 << bits) - 1)).flatten()[:count]
