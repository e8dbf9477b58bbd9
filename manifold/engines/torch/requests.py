"""Check a job against the model and tokenize its prompts, before anything runs."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from numbers import Real
from typing import Self

from manifold import limits, validation
from manifold.codecs import wire
from manifold.engines import memory_trace
from manifold.engines.protocol import (
    Job,
    MemoryParams,
    ModelCard,
    Prompt,
    SamplingParams,
    adapted_model_name,
)
from manifold.engines.torch import chat_template, placeholders, token_text
from manifold.engines.torch.adapter_hooks import DeviceAdapter
from manifold.engines.torch.capture_hooks import covers
from manifold.engines.torch.decoder import Decoder
from manifold.engines.torch.mount_hooks import DeviceMount
from manifold.engines.torch.tool_use import ToolUse
from manifold.errors import InvalidInput, TooLarge

_MOST_TOKENS = 2**31 - 1
_ROW_OVERHEAD_BYTES = 32  # A row's index, its token id and its position's logit summary.
_HEADER_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class TokenizedRequest:
    """One prompt of a job, ready to run."""

    id: str
    prompt_ids: list[int]
    input_ids: list[int]
    """The prompt with any placeholders."""
    placeholders: range
    """Those that the engine has put before the prompt."""
    runs: list[range]
    """For each mount, the placeholders in `input_ids` that it writes over."""
    pieces: list[str]
    """The text of each of the prompt's tokens, if the job needs it."""
    max_tokens: int
    """As many as were asked for, or as fit in the model's context."""
    stop: tuple[str, ...]
    lasting: int = 0
    """How many of `input_ids` the next request will begin with, if the job wants a draft."""

    def columns(self, padding: int) -> dict[int, int]:
        """Map each prompt position to its column, after `padding`. Placeholders have none."""
        own = [padding + at for at in range(len(self.input_ids)) if at not in self.placeholders]
        return dict(enumerate(own, 1 - len(own)))

    def first_position(self, capture: wire.Capture) -> int:
        """Return the earliest position that a capture may hold."""
        count = len(self.prompt_ids)
        if capture.tail is not None:
            count = token_text.count_in_tail(self.pieces, capture.tail)
            # One row too many is enough to show that the capture is over its limit.
            count = min(count, (capture.max_rows or count) + 1)
        return 1 - count


@dataclass(frozen=True, slots=True)
class JobPlan:
    """A job that fits the model, with its prompts tokenized and its mounts on the device."""

    requests: list[TokenizedRequest]
    sampling: SamplingParams
    captures: list[wire.Capture]
    """The job's raw captures, then any for its memory trace, and last any for its deposit."""
    has_deposit: bool
    memory: MemoryParams | None
    tools: ToolUse | None
    mounts: list[DeviceMount]
    keep_logits: bool
    warnings: list[str]
    adapters: list[DeviceAdapter]
    card: ModelCard
    """The model as it runs, so with any adapters in its name."""

    @classmethod
    def of(cls, job: Job, decoder: Decoder, request_id: str | None) -> Self:
        """Plan a job, or raise. Without `request_id`, each prompt gets a new one."""
        if isinstance(job.prompts, str) or not isinstance(job.prompts, Sequence):
            raise InvalidInput(
                f"A job takes a list of prompts, not {validation.quoted(job.prompts)}. Put it in "
                "one."
            )
        settings = _validate_sampling(job.sampling)
        tools = ToolUse.of(job.chat, decoder.tokenizer)
        if tools and not settings.forced:
            settings = replace(settings, forced=tuple(decoder.tokenize(tools.opening())))
        for token in settings.forced:
            validation.whole_number(token, "A forced token", 0, decoder.vocabulary - 1)
        captures = _captures(job, decoder.depth)
        needs_pieces = any(each.tail is not None for each in captures) or any(
            write.follows is not None for write in job.writes
        )
        mounts = [DeviceMount.of(write, decoder) for write in job.writes]
        adapters = [DeviceAdapter.of(adapter, decoder) for adapter in job.adapters]
        card = replace(decoder.card, model=adapted_model_name(decoder.card.model, job.adapters))
        requests = []
        for number, prompt in enumerate(job.prompts, 1):
            try:
                tokens, stop = chat_template.encode_prompt(
                    prompt, decoder.tokenizer, decoder.bos, job.chat
                )
                pieces = token_text.pieces(decoder.tokenizer, tokens) if needs_pieces else []
                own = replace(settings, stop=settings.stop + stop)
                request = _lay_out(
                    request_id or _new_id(prompt), tokens, pieces, own, mounts, decoder
                )
                _require_storable_traces(request, captures, decoder)
                if job.checkpoint:
                    request = replace(request, lasting=_lasting(request, prompt, job, decoder))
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
        return cls(
            requests=requests,
            sampling=settings,
            captures=captures,
            has_deposit=job.capture is not None,
            memory=job.memory,
            tools=tools,
            mounts=mounts,
            keep_logits=job.keep_logits,
            warnings=warnings,
            adapters=adapters,
            card=card,
        )

    @classmethod
    def of_history(cls, job: Job, decoder: Decoder) -> Self:
        """Plan to read what lasts of a job's one history, under the mounts that act on it."""
        if isinstance(job.prompts, str) or len(job.prompts) != 1:
            raise InvalidInput("A checkpoint is of one history. Give a list of one prompt.")
        prefixes = [write for write in job.writes if write.added_tokens]
        adapters = [adapter for adapter in job.adapters if adapter.module is not None]
        reading = Job([], SamplingParams(0), None, prefixes, adapters=adapters)
        plan = cls.of(reading, decoder, None)
        ids = chat_template.lasting_tokens(job.prompts[0], decoder.tokenizer, decoder.bos, job.chat)
        if len(ids) < 2:
            raise InvalidInput("The history is too short for a checkpoint. Resume without one.")
        return replace(plan, requests=[_lay_out("", ids, [], plan.sampling, plan.mounts, decoder)])

    def history_counts(self, tokens: int) -> list[int]:
        """Return how often each mount, and then each adapter, acts in so many saved tokens."""
        counts = [mount.added_tokens if tokens else 0 for mount in self.mounts]
        return counts + [0 if adapter.module is None else tokens for adapter in self.adapters]


