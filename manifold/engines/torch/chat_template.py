"""Turn a prompt into tokens. Messages and tools go through the model's chat template."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from manifold import limits, validation
from manifold.codecs import chat, json_text, message_shapes, tool_markup
from manifold.engines import bos
from manifold.engines.protocol import Chat, ChatOptions, Prompt, is_prefilled
from manifold.errors import InvalidInput
from manifold.schemas.tensors import Array

_PLAIN_CHAT_STOP = "\nUser:"
_MARK = "\ue000"
_OPENING_TOKENS = 8
"""The most that a template is taken to put before a message's text."""


def encode_prompt(
    prompt: object, tokenizer: Any, bos_id: int | None, options: ChatOptions | None = None
) -> tuple[list[int], tuple[str, ...]]:
    """Return the tokens of text or chat messages, and any stop strings that the template needs."""
    if isinstance(prompt, str):
        if not prompt:
            raise InvalidInput("The prompt is empty. Give some text.")
        if options:
            raise InvalidInput("Tools and a template's options need a chat. Give it as messages.")
        return bos.begin_with(bos_id, _tokenize(prompt, tokenizer, add_special_tokens=True)), ()
    text = render(prompt, tokenizer, options or ChatOptions())
    if tokenizer.chat_template is None:
        tokens = _tokenize(text, tokenizer, add_special_tokens=True)
        return bos.begin_with(bos_id, tokens), (_PLAIN_CHAT_STOP,)
    # The template has written the special tokens, BOS included.
    return _tokenize(text, tokenizer, add_special_tokens=False), ()


def lasting_tokens(
    history: Prompt, tokenizer: Any, bos_id: int | None, options: ChatOptions | None
) -> list[int]:
    """Return the tokens with which the next request of a conversation will begin.

    A template may write a turn differently once it is past, as Qwen's drops its reasoning. So the
    history is rendered with two made-up sequels, and what they share is what lasts.
    """
    if isinstance(history, str):
        return encode_prompt(history, tokenizer, bos_id, options)[0][:-1]
    first, second = (
        encode_prompt(with_sequel(history, text), tokenizer, bos_id, options)[0] for text in "x7"
    )
    shared = shared_length(first, second)
    # The next message may have another role, and its text may merge with the token before it.
    added = tokenizer.added_tokens_decoder
    opening = range(shared - 1, max(shared - 1 - _OPENING_TOKENS, 0), -1)
    return first[: next((at for at in opening if first[at] in added), max(shared - 1, 0))]


def shared_length(first: Sequence[int] | Array, second: Sequence[int] | Array) -> int:
    """Count the tokens with which both begin."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length


def with_sequel(history: Chat, text: str) -> list[Mapping[str, Any]]:
    """Go on with a conversation up to its next request."""
    _template_messages(history, has_tools=True)
    messages = list(message_shapes.as_chat(history))
    if is_prefilled(messages):
        messages.pop()
    elif calls := messages[-1].get("tool_calls"):
        answer = {"role": "tool", "content": text}
        return [*messages, *(answer | {"tool_call_id": call.get("id", "")} for call in calls)]
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": text})
    return [*messages, {"role": "user", "content": text}]


def find_bos(tokenizer: Any) -> int | None:
    """Return the token that raw text must begin with, if there is one."""
    chat_tokens: list[int] = []
    if tokenizer.chat_template is not None:
        with suppress(InvalidInput):
            chat_tokens, _ = encode_prompt(bos.PROBE_CHAT, tokenizer, None)
    return bos.find(lambda text, add: tokenizer.encode(text, add_special_tokens=add), chat_tokens)


def render(prompt: object, tokenizer: Any, options: ChatOptions, *, is_open: bool = True) -> str:
    """Write messages as the model reads them, up to the reply unless `is_open` is false.

    What a template would drop, the tools or the calls to them, is written into the messages.
    """
    shows_calls = "tool_calls" in str(tokenizer.chat_template)
    messages = _template_messages(prompt, shows_calls or bool(options.tools))
    if options.tools and not shows_calls:
        messages = tool_markup.with_calls_as_text(messages)
    variables = _template_variables(options, tokenizer)
    if not options.tools or options.tool_choice == "none":
        return _apply(messages, tokenizer, is_open, variables)
    offer = {"tools": list(options.tools), "tool_choice": options.tool_choice}
    text = _apply(messages, tokenizer, is_open, variables | offer)
    if text != _apply(messages, tokenizer, is_open, variables):
        return text
    described = tool_markup.with_instructions(messages, options.tools)
    return _apply(described, tokenizer, is_open, variables)


def separators(tokenizer: Any) -> list[str]:
    """Return what the template puts after a message: before the next one, or before the reply."""
    messages = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]
    try:
        return list(dict.fromkeys(render(messages, tokenizer, ChatOptions()).split(_MARK)[1:]))
    except InvalidInput:
        return []


def _template_variables(options: ChatOptions, tokenizer: Any) -> dict[str, Any]:
    """Return the caller's variables. Those that would steer transformers itself are refused."""
    if options.template_kwargs:
        own = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        if reserved := sorted(options.template_kwargs.keys() & own - {"documents"}):
            raise InvalidInput(
                f"chat_template_kwargs cannot set {reserved[0]!r}. Give only the template's own "
                "variables, such as enable_thinking."
            )
    return dict(options.template_kwargs)


def _apply(
    messages: list[dict[str, Any]], tokenizer: Any, is_open: bool, variables: dict[str, Any]
) -> str:
    continues = is_prefilled(messages)
    if tokenizer.chat_template is None:
        lines = [f"{each['role'].capitalize()}: {each['content'].strip()}" for each in messages]
        return "\n".join(lines + ["Assistant:"] * (is_open and not continues)).rstrip()
    try:
        text: str = tokenizer.apply_chat_template(
            messages,
            add_generation_prompt=is_open and not continues,
            continue_final_message=continues,
            tokenize=False,
            **variables,
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise InvalidInput(
            f"The model's chat template refuses these messages ({error}). Change their roles or "
            "order, or give the prompt as text."
        ) from None
    return text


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
