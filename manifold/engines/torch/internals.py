"""Direct access to the model, for fitting and scoring adapters and for the logit lens.

Each pass is teacher-forced and reads one text, so that no result depends on a batch.
"""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from manifold import limits, validation
from manifold.engines.protocol import AdapterWrite, Prompt, TokenScores
from manifold.engines.torch.adapter_hooks import AdapterHooks, DeviceAdapter, TorchHookPoint
from manifold.engines.torch.chat_template import encode_prompt
from manifold.engines.torch.decoder import Decoder, Step
from manifold.errors import InvalidInput, TooLarge, Unverified
from manifold.schemas.tensors import Array


class TorchInternals:
    """The `ModelInternals` of a torch model. That protocol documents each method."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.card = decoder.card
        self.context_length = decoder.context

    @property
    def loaded_from(self) -> str | None:
        # The card's name alone will not do: on the hub it may be someone else's model.
        if (source := str(self._decoder.model.name_or_path)) != self.card.model:
            return None
        return os.path.realpath(source) if os.path.isdir(source) else source  # noqa: PTH112

    @property
    def is_multimodal(self) -> bool:
        config = self._decoder.model.config
        return config.get_text_config() is not config or config.model_type.endswith("_text")

    def fingerprint(self) -> dict[str, str]:
        return self._decoder.fingerprint()

    def encode(
        self, prompt: Prompt, reply: str | None = None, *, any_length: bool = False
    ) -> tuple[list[int], int]:
        tokens, _ = encode_prompt(prompt, self._decoder.tokenizer, self._decoder.bos)
        start = len(tokens)
        if reply is not None:
            validation.text(reply, "The target", limits.TEXT_LENGTH)
            tokens = tokens + self._decoder.tokenize(reply)
            if len(tokens) == start:
                raise InvalidInput("The tokenizer makes no tokens of the target. Give other text.")
        if len(tokens) > self.context_length and not any_length:
            raise TooLarge(
                f"It has {len(tokens):,} tokens, and {self.card.model} reads at most "
                f"{self.context_length:,}. Shorten it."
            )
        self._decoder.require_in_vocabulary(tokens)
        return tokens, start

    def hook_point(self, layer: int | None, module: str | None) -> TorchHookPoint:
        return TorchHookPoint.of(self._decoder, layer, module)

    def scorer(self, adapters: Sequence[AdapterWrite]) -> "_AdapterScorer":
        return _AdapterScorer(self._decoder, adapters)

    def unembed(self, residuals: Array) -> Array:
        return self._decoder.unembed(residuals)


class _AdapterScorer:
    """A `Scorer` that keeps its adapters' weights on the device between texts."""

    def __init__(self, decoder: Decoder, adapters: Sequence[AdapterWrite]) -> None:
        self._decoder = decoder
        self._adapters = [DeviceAdapter.of(adapter, decoder) for adapter in adapters]

    def score(self, tokens: list[int], start: int, zero: int) -> list[TokenScores]:
        targets = torch.tensor(tokens[start:])
        untouched = self._logprobs(tokens[:-1], start - 1, [], zero)
        return [_token_scores(untouched, untouched, targets)] + [
            _token_scores(self._logprobs(tokens[:-1], start - 1, [each], zero), untouched, targets)
            for each in self._adapters
        ]

    @torch.inference_mode()
    def _logprobs(
        self, tokens: list[int], first: int, adapters: Sequence[DeviceAdapter], zero: int
    ) -> Tensor:
        decoder = self._decoder
        ids, hooks = torch.tensor([tokens], device=decoder.device), AdapterHooks(adapters)
        columns = {column - zero: column for column in range(len(tokens))}
        step = Step({0: columns}, device=ids.device)
        with decoder.lock, hooks.installed(step):
            logits = decoder.logits_from(ids, first)
        for adapter, count in zip(adapters, hooks.counts(0), strict=True):
            if count.applied != (expected := len(adapter.columns(step, 0))):
                raise Unverified(
                    f"The adapter changed {count.applied:,} of {expected:,} tokens, so nothing was "
                    "measured. Give the engine an uncompiled model."
                )
        if not logits.amax(1).isfinite().all():
            raise InvalidInput(
                f"The logits are not finite: the model overflowed {decoder.dtype}. Fit under a "
                "lower bound, or use a wider dtype."
            )
        return logits.log_softmax(1).cpu()


def _token_scores(logprobs: Tensor, untouched: Tensor, targets: Tensor) -> TokenScores:
    # A token that the untouched model rules out adds nothing to the KL divergence.
    terms = torch.where(untouched > -torch.inf, untouched.exp() * (untouched - logprobs), 0)
    return TokenScores(
        logprobs.gather(1, targets[:, None])[:, 0].double().numpy(),
        (logprobs.argmax(1) == targets).numpy(),
        terms.sum(1, dtype=torch.float64).clamp(min=0).numpy(),
    )
