"""Shrink a history's cache without knowing what will be asked of it.

The model is made to repeat the history, as in KVzip (arXiv 2505.23416), and each entry of the cache
is scored by the attention that it gets. All heads and layers then share one budget: the higher an
entry's score, the more bits it has, and those with the lowest scores are dropped.

Two refinements were tried on SmolLM2 and left out. Fitting a bias and a value for each entry, as in
Attention Matching, kept at most two more answers of 50, and needs a solve that is cubic in a head's
entries. Undoing the keys' rotary embedding before rounding made no clear difference.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from manifold import validation
from manifold.codecs import segments
from manifold.codecs.segments import Compaction, Segment
from manifold.engines.protocol import Job
from manifold.engines.torch import chat_template, quantization
from manifold.engines.torch.adapter_hooks import AdapterHooks
from manifold.engines.torch.cache_layout import CacheLayout
from manifold.engines.torch.decoder import Decoder, Step
from manifold.engines.torch.requests import JobPlan
from manifold.errors import InvalidInput, TooLarge
from manifold.schemas import tensors

METHOD = "repeat-attention-bits"

_INSTRUCTION = "Repeat the conversation so far, word for word."
_CHUNK_TOKENS = 512
_OVERLAP_TOKENS = 8
"""A chunk begins with the end of the one before, which tells the model where it is."""
_SCORE_PER_LEVEL = 14
"""How many times higher a score must be to earn another bit."""
_LEAST_SHARE = 1 / 64
"""The least that entries may get, of the bytes of the keys and values."""
_SPARE_BYTES = 256
"""For each layer: its tensors' padding, and the digits of their shapes and offsets."""


class Scores(NamedTuple):
    """What the queries of the repetition asked of one layer."""

    entries: Tensor
    """[heads, tokens]: the sum of each entry's squared attention weights, or 0 if it is gone."""
    query_rms: Tensor
    """[heads, key width]."""


def validate_ratio(ratio: object) -> float:
    if not isinstance(ratio, Real) or not 1 < float(ratio) < math.inf:
        raise InvalidInput(
            f"The ratio must be a number above 1, not {validation.quoted(ratio)}. Give 8 for an "
            "eighth of the bytes."
        )
    return float(ratio)


