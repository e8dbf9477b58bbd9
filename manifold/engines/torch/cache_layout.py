"""Move a model's cache into a checkpoint's tensors and back.

An attention layer is saved as its keys and values or as the residuals that enter it, whichever is
smaller. A sliding window needs only its last rows, a recurrent layer only its state, and a layer
that reads another's keys and values nothing.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from manifold.codecs import segments
from manifold.codecs.segments import Segment
from manifold.engines.torch import quantization, reprojection
from manifold.engines.torch.adapter_hooks import DeviceAdapter
from manifold.engines.torch.decoder import PLAIN_CACHE_LAYERS, Decoder, Hook
from manifold.engines.torch.masked_attention import MaskedAttention
from manifold.engines.torch.quantization import QuantizedLayer
from manifold.errors import Incompatible
from manifold.schemas import tensors
from manifold.schemas.tensors import Array

_RECURRENT_LAYER = "LinearAttentionLayer"
# Other recurrent models may start from zero when they are given several tokens at once.
_RECURRENT_FAMILIES = ("qwen3_5", "qwen3_next")


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """How one layer's keys and values are saved."""

    index: int
    kept_rows: int | None
    """How many earlier tokens a sliding window reads. None for full attention."""
    as_residuals: bool

    @property
    def names(self) -> list[str]:
        parts = ["residuals"] if self.as_residuals else ["keys", "values"]
        return [f"rows.{self.index}.{part}" for part in parts]

    def rows_in(self, tokens: int) -> int:
        """Return how many of so many tokens the layer still reads."""
        return min(tokens, self.kept_rows or sys.maxsize)


class CacheLayout:
    """What each layer of a model caches. Raises Incompatible for a kind that cannot be saved."""

    def __init__(self, decoder: Decoder) -> None:
        _require_known_cache(decoder)
        self._decoder = decoder
        parts = dict(enumerate(decoder.probed_cache.layers))
        self.recurrent = [at for at, part in parts.items() if hasattr(part, "recurrent_states")]
        sizes = {
            at: part.keys[0, :, 0].numel() + part.values[0, :, 0].numel()
            for at, part in parts.items()
            if getattr(part, "keys", None) is not None
        }
        wider = [at for at, size in sizes.items() if size > decoder.width]
        self._reprojector = reprojection.Reprojector.probed(decoder, wider)
        self.attention = [
            AttentionLayer(
                at,
                parts[at].sliding_window - 1 if parts[at].is_sliding else None,
                as_residuals=self._reprojector is not None and at in wider,
            )
            for at in sizes
        ]

    @property
    def kept_rows(self) -> dict[str, int]:
        """What a segment's header says of the sliding windows."""
        windows = ((layer.names, layer.kept_rows) for layer in self.attention)
        return {name: rows for names, rows in windows if rows for name in names}

    def can_cut(self, chain: Sequence[Segment], end: int) -> bool:
        """Return whether a chain holds the cache as it was after `end` tokens."""
        if self.recurrent and end != chain[-1].header.end:
            return False
        # Layers of one kind have their rows in the same places.
        kinds = {(layer.kept_rows, layer.as_residuals): layer for layer in self.attention}
        return all(
            sum(part.shape[-2] for part in _parts(chain, layer, layer.names[0], end))
            == layer.rows_in(end - _compacted(chain))
            for layer in kinds.values()
        )

    def restore(
        self, chain: Sequence[Segment], end: int, adapters: Sequence[DeviceAdapter] = ()
    ) -> Any:
        """Return the cache of a batch of one after `end` tokens. Hold the model's lock."""
        cache: Any = DynamicCache(config=self._decoder.model.config)
        if not chain:
            return cache
        rows = dict(self._keys_and_values(chain, end, adapters))
        for layer in self.attention:
            later = rows.pop(layer, ())
            keys, values = self._expanded(chain, layer, later, end) if _compacted(chain) else later
            # Not `update`, which would copy them once more.
            part = cache.layers[layer.index]
            part.lazy_initialization(keys, values)
            part.keys, part.values = keys, values
            if layer.kept_rows:
                part.cumulative_length = end
        for index in self.recurrent:
            part, saved = cache.layers[index], chain[-1].tensors
            part.update_conv_state(self._tensor([saved[f"state.{index}.conv"]], index))
            part.update_recurrent_state(self._tensor([saved[f"state.{index}.recurrent"]], index))
            part.cumulative_length_linear.fill_(end)
        return cache

    def masked_attention(self, chain: Sequence[Segment]) -> MaskedAttention:
        """Return the attention for a chain's restored cache. Only a compact chain needs it."""
        tokens = _compacted(chain)
        dropped = {
            layer.index: self._quantized(chain, layer).entry_levels(layer.rows_in(tokens)) == 0
            if tokens
            else torch.zeros((1, 0), dtype=torch.bool)
            for layer in self.attention
        }
        return MaskedAttention(self._decoder, tokens, dropped)

    def residual_hooks(self, into: dict[str, Array]) -> Iterator[tuple[int, Hook]]:
        """Yield the hooks that put a pass's residuals `into` a segment's tensors."""

        def keep(layer: AttentionLayer, residuals: Tensor) -> Tensor:
            rows = residuals[0, -layer.rows_in(residuals.shape[1]) :]
            into[layer.names[0]] = tensors.as_array(rows.to("cpu", copy=True))
            return residuals

        return (
            (each.index - 1, partial(keep, each)) for each in self.attention if each.as_residuals
        )

    def saved_from(self, cache: Any, tokens: int) -> dict[str, Array]:
        """Return a segment's other tensors, from the cache after a pass over so many tokens."""
        found = {}
        for layer in (layer for layer in self.attention if not layer.as_residuals):
            part = cache.layers[layer.index]
            for name, rows in zip(layer.names, (part.keys, part.values), strict=True):
                found[name] = rows[0, :, -layer.rows_in(tokens) :]
        for index in self.recurrent:
            found[f"state.{index}.conv"] = cache.layers[index].conv_states[0][0]
            found[f"state.{index}.recurrent"] = cache.layers[index].recurrent_states[0][0]
        return {name: tensors.as_array(each.to("cpu", copy=True)) for name, each in found.items()}

    def _keys_and_values(
        self, chain: Sequence[Segment], end: int, adapters: Sequence[DeviceAdapter]
    ) -> Iterator[tuple[AttentionLayer, Sequence[Tensor]]]:
        """Yield each layer that has rows, with its keys and values."""
        residuals: dict[int, dict[AttentionLayer, Tensor]] = {}
        for layer in self.attention:
            parts = [_parts(chain, layer, name, end) for name in layer.names]
            rows = [self._tensor(each, layer.index) for each in parts if each]
            if rows and layer.as_residuals:
                residuals.setdefault(rows[0].shape[1], {})[layer] = rows[0]
            elif rows:
                yield layer, rows
        for group in residuals.values():
            assert self._reprojector is not None
            by_index = {layer.index: rows for layer, rows in group.items()}
            yield from zip(group, self._reprojector.run(by_index, end, adapters), strict=True)

    def _expanded(
        self, chain: Sequence[Segment], layer: AttentionLayer, later: Sequence[Tensor], end: int
    ) -> list[Tensor]:
        """Return a layer's compacted keys and values, followed by any `later` ones."""
        past = quantization.dequantize(
            self._quantized(chain, layer), layer.rows_in(_compacted(chain))
        )
        both = [each[None].to(self._decoder.dtype) for each in past]
        if later:
            both = [torch.cat(pair, -2) for pair in zip(both, later, strict=True)]
        return [each[..., -layer.rows_in(end) :, :] for each in both]

    def _quantized(self, chain: Sequence[Segment], layer: AttentionLayer) -> QuantizedLayer:
        names = (f"compact.{layer.index}.{name}" for name in QuantizedLayer._fields)
        return QuantizedLayer(
            *(self._tensor([chain[0].tensors[name]], layer.index)[0] for name in names)
        )

    def _tensor(self, parts: list[Array], layer: int) -> Tensor:
        """Join rows into a batch of one, on a layer's device."""
        rows = np.concatenate(parts, -2) if parts[1:] else np.require(parts[0], None, ["A", "W"])
        device = next(self._decoder.blocks[layer].parameters()).device
        return to_torch(rows)[None].to(device)


