"""A job, checked against the model before anything runs."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from manifold.engines.local import prompts, sampling
from manifold.engines.local.decoder import Decoder
from manifold.engines.local.shifts import Fitted
from manifold.engines.local.taps import Tap
from manifold.engines.local.writes import Mount
from manifold.engines.protocol import Job, ModelCard, Prompt, Sampling, model_under
from manifold.schemas import checks, limits
from manifold.schemas.errors import Incompatible, InvalidInput, TooLarge


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt_ids: list[int]
    input_ids: list[int]
    """The prompt with any placeholders."""
    placeholders: range
    max_tokens: int
    """As many as were asked for, or as fit in the model's context."""
    stop: tuple[str, ...]

    def columns(self, padding: int) -> dict[int, int]:
        """Each prompt position's column. Placeholders have no position."""
        own = [padding + at for at in range(len(self.input_ids)) if at not in self.placeholders]
        return dict(enumerate(own, 1 - len(own)))


@dataclass(frozen=True, slots=True)
class Plan:
    requests: list[Request]
    sampling: Sampling
    tap: Tap | None
    mounts: list[Mount]
    keep_logits: bool
    warnings: list[str]
    adapters: list[Fitted]
    card: ModelCard
    """Of the model that the adapters make."""

    @classmethod
    def of(cls, job: Job, decoder: Decoder, request_id: str | None) -> Self:
        if isinstance(job.prompts, str) or not isinstance(job.prompts, Sequence):
            raise InvalidInput(
                f"A job takes a list of prompts, not {checks.quoted(job.prompts)}. Put it in one."
            )
        settings = sampling.checked(job.sampling)
        for token in settings.forced:
            checks.whole_number(token, "A forced token", 0, decoder.vocabulary - 1)
        tap = None if job.capture is None else Tap.of(job.capture, decoder.depth)
        mounts = [Mount.of(write, decoder) for write in job.writes]
        adapters = [Fitted.of(shift, decoder) for shift in job.adapters]
        card = replace(decoder.card, model=model_under(decoder.card.model, job.adapters))
        requests = []
        for number, prompt in enumerate(job.prompts, 1):
            try:
                request = _request(prompt, request_id, settings, mounts, decoder)
                if tap is not None and tap.policy == "all":
                    _require_storable_trace(request, tap, decoder)
            except InvalidInput as error:
                if len(job.prompts) == 1:
                    raise
                raise type(error)(f"Prompt {number:,} of {len(job.prompts):,}: {error}") from None
            requests.append(request)
        warnings = [
            f"A mount before position 0 at the last layer, {mount.layer}, cannot change the "
            "reply, because no block reads it. Mount at an earlier layer."
            for mount in mounts
            if mount.precedes_reply and mount.layer == decoder.depth - 1
        ]
        return cls(requests, settings, tap, mounts, job.keep_logits, warnings, adapters, card)


def _request(
    prompt: Prompt,
    request_id: str | None,
    settings: Sampling,
    mounts: list[Mount],
    decoder: Decoder,
) -> Request:
    prompt_ids, template_stop = prompts.encode(prompt, decoder.tokenizer)
    room = sum(mount.placeholders for mount in mounts)
    input_ids, placeholders = prompts.with_placeholders(prompt_ids, room, decoder.tokenizer)
    if len(input_ids) > decoder.context:
        raise TooLarge(
            f"The prompt{' with its prefix' if room else ''} has {len(input_ids):,} tokens, and "
            f"{decoder.card.model} reads at most {decoder.context:,}. Shorten it."
        )
    if max(input_ids) >= decoder.vocabulary:
        raise Incompatible(
            f"The tokenizer gave token {max(input_ids):,}, and {decoder.card.model} has only "
            f"{decoder.vocabulary:,}. Use the model's own tokenizer."
        )
    start = 1 - len(prompt_ids)
    earliest = min((min(mount.row_at, default=0) for mount in mounts), default=0)
    if earliest < start:
        raise InvalidInput(
            f"A mount is on position {earliest}, and the prompt starts at {start}. Choose a later "
            "position, or mount a prefix."
        )
    return Request(
        request_id or _new_id(prompt),
        prompt_ids,
        input_ids,
        placeholders,
        # The last token of a reply is never fed back, so it needs no room.
        max_tokens=min(settings.max_tokens, decoder.context - len(input_ids) + 1),
        stop=settings.stop + template_stop,
    )


def _new_id(prompt: Prompt) -> str:
    kind = "cmpl" if isinstance(prompt, str) else "chatcmpl"
    return f"{kind}-{secrets.token_hex(8)}-{secrets.token_hex(4)}"


def _require_storable_trace(request: Request, tap: Tap, decoder: Decoder) -> None:
    earlier = len(request.prompt_ids) - 1 if tap.covers(-1) else 0
    later = max(request.max_tokens - 1, 0) if tap.covers(1) else 0
    size = (earlier + 1 + later) * len(tap.layers) * decoder.width * decoder.dtype.itemsize
    if size > limits.FILE_BYTES:
        raise TooLarge(
            f"The trace could take {size:,} bytes, and a deposit holds {limits.FILE_BYTES:,}. "
            "Capture fewer layers or tokens."
        )