def _lasting(request: TokenizedRequest, prompt: Prompt, job: Job, decoder: Decoder) -> int:
    try:
        tokens = chat_template.lasting_tokens(prompt, decoder.tokenizer, decoder.bos, job.chat)
    except InvalidInput:  # The template takes no sequel, and a draft only saves time.
        return 0
    return chat_template.shared_length(tokens, request.prompt_ids) + len(request.placeholders)


def _captures(job: Job, depth: int) -> list[wire.Capture]:
    captures = list(job.raw_captures)
    for layer in (layer for capture in captures for layer in capture.layers):
        validation.whole_number(layer, "A layer", -1, depth - 1)
    if job.memory:
        captures.append(memory_trace.capture_for(job.memory, job.prompts, depth))
    if job.capture is not None:
        captures.append(job.capture.resolve(depth))
    return captures


def _lay_out(
    request_id: str,
    prompt_ids: list[int],
    pieces: list[str],
    settings: SamplingParams,
    mounts: list[DeviceMount],
    decoder: Decoder,
) -> TokenizedRequest:
    """Make room for the prefixes, and check that the prompt and the mounts fit."""
    room = sum(mount.added_tokens for mount in mounts)
    input_ids, added = placeholders.insert(prompt_ids, room, decoder.tokenizer)
    if len(input_ids) > decoder.context:
        raise TooLarge(
            f"The prompt{' with its prefix' if room else ''} has {len(input_ids):,} tokens, and "
            f"{decoder.card.model} reads at most {decoder.context:,}. Shorten it."
        )
    decoder.require_in_vocabulary(input_ids)
    start = 1 - len(prompt_ids)
    earliest = min((min(mount.row_at, default=0) for mount in mounts), default=0)
    if earliest < start:
        raise InvalidInput(
            f"A mount is on position {earliest}, and the prompt starts at {start}. Choose a later "
            "position, or mount a prefix."
        )
    return TokenizedRequest(
        request_id,
        prompt_ids,
        input_ids,
        added,
        _runs(mounts, added, pieces, decoder),
        pieces,
        # The last token of a reply is never fed back, so it needs no room.
        max_tokens=min(settings.max_tokens, decoder.context - len(input_ids) + 1),
        stop=settings.stop,
    )


def _runs(
    mounts: list[DeviceMount], added: range, pieces: list[str], decoder: Decoder
) -> list[range]:
    runs = []
    for mount, end in zip(mounts, accumulate(each.added_tokens for each in mounts), strict=True):
        if mount.follows is None:
            runs.append(added[end - mount.added_tokens : end])
        else:
            run = placeholders.find(pieces, mount.follows, len(mount.rows), decoder.tokenizer)
            runs.append(range(run.start + len(added), run.stop + len(added)))
    if len({at for run in runs for at in run}) < sum(map(len, runs)):
        raise InvalidInput("Two mounts are over the same placeholders. Give each a run of its own.")
    return runs


def _new_id(prompt: Prompt) -> str:
    kind = "cmpl" if isinstance(prompt, str) else "chatcmpl"
    return f"{kind}-{secrets.token_hex(8)}-{secrets.token_hex(4)}"


def _require_storable_traces(
    request: TokenizedRequest, captures: list[wire.Capture], decoder: Decoder
) -> None:
    rows = 0
    for capture in (each for each in captures if each.policy == "all"):
        earlier = -request.first_position(capture) if covers(capture, -1) else 0
        later = max(request.max_tokens - 1, 0) if covers(capture, 1) else 0
        rows += min(earlier + 1 + later, capture.max_rows or _MOST_TOKENS) * len(capture.layers)
    size = rows * (decoder.width * decoder.dtype.itemsize + _ROW_OVERHEAD_BYTES) + _HEADER_BYTES
    if size > limits.FILE_BYTES:
        raise TooLarge(
            f"The trace could take {size:,} bytes, and a deposit holds {limits.FILE_BYTES:,}. "
            "Capture fewer layers or tokens."
        )


def _validate_sampling(sampling: SamplingParams) -> SamplingParams:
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