def to_torch(array: Array) -> Tensor:
    """View a writable array as a tensor, BF16 included."""
    if array.dtype == tensors.dtype_named("bfloat16"):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _parts(chain: Sequence[Segment], layer: AttentionLayer, name: str, end: int) -> list[Array]:
    return segments.rows_before(chain, name, end, layer.rows_in(end))


def _compacted(chain: Sequence[Segment]) -> int:
    """Count the first tokens for which a chain has `compact.*` tensors in place of rows."""
    compaction = chain[0].header.compaction
    return compaction.tokens if compaction else 0


def _require_known_cache(decoder: Decoder) -> None:
    cache, model = decoder.probed_cache, decoder.model
    is_known = model.config.model_type.startswith(_RECURRENT_FAMILIES)
    unknown = decoder.cache_kinds - PLAIN_CACHE_LAYERS - ({_RECURRENT_LAYER} if is_known else set())
    if type(cache) is not DynamicCache:
        unknown = {type(cache).__name__}
    elif not unknown and not is_known and getattr(model, "_is_stateful", False):
        unknown = {"state inside its blocks"}
    if unknown:
        raise Incompatible(
            f"A checkpoint cannot hold the cache of a {type(model).__name__} "
            f"({', '.join(sorted(unknown))}). It holds keys and values, sliding windows, and "
            "Qwen 3.5's recurrent state. Resume without one, which replays the history."
        )
    if is_known and not hasattr(cache, "get_recurrent_state"):
        raise Incompatible(
            f"This release of transformers cannot load the recurrent state of a "
            f"{type(model).__name__} from a checkpoint. Upgrade it to 5.27 or later."
        )
