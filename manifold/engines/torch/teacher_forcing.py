"""Passes over given tokens, one text at a time, so that no result depends on a batch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from manifold import limits, validation
from manifold.engines.protocol import Prompt, TokenScores
from manifold.engines.torch import requests
from manifold.engines.torch.adapter_hooks import AdapterHooks, DeviceAdapter, HookPoint
from manifold.engines.torch.decoder import Decoder, Step
from manifold.errors import Incompatible, InvalidInput, TooLarge, Unverified
from manifold.schemas.tensors import Array


def encode(
    decoder: Decoder, prompt: Prompt, reply: str | None = None, *, any_length: bool = False
) -> tuple[list[int], int]:
    """The tokens of both, and how many are the prompt's."""
    tokens, _ = requests.encode_prompt(prompt, decoder.tokenizer)
    start = len(tokens)
    if reply is not None:
        validation.text(reply, "The target", limits.TEXT_LENGTH)
        tokens = tokens + decoder.tokenizer.encode(reply, add_special_tokens=False, verbose=False)
        if len(tokens) == start:
            raise InvalidInput("The tokenizer makes no tokens of the target. Give other text.")
    if len(tokens) > decoder.context and not any_length:
        raise TooLarge(
            f"It has {len(tokens):,} tokens, and {decoder.card.model} reads at most "
            f"{decoder.context:,}. Shorten it."
        )
    if max(tokens) >= decoder.vocabulary:
        raise Incompatible(
            f"The tokenizer gave token {max(tokens):,}, and {decoder.card.model} has only "
            f"{decoder.vocabulary:,}. Use the model's own tokenizer."
        )
    return tokens, start


@torch.inference_mode()
def around(point: HookPoint, tokens: list[int]) -> tuple[Array, Array]:
    """What goes into the point at each token, and what comes out, in float32."""
    seen: list[tuple[Array, Array]] = []

    def keep(given: Tensor, output: Tensor) -> Tensor:
        seen.append((_copied(given[0]), _copied(output[0])))
        return output

    ids = torch.tensor([tokens], device=point.decoder.device)
    with point.decoder.lock, point.hooking(keep):
        point.decoder.forward(ids, torch.ones_like(ids), [0], (), cache=None, use_cache=False)
    if len(seen) != 1 or len(seen[0][0]) != len(tokens):
        raise Incompatible(
            f"{point.decoder.card.model} does not send each token through that place just once, "
            "or was compiled without its hook. Choose another place, or an uncompiled model."
        )
    return seen[0]


@torch.inference_mode()
def projected(point: HookPoint, inputs: Array) -> Array:
    """What the projection, as it is, makes of each row."""
    assert point.projection is not None
    rows = torch.tensor(inputs).to(point.decoder.device, point.decoder.dtype)
    with point.decoder.lock:
        return _copied(point.projection(rows))


def scores(
    decoder: Decoder, tokens: list[int], start: int, adapters: Sequence[DeviceAdapter], zero: int
) -> Iterator[TokenScores]:
    """Of the tokens from `start` on: untouched, and then under each adapter alone.

    The token at `zero` is position 0, from which a residual adapter acts.
    """
    wanted = torch.tensor(tokens[start:])
    untouched = _logprobs(decoder, tokens[:-1], start - 1, [], zero)
    for adapter in (None, *adapters):
        own = _logprobs(decoder, tokens[:-1], start - 1, [adapter], zero) if adapter else untouched
        # Where both rule a token out, it counts nothing.
        terms = torch.where(untouched > -torch.inf, untouched.exp() * (untouched - own), 0)
        yield TokenScores(
            own.gather(1, wanted[:, None])[:, 0].double().numpy(),
            (own.argmax(1) == wanted).numpy(),
            terms.sum(1, dtype=torch.float64).clamp(min=0).numpy(),
        )


@torch.inference_mode()
def _logprobs(
    decoder: Decoder, tokens: list[int], first: int, adapters: Sequence[DeviceAdapter], zero: int
) -> Tensor:
    ids, hooks = torch.tensor([tokens], device=decoder.device), AdapterHooks(adapters)
    step = Step({0: {column - zero: column for column in range(len(tokens))}}, device=ids.device)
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
            f"The logits are not finite: the model overflowed {decoder.dtype}. Fit under a lower "
            "bound, or use a wider dtype."
        )
    return logits.log_softmax(1).cpu()


def _copied(rows: Tensor) -> Array:
    return rows.to("cpu", torch.float32, copy=True).numpy()
