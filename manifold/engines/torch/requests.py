"""Check a job against the model and tokenize its prompts, before anything runs."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

from manifold import limits, validation
from manifold.codecs import chat, json_text, message_shapes
from manifold.engines.protocol import (
    Job,
    ModelCard,
    Prompt,
    SamplingParams,
    adapted_model_name,
    is_prefilled,
)
from manifold.engines.torch.adapter_hooks import DeviceAdapter
from manifold.engines.torch.capture_hooks import CapturePlan
from manifold.engines.torch.decoder import Decoder
from manifold.engines.torch.mount_hooks import DeviceMount
from manifold.errors import InvalidInput, TooLarge

_MOST_TOKENS = 2**31 - 1
_PLAIN_CHAT_STOP = "\nUser:"
# The blocks up to a prefix's layer still read the placeholders. In a small trial on SmolLM2 and
# distilgpt2, newlines there kept the next token closest to what the prefix's own text gives;
# on SmolLM2, EOS was the worst.
_PLACEHOLDER = "\n"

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
    max_tokens: int
    """As many as were asked for, or as fit in the model's context."""
    stop: tuple[str, ...]

    def columns(self, padding: int) -> dict[int, int]:
        """Map each prompt position to its column, after `padding`. Placeholders have none."""
        own = [padding + at for at in range(len(self.input_ids)) if at not in self.placeholders]
        return dict(enumerate(own, 1 - len(own)))


@dataclass(frozen=True, slots=True)
class JobPlan:
    """A job that fits the model, with its prompts tokenized and its mounts on the device."""

    requests: list[TokenizedRequest]
    sampling: SamplingParams
    capture: CapturePlan | None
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
        for token in settings.forced:
            validation.whole_number(token, "A forced token", 0, decoder.vocabulary - 1)
        capture = None if job.capture is None else CapturePlan.of(job.capture, decoder.depth)
        mounts = [DeviceMount.of(write, decoder) for write in job.writes]
        adapters = [DeviceAdapter.of(adapter, decoder) for adapter in job.adapters]
        card = replace(decoder.card, model=adapted_model_name(decoder.card.model, job.adapters))
        requests = []
        for number, prompt in enumerate(job.prompts, 1):
            try:
                request = _tokenize_request(prompt, request_id, settings, mounts, decoder)
                if capture is not None and capture.policy == "all":
                    _require_storable_trace(request, capture, decoder)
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
        return cls(requests, settings, capture, mounts, job.keep_logits, warnings, adapters, card)


def _tokenize_request(
    prompt: Prompt,
    request_id: str | None,
    settings: SamplingParams,
    mounts: list[DeviceMount],
    decoder: Decoder,
) -> TokenizedRequest:
    prompt_ids, template_stop = encode_prompt(prompt, decoder.tokenizer)
    room = sum(mount.placeholders for mount in mounts)
    input_ids, placeholders = _insert_placeholders(prompt_ids, room, decoder.tokenizer)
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


def _require_storable_trace(
    request: TokenizedRequest, capture: CapturePlan, decoder: Decoder
) -> None:
    earlier = len(request.prompt_ids) - 1 if capture.covers(-1) else 0
    later = max(request.max_tokens - 1, 0) if capture.covers(1) else 0
    row_bytes = decoder.width * decoder.dtype.itemsize + _ROW_OVERHEAD_BYTES
    size = (earlier + 1 + later) * len(capture.layers) * row_bytes + _HEADER_BYTES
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


def encode_prompt(prompt: object, tokenizer: Any) -> tuple[list[int], tuple[str, ...]]:
    """Return the tokens of text or chat messages, and any stop strings that the template needs."""
    if isinstance(prompt, str):
        if not prompt:
            raise InvalidInput("The prompt is empty. Give some text.")
        return _tokenize(prompt, tokenizer, add_special_tokens=True), ()
    messages = _template_messages(prompt, "tool_calls" in str(tokenizer.chat_template))
    continues = is_prefilled(messages)
    if tokenizer.chat_template is None:
        lines = [f"{each['role'].capitalize()}: {each['content'].strip()}" for each in messages]
        text = "\n".join(lines).rstrip() if continues else "\n".join([*lines, "Assistant:"])
        return _tokenize(text, tokenizer, add_special_tokens=True), (_PLAIN_CHAT_STOP,)
    try:
        text = tokenizer.apply_chat_template(
            messages,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            tokenize=False,
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise InvalidInput(
            f"The model's chat template refuses these messages ({error}). Change their roles or "
            "order, or give the prompt as text."
        ) from None
    # The template has written the special tokens, BOS included.
    return _tokenize(text, tokenizer, add_special_tokens=False), ()


def _insert_placeholders(tokens: list[int], count: int, tokenizer: Any) -> tuple[list[int], range]:
    """Make room for a prefix's rows after any BOS, and return the tokens and that range."""
    if not count:
        return tokens, range(0)
    start = int(len(tokens) > 1 and tokens[0] == tokenizer.bos_token_id)
    placeholder = _tokenize(_PLACEHOLDER, tokenizer, add_special_tokens=False)[-1]
    return [*tokens[:start], *[placeholder] * count, *tokens[start:]], range(start, start + count)


def _tokenize(text: str, tokenizer: Any, *, add_special_tokens: bool) -> list[int]:
    validation.text(text, "The prompt", limits.TEXT_LENGTH)
    tokens: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    if not tokens:
        raise InvalidInput(
            f"The tokenizer makes no tokens of {validation.quoted(text)}. Give other text."
        )
    return tokens


def _template_messages(given: object, has_tools: bool) -> list[dict[str, Any]]:
    """Validate messages, and give them the shape that a chat template reads.

    A template without `has_tools` would drop a tool call, so it gets the call as text.
    """
    if not isinstance(given, Sequence) or not given:
        raise InvalidInput(
            f"A prompt is text or a list of chat messages, not {validation.quoted(given)}."
        )
    messages = []
    for number, message in enumerate(message_shapes.as_chat(given), 1):
        if not isinstance(message, Mapping):
            raise InvalidInput(
                f"Message {number} is {validation.quoted(message)}. Give a role and a content, as "
                "in {'role': 'user', 'content': 'Hello'}."
            )
        validation.label(message.get("role"), f"Message {number}'s role")
        fields = {key: value for key, value in message.items() if value is not None}
        said = ["content", "refusal", "function_call"]
        if has_tools and isinstance(calls := fields.get("tool_calls"), list):
            fields["tool_calls"] = list(map(_with_parsed_arguments, calls))
        else:
            said.append("tool_calls")
        content = chat.gather({key: fields.pop(key, None) for key in said})
        if content.omitted:
            raise InvalidInput(
                f"Message {number} holds {validation.counted(1, content.omitted[0])}, and this "
                "engine reads only text. Leave it out, or describe it in words."
            )
        text = content.text() if content.tool_use else "\n".join(content.words)
        messages.append(fields | {"content": text})
    return messages


def _with_parsed_arguments(call: Any) -> Any:
    """Give a call's arguments as an object, as chat templates expect and vLLM does."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            if isinstance(arguments := json_text.parse(text or "{}"), dict):
                return {**call, "function": {**function, "arguments": arguments}}
    return call
