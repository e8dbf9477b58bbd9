"""From logits to the next token."""

import math
import random
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor

from manifold import validation
from manifold.engines.protocol import SamplingParams
from manifold.errors import InvalidInput

_MOST_TOKENS = 2**31 - 1
_GREEDY_BELOW = 1e-5  # Dividing by less can overflow, and would pick the same token.


def validate_sampling(sampling: SamplingParams) -> SamplingParams:
    max_tokens = validation.whole_number(sampling.max_tokens, "max_tokens", 0, _MOST_TOKENS)
    min_tokens = validation.whole_number(sampling.min_tokens, "min_tokens", 0, max_tokens)
    temperature, top_p, seed = sampling.temperature, sampling.top_p, sampling.seed
    if not (_is_number(temperature) and temperature >= 0):
        raise InvalidInput(
            f"The temperature must be 0 or more, not {validation.quoted(temperature)}."
        )
    if not (_is_number(top_p) and 0 < top_p <= 1):
        raise InvalidInput(f"top_p must be above 0 and at most 1, not {validation.quoted(top_p)}.")
    if seed is not None:
        seed = validation.whole_number(seed, "The seed", -(2**63), 2**64 - 1)
    stop = sampling.stop
    if not isinstance(stop, tuple | list) or not all(isinstance(s, str) and s for s in stop):
        raise InvalidInput(
            f"stop must be a list of strings, none of them empty, not {validation.quoted(stop)}."
        )
    return replace(
        sampling, max_tokens=max_tokens, min_tokens=min_tokens, seed=seed, stop=tuple(stop)
    )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


class Sampler:
    """Each request draws from its own generator, so its reply does not depend on its batch."""

    def __init__(self, sampling: SamplingParams, requests: int, end_ids: frozenset[int]) -> None:
        self._sampling = sampling
        self._end_ids = sorted(end_ids)
        self._generators = [random.Random(sampling.seed) for _ in range(requests)]

    def pick(self, logits: Tensor, position: int) -> list[int]:
        if position < len(self._sampling.forced):
            return [self._sampling.forced[position]] * len(logits)
        if position < self._sampling.min_tokens:
            logits = logits.clone()
            logits[:, self._end_ids] = -math.inf
        if self._sampling.temperature < _GREEDY_BELOW:
            return logits.argmax(1).tolist()
        chances, tokens = (logits / self._sampling.temperature).softmax(1).sort(descending=True)
        cumulative = chances.cumsum(1)
        nucleus_end = _first_reaching(cumulative, self._sampling.top_p * cumulative[:, -1:])
        draws = logits.new_tensor([[generator.random()] for generator in self._generators])
        ranks = _first_reaching(cumulative, draws * cumulative.gather(1, nucleus_end))
        return tokens.gather(1, ranks)[:, 0].tolist()


def _first_reaching(cumulative: Tensor, mass: Tensor) -> Tensor:
    return torch.searchsorted(cumulative, mass).clamp(max=cumulative.shape[1] - 1)