class Compactor:
    """One history's restored cache. Hold the model's lock, in inference mode, while it is used."""

    def __init__(
        self, decoder: Decoder, layout: CacheLayout, job: Job, plan: JobPlan, chain: list[Segment]
    ) -> None:
        self._decoder, self._job, self._plan, self._last = decoder, job, plan, chain[-1]
        (self._request,) = plan.requests
        self._tokens = len(self._request.input_ids)
        self._cache = layout.restore(chain, self._tokens, plan.adapters)
        self._attention = layout.masked_attention(chain)
        parts = ((each.index, self._cache.layers[each.index]) for each in layout.attention)
        self._layers = {index: (part.keys[0], part.values[0]) for index, part in parts}
        self._state = {
            name: each for name, each in self._last.tensors.items() if name.startswith("state.")
        }
        # At 16 bits whatever the model's dtype, so that float32 does not flatter a ratio.
        self._row_bytes = sum(2 * rows.numel() for both in self._layers.values() for rows in both)
        self._state_bytes = sum(each.nbytes for each in self._state.values())
        self.whole_bytes = self._row_bytes + self._state_bytes

    def budget(self, ratio: float) -> float:
        """Return the bytes that a ratio leaves for entries. Raises InvalidInput if too few."""
        unscored = self._unscored()
        nothing = {index: each.entries.long() for index, each in unscored.items()}
        fixed = len(self.encode(unscored, nothing, ratio)) + _SPARE_BYTES * len(self._layers)
        most = math.floor(100 * self.whole_bytes / (fixed + self._row_bytes * _LEAST_SHARE)) / 100
        if ratio > most:
            state = f", of which {self._state_bytes:,} are recurrent state that cannot shrink"
            cure = f"Give a ratio of {most:g} or less." if most > 1 else "Use an exact checkpoint."
            raise InvalidInput(
                f"A ratio of {ratio:g} is out of reach. The cache of these {self._tokens:,} tokens "
                f"has {self.whole_bytes:,} bytes{state if self._state else ''}. {cure}"
            )
        return self.whole_bytes / ratio - fixed

    def scores(self) -> dict[int, Scores]:
        """Have the model repeat the history, a chunk at a time, and score each layer's entries."""
        sums, length = self._unscored(), 0
        queries_seen = dict.fromkeys(sums, 0)

        def observe(layer: int, queries: Tensor, weights: Tensor) -> None:
            entries, squares = sums[layer]
            history = weights[..., : self._tokens - length]
            entries += history.square().sum(1).to(entries.device)
            squares += queries.square().sum(1).to(squares.device)
            queries_seen[layer] += queries.shape[1]

        # A pass replaces keys and values and never writes into them, so the copies share them.
        parts = (self._cache.layers[index] for index in self._layers)
        shared = {id(rows): rows for part in parts for rows in (part.keys, part.values)}
        for ids in self._repetitions():
            length = self._tokens + len(ids)
            with self._attention.installed(length, observe):
                self._forward(ids, copy.deepcopy(self._cache, dict(shared)))
        if not all(each.entries.isfinite().all() for each in sums.values()):
            raise InvalidInput(
                f"The model overflowed {self._decoder.dtype} on this history. Lower any mount's "
                "alpha, or use a wider dtype."
            )
        return {
            index: Scores(self._adjusted(index, entries), (squares / queries_seen[index]).sqrt())
            for index, (entries, squares) in sums.items()
        }

    def levels(self, scores: Mapping[int, Scores], budget: float) -> dict[int, Tensor]:
        """Give each entry the level that its score earns, with the lowest threshold that fits."""
        logs = {at: each.entries.log() / math.log(_SCORE_PER_LEVEL) for at, each in scores.items()}
        costs = {
            index: quantization.entry_bytes(keys.shape[-1], values.shape[-1]).to(keys.device)
            for index, (keys, values) in self._layers.items()
        }

        def above(threshold: float) -> dict[int, Tensor]:
            top = quantization.TOP_LEVEL
            return {at: (each - threshold).ceil().clamp(0, top).long() for at, each in logs.items()}

        low, high = -64.0, 64.0
        for _ in range(24):
            middle = (low + high) / 2
            size = sum(float(costs[at][each].sum()) for at, each in above(middle).items())
            low, high = (middle, high) if size > budget else (low, middle)
        return above(high)

    def encode(
        self, scores: Mapping[int, Scores], levels: Mapping[int, Tensor], ratio: float
    ) -> bytes:
        """Return the compact segment."""
        saved, digest = dict(self._state), xxhash.xxh3_128()
        for index, (keys, values) in self._layers.items():
            layer = quantization.quantize(keys, values, levels[index], scores[index].query_rms)
            for name, each in layer._asdict().items():
                saved[f"compact.{index}.{name}"] = array = tensors.as_array(each)
                digest.update(array.tobytes())
        saved["tokens"] = np.array(self._request.input_ids, np.int32)
        compaction = Compaction(
            method=METHOD,
            ratio=ratio,
            tokens=self._tokens,
            digest=digest.hexdigest(),
            settings={
                "whole_bytes": self.whole_bytes,
                "entries": sum(each.numel() for each in levels.values()),
                "kept_entries": sum(int(each.count_nonzero()) for each in levels.values()),
            },
        )
        changes = {"start": 0, "past": segments.digest([]), "compaction": compaction}
        return Segment(self._last.header.model_copy(update=changes), saved).encode()

    def _unscored(self) -> dict[int, Scores]:
        return {
            index: Scores(*(keys.new_zeros((len(keys), size)).float() for size in keys.shape[1:]))
            for index, (keys, _) in self._layers.items()
        }

    def _repetitions(self) -> Iterator[list[int]]:
        """Yield what follows the history in each pass: the instruction, and a chunk as reply."""
        decoder, history, own = self._decoder, self._job.prompts[0], self._request.prompt_ids
        if isinstance(history, str):
            opening = decoder.tokenize(f"\n\n{_INSTRUCTION}\n\n")
        else:
            request = chat_template.with_sequel(history, _INSTRUCTION)
            ids, _ = chat_template.encode_prompt(
                request, decoder.tokenizer, decoder.bos, self._job.chat
            )
            opening = ids[len(own) :]
        limits = (decoder.context, decoder.rope_switch or decoder.context)
        limit = min(each for each in limits if each >= self._tokens)
        step = min(_CHUNK_TOKENS, limit - self._tokens - len(opening) - _OVERLAP_TOKENS)
        if step < _OVERLAP_TOKENS:
            raise TooLarge(
                f"Compacting needs room for {len(opening) + 2 * _OVERLAP_TOKENS} tokens after the "
                f"history's {self._tokens:,}, within the model's {limit:,}. Compact another turn."
            )
        # Counted from the end, which is all that a sliding window holds. The first token is left
        # out, since a second BOS would begin a new document.
        for end in range(len(own), 1, -step):
            yield opening + own[max(1, end - step - _OVERLAP_TOKENS) : end]

    def _forward(self, ids: Sequence[int], cache: Any) -> None:
        input_ids = torch.tensor([ids], device=self._decoder.device)
        mask = input_ids.new_ones((1, self._tokens + len(ids)))
        step = Step({0: {at: at for at in range(len(ids))}}, device=input_ids.device)
        with AdapterHooks(self._plan.adapters).installed(step):
            self._decoder.forward(input_ids, mask, [0], (), cache=cache, use_cache=True)

    def _adjusted(self, layer: int, scores: Tensor) -> Tensor:
        """Favour a mounted prefix, which has no words to repeat. Keep dropped entries dropped."""
        first = self._tokens - scores.shape[1]
        prefix = self._request.placeholders
        scores[:, max(prefix.start - first, 0) : max(prefix.stop - first, 0)] = scores.max()
        dropped = self._attention.dropped_among(layer, self._tokens, scores.shape[1])
        return scores.clamp(min=1e-30).masked_fill(dropped.to(scores.device), 0)
